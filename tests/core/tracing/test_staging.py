import numpy as np

import ofx


def test_tracing_hides_no_method_of_an_array():
    x = ofx.numpy.arange(4.0)

    def variance(traced):
        assert [
            name for name in dir(ofx.Array) if callable(getattr(ofx.Array, name)) and name in type(traced).__slots__
        ] == []
        return traced.var()

    np.testing.assert_allclose(ofx.jit(variance)(x), 1.25)
