"""Shapes with symbolic sizes, for `eval_shape`."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from ofx.core import tree
from ofx.core.debug.errors import ArgumentValueError
from ofx.core.ir.sizes import Size, SymbolicSize, combined
from ofx.transforms.arguments import ShapeDtypeStruct

__all__ = ["is_symbolic_dim", "symbolic_args_specs", "symbolic_shape"]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}


def is_symbolic_dim(size: Any) -> bool:
    """Whether a size is symbolic."""
    return isinstance(size, SymbolicSize)


def symbolic_shape(
    shape_spec: str | None, *, constraints: Sequence[str] = (), like: Sequence[int] | None = None
) -> tuple[Size, ...]:
    """The sizes in a text such as "batch, 2*n + 1, 3". A variable is at least 1, or what a constraint "n >= 4" says.

    `_` stands for the size that `like` has in that place, and a last `...` for all its others.

    >>> x = ofx.ShapeDtypeStruct(ofx.export.symbolic_shape("b, 3"), "float32")
    >>> ofx.eval_shape(lambda x: jnp.concatenate([x, x]).T, x).shape
    (3, 2*b)
    """
    least = dict(map(_lower_bound, constraints))
    text = "..." if shape_spec is None else shape_spec.strip()
    try:
        parsed = ast.parse(text or "()", mode="eval").body
    except SyntaxError:
        raise ArgumentValueError(f"{shape_spec!r} is not a list of sizes.") from None

    def size(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return SymbolicSize(name, {name: least.get(name, 1)}, operator.itemgetter(name))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](size(left), size(right))
            case ast.Call(func=ast.Name(id=name), args=[left, right]) if name in _FUNCTIONS:
                return combined(f"{name}({{}}, {{}})", _FUNCTIONS[name], size(left), size(right))
        raise ArgumentValueError(f"In the shape {shape_spec!r}, {ast.unparse(node)!r} is not a size.")

    sizes: list[Size] = []
    for place, node in enumerate(parsed.elts if isinstance(parsed, ast.Tuple) else [parsed]):
        if (word := ast.unparse(node)) not in ("_", "..."):
            sizes.append(size(node))
        elif like is None:
            raise ArgumentValueError(f"The shape {shape_spec!r} has a placeholder, which needs `like`.")
        else:
            sizes += like[place : None if word == "..." else place + 1]
    if like is not None and len(sizes) != len(like):
        raise ArgumentValueError(f"The shape {shape_spec!r} does not have the rank of {tuple(like)}.")
    return tuple(sizes)


def _lower_bound(constraint: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"\s*(\w+)\s*>=\s*(\d+)\s*", constraint)):
        raise ArgumentValueError(f'A constraint has the form "n >= 4", unlike {constraint!r}.')
    return found[1], max(int(found[2]), 1)


def symbolic_args_specs(args: Any, shapes_specs: Any, constraints: Sequence[str] = ()) -> Any:
    """A `ShapeDtypeStruct` for each array of `args`, with the `symbolic_shape` that `shapes_specs` has in its place."""
    leaves, structure = tree.flatten(args)
    shapes_specs = tuple(shapes_specs) if isinstance(shapes_specs, list) and isinstance(args, tuple) else shapes_specs
    specs = tree.broadcast_prefix(shapes_specs, args, is_leaf=lambda spec: spec is None)
    return structure.unflatten(
        [
            x.update(shape=symbolic_shape(spec, constraints=constraints, like=x.shape))
            for x, spec in zip(map(ShapeDtypeStruct.like, leaves), specs)
        ]
    )
