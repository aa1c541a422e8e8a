"""Finding the results that update an argument, so that they can come back in that argument's layout."""

from typing import NamedTuple

from ofx.core.ir.program import Program, Value
from ofx.core.tracing.primitive import Role

# An update descends from few arguments. Past this many, as in a long residual stream, the rest are dropped.
_MOST_ORIGINS = 8


class Update(NamedTuple):
    """The position of the argument that a result replaces, and of the others that it is made from, like moments."""

    argument: int
    companions: list[int]


def updated_arguments(program: Program) -> dict[int, Update]:
    """The results that are an argument changed element by element."""
    origins: dict[Value, list[int]] = {var: [place] for place, var in enumerate(program.inputs)}
    for equation in program.equations:
        for place, result in enumerate(equation.outputs):
            if equation.primitive.is_loop:
                sources = equation.inputs[equation.params["num_consts"] + place :][:1]
            elif equation.primitive.role is Role.ELEMENTWISE or equation.primitive.is_opaque:
                sources = equation.inputs
            else:
                sources = equation.inputs[:1]
            alike = (source for source in sources if source.type.shape == result.type.shape)
            origins[result] = sorted({origin for source in alike for origin in origins.get(source, ())})[:_MOST_ORIGINS]
    candidates = [
        [origin for origin in origins.get(output, ()) if program.inputs[origin].type.matches(output.type)]
        for output in program.outputs
    ]
    # New parameters descend from the moments too, so the moments, which have fewer candidates, choose first.
    updated: dict[int, int] = {}
    for place in sorted(range(len(candidates)), key=lambda place: len(candidates[place])):
        origin = next((origin for origin in candidates[place] if origin not in updated), None)
        if origin is not None:
            updated[origin] = place
    return {
        result: Update(origin, [other for other in candidates[result] if other != origin and other in updated])
        for origin, result in updated.items()
    }
