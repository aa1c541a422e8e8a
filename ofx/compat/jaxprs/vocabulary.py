"""JAX's primitives, each as the operations of ofx that it stands for."""

from collections.abc import Callable, Sequence
from typing import Any

from ofx import lax
from ofx.compat.jaxprs.syntax import ClosedJaxpr, Jaxpr, fitted, jaxpr_as_fun, staged
from ofx.compat.jaxprs.traces import Primitive, Trace
from ofx.compat.jaxprs.wrapped import WrappedFun
from ofx.core.ir import dtypes
from ofx.core.ir.program import Program
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, as_array
from ofx.core.tracing.call import Call, call_p
from ofx.core.tracing.jvp import instantiate
from ofx.core.tracing.primitive import Params, Tangent
from ofx.core.tracing.subprograms import Hidden, Staged, cut, share_captured, spread_inputs
from ofx.lax.control.checkpoint import checkpoint_p
from ofx.lax.control.cond import cond_p
from ofx.lax.control.custom import Rule, custom_call
from ofx.lax.control.loops import while_p
from ofx.lax.control.scan import scan_p
from ofx.lax.operands import other_axes
from ofx.lax.primitives.indexing import gather_p
from ofx.lax.primitives.movement import iota_p
from ofx.transforms.arguments import abstract_type
from ofx.transforms.avals import aval_of
from ofx.transforms.tangents import SymbolicZero, checked

# Parameters that change no value.
_HINTS = frozenset({"accuracy", "out_sharding", "sharding", "update_consts", "update_jaxpr"})


class Builtin(Primitive):
    """One of JAX's own primitives, which `function` computes from the same operands and parameters."""

    def __init__(self, name: str, function: Callable[..., Any], multiple_results: bool = False) -> None:
        super().__init__(name)
        self.function, self.multiple_results = function, multiple_results

    def apply(self, *operands: Any, **params: Any) -> Any:
        return self.function(*operands, **{name: value for name, value in params.items() if name not in _HINTS})

    impl = apply

    def abstract_eval(self, *avals: Any, **params: Any) -> tuple[Any, frozenset[Any]]:
        jaxpr = Jaxpr.of(staged(self, list(map(abstract_type, avals)), params))
        return jaxpr.out_avals if self.multiple_results else jaxpr.out_avals[0], jaxpr.effects


def _convert(x: Any, *, new_dtype: Any, weak_type: bool = False) -> Array:
    return basics.convert(as_array(x), dtypes.named(new_dtype), weak_type)


def _mul(x: Any, y: Any, *, out_dtype: Any = None) -> Array:
    return lax.mul(*[v if out_dtype is None else _convert(v, new_dtype=out_dtype) for v in (x, y)])


def _iota(*, dtype: Any, shape: Shape, dimension: int) -> Array:
    return iota_p.bind(dtype=dtypes.named(dtype), shape=tuple(shape), axis=dimension)


def picking(shape: Shape, lead: int, axes: Axes, batch: int) -> tuple[tuple[Axes, ...], Shape]:
    """The dimension numbers and the size of a block for ofx's `gather`, with indices of `lead` axes."""
    shared = tuple(range(batch))
    kept = other_axes(len(shape), shared + axes)
    sizes = tuple(size if axis in kept else min(size, 1) for axis, size in enumerate(shape))
    return (tuple(range(lead, lead + len(kept))), tuple(sorted(axes)), axes, shared, shared), sizes


def _gather(x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Shape, **params: Any) -> Array:
    x, indices = as_array(x), as_array(indices)
    axes, batch = tuple(dimension_numbers.start_index_map), len(dimension_numbers.operand_batching_dims)
    is_promised = params.get("mode") is lax.GatherScatterMode.PROMISE_IN_BOUNDS
    if axes and is_promised and (dimension_numbers, slice_sizes) == picking(x.shape, indices.ndim - 1, axes, batch):
        # Clamping first would give a gradient to an index that is out of range.
        return gather_p.bind(x, *lax.unstack(indices, -1), axes=axes, batch=batch)
    return lax.gather(x, indices, dimension_numbers, slice_sizes, **params)


def _call(primitive: Call, jaxpr: ClosedJaxpr, operands: Sequence[Any], **params: Any) -> list[Array]:
    program, consts = jaxpr.as_program()
    return primitive.apply(program, fitted([*consts, *operands], program.input_types), **params)


def _jit(*operands: Any, jaxpr: ClosedJaxpr, **_: Any) -> list[Array]:
    return _call(call_p, jaxpr, operands)


def _remat(*operands: Any, jaxpr: Jaxpr, prevent_cse: bool, policy: Any, **_: Any) -> list[Array]:
    params = {"prevent_cse": prevent_cse, "policy": policy and Hidden(policy)}
    return _call(checkpoint_p, ClosedJaxpr(jaxpr, ()), operands, **params)


def _sharing_consts(jaxprs: Sequence[ClosedJaxpr]) -> tuple[list[Program], list[Array]]:
    functions = [Staged(*jaxpr.as_program(), None) for jaxpr in jaxprs]  # type: ignore[arg-type]
    return share_captured(functions)


def _cond(index: Any, *operands: Any, branches: Sequence[ClosedJaxpr], **_: Any) -> list[Array]:
    programs, consts = _sharing_consts(branches)
    arrays = fitted([*consts, *operands], programs[0].input_types)
    return cond_p.bind(as_array(index), *arrays, branches=tuple(programs))


def _while(
    *operands: Any, cond_jaxpr: ClosedJaxpr, cond_nconsts: int, body_jaxpr: ClosedJaxpr, body_nconsts: int
) -> list[Array]:
    for_condition, for_body, carry = cut(operands, cond_nconsts, body_nconsts)
    (condition, first), (body, second) = cond_jaxpr.as_program(), body_jaxpr.as_program()
    first = fitted([*first, *for_condition], condition.input_types[: len(first) + cond_nconsts])
    rest = fitted([*second, *for_body, *carry], body.input_types)
    types = [*condition.input_types[: len(first)], *body.input_types]
    num_consts = len(types) - len(carry)
    return while_p.bind(
        *first,
        *rest,
        condition=spread_inputs(condition, [*range(len(first)), *range(num_consts, len(types))], types),
        body=spread_inputs(body, range(len(first), len(types)), types),
        num_consts=num_consts,
    )


def _scan(
    *operands: Any, jaxpr: ClosedJaxpr, length: int, num_consts: int, num_carry: int, reverse: bool, **_: Any
) -> list[Array]:
    body, consts = jaxpr.as_program()
    whole, sliced = cut(body.input_types, len(consts) + num_consts + num_carry)
    arrays = fitted([*consts, *operands], [*whole, *(type.with_shape((length, *type.shape)) for type in sliced)])
    counts = {"length": length, "num_consts": len(consts) + num_consts, "num_carry": num_carry}
    return scan_p.bind(*arrays, body=body, **counts, reverse=reverse)


def flat_rule(rule: Rule) -> WrappedFun:
    """A derivative rule as JAX has them: from the primals and then their tangents, to the same for the results."""

    def flat(*arguments: Any) -> list[Any]:
        primals, tangents = cut(arguments, len(arguments) // 2)
        primals = list(map(as_array, primals))
        results, slopes = rule(primals, _own_tangents(tangents, [x.type for x in primals]))
        return [*results, *map(instantiate, slopes, [x.type for x in results])]

    return WrappedFun(flat)


def _own_tangents(tangents: Sequence[Any], types: Sequence[ArrayType]) -> list[Tangent]:
    return [checked(tangent, type, "tangents of a rule") for tangent, type in zip(tangents, types, strict=True)]


class _CustomJVPCall(Builtin):
    """Its function and rule are `subfuns`, or in a jaxpr `call_jaxpr` and `jvp_jaxpr_fun`."""

    def __init__(self) -> None:
        super().__init__("custom_jvp_call", self._call, multiple_results=True)

    @staticmethod
    def _functions(params: Params) -> tuple[WrappedFun, WrappedFun]:
        return params.get("subfuns") or (WrappedFun(jaxpr_as_fun(params["call_jaxpr"])), params["jvp_jaxpr_fun"])

    def get_bind_params(self, params: Params) -> Params:
        return {"subfuns": self._functions(params), "symbolic_zeros": True}

    def send(self, trace: Trace, operands: Sequence[Any], params: Params) -> Any:
        if not hasattr(trace, "process_custom_jvp_call"):
            return super().send(trace, operands, params)
        return trace.process_custom_jvp_call(self, *self._functions(params), operands, symbolic_zeros=True)

    def _call(self, *operands: Any, **params: Any) -> Sequence[Array]:
        function, jvp = self._functions(params)

        def rule(primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[list[Array], list[Tangent]]:
            given = [SymbolicZero(aval_of(x.type)) if t is None else t for x, t in zip(primals, tangents)]
            returned = jvp(*primals, *given)
            results, slopes = cut(returned, len(returned) // 2)
            results = list(map(as_array, results))
            return results, _own_tangents(slopes, [x.type for x in results])

        return custom_call(lambda *xs: list(map(as_array, function(*xs))), rule, list(map(as_array, operands)))


# Those that are the function of the same name in `lax`.
_ALIKE = """abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type broadcast_in_dim
cbrt ceil clamp clz complex conj conv_general_dilated cos cosh cumlogsumexp cummax cummin cumprod cumsum digamma div
dot_general eq erf erf_inv erfc exp exp2 expm1 fft floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite
le lgamma log log1p logistic lt max min mulhi ne neg nextafter pad population_count pow real reduce_and reduce_max
reduce_min reduce_or reduce_precision reduce_prod reduce_sum reduce_xor rem reshape rev round rsqrt scatter scatter_add
scatter_max scatter_min scatter_mul scatter_sub select_n shift_left shift_right_arithmetic shift_right_logical sign sin
sinh slice sqrt square squeeze stop_gradient sub tan tanh tile transpose zeta"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _ALIKE.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    "argmax": lambda x, *, axes, index_dtype: lax.argmax(x, axes[0], index_dtype),
    "argmin": lambda x, *, axes, index_dtype: lax.argmin(x, axes[0], index_dtype),
    "concatenate": lambda *xs, dimension: lax.concatenate(xs, dimension),
    "convert_element_type": _convert,
    "copy": as_array,
    "dynamic_slice": lambda x, *starts, slice_sizes: lax.dynamic_slice(
        x, starts, slice_sizes, allow_negative_indices=False
    ),
    "dynamic_update_slice": lambda x, update, *starts: lax.dynamic_update_slice(
        x, update, starts, allow_negative_indices=False
    ),
    "gather": _gather,
    "iota": _iota,
    "mul": _mul,
    "regularized_incomplete_beta": lax.betainc,
    "stack": lambda *xs, axis: lax.stack(xs, axis),
}
_WITH_SEVERAL_RESULTS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "optimization_barrier": lambda *xs: list(lax.optimization_barrier(xs)),
    "scan": _scan,
    "sort": lambda *xs, **params: list(lax.sort(xs, **params)),
    "split": lax.split,
    "top_k": lax.top_k,
    "unstack": lax.unstack,
    "while": _while,
}

# By the names that they have in `jax.lax`, less the `_p`.
LAX: dict[str, Builtin] = {
    **{name: Builtin(name.replace("scatter_", "scatter-"), function) for name, function in _FUNCTIONS.items()},
    **{name: Builtin(name, function, True) for name, function in _WITH_SEVERAL_RESULTS.items()},
}
# With those that only `jax.extend.core.primitives` has.
ALL: dict[str, Builtin] = {
    **LAX,
    "add_jaxvals": Builtin("add_any", lax.add),
    "call": Builtin("call", lambda *xs, call_jaxpr, **_: _call(call_p, ClosedJaxpr(call_jaxpr, ()), xs), True),
    "closed_call": Builtin("closed_call", lambda *xs, call_jaxpr, **_: _call(call_p, call_jaxpr, xs), True),
    "custom_jvp_call": _CustomJVPCall(),
    "jit": Builtin("jit", _jit, True),
    "remat": Builtin("remat2", _remat, True),
}
