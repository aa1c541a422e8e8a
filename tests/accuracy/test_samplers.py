"""Samplers in narrow dtypes, far tails and extreme parameters, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

import ofx.numpy as jnp
from ofx import random

KEY, COUNT = random.key(0), 100_000
SHAPE = (COUNT,)


def assert_follows(samples, distribution):
    """Counts beyond several quantiles, out to one in 5,000, allowing for the rounding of each sample."""
    eps, samples = float(jnp.finfo(samples.dtype).eps), np.asarray(samples, float)
    for share in (0.0002, 0.002, 0.1, 0.5, 0.9, 0.998, 0.9998):
        edge, noise = distribution.ppf(share), 4 * np.sqrt(share * (1 - share) / COUNT)
        assert np.mean(samples < edge - eps * abs(edge)) < share + noise
        assert np.mean(samples <= edge + eps * abs(edge)) > share - noise


NARROW = {
    "normal": ((), stats.norm()),
    "exponential": ((), stats.expon()),
    "gumbel": ((), stats.gumbel_r()),
    "laplace": ((), stats.laplace()),
    "gamma": ((300.0,), stats.gamma(300)),
    "truncated_normal": ((1.5, 8), stats.truncnorm(1.5, 8)),
}


@pytest.mark.parametrize("name", NARROW)
def test_bfloat16_samples_have_their_tails(name):
    parameters, distribution = NARROW[name]
    assert_follows(getattr(random, name)(KEY, *parameters, SHAPE, jnp.bfloat16), distribution)


def test_narrow_samples_are_drawn_from_the_same_digits_as_narrow_fractions():
    for dtype in (jnp.bfloat16, jnp.float16):
        np.testing.assert_array_equal(
            random.bernoulli(KEY, jnp.asarray(0.375, dtype), (999,)), random.uniform(KEY, (999,), dtype) < 0.375
        )


@pytest.mark.parametrize("bounds", [(4, 1e6), (6, np.inf), (-np.inf, -30), (10, 10.1), (-2, 2), (-3.1, -3)])
def test_truncated_normal_anywhere(bounds):
    assert_follows(random.truncated_normal(KEY, *map(jnp.float32, bounds), SHAPE), stats.truncnorm(*bounds))


def test_extreme_shapes():
    assert_follows(random.gamma(KEY, 1e9, SHAPE), stats.gamma(1e9))
    assert not np.isnan(random.f(KEY, 0.02, 0.02, SHAPE)).any()
    assert np.isinf(random.t(KEY, 0.1, SHAPE)).mean() < 3 * stats.t.sf(3e38, 0.1) + 1e-4


def test_small_chances_and_many_classes():
    assert 50 < random.bernoulli(KEY, jnp.bfloat16(0.001), SHAPE).sum() < 150
    for logits in (jnp.zeros(1000, jnp.bfloat16), jnp.full(1000, -1e9)):
        assert abs(random.categorical(KEY, logits, shape=(2000,)).mean() - 500) < 30
    assert len(np.unique(random.choice(KEY, 1000, (20_000,), p=jnp.full(1000, 0.001, jnp.bfloat16)))) == 1000


def test_uniform_stays_below_its_upper_bound_and_spans_any_range():
    assert random.uniform(KEY, SHAPE, minval=1e6, maxval=1e6 + 1).max() < 1e6 + 1
    assert_follows(random.uniform(KEY, SHAPE, minval=-3e38, maxval=3e38), stats.uniform(-3e38, 6e38))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_randint_is_even_over_a_long_span(dtype):
    span = 3 << np.iinfo(dtype).bits - 3
    drawn = np.asarray(random.randint(KEY, SHAPE, 0, span, dtype))
    for classes in (drawn // (span // 3), drawn % 3):
        assert stats.chisquare(np.bincount(classes, minlength=3)).pvalue > 1e-3


def test_multivariate_normal_takes_a_singular_covariance():
    column = np.arange(1, 6, dtype=np.float32)[:, None]
    samples = random.multivariate_normal(KEY, jnp.zeros(5), column * column.T, (1000,), method="eigh")
    np.testing.assert_allclose(samples, samples[:, :1] * column.T, atol=0.02)
