"""Kernels of the loop IR and the tile IR as text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from ofx.core.ir.dtypes import short_name
from ofx.core.ir.index import Axis, Digit, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Const, InRange, Load, Position
from ofx.kernel.loop_ir import Carry, Kernel, Loop, LoopResult, Nest, Reduce, Store, Total
from ofx.kernel.sweep_ir import Lowest, Sweep
from ofx.kernel.tile_ir import Barrier, BlockProgram, Contraction, Dot, DotOfCodes, For, If, OrderedDot, While


def show(nest: Nest) -> str:
    """A listing with a line for each value. Buffers are `b0`, `b1` and so on, and tiles go on from there with `t`."""
    return "\n".join(_Printer(nest).statement(nest))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _ranges(axes: Sequence[Axis]) -> str:
    return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes) or "one point"


class _Printer:
    def __init__(self, nest: Nest) -> None:
        self.tiles = {tile.slot for tile in nest.tiles} if isinstance(nest, BlockProgram) else set()
        self.numbers = itertools.count()

    def statement(self, node: Node) -> Iterator[str]:
        match node:
            case BlockProgram():
                yield f"grid {_ranges([node.block])}:"
                for tile in node.tiles:
                    yield f"  t{tile.slot}: {short_name(tile.dtype)}[{tile.size}] from byte {tile.start}"
                yield from self._body(node.body)
            case For():
                yield f"for {_ranges([node.counter])}:"
                yield from self._body(node.body)
            case While() | If():
                names: dict[Node, str] = {}
                yield from self._values([node.condition], names)
                yield f"{type(node).__name__.lower()} {names[node.condition]}:"
                yield from self._body(node.body)
                if isinstance(node, If):
                    yield "else:"
                    yield from self._body(node.otherwise)
            case Barrier():
                yield "barrier"
            case Contraction():
                parts = [axis for axis in (node.split, node.tap) if axis.extent > 1]
                tiling = f" by {node.tiling}" if node.tiling else ""
                yield f"contract {_ranges([*parts, node.batch, node.row, node.column])}{tiling}:"
                yield from _indented(self._values(node.inputs, {}))
            case Sweep():
                parts = [node.split] * (node.split.extent > 1)
                yield f"sweep {_ranges([node.batch, node.own, *parts])}, each along {_ranges([node.streamed])}:"
                yield from _indented(self._values(node.stores, {}))
            case Kernel():
                columns = f", each over {_ranges(node.columns)}" if node.columns else ""
                yield f"map {_ranges(node.rows)}{columns}:"
                yield from _indented(self._values(node.inputs, {}))
            case _:
                raise TypeError(f"A {type(node).__name__} cannot be printed.")

    def _body(self, statements: Sequence[Node]) -> Iterator[str]:
        return _indented(line for statement in statements for line in self.statement(statement))

    def _values(self, roots: Sequence[Node], names: dict[Node, str]) -> Iterator[str]:
        for node in in_order(roots):
            if isinstance(node, Store | Total):
                yield self._effect(node, names)
            elif (inline := _inline(node, names)) is not None:
                names[node] = inline
            elif text := self._definition(node, names):
                names[node] = f"v{next(self.numbers)}"
                dtype = f": {short_name(node.dtype)}" if hasattr(node, "dtype") else ""
                yield f"{names[node]}{dtype} = {text}"

    def _access(self, node: Load | Store | Total, names: dict[Node, str]) -> str:
        return f"{'t' if node.slot in self.tiles else 'b'}{node.slot}[{names[node.offset]}]"

    def _effect(self, node: Store | Total, names: dict[Node, str]) -> str:
        if isinstance(node, Total):
            return f"{self._access(node, names)} = partial sums of {names[node.value]}"
        guard = f" if {names[node.guard]}" if node.guard else ""
        return f"{self._access(node, names)} {node.combine or ''}= {names[node.value]}{guard}"

    def _definition(self, node: Node, names: dict[Node, str]) -> str | None:
        def listed(nodes: Iterable[Node]) -> str:
            return ", ".join(names[each] for each in nodes)

        match node:
            case Load():
                return self._access(node, names) + (f" if {names[node.guard]}" if node.guard else "")
            case Apply():
                return f"{node.operation}({listed(node.operands)})"
            case Dot():
                codings = f" as {', '.join(map(short_name, node.codings))}" if isinstance(node, DotOfCodes) else ""
                name = "ordered dot" if isinstance(node, OrderedDot) else "dot"
                return f"{name}({listed(node.inputs)}{codings}) over {_ranges([node.depth])}"
            case Lowest():
                keys = f"{names[node.value]} over {_ranges(node.columns)}"
                return f"{node.operation} of the lowest {keys}, for {_ranges([node.place])}"
            case Reduce():
                return f"reduce {node.operation}({names[node.value]}) over {_ranges(node.columns)}"
            case Loop():
                carried = f"{listed(node.carries)} from {listed(node.initial)} to {listed(node.updated)}"
                return f"loop {_ranges([node.counter])} carrying {carried}"
        return None


def _inline(node: Node, names: dict[Node, str]) -> str | None:
    match node:
        case Axis():
            return node.name
        case Digit():
            quotient = f" // {node.divisor}" if node.divisor > 1 else ""
            return f"(({names[node.number]}){quotient}{f' % {node.modulus}' if node.modulus else ''})"
        case Dynamic():
            return names[node.value]
        case Index():
            terms = [names[atom] if weight == 1 else f"{weight}*{names[atom]}" for atom, weight in node.terms]
            return " + ".join([*terms, str(node.offset)] if node.offset or not terms else terms)
        case Position():
            return f"({names[node.index]})"
        case InRange():
            return f"(0 <= {names[node.index]} < {node.size})"
        case Const():
            return str(node.value)
        case Carry():
            return f"{node.counter.name}.carry{node.position}"
        case LoopResult():
            return f"{names[node.loop]}[{node.position}]"
    return None
