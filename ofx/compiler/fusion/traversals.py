"""Running elementwise work in the order of the reductions that it follows, so that the two can share a kernel.

A normalisation over a leading axis then reads its array once, as one over the last axis does.
"""

from ofx.compiler.fusion.materialize import Storage
from ofx.compiler.fusion.roots import Kind, Root, Traversal
from ofx.compiler.primitives import partial_sums_p
from ofx.core.ir.program import Equation, Value, Var

# A block keeps this many neighbouring lines in its registers, or a CPU in its cache, if they are no longer than this.
_NEIGHBOURS, _LONGEST_LINE = 16, 2048
# Elements a multiple of this far apart crowd into a few sets of that cache, which hold so many.
_SETS_APART, _LONGEST_CROWDED = 256, 512
_LONGEST_SEARCH = 64


class Traversals:
    """Makes the roots of a program in order. A *line* is the elements that a reduction over leading axes combines."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.roots: dict[Var, Root] = {}
        # For each root that runs along lines or over them, their traversal, and the arrays that it has in registers.
        self.lined: dict[Var, tuple[Traversal, frozenset[Var]]] = {}
        # The other reductions, and what is computed from them.
        self.unlined: set[Var] = set()

    def root(self, equation: Equation) -> Root:
        root = Root(equation, self.storage)
        earlier = [var for var in root.reads if var in self.lined]
        found = {self.lined[var][0] for var in earlier}
        held = frozenset[Var]().union(*[self.lined[var][1] for var in earlier])
        large = {var for var in root.reads if var.type.size >= root.points}
        if root.kind is Kind.REDUCE and (traversal := self._of_reduction(root)):
            self.lined[root.var] = traversal, frozenset(large) | (held if found == {traversal} else frozenset())
        elif root.kind is Kind.REDUCE or any(x in self.unlined and root.follows(self.roots[x]) for x in root.reads):
            self.unlined.add(root.var)
        elif root.kind is Kind.MAP and len(found) == 1:
            (traversal,) = found
            if root.points == traversal.lines:
                self.lined[root.var] = traversal, held
            elif root.points == traversal.size and large & held and self.roots.keys().isdisjoint(large - held):
                along = Root(equation, self.storage, traversal)
                if all(along.follows(self.roots[var]) for var in earlier) and not self._is_crossed(root.var, traversal):
                    root, self.lined[root.var] = along, (traversal, held | {root.var})
        self.roots[root.var] = root
        return root

    def _of_reduction(self, root: Root) -> Traversal | None:
        target, shape, axes = self.storage.target, root.equation.inputs[0].type.shape, root.equation.params["axes"]
        if target.is_block or target.any_size:
            return None
        traversal = Traversal(shape, axes)
        is_crowded = target.vector_bytes and traversal.neighbours % _SETS_APART == 0
        is_short = traversal.size <= (_LONGEST_CROWDED if is_crowded else _LONGEST_LINE) * traversal.lines
        fills = traversal.neighbours >= _NEIGHBOURS and traversal.lines >= _NEIGHBOURS * target.busy_rows // 2
        return traversal if is_short and fills else None

    def _is_crossed(self, var: Var, traversal: Traversal) -> bool:
        """Whether a reduction in another order reads `var`, and might have shared its kernel."""
        pending: list[Value] = [var]
        for _ in range(_LONGEST_SEARCH):
            if not pending:
                return False
            for user in self.storage.users[pending.pop()]:
                reduces = user.primitive.is_reduction or user.primitive is partial_sums_p
                if user.outputs and user.outputs[0] in self.storage.inlined:
                    pending.append(user.outputs[0])
                elif reduces and (user.inputs[0].type.shape, user.params.get("axes")) != traversal:
                    return True
        return True
