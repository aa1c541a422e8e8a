"""Keeping attention's matrices out of a scan's operands and results.

A scan's gradient stacks them for a second scan, and computes their masks before the first. Both become local again.
"""

from collections.abc import Callable, Iterable, Sequence

from ofx.compiler.cost import MATH_COST, elementwise_cost
from ofx.compiler.graph import Graph
from ofx.compiler.sweeps.regions import Region, find_regions
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.tracing.primitive import Role
from ofx.core.tracing.subprograms import cut
from ofx.lax.control.scan import scan_p


class _Scan:
    """A scan that is being edited. Each mapping goes from the body's variables to the values outside, or back."""

    def __init__(self, equation: Equation) -> None:
        self.equation, body = equation, equation.params["body"]
        counts = equation.params["num_consts"], equation.params["num_carry"]
        self.consts, self.carries, self.xs = map(dict, cut(list(zip(body.inputs, equation.inputs)), *counts))
        self.finals, self.ys = map(dict, cut(list(zip(equation.outputs, body.outputs)), counts[1]))
        self.equations = list(body.equations)
        self.graph = Graph(body)

    def stack(self, var: Var) -> Value:
        """All the steps' values of `var`."""
        found = self.xs.get(var) or next((outer for outer, y in self.ys.items() if y is var), None)
        if found is None:
            self.ys[found := Var(var.type.with_shape((self.equation.params["length"], *var.type.shape)))] = var
        return found

    def compute(self, equations: Sequence[Equation], inputs: dict[Var, Var]) -> None:
        """Runs `equations` first, and takes from their results the values that were the `inputs`."""
        self.consts, self.xs = (
            {var: x for var, x in given.items() if var not in inputs} for given in (self.consts, self.xs)
        )
        renamed = [e._replace(inputs=tuple(inputs.get(x, x) for x in e.inputs)) for e in self.equations]  # type: ignore[call-overload]
        self.equations = [*equations, *renamed]
        self.finals, self.ys = ({var: inputs.get(y, y) for var, y in made.items()} for made in (self.finals, self.ys))

    def rebuilt(self) -> Equation:
        given, made = self.consts | self.carries | self.xs, self.finals | self.ys
        body = Program(list(given), self.equations, list(made.values()))
        params = self.equation.params | {"body": body, "num_consts": len(self.consts)}
        return self.equation._replace(inputs=tuple(given.values()), params=params, outputs=tuple(made))


def _ending_in_products(graph: Graph) -> list[Region]:
    return [region for region in find_regions(graph)[0] if not region.is_thin and any(x.partner for x in region.uses)]


def with_local_matrices(program: Program) -> Program:
    for localise in (_recompute_residuals, _recompute_masks):
        scans = {place: _Scan(e) for place, e in enumerate(program.equations) if e.primitive is scan_p}
        if found := [(scan, region) for scan in scans.values() for region in _ending_in_products(scan.graph)]:
            outside = Graph(program)
            for scan, region in found:
                localise(scan, region, scans, outside)
            equations = [scans[place].rebuilt() if place in scans else e for place, e in enumerate(program.equations)]
            program = Program(program.inputs, equations, program.outputs).pruned()
    return program


def _recompute_residuals(scan: _Scan, region: Region, scans: dict[int, _Scan], outside: Graph) -> None:
    residuals = {stack: y for stack, y in scan.ys.items() if y in region.points}
    for place in sorted({place for stack in residuals for place in outside.users[stack]} & scans.keys()):
        reader = scans[place]
        wanted = [residuals[stack] for stack in reader.xs.values() if stack in residuals]
        equations, leaves = _cone(wanted, scan.graph, _inside(region, scan.graph))
        equations, fresh = _copied(equations, leaves)
        made = {stack: fresh[y] for stack, y in scan.ys.items() if y in fresh and y not in leaves}
        reader.compute(equations, {var: made[stack] for var, stack in reader.xs.items() if stack in made})
        for leaf in leaves:
            if leaf in scan.consts:
                reader.consts[fresh[leaf]] = scan.consts[leaf]
            else:
                reader.xs[fresh[leaf]] = scan.stack(leaf)


def _recompute_masks(scan: _Scan, region: Region, _: object, outside: Graph) -> None:
    is_matrix = _cheap_matrices(region)

    def is_cheap_matrix(equation: Equation) -> bool:
        is_costly = equation.primitive.role is Role.ELEMENTWISE and elementwise_cost(equation) >= MATH_COST
        return is_matrix(equation) and not is_costly

    for var in _cone(region.points, scan.graph, _inside(region, scan.graph))[1]:
        if var in scan.consts and var not in region.seed.inputs:
            equations, leaves = _cone([mask := scan.consts[var]], outside, is_cheap_matrix)
            if equations and sum(leaf.type.size for leaf in leaves) < var.type.size:
                equations, fresh = _copied(equations, leaves)
                scan.compute(equations, {var: fresh[mask]})
                scan.consts |= {fresh[leaf]: leaf for leaf in leaves}


def _cheap_matrices(region: Region) -> Callable[[Equation], bool]:
    least = min(region.row.extent, region.column.extent) ** 2

    def accepts(equation: Equation) -> bool:
        is_matrix = equation.outputs[0].type.size >= least or not equation.inputs
        return equation.primitive.role is not Role.OTHER and len(equation.outputs) == 1 and is_matrix

    return accepts


def _inside(region: Region, graph: Graph) -> Callable[[Equation], bool]:
    """Accepts the first product, what comes of it, and masks."""
    descends, is_cheap_matrix = graph.ancestors_among(region.seed.outputs), _cheap_matrices(region)

    def accepts(equation: Equation) -> bool:
        if equation.has_effects or equation.outputs[0] in region.seed.inputs:
            return False
        return bool(descends[equation.outputs[0]]) or is_cheap_matrix(equation)

    return accepts


def _cone(
    roots: Iterable[Value], graph: Graph, accepts: Callable[[Equation], bool]
) -> tuple[list[Equation], list[Var]]:
    """The equations that `roots` come from, as far back as they are accepted, and the variables before those."""
    places, leaves, pending = set(), dict[Var, None](), list(roots)
    while pending:
        var = pending.pop()
        if var in graph.definitions and accepts(graph.definitions[var]):
            pending += graph.definitions[var].inputs if graph.places[var] not in places else ()
            places.add(graph.places[var])
        elif isinstance(var, Var):
            leaves[var] = None
    return [graph.program.equations[place] for place in sorted(places)], list(leaves)


def _copied(equations: Sequence[Equation], leaves: Sequence[Var]) -> tuple[list[Equation], dict[Value, Var]]:
    fresh: dict[Value, Var] = {var: Var(var.type) for var in (*leaves, *(y for e in equations for y in e.outputs))}
    copies = [
        e._replace(inputs=tuple(fresh.get(x, x) for x in e.inputs), outputs=tuple(fresh[y] for y in e.outputs))
        for e in equations
    ]
    return copies, fresh
