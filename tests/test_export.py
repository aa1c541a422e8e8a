"""Symbolic sizes."""

import pytest

import ofx
from ofx import numpy as jnp
from ofx.export import symbolic_args_specs, symbolic_shape


def shape_of(function, spec, **options):
    return ofx.eval_shape(function, ofx.ShapeDtypeStruct(symbolic_shape(spec, **options), "float32")).shape


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: x.sum(0), "n, 3"),
        (lambda x: jnp.concatenate([x, x[1:]]), "2*b - 1, n, 3"),
        (lambda x: x.reshape(-1, 3), "b*n, 3"),
        (lambda x: x[::2, :4], "(b + 1) // 2, min(n, 4), 3"),
    ],
)
def test_results_have_the_sizes_that_follow(function, expected):
    wanted = symbolic_shape(expected)
    for size, other in zip(shape_of(function, "b, n, 3"), wanted, strict=True):
        points = [{"b": b, "n": n} for b, n in ((1, 1), (5, 2), (40, 9))]
        assert size == other if isinstance(other, int) else [*map(size.at, points)] == [*map(other.at, points)]


def test_a_constraint_can_make_a_size_plain():
    assert shape_of(lambda x: x[:4], "n", constraints=["n >= 4"]) == (4,)


def test_sizes_compare_by_their_values():
    (b,) = symbolic_shape("b")
    assert b + b == 2 * b != b + 1 and shape_of(lambda x: x, "b") == (b,)


def test_placeholders_take_the_sizes_of_the_arguments():
    x, y = symbolic_args_specs((jnp.ones((2, 3, 4)), jnp.ones(5, int)), ("b, _, ...", None))
    assert (str(x.shape), y) == ("(b, 3, 4)", ofx.ShapeDtypeStruct((5,), "int32"))


def test_what_needs_a_value_is_refused():
    with pytest.raises(ofx.errors.InconclusiveDimensionOperation, match="depends on"):
        shape_of(jnp.squeeze, "b, 3")
    with pytest.raises(ofx.errors.InconclusiveDimensionOperation, match="has no value"):
        jnp.zeros(symbolic_shape("b"))
    with pytest.raises(ValueError, match="is not a size"):
        symbolic_shape("print(1)")
