"""`ofx.deterministic`: scatters in a fixed order."""

import dataclasses

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import compiler
from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.runtime import executable
from ofx.core.tracing.array import type_of
from ofx.core.tracing.staging import stage_closed

RANDOM = np.random.default_rng(0)
X, UPDATES = (RANDOM.uniform(0.5, 2, shape).astype(np.float32) for shape in ((2, 5, 3), (2, 7, 3)))
INDEX = RANDOM.integers(-6, 7, (2, 7), np.int32) // np.int32([[1], [4]])
SCATTERS = {
    "add": lambda x, i, u: x.at[i].add(u),
    "set": lambda x, i, u: x.at[i].set(u),
    "two indices": lambda x, i, u: x.at[i, i % 2].multiply(u[:, 0]),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_ordered_scatters_give_what_numpy_does(name):
    arguments = X, INDEX, UPDATES
    program = stage_closed(lambda *a: [ofx.vmap(SCATTERS[name])(*a)], list(map(type_of, arguments)))
    plans = [
        compiler.lower(program, dataclasses.replace(compiled_module.target(), orders_scatters=on))
        for on in (False, True)
    ]
    assert len(plans[1].steps) > len(plans[0].steps)
    (got,) = executable.load(compiled_module.assemble(plans[1]), program.output_types)(*arguments)
    np.testing.assert_allclose(got, program.interpret(*arguments)[0], rtol=1e-6)


def test_sums_that_depend_on_their_order_repeat_and_match_a_fixed_tree():
    count = 2**9 if "Emulated" in ofx.devices()[0].device_kind or ofx.default_backend() == "cpu" else 2**16
    values = (RANDOM.normal(size=count) * 10 ** RANDOM.uniform(-3, 3, count)).astype(np.float32)
    index = jnp.arange(count) % 2

    def total(values):
        return jnp.zeros(2).at[index].add(values)

    jitted = ofx.jit(total)
    jitted(values), total(values)
    with ofx.deterministic():
        results = {np.asarray(run(values)).tobytes() for run in [jitted, total] * 5}
    assert len(results) == 1
    if ofx.default_backend() == "gpu":
        pairs = values.reshape(-1, 2)
        while len(pairs) > 1:
            pairs = pairs[::2] + pairs[1::2]
        assert results == {pairs.tobytes()}
