import inspect

import numpy as np
import pytest

import ofx.numpy as jnp
from ofx.core.tracing.array_methods import ArrayMethods, At
from ofx.numpy.subscripts import Indexer

# NumPy's own methods differ from these functions, and `dot` has no `out_sharding`.
OWN_SIGNATURES = {"astype", "compress", "dot", "reshape", "transpose"}
SHARED = [
    name
    for name, member in vars(ArrayMethods).items()
    if inspect.isfunction(member) and name in jnp.__all__ and name not in OWN_SIGNATURES
]


@pytest.mark.parametrize("name", SHARED)
def test_a_method_takes_what_its_function_takes(name):
    def after_the_array(function):
        return [(p.name, p.kind, p.default) for p in list(inspect.signature(function).parameters.values())[1:]]

    assert after_the_array(getattr(ArrayMethods, name)) == after_the_array(getattr(jnp, name))


def test_at_declares_every_method_that_it_has():
    def public(cls):
        return {name for name, member in vars(cls).items() if inspect.isfunction(member) and name[0] != "_"}

    assert public(At) == public(Indexer)


def test_the_bytes_of_an_array_are_numpys():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert jnp.asarray(x).tobytes("F") == x.tobytes("F")
    np.testing.assert_array_equal(jnp.asarray(x).byteswap(), x.byteswap())
