"""Making sparse arrays, and transforming functions of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ofx import numpy as jnp
from ofx.core import tree
from ofx.core.debug.errors import ArgumentValueError
from ofx.core.ir.program import Equation, Literal
from ofx.core.ir.types import Axes, Shape
from ofx.core.tracing.array import Array
from ofx.core.tracing.subprograms import merge, partition
from ofx.experimental.sparse.arrays import BCOO, BCSR, JAXSparse, bcoo_dot_general
from ofx.transforms import autodiff
from ofx.transforms.arguments import ShapeDtypeStruct, named_after
from ofx.transforms.tracing import trace_abstractly


def _is_sparse(x: Any) -> bool:
    return isinstance(x, JAXSparse)


def _in_format(x: BCOO, sparse_format: str) -> JAXSparse:
    if sparse_format not in ("bcoo", "bcsr"):
        raise ArgumentValueError(f"sparse_format is 'bcoo' or 'bcsr', not {sparse_format!r}.")
    return x if sparse_format == "bcoo" else BCSR.from_bcoo(x)


def empty(shape: Shape, dtype: Any = None, index_dtype: Any = "int32", sparse_format: str = "bcoo") -> JAXSparse:
    """Zeros, with no entries."""
    return _in_format(BCOO((jnp.zeros(0, dtype), jnp.zeros((0, len(shape)), index_dtype)), shape=shape), sparse_format)


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, index_dtype: Any = "int32", sparse_format: str = "bcoo"
) -> JAXSparse:
    """A matrix with ones on the diagonal `k`."""
    M = N if M is None else M
    rows = jnp.arange(max(-k, 0), min(N, M - k), dtype=index_dtype)
    args = jnp.ones(len(rows), dtype), jnp.stack([rows, rows + k], -1)
    return _in_format(BCOO(args, shape=(N, M), indices_sorted=True, unique_indices=True), sparse_format)


def todense(arr: Any) -> Array:
    """A sparse or dense array as a dense one."""
    return arr.todense() if _is_sparse(arr) else jnp.asarray(arr)


def value_and_grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, **options: Any) -> Callable[..., Any]:
    """As `ofx.value_and_grad`. The gradient of a sparse argument is sparse, with its entries in the same places."""

    @named_after(fun)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        def filled(like: Any, values: Any) -> Any:
            return tree.tree_map(lambda x, v: x.with_data(v) if _is_sparse(x) else v, like, values, is_leaf=_is_sparse)

        values = tree.tree_map(lambda x: x.data if _is_sparse(x) else x, args, is_leaf=_is_sparse)
        of_values = autodiff.value_and_grad(lambda *values: fun(*filled(args, values), **kwargs), argnums, **options)
        result, slopes = of_values(*values)
        return result, filled(args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in argnums), slopes)

    return differentiated


def grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any) -> Any:
    """As `value_and_grad`, without the value."""
    both = value_and_grad(fun, argnums, has_aux=has_aux, **options)

    @named_after(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, slopes = both(*args, **kwargs)
        return (slopes, result[1]) if has_aux else slopes

    return gradient


def sparsify(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function of dense arrays as one that also takes sparse ones.

    They may be multiplied, added, summed, transposed, reshaped, and passed to functions that keep zero at zero.
    Anything else raises, rather than make a dense copy.
    """

    @named_after(f)
    def sparsified(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs), is_leaf=_is_sparse)
        flags = list(map(_is_sparse, leaves))
        dense, sparse = partition(flags, leaves)

        def of_sparse(*arrays: Array) -> Any:
            args, kwargs = structure.unflatten(merge(flags, dense, arrays))
            return f(*args, **kwargs)

        staged = trace_abstractly(of_sparse, [ShapeDtypeStruct(x.shape, x.dtype) for x in sparse], {})
        return staged.result_tree.unflatten(staged.program.run([*staged.captured, *sparse], _apply, Literal.as_array))

    return sparsified


# These give zero for zero. The linear ones can be applied to repeated entries one by one.
_LINEAR = "conj imag neg real stop_gradient"
_KEEP_ZERO = "abs asin asinh atan atanh convert_element_type expm1 log1p sign sin sinh sqrt tan tanh"


def _apply(equation: Equation, operands: list[Any]) -> Any:
    primitive, params, name = equation.primitive, equation.params, equation.primitive.name
    if not any(map(_is_sparse, operands)):
        return primitive.bind(*operands, **params)
    x = operands[0]
    if name in _LINEAR.split():
        return x.with_data(primitive.bind(x.data, **params))
    if name in _KEEP_ZERO.split() or (name == "integer_pow" and params["y"] > 0):
        x = x if x.unique_indices else x.to_bcoo().sum_duplicates(x.nse, remove_zeros=False)
        return x.with_data(primitive.bind(x.data, **params))
    if name not in _RULES or (name == "div" and _is_sparse(operands[1])):
        raise NotImplementedError(f"sparsify cannot apply {name} to a sparse array. Call todense() on it first.")
    return _RULES[name](*operands, **params)


def _dot_general(x: Any, y: Any, *, contracting: Any, batch: Any, dtype: Any, **_: Any) -> Any:
    return bcoo_dot_general(x, y, dimension_numbers=(contracting, batch), preferred_element_type=dtype)


def _broadcast(x: JAXSparse, *, shape: Shape, axes: Axes) -> JAXSparse:
    if x.size != math.prod(shape):
        raise NotImplementedError(f"sparsify cannot broadcast a sparse array of shape {x.shape} to {shape}.")
    return x.reshape(shape)


_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "broadcast_in_dim": _broadcast,
    "call": lambda *operands, body: body.run(operands, _apply, Literal.as_array),
    "div": lambda x, y: x / y,
    "dot_general": _dot_general,
    "mul": lambda x, y: x * y,
    "reduce_sum": lambda x, *, axes: x.sum(axes),
    "reshape": lambda x, *, shape: x.reshape(shape),
    "sub": lambda x, y: x - y,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}
