"""Each of ofx's primitives, as those of JAX that do the same. One that JAX lacks keeps its own name and parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ofx import lax
from ofx.compat.jaxprs.syntax import ClosedJaxpr, Jaxpr
from ofx.compat.jaxprs.vocabulary import ALL, Builtin, flat_rule, picking
from ofx.compat.jaxprs.wrapped import WrappedFun
from ofx.compat.primitives import ByTables
from ofx.core.ir import dtypes
from ofx.core.ir.program import Program
from ofx.core.ir.types import Axes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, as_array
from ofx.core.tracing.primitive import Params, Primitive
from ofx.core.tracing.subprograms import Hidden, cached, cut, keep_inputs, partition
from ofx.lax.primitives.convolution import Sliding
from ofx.lax.primitives.sorting import top_k_p
from ofx.nn.split_attention import attention_cotangent_p, attention_p, attention_tangent_p

_WITH_ACCURACY = "cbrt cos exp exp2 expm1 log log1p logistic rsqrt sin sqrt tan tanh"
_UNCHANGED = """abs acos acosh add and asin asinh atan atan2 atanh bessel_i0e bessel_i1e ceil clz complex conj cosh
cummax cummin cumprod cumsum div dynamic_update_slice eq erf erf_inv erfc floor ge gt igamma igammac imag integer_pow le
lgamma lt max min ne neg nextafter not or population_count pow real reduce_and reduce_max reduce_min reduce_or
reduce_precision reduce_prod reduce_xor rem shift_left shift_right_arithmetic shift_right_logical sign sinh split
stop_gradient sub transpose xor zeta"""


def _as(name: str, renamed: dict[str, str] | None = None, /, **fixed: Any) -> Callable[..., Any]:
    """The rule for a primitive that is JAX's `name`, with some parameters `renamed` and some more that are `fixed`."""
    names = renamed or {}
    return lambda *xs, **params: ALL[name].bind(*xs, **{names.get(key, key): x for key, x in params.items()}, **fixed)


@cached
def _closed(program: Program) -> ClosedJaxpr:
    return ClosedJaxpr(Jaxpr.of(program), ())


def _precision(exact: bool) -> Any:
    return (lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT,) * 2


def _select(condition: Array, if_true: Array, if_false: Array) -> Array:
    shape = condition.shape or if_true.shape or if_false.shape
    return ALL["select_n"].bind(condition, *[basics.broadcast_to(x, shape) for x in (if_false, if_true)])


def _dot_general(x: Array, y: Array, *, contracting: Any, batch: Any, dtype: Any, exact: bool = False) -> Array:
    params = {"precision": _precision(exact) if exact else None, "preferred_element_type": dtype, "out_sharding": None}
    return ALL["dot_general"].bind(x, y, dimension_numbers=(contracting, batch), **params)


def _convolution(x: Array, kernel: Array, *, sliding: Sliding, groups: int, dtype: Any, exact: bool) -> Array:
    last = x.ndim - 1
    image = (0, last, *range(1, last))
    return ALL["conv_general_dilated"].bind(
        x,
        kernel,
        **dict(zip(("window_strides", "padding", "lhs_dilation", "rhs_dilation"), sliding)),
        dimension_numbers=lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image),
        feature_group_count=groups,
        batch_group_count=1,
        precision=_precision(exact) if exact else None,
        preferred_element_type=dtype,
        out_sharding=None,
    )


def _index_vectors(indices: Sequence[Array]) -> Array:
    is_mixed = len({index.dtype for index in indices}) > 1
    return lax.stack([basics.convert(index, dtypes.int64) if is_mixed else index for index in indices], -1)


def _gather(x: Array, *indices: Array, axes: Axes, batch: int) -> Array:
    numbers, sizes = picking(x.shape, indices[0].ndim, axes, batch)
    return ALL["gather"].bind(
        x,
        _index_vectors(indices),
        dimension_numbers=lax.GatherDimensionNumbers(*numbers),
        slice_sizes=sizes,
        unique_indices=False,
        indices_are_sorted=False,
        mode=lax.GatherScatterMode.PROMISE_IN_BOUNDS,
        fill_value=None,
    )


def _scatter(x: Array, updates: Array, *indices: Array, axes: Axes, batch: int, combine: str) -> Array:
    return ALL["scatter" if combine == "set" else f"scatter_{combine}"].bind(
        x,
        _index_vectors(indices),
        updates,
        update_jaxpr=None,
        update_consts=(),
        dimension_numbers=lax.ScatterDimensionNumbers(*picking(x.shape, indices[0].ndim, axes, batch)[0]),
        indices_are_sorted=False,
        unique_indices=False,
        mode=lax.GatherScatterMode.FILL_OR_DROP,
    )


def _call(*operands: Array, body: Program) -> list[Array]:
    return ALL["jit"].bind(*operands, jaxpr=_closed(body), name="call", inline=False, keep_unused=False)


def _checkpoint(*operands: Array, body: Program, prevent_cse: bool, policy: Hidden | None) -> list[Array]:
    params = {"prevent_cse": prevent_cse, "differentiated": False, "policy": policy and policy.function}
    return ALL["remat"].bind(*operands, jaxpr=_closed(body).jaxpr, **params)


def _cond(*operands: Array, branches: Sequence[Program]) -> list[Array]:
    return ALL["cond"].bind(*operands, branches=tuple(map(_closed, branches)))


def _scan(*operands: Array, body: Program, **params: Any) -> list[Array]:
    return ALL["scan"].bind(*operands, jaxpr=_closed(body), **params, unroll=1)


def _while(*operands: Array, condition: Program, body: Program, num_consts: int) -> list[Array]:
    consts, carry = cut(operands, num_consts)
    params: Params = {}
    used: list[Array] = []
    for name, program in (("cond", condition), ("body", body)):
        flags = program.used_inputs[:num_consts]
        used += partition(flags, consts)[1]
        params[f"{name}_nconsts"] = sum(flags)
        params[f"{name}_jaxpr"] = _closed(keep_inputs(program, flags + (True,) * len(carry)))
    return ALL["while"].bind(*used, *carry, **params)


def _custom_jvp_call(*operands: Array, body: Any, rule: Hidden, sharing: Any) -> Any:
    if sharing:  # JAX's has no place for the positions along named axes.
        return NotImplemented
    jvp = flat_rule(rule.function)
    if not isinstance(body, Program):
        return ALL["custom_jvp_call"].bind(*operands, subfuns=(WrappedFun(body), jvp), symbolic_zeros=True)
    params = {"call_jaxpr": _closed(body), "jvp_jaxpr_fun": jvp, "num_consts": 0, "symbolic_zeros": True}
    return ALL["custom_jvp_call"].bind(*operands, **params)


_RULES: dict[str, Callable[..., Any]] = {
    **{name: _as(name) for name in _UNCHANGED.split()},
    **{name: _as(name, accuracy=None) for name in _WITH_ACCURACY.split()},
    **{primitive.name: primitive.expand for primitive in (attention_p, attention_tangent_p, attention_cotangent_p)},
    top_k_p.name: top_k_p.expand,
    "barrier": _as("optimization_barrier"),
    "betainc": _as("regularized_incomplete_beta"),
    "bitcast": _as("bitcast_convert_type", {"dtype": "new_dtype"}),
    "broadcast_in_dim": _as("broadcast_in_dim", {"axes": "broadcast_dimensions"}, sharding=None),
    "call": _call,
    "checkpoint": _checkpoint,
    "choose": _select,
    "concatenate": _as("concatenate", {"axis": "dimension"}),
    "cond": _cond,
    "conv_general_dilated": _convolution,
    "convert_element_type": _as("convert_element_type", {"dtype": "new_dtype"}, sharding=None),
    "custom_jvp_call": _custom_jvp_call,
    "dot_general": _dot_general,
    "dynamic_slice": _as("dynamic_slice", {"sizes": "slice_sizes"}),
    "gather": _gather,
    "iota": _as("iota", {"axis": "dimension"}, sharding=None),
    "mul": _as("mul", out_dtype=None),
    "pad": _as("pad", {"config": "padding_config"}),
    "polygamma": lambda x, *, order: NotImplemented if order else ALL["digamma"].bind(x),
    "reduce_sum": _as("reduce_sum", out_sharding=None),
    "reshape": _as("reshape", {"shape": "new_sizes"}, dimensions=None, sharding=None),
    "rev": _as("rev", {"axes": "dimensions"}),
    "rint": _as("round", rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "scan": _scan,
    "scatter": _scatter,
    "select": _select,
    "slice": _as("slice", {"starts": "start_indices", "limits": "limit_indices"}),
    "sort": _as("sort", {"axis": "dimension"}, is_stable=True),
    "where": lambda *operands, repeats: _select(*operands),
    "while": _while,
}


@functools.cache
def _untranslated(primitive: Primitive) -> Builtin:
    def function(*operands: Any, **params: Any) -> Any:
        return primitive.bind(*map(as_array, operands), **params)

    # A name that JAX has would promise JAX's parameters.
    return Builtin(f"ofx_{primitive.name}", function, primitive.multiple_results)


def bind_as_jax(primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
    """Applies JAX's primitives, under the current trace, in the place of one of ofx's."""
    if isinstance(primitive, ByTables):
        return primitive.listed(primitive.theirs.bind(*operands, **params["given"].params))
    rule = _RULES.get(primitive.name) if type(primitive).__module__.startswith("ofx.") else None
    result = NotImplemented if rule is None else rule(*operands, **params)
    return _untranslated(primitive).bind(*operands, **params) if result is NotImplemented else result
