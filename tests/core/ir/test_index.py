"""Index arithmetic agrees with Python's integers, and simplifies as far as fusion needs."""

import itertools
import random

import pytest

from ofx.core.ir.index import Axis, Digit, flatten, unflatten

AXES = [Axis("a", 12), Axis("b", 5), Axis("c", 4)]


def value_of(node, point):
    if isinstance(node, Axis):
        return point[node]
    if isinstance(node, Digit):
        number = value_of(node.number, point)
        assert number >= 0
        return number // node.divisor % node.modulus if node.modulus else number // node.divisor
    return node.offset + sum(weight * value_of(atom, point) for atom, weight in node.terms)


def random_formula(rng, depth):
    if depth == 0:
        axis = rng.choice(AXES)
        return lambda point: point[axis]
    f, g, n = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth)), rng.choice([2, 3, 4, 6, 8, 20])
    return rng.choice(
        [
            lambda p: f(p) * n + g(p),
            lambda p: n - f(p),
            lambda p: f(p) - g(p) - 1,
            lambda p: f(p) // n,
            lambda p: f(p) % n,
            lambda p: f(p) // n % 2 * n + f(p) % n,
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_simplified_indices_keep_their_values_and_bounds(seed):
    rng = random.Random(seed)
    points = [dict(zip(AXES, at)) for at in itertools.product(*(range(axis.extent) for axis in AXES))]
    for _ in range(150):
        formula = random_formula(rng, rng.randrange(1, 6))
        index = formula({axis: axis.as_index() for axis in AXES})
        for point in rng.sample(points, 30):
            assert index.low <= value_of(index, point) == formula(point) <= index.high


@pytest.mark.parametrize("shape", [(6, 4, 10), (1, 240), (2, 1, 3, 5, 8), (240,)])
def test_a_reshape_and_its_inverse_cancel(shape):
    position = Axis("p", 240).as_index()
    assert flatten(unflatten(position, shape), shape) is position
    assert flatten(unflatten(position // 2, (4, 30)), (4, 30)) is position // 2


def test_a_reshape_of_split_axes_needs_no_division():
    a, b, c = at = [axis.as_index() for axis in AXES]
    assert unflatten(flatten(at, (12, 5, 4)), (60, 4)) == (a * 5 + b, c)


def test_rows_that_are_read_again_one_longer_need_no_division():
    row, column = Axis("row", 37).as_index(), Axis("column", 37).as_index()
    assert unflatten(73 * row + column + 37, (37, 74)) == (row, column - row + 37)
