"""Large triangles are taken by halves in derivatives: the same numbers, for less arithmetic."""

import math

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.compiler.passes.simplify import simplify
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.staging import stage_closed
from ofx.lax.linalg import matrices


def solve(**flags):
    return lambda a: lax.linalg.triangular_solve(a, a, left_side=True, **flags)


FUNCTIONS = {
    "cholesky": jnp.linalg.cholesky,
    "cholesky_of_one_triangle": lambda a: lax.linalg.cholesky(a, symmetrize_input=False),
    "lower_solve": solve(lower=True),
    "transposed_solve": solve(lower=True, transpose_a=True, unit_diagonal=True),
    "log_determinant": lambda a: jnp.linalg.slogdet(a[..., ::-1, :]).logabsdet,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_halves_give_the_derivatives_of_the_whole(name, monkeypatch):
    root, direction = np.random.default_rng(0).normal(size=(2, 2, 70, 70, 2)) @ [1, 1j]

    def derivatives():
        a = jnp.asarray(root @ root.conj().mT / 700 + np.eye(70))
        slope = ofx.jvp(FUNCTIONS[name], (a,), (jnp.asarray(direction),))[1]
        return slope, ofx.vjp(FUNCTIONS[name], a)[1](slope)[0]

    with ofx.enable_x64():
        whole = derivatives()
        monkeypatch.setattr(matrices, "WHOLE_ROWS", 32)
        for got, want in zip(derivatives(), whole):
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-12 * abs(want).max())


# Multiply-adds in products and solves, as a multiple of n**3. Without structure they are 2, 2, 2 and 1.
@pytest.mark.parametrize(
    ("name", "most"),
    [("cholesky", 0.5), ("cholesky_of_one_triangle", 0.9), ("lower_solve", 1.65), ("log_determinant", 0.75)],
)
def test_gradients_skip_the_zeros_of_triangles(name, most):
    gradient = ofx.grad(lambda a: FUNCTIONS[name](a).sum())
    work = 0
    for equation in simplify(stage_closed(lambda a: [gradient(a)], [ArrayType((6000, 6000), np.dtype("f"))])).equations:
        if equation.primitive.name == "trsm":
            work += equation.inputs[0].type.size * equation.inputs[1].type.shape[-1] / 2
        elif equation.primitive.name == "dot_general":
            work += math.sqrt(math.prod(x.type.size for x in (*equation.inputs, *equation.outputs)))
    assert most / 2 < work / 6000**3 <= most
