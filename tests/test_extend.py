import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx.extend import Batched, Primitive, batch_size, move_batch

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class RunningSum(Primitive):
    def infer(self, x, *, backwards):
        return x

    def evaluate(self, x, *, backwards):
        return x[..., ::-1].cumsum(-1)[..., ::-1] if backwards else x.cumsum(-1)

    def jvp(self, primals, tangents, **params):
        return self.bind(*primals, **params), self.bind(*tangents, **params)

    def transpose(self, cotangent, x, *, backwards):
        return [self.bind(cotangent, backwards=not backwards)]

    def batch(self, x, **params):
        return Batched(self.bind(move_batch(x, batch_size([x])), **params), 0)


@pytest.mark.parametrize("transform", [lambda f: f, ofx.jit])
def test_a_primitive_in_numpy_composes_with_transformations(transform):
    running_sum = RunningSum("running_sum")
    f = ofx.vmap(ofx.value_and_grad(lambda x: running_sum.bind(x, backwards=False).sum()))
    totals, slopes = transform(f)(X)
    np.testing.assert_array_equal(totals, X.cumsum(1).sum(1))
    np.testing.assert_array_equal(slopes, [[3, 2, 1]] * 2)


def test_primitives_of_one_name_do_not_share_compiled_code():
    for factor in (2, 3):
        rules = {"infer": lambda self, x: x, "compute": lambda self, x, factor=factor: x * factor}
        np.testing.assert_array_equal(ofx.jit(type("Scale", (Primitive,), rules)("scale").bind)(X), X * factor)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda self, x: x.sum(), "`infer` says"),
        (lambda self, x: x + jnp.asarray(X), "from outside"),
        (None, "needs a"),
    ],
)
def test_a_faulty_primitive_is_explained(compute, message):
    rules = {"infer": lambda self, x: x} | ({"compute": compute} if compute else {})
    with pytest.raises((ValueError, NotImplementedError), match=message):
        ofx.jit(type("Faulty", (Primitive,), rules)("faulty").bind)(X)


class Share(Primitive):
    def infer(self, x, total):
        return x

    def compute(self, x, total):
        return x / total


@pytest.mark.parametrize("switch", [ofx.debug_nans, ofx.debug_compiler])
def test_a_primitive_with_only_compute_works_under_the_debugging_switches(switch):
    share, x = Share("share"), jnp.asarray(X, jnp.bfloat16)

    def twice(x):
        return ofx.lax.fori_loop(0, 2, lambda _, x: share.bind(x, 2.0), x)

    with switch():
        for f in (twice, ofx.jit(twice)):
            np.testing.assert_array_equal(f(x), x / 4)


def test_a_nan_is_traced_to_a_primitive_with_only_compute():
    with ofx.debug_nans(), pytest.raises(FloatingPointError, match=r"share\(.*made a NaN"):
        ofx.jit(lambda x: Share("share").bind(x, 0.0) + 1)(X)
