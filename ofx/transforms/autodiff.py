"""Derivatives in forward and reverse mode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ofx.core import tree
from ofx.core.debug.errors import ArgumentTypeError, ArgumentValueError, DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.program import Program
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.jvp import JVPTrace, JVPTracer, instantiate
from ofx.core.tracing.partial_eval import partial_eval_flat
from ofx.core.tracing.primitive import Linear, Tangent
from ofx.core.tracing.subprograms import Flags, merge
from ofx.core.tracing.transposition import transpose_flat
from ofx.lax.primitives.axis_collectives import mark_tangents
from ofx.transforms.arguments import (
    FlatFunction,
    abstract_type,
    as_numbers,
    flatten_arrays,
    is_model,
    named_after,
    require_callable,
)
from ofx.transforms.tangents import from_user, to_user


def _push_forward(
    function: FlatFunction, primals: Sequence[Array], tangents: Sequence[Tangent]
) -> tuple[list[Array], list[Tangent]]:
    with JVPTrace() as trace:
        results = trace.unpair(function(*map(trace.pair, primals, tangents)))
    if function.has_aux:
        function.aux = tree.tree_map(lambda x: x.primal if type(x) is JVPTracer and trace.owns(x) else x, function.aux)
    return results


def jvp(fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative in the direction of `tangents`; with `has_aux`, also `fun`'s second result.

    `primals` and `tangents` are tuples with an item for each argument, alike in structure, shapes and dtypes.

    >>> [float(x) for x in ofx.jvp(lambda x: x**3, (2.0,), (1.0,))]
    [8.0, 12.0]
    """
    require_callable(fun, "jvp")
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise ArgumentTypeError(
            "jvp takes its primals and its tangents as tuples or lists, with an item for each argument."
        )
    arrays, argument_tree = flatten_arrays(tuple(primals), "primals")
    directions = from_user(tuple(tangents), [x.type for x in arrays], argument_tree, "tangents")
    flat = FlatFunction(fun, argument_tree, has_aux)
    results, slopes = _push_forward(flat, arrays, directions)
    pair = flat.result_tree.unflatten(results), to_user(slopes, [x.type for x in results], flat.result_tree)
    return (*pair, flat.aux) if has_aux else pair


class _Side(NamedTuple):
    """The arguments or the results of a linear map. Only the leaves that are `present` appear in its program."""

    treedef: tree.PyTreeDef
    types: tuple[ArrayType, ...]
    present: Flags

    def pack(self, tangents: Sequence[Tangent]) -> Any:
        return to_user(merge(self.present, [None] * len(self.present), tangents), self.types, self.treedef)

    def unpack(self, tangents: Any, role: str) -> list[Tangent]:
        leaves = from_user(tangents, self.types, self.treedef, role)
        return [leaf for leaf, present in zip(leaves, self.present) if present]


class _LinearMap(NamedTuple):
    """A program that takes residuals, and is linear in its other inputs."""

    program: Program
    arguments: _Side
    results: _Side

    def forward(self, residuals: Sequence[Array], *tangents: Any) -> Any:
        leaves = self.arguments.unpack(tangents, "tangents")
        inputs = map(instantiate, leaves, self.program.input_types[len(residuals) :])
        return self.results.pack(self.program(*residuals, *inputs))

    def backward(self, residuals: Sequence[Array], *cotangents: Any) -> Any:
        if len(cotangents) != 1:
            raise ArgumentTypeError(
                f"A pullback takes one argument, shaped like the function's result, not {len(cotangents)}."
            )
        operands: list[Array | Linear] = [*residuals, *map(Linear, self.program.input_types[len(residuals) :])]
        pulled = transpose_flat(self.program, operands, self.results.unpack(cotangents[0], "cotangents"))
        return self.arguments.pack(pulled[len(residuals) :])


def _linearize(fun: Callable[..., Any], primals: Any, has_aux: bool) -> tuple[Any, _LinearMap, list[Array], Any]:
    """The result, the derivative, the residuals that it takes, and the auxiliary result."""
    arrays, argument_tree = flatten_arrays(primals, "The differentiated argument ")
    flat = FlatFunction(fun, argument_tree, has_aux)
    inexact = tuple([dtypes.is_inexact(x.dtype) for x in arrays])
    results: list[Array] = []
    slopes: list[Tangent] = []

    def derivative(*tangents: Array) -> list[Array]:
        marked = mark_tangents(merge(inexact, [None] * len(arrays), tangents), arrays, of_results=False)
        results[:], slopes[:] = _push_forward(flat, arrays, marked)
        return [slope for slope in mark_tangents(slopes, results, of_results=True) if slope is not None]

    unknown = [Linear(x.type) for x, flag in zip(arrays, inexact) if flag]
    _, program, residuals = partial_eval_flat(derivative, unknown, defer=True)
    linear = _LinearMap(
        program,
        _Side(argument_tree, tuple([x.type for x in arrays]), inexact),
        _Side(flat.result_tree, tuple([x.type for x in results]), tuple([x is not None for x in slopes])),
    )
    return flat.result_tree.unflatten(results), linear, residuals, flat.aux


def _refuse_reduce_axes(reduce_axes: Sequence[Any]) -> None:
    if reduce_axes:
        raise NotImplementedError("reduce_axes must be empty, as in JAX. Apply lax.psum to the gradient.")


def linearize(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function that gives `jvp`'s tangent without running `fun` again.

    The function takes a tangent for each of `primals`, and holds the values that it needs. With `has_aux`, `fun`
    returns a pair, of which the second item comes third in the result.

    >>> value, slope = ofx.linearize(lambda x: x**2, 3.0)
    >>> float(value), float(slope(1.0)), float(slope(0.5))
    (9.0, 6.0, 3.0)
    """
    require_callable(fun, "linearize")
    result, linear, residuals, aux = _linearize(fun, primals, has_aux)
    pushforward = tree.Partial(partial(linear.forward), residuals)
    return (result, pushforward, aux) if has_aux else (result, pushforward)


def vjp(
    fun: Callable[..., Any], *primals: Any, has_aux: bool = False, reduce_axes: Sequence[Any] = ()
) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from a cotangent of that to a tuple of cotangents of `primals`.

    With `has_aux`, `fun` returns a pair, of which the second item is not differentiated and comes third in the result.

    >>> y, pullback = ofx.vjp(lambda a, b: a * b, 2.0, 3.0)
    >>> [float(x) for x in pullback(1.0)]
    [3.0, 2.0]
    """
    require_callable(fun, "vjp")
    _refuse_reduce_axes(reduce_axes)
    result, linear, residuals, aux = _linearize(fun, primals, has_aux)
    pullback = tree.Partial(partial(linear.backward), residuals)
    return (result, pullback, aux) if has_aux else (result, pullback)


def linear_transpose(fun: Callable[..., Any], *primals: Any, reduce_axes: Sequence[Any] = ()) -> Callable[..., Any]:
    """The transpose of a linear function. Only the shapes and dtypes of `primals` matter.

    The new function takes an array like the result of `fun`, and returns a tuple with one for each of `primals`.

    >>> ofx.linear_transpose(jnp.cumsum, jnp.zeros(3))(jnp.ones(3))
    (Array([3., 2., 1.], dtype=float32),)
    """
    require_callable(fun, "linear_transpose")
    _refuse_reduce_axes(reduce_axes)
    leaves, argument_tree = tree.flatten(primals)
    types = tuple(map(abstract_type, leaves))
    if not all(dtypes.is_inexact(type.dtype) for type in types):
        raise DTypeError(f"linear_transpose needs float or complex arguments, but got {', '.join(map(str, types))}.")
    flat = FlatFunction(fun, argument_tree)
    _, program, residuals = partial_eval_flat(flat, list(map(Linear, types)), defer=True)
    results = _Side(flat.result_tree, program.output_types, (True,) * len(program.outputs))
    linear = _LinearMap(program, _Side(argument_tree, types, (True,) * len(types)), results)
    return tree.Partial(partial(linear.backward), residuals)


def choose_arguments(
    fun: Callable[..., Any], argnums: int | Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`fun` as a function of the arguments at `argnums` alone, and those arguments."""
    numbers = as_numbers(argnums)
    if any(not -len(args) <= number < len(args) for number in numbers):
        raise ArgumentTypeError(
            f"Differentiating with respect to argnums={argnums} needs more than {len(args)} arguments."
        )
    if len({number % len(args) for number in numbers}) != len(numbers):
        raise ArgumentValueError(f"argnums={argnums} names an argument twice.")

    def of_chosen(*chosen: Any) -> Any:
        full = list(args)
        for number, value in zip(numbers, chosen):
            full[number] = value
        return fun(*full, **kwargs)

    return of_chosen, tuple(args[number] for number in numbers)


def require_kinds(values: Any, kinds: str, transform: str, role: str) -> None:
    for leaf in map(abstract_type, tree.leaves(values)):
        if dtypes.kind(leaf.dtype) not in kinds:
            if kinds == "c":
                raise DTypeError(f"{transform} with holomorphic=True requires complex {role}, but got {leaf}.")
            wanted = "real- or complex-valued" if "c" in kinds else "real-valued"
            hint = "holomorphic=True or vjp" if dtypes.is_inexact(leaf.dtype) else "floats (1.0, not 1)"
            raise DTypeError(f"{transform} requires {wanted} {role}, but got {leaf}. Use {hint}.")


def input_kinds(holomorphic: bool, allow_int: bool) -> str:
    return "c" if holomorphic else "biufck" if allow_int else "fc"


def _as_zeros_if_empty(gradient: Any, value: Any) -> Array:
    """A module's masks and counters get zeros of their own dtype, which an optimizer takes, in place of float0."""
    return instantiate(None, abstract_type(value)) if gradient.dtype == dtypes.float0 else gradient


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the new function returns `fun`'s own result and then the gradient.

    `argnums` is the position of the argument to differentiate, or a tuple of positions. With `has_aux`, `fun` returns
    (the scalar, anything), and the new function ((the scalar, that), the gradient).

    >>> ofx.value_and_grad(lambda w, x: (w * x).sum())(2.0, jnp.arange(3.0))
    (Array(6., dtype=float32), Array(3., dtype=float32, weak_type=True))
    """
    require_callable(fun, "grad")
    _refuse_reduce_axes(reduce_axes)

    @named_after(fun)
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        function, chosen = choose_arguments(fun, argnums, args, kwargs)
        parts, kinds = tree.leaves(chosen, is_model), input_kinds(holomorphic, allow_int)
        models = list(filter(is_model, parts))
        require_kinds([part for part in parts if not is_model(part)], kinds, "grad", "inputs")
        require_kinds(models, f"{kinds}biu", "grad", "inputs")
        value, linear, residuals, aux = _linearize(function, chosen, has_aux)
        if not isinstance(value, Array) or value.shape:
            found = value.type if isinstance(value, Array) else tree.structure(value)
            raise ShapeError(
                f"Gradient only defined for scalar-output functions, but the result is {found}. "
                "Sum it, pass has_aux=True to return more, or use jacrev or vjp."
            )
        require_kinds(value, "c" if holomorphic else "f", "grad", "outputs")
        gradients = linear.backward(residuals, constant(1, value.dtype, value.weak_type))
        if models and not allow_int:
            gradients = tree.tree_map(_as_zeros_if_empty, gradients, chosen)
        return (value, aux) if has_aux else value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return value_and_gradient


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Callable[..., Any]:
    """The gradient of a scalar function with respect to the arguments at `argnums`, which may be pytrees.

    With `has_aux`, `fun` returns (the scalar, anything), and the new function (the gradient, that). A complex result
    needs `holomorphic`, and an integer argument `allow_int`, which gives it a gradient of dtype `float0`.

    >>> float(ofx.grad(lambda x: x**2 if x > 0 else -x)(3.0))
    6.0
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes)

    @named_after(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
