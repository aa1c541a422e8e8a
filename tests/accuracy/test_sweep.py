"""Every function of `cases`, with two derivatives, eager and compiled, against mpmath.

`make test` tries a seeded sample of the functions and CI a larger one. `make test-accuracy` tries them all.
"""

import os
import random

import numpy as np
import pytest

import ofx
from tests.accuracy import sweep
from tests.accuracy.cases import CASES

EVERY = [(name, dtype) for name in CASES for dtype in ("float32", "float64")]
COUNT = int(os.environ.get("OFX_SWEEP_SIZE", 50 if os.environ.get("OFX_TEST_EVERYTHING") else 8))


@pytest.mark.filterwarnings("ignore:.*has been compiled")
@pytest.mark.parametrize(("name", "dtype"), random.Random(0).sample(EVERY, min(COUNT, len(EVERY))))
def test_values_and_derivatives_are_accurate_over_the_whole_range(name, dtype):
    rows = sweep.points(CASES[name], dtype)
    want = sweep.expected(CASES[name], rows)
    assert np.isfinite(want[:, 0, :, 0]).any(0).all()
    for transform in (lambda f: f, ofx.jit):
        assert sweep.faults(rows, sweep.computed(CASES[name], rows, transform), want) == []


def test_the_sweep_notices_an_overflow_and_a_cancellation():
    for name, naive in ("numpy.hypot", lambda x, y: (x * x + y * y) ** 0.5), ("numpy.expm1", lambda x: 2.718282**x - 1):
        case = CASES[name]._replace(function=naive)
        rows = sweep.points(case, "float32")
        assert sweep.faults(rows, sweep.computed(case, rows, lambda f: f), sweep.expected(case, rows))
