"""Every array primitive: its derivatives against finite differences, its batching against a loop, and its kernels
against its NumPy implementation."""

import importlib
import pkgutil

import numpy as np
import pytest

import ofx
from ofx import lax
from ofx.core.ir import dtypes
from ofx.core.tracing.array import constant
from ofx.core.tracing.primitive import Primitive
from ofx.core.tracing.staging import stage
from ofx.lax.primitives import bits, elementwise
from ofx.lax.primitives.indexing import gather_p, scatter_p
from ofx.lax.primitives.order_statistics import order_statistics
from ofx.lax.primitives.parallel_scan import recurrence_p
from ofx.lax.primitives.ragged import ragged_outer_p
from ofx.lax.primitives.windows import sliding_windows
from ofx.lax.special import functions

rng = np.random.default_rng(0)


def real(*shape, low=-2.0, high=2.0):
    return rng.uniform(low, high, shape)


def positive(*shape):
    return real(*shape, low=0.3)


def unit(*shape):
    return real(*shape, low=-0.9, high=0.9)


def imaginary(*shape):
    return real(*shape) + 1j * real(*shape)


def whole(*shape, low=-9, high=9):
    return rng.integers(low, high, shape, np.int32)


def gather(axes, batch):
    return lambda *operands: gather_p.bind(*operands, axes=axes, batch=batch)


def scatter(combine, axes, batch):
    return lambda *operands: scatter_p.bind(*operands, axes=axes, batch=batch, combine=combine)


def dot(contracting, batch=((), ())):
    return lambda x, y: lax.dot_general(x, y, (contracting, batch), precision="highest")


def conv(*args, **options):
    return lambda x, w: lax.conv_general_dilated(x, w, *args, **options, precision="highest")


def each(names, *operands):
    """One case that applies several functions, so that they share a compilation."""
    return lambda *arrays: [getattr(lax, name)(*arrays) for name in names.split()], *operands


ANALYTIC = "neg abs exp exp2 expm1 sin cos sinh cosh tanh asinh atan logistic square reciprocal"
CASES = {
    "unary": each(f"{ANALYTIC} sign floor ceil round cbrt erf erfc lgamma digamma", real(2, 3)),
    "unary on positives": each("sqrt rsqrt log log1p", positive(5)),
    "unary on the unit interval": each("tan asin acos atanh erf_inv", unit(5)),
    "unary on complex": each(
        f"{ANALYTIC} sqrt rsqrt log log1p tan asin acos acosh atanh real imag conj", imaginary(2, 3)
    ),
    "others": (
        lambda x: [lax.acosh(x + 1), lax.round(x, 1), lax.polygamma(2, -x), functions.softplus_p.bind(x), x**-3, x**0],
        positive(4),
    ),
    "ragged": (
        lambda x, w, y, sizes: [
            lax.ragged_dot(x, w, sizes, precision="highest"),
            ragged_outer_p.bind(x, y, sizes, dtype=x.dtype, exact=True),
        ],
        real(7, 3),
        real(3, 3, 2),
        real(7, 2),
        np.array([4, 0, 2], np.int32),
    ),
    "hypot": (elementwise.hypot_p.bind, real(2, 3), real(2, 3)),
    "binary": each("add sub mul div rem max min atan2 complex eq ne lt le gt ge nextafter", real(2, 3), real(2, 3)),
    "binary with a 0-d operand": each("add sub mul div max complex", real(), real(3)),
    "binary on complex": each("add sub mul div pow eq ne", imaginary(3), imaginary(3)),
    "pow": (lambda x, y: [lax.pow(x, y), x**0.5, x**-0.5, functions.logaddexp(x, y)], positive(4), real(4)),
    "tangents": (
        lambda t, r: [elementwise.tanh_tangent_p.bind(t, r), elementwise.logistic_tangent_p.bind(t, r)],
        real(3),
        unit(3),
    ),
    "integers": each(
        "bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic div rem",
        whole(20),
        whole(20, low=-1),
    ),
    "bit counts": each("bitwise_not population_count clz sign", whole(9)),
    "reduce_precision": (lambda x: lax.reduce_precision(x, 8, 45), real(3)),
    "bitcast": (lambda x: bits.bitcast(x, np.uint32), whole(3)),
    "stop_gradient": (lambda x: elementwise.stop_gradient_p.bind(lax.floor(x)) * x, real(3)),
    "select": (
        lambda c, x, y: [lax.select(c > 0, x, y), elementwise.choose_p.bind(c > 0, y, x)],
        whole(4),
        real(4),
        real(),
    ),
    "convert": (lambda x: [x.astype(np.complex128), x.astype(np.int32)], real(3)),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (2, 3, 4), (0, 2)), real(2, 1)),
    "reshape": (lambda x: [lax.reshape(x, (4, 1, 6), (2, 0, 1)), lax.reshape(x, (2, 2, 3, 2))], real(2, 3, 4)),
    "slice": (lambda x: [lax.slice(x, (1, 0), (4, 5), (2, 3)), lax.rev(x, (1,))], real(4, 6)),
    "pad": (lambda x, v: lax.pad(x, v, [(1, -1, 2), (-1, 2, 0)]), real(3, 4), real()),
    "pad of nothing": (lambda x, v: lax.pad(x, v, [(1, 2, 1)]), real(0), real()),
    "concatenate": (lambda *xs: lax.concatenate(xs, 1), real(2, 1), real(2, 0), real(2, 3)),
    "split": (lambda x: lax.split(x, (2, 0, 1, 1), 1)[:3], real(2, 4)),
    "complex movement": (
        lambda x: lax.concatenate(lax.split(lax.pad(x, 1j, [(1, 0, 1)]), (2, 4))[::-1], 0),
        imaginary(3),
    ),
    "iota": (lambda x: x * lax.broadcasted_iota(x.dtype, x.shape, 1), imaginary(2, 3)),
    "windows": (lambda x: sliding_windows(x, 1, (2, 3), (2, 1), (1, 2)), real(2, 5, 6, 2)),
    "long windows": (lambda x: sliding_windows(x, 0, (18,), (2,), (1,)), real(23, 2)),
    "dynamic_slice": (lambda x, i, j: lax.dynamic_slice(x, (i, 0, j), (2, 3, 1)), real(5, 3, 4), whole(), whole()),
    "dynamic_update_slice": (
        lambda x, u, i: lax.dynamic_update_slice(x, u, (1, 0, i)),
        real(4, 2, 5),
        real(2, 2, 3),
        whole(),
    ),
    "gather": (gather((0, 2), 0), real(7, 2, 8, 3), whole(3, 2, low=0, high=5), whole(3, 2, low=0, high=6)),
    "gather with batch": (gather((2,), 1), real(3, 2, 6), whole(3, 4, low=0, high=4)),
    "gather out of range": (gather((1,), 1), whole(3, 4), whole(3, 5)),
    **{
        f"scatter {combine}": (scatter(combine, (2,), 1), real(2, 2, 3), real(2, 6, 2), whole(2, 6, low=-1, high=4))
        for combine in ("add", "mul", "max", "min")
    },
    "scatter set": (scatter("set", (0, 1), 0), real(4, 3), real(4), np.int32([0, 3, 7, 1]), np.int32([2, 1, 0, 1])),
    "scatter at one place": (scatter("add", (1,), 0), real(2, 3), real(2), np.int32(1)),
    "complex scatter": (scatter("mul", (0,), 0), imaginary(3), imaginary(4), np.int32([0, 2, 0, 5])),
    "reductions": (
        lambda x: [f(x, (0, 2)) for f in (lax.reduce_sum, lax.reduce_prod, lax.reduce_max, lax.reduce_min)],
        real(3, 2, 3),
    ),
    "complex reductions": (lambda x: [lax.reduce_prod(x, (0,)), lax.cumprod(x), lax.cumsum(x)], imaginary(5)),
    "bit reductions": (lambda x: [f(x, (1,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)], whole(2, 3)),
    "cumulatives": (lambda x: [lax.cumsum(x, 1, True), lax.cumprod(x, 1), lax.cummax(x), lax.cummin(x, 1)], real(4, 7)),
    "associative scan": (lambda x: lax.cumlogsumexp(x, 1, True), np.linspace(-2, 3, 22).reshape(2, 11)),
    "recurrence": (
        lambda a, b: recurrence_p.bind(a, b, axis=0, reverse=False),
        *np.cos(np.arange(36.0)).reshape(2, 9, 2),
    ),
    "order statistics": (order_statistics, np.random.default_rng(0).permutation(8200) / 2, np.int32([7, 5000])),
    "top_k": (lambda x: lax.top_k(x, 2, axis=0), real(7, 3)),
    "sort": (lambda *a: lax.sort(a, 0, num_keys=2), whole(11, 2, low=0, high=3), real(11, 2), imaginary(11, 2)),
    "dot": (dot(((0, 3), (2, 1)), ((2,), (0,))), real(2, 3, 4, 5), real(4, 5, 2, 3)),
    "outer product": (dot(((), ())), real(2), real(3)),
    "complex dot": (dot(((1,), (0,))), imaginary(2, 3), imaginary(3, 4)),
    "conv": (conv((2, 1), [(1, 2), (-1, 1)], (1, 2), (2, 1)), real(2, 3, 6, 4), real(2, 3, 2, 3)),
    "grouped conv": (conv((2,), "SAME", feature_group_count=2), real(2, 4, 7), real(6, 2, 3)),
    "depthwise conv": (conv((1,), "VALID", feature_group_count=3), real(2, 3, 5), real(6, 1, 2)),
}
# Control flow holds programs, and the next three need a mesh or a named axis. The rest have their own tests.
TESTED_ELSEWHERE = {"collectives", "constraint", "axis_collectives", "callback", "fourier"}
TESTED_ELSEWHERE |= {"bessel", "incomplete", "logarithms", "normal"}  # In tests/scipy and tests/accuracy.
cases = pytest.mark.parametrize("name", CASES)


def load(name):
    function, *operands = CASES[name]
    return lambda *arrays: ofx.tree.leaves(function(*arrays)), [array(x) for x in operands]


def array(x):
    return constant(x, np.asarray(x).dtype)


def assert_close(got, want, tolerance):
    assert len(got) == len(want)
    for position, (one, other) in enumerate(zip(got, want)):
        one, other = np.asarray(one), np.asarray(other)
        np.testing.assert_allclose(one, other, tolerance, tolerance, err_msg=f"result {position}", strict=True)


def inexact_part(name):
    """The case as a function from its inexact operands to its inexact results."""
    function, operands = load(name)

    def part(*varied):
        rest = iter(varied)
        results = function(*[next(rest) if dtypes.is_inexact(x.dtype) else x for x in operands])
        return [y for y in results if dtypes.is_inexact(y.dtype)]

    return part, [x for x in operands if dtypes.is_inexact(x.dtype)]


def directions(arrays):
    draw = np.random.default_rng(1).normal
    return [array(draw(size=x.shape) + (1j * draw(size=x.shape) if x.dtype.kind == "c" else 0)) for x in arrays]


differentiable = pytest.mark.parametrize("name", [name for name in CASES if inexact_part(name)[1]])


def test_every_primitive_has_a_case():
    modules = [
        importlib.import_module(f"{package.__name__}.{module.name}")
        for package in (lax.primitives, lax.special)
        for module in pkgutil.iter_modules(package.__path__)
        if module.name not in TESTED_ELSEWHERE
    ]
    values = [value for module in modules for value in vars(module).values()]
    tested = set()
    for function, operands in map(load, CASES):
        tested |= {equation.primitive for equation in stage(function, [x.type for x in operands])[0].equations}
    assert {value for value in values if isinstance(value, Primitive)} - tested == set()


@differentiable
def test_tangents_match_finite_differences(name):
    function, operands = inexact_part(name)
    steps = directions(operands)
    above, below = (function(*[x + h * step for x, step in zip(operands, steps)]) for h in (1e-6, -1e-6))
    assert_close(ofx.jvp(function, operands, steps)[1], [(a - b) / 2e-6 for a, b in zip(above, below)], 1e-5)


@differentiable
def test_a_cotangent_with_a_mask_is_as_one_with_zeros(name):
    function, operands = inexact_part(name)
    results, pull_back = ofx.vjp(function, *operands)
    masks, weights = [np.arange(y.size).reshape(y.shape) % 3 > 0 for y in results], directions(results)

    def masked(ys):
        return [lax.select(mask, y, lax.full_like(y, 0)) for mask, y in zip(masks, ys)]

    got = ofx.vjp(lambda *xs: masked(function(*map(lax.neg, xs))), *map(lax.neg, operands))[1](weights)
    assert_close(list(map(lax.neg, got)), pull_back(masked(weights)), 1e-9)


@differentiable
def test_cotangents_are_the_transpose_of_tangents(name):
    function, operands = inexact_part(name)
    results, pullback = ofx.vjp(function, *operands)
    steps, weights = directions(operands), directions(results)

    def pairing(xs, ys):
        return sum(np.sum(np.asarray(x) * np.asarray(y)).real for x, y in zip(xs, ys, strict=True))

    np.testing.assert_allclose(
        pairing(pullback(weights), steps), pairing(weights, ofx.jvp(function, operands, steps)[1])
    )


@cases
def test_batching_matches_a_loop(name):
    function, operands = load(name)
    count = len(operands)
    for mapped in {(True,) * count, *[tuple(i == j for j in range(count)) for i in range(count)]}:
        examples = [
            [
                array(np.flip(x) + k if x.dtype.kind == "i" else np.flip(x) * (1 - k / 10)) if on else x
                for x, on in pairs
            ]
            for k in range(3)
            for pairs in [zip(map(np.asarray, operands), mapped)]
        ]
        examples = [[x if isinstance(x, ofx.Array) else array(x) for x in example] for example in examples]
        want = [np.stack(column) for column in zip(*[function(*example) for example in examples])]
        for place in (0, 1, 9):
            axes = [min(place, x.ndim) if on else None for x, on in zip(operands, mapped)]
            stacked = [xs[0] if axis is None else lax.stack(xs, axis) for xs, axis in zip(zip(*examples), axes)]
            assert_close(ofx.vmap(function, axes)(*stacked), want, 1e-12)


@cases
def test_compiled_code_matches_numpy(name):
    function, operands = load(name)
    program, captured = stage(function, [x.type for x in operands])
    want = program.interpret(*map(np.asarray, [*captured, *operands]))
    assert [(y.shape, y.dtype) for y in want] == [type[:2] for type in program.output_types]
    assert_close(ofx.jit(function)(*operands), want, 1e-11)


@pytest.mark.parametrize("dtype", dtypes.SIGNED + dtypes.UNSIGNED, ids=str)
def test_integer_edge_cases_compile_to_the_same_values(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 3, limits.bits - 1, limits.bits, limits.max - 1], dtype)
    x, y = map(array, np.meshgrid(*[np.concatenate([edges, ~edges])] * 2))

    def function(x, y):
        pairs = each("div rem shift_left shift_right_logical shift_right_arithmetic max mul")[0](x, y)
        return [*pairs, lax.clz(x), lax.population_count(x), lax.sign(x), x**3, x // y, x % y]

    want = stage(function, [x.type, y.type])[0].interpret(np.asarray(x), np.asarray(y))
    for got, expected in zip(ofx.jit(function)(x, y), want, strict=True):
        np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_special_values_compile_to_the_same_values(dtype):
    edges = np.array([0, 0.5, 1, 2.5, 3, 100, np.inf, np.nan], dtype)
    x, y = map(array, np.meshgrid(*[np.concatenate([edges, -edges])] * 2))

    def function(x, y):
        pairs = each("div rem pow max atan2 nextafter")[0](x, y)
        singles = each("sign round logistic rsqrt erf erfc erf_inv lgamma digamma")[0](x)
        return [*pairs, *singles, x**0.5, x**-0.5, functions.logaddexp(x, y), functions.softplus_p.bind(x), lax.sort(x)]

    want = stage(function, [x.type, y.type])[0].interpret(np.asarray(x), np.asarray(y))
    got = ofx.jit(function)(x, y)
    tolerance = 8 * float(ofx.numpy.finfo(dtype).eps)
    assert_close([np.asarray(y, float) for y in got], [y.astype(float) for y in want], tolerance)


def test_keys_move_like_any_other_element():
    words = np.arange(6, dtype=np.uint64) << 40

    def shuffle(x, index):
        moved = lax.concatenate([x[::-1], x[index]], 0).at[index].set(x[:2]).at[::3].set(x[5]).reshape(2, 4).T
        return lax.select(moved == x[5], x[0], moved)

    def on_keys(x, index):
        return bits.bitcast(shuffle(bits.bitcast(x, dtypes.key), index), np.uint64)

    index = np.int32([4, 1])
    for function in (on_keys, ofx.jit(on_keys)):
        np.testing.assert_array_equal(function(array(words), index), shuffle(array(words), index))


def test_gradient_of_a_repeated_set_goes_to_the_winner():
    def write(updates):
        return ofx.numpy.zeros(3).at[np.int32([1, 1, 0, 1])].set(updates).sum()

    for function in (ofx.value_and_grad(write), ofx.jit(ofx.value_and_grad(write))):
        total, gradient = function(np.float32([1, 2, 4, 8]))
        assert (total, gradient.tolist()) == (12, [0, 0, 1, 1])


def test_second_derivative_of_a_scattered_product_with_a_zero():
    hessian = ofx.hessian(lambda u: ofx.numpy.ones(1).at[np.zeros(3, int)].multiply(u)[0])(np.float32([0, 2, 3]))
    np.testing.assert_allclose(hessian, [[0, 3, 2], [3, 0, 0], [2, 0, 0]], atol=1e-6)


def test_where_shields_a_gradient_through_a_split():
    def loss(x):
        first, _ = ofx.numpy.split(lax.sqrt(x), 2)
        return ofx.numpy.where(x[:2] > 0, first, 0).sum()

    np.testing.assert_allclose(ofx.grad(loss)(np.float32([-1, 4, 1, 1])), [0, 0.25, 0, 0])
