import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.compiler.passes import concatenations
from ofx.compiler.passes.simplify import simplify
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.staging import stage_closed

WIDTHS = 3, 1, 0, 17, 5, 8
USES = {
    "norms": lambda xp, flat, v, w: [(flat * flat).sum(1), xp.abs(flat).max(), (flat - w).sum(0)],
    "products": lambda xp, flat, v, w: [v @ flat, flat @ w, flat.max(0) @ w, xp.einsum("ij,i->j", flat + 1, v)],
    "a step and its slices": lambda xp, flat, v, w: [
        (flat * w - flat.max())[1:, low:high] for low, high in ((0, 3), (2, 25), (4, 4), (21, 34))
    ],
}


def program_and_arguments(name, dtype):
    rng = np.random.default_rng(0)
    shapes = [(4,), (sum(WIDTHS),), *[(4, width) for width in WIDTHS]]

    def function(xp, v, w, *pieces):
        return USES[name](xp, xp.concatenate(pieces, 1), v, w)

    return function, [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", ["int32", "float16"])
@pytest.mark.parametrize("name", USES)
def test_a_concatenation_that_is_only_reduced_or_sliced_is_never_made(name, dtype, monkeypatch):
    monkeypatch.setattr(concatenations, "_MANY_ELEMENTS", 0)
    function, arguments = program_and_arguments(name, dtype)
    program = simplify(stage_closed(lambda *xs: function(jnp, *xs), [ArrayType(x.shape, x.dtype) for x in arguments]))
    split = concatenations.split_concatenations(program)
    joined = [each.outputs[0].type.shape for each in split.equations if each.primitive.name == "concatenate"]
    assert (4, sum(WIDTHS)) not in joined
    for got, want in zip(ofx.jit(split)(*arguments), function(np, *arguments), strict=True):
        np.testing.assert_array_equal(got, want)


def test_one_that_is_needed_whole_is_left_alone(monkeypatch):
    monkeypatch.setattr(concatenations, "_MANY_ELEMENTS", 0)

    def function(*pieces):
        flat = jnp.concatenate(pieces)
        return [flat / flat.sum()]

    program = simplify(stage_closed(function, [ArrayType((width,), np.dtype("float32")) for width in WIDTHS]))
    assert concatenations.split_concatenations(program) is program
