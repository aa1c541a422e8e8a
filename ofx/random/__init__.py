"""Random numbers as pure functions of a key. The same key gives the same bits as in JAX, on every device."""

from ofx.random.continuous import exponential, gumbel, normal, truncated_normal, uniform
from ofx.random.counts import binomial, multinomial, poisson
from ofx.random.discrete import bernoulli, categorical, choice, permutation, randint
from ofx.random.gammas import beta, chisquare, f, gamma, generalized_normal, loggamma, t
from ofx.random.keys import PRNGKey, bits, clone, fold_in, key, key_data, key_dtype, key_impl, split, wrap_key_data
from ofx.random.multivariate import ball, dirichlet, multivariate_normal, orthogonal
from ofx.random.transformed import (
    cauchy,
    double_sided_maxwell,
    geometric,
    laplace,
    logistic,
    lognormal,
    maxwell,
    pareto,
    rademacher,
    rayleigh,
    triangular,
    wald,
    weibull_min,
)

__all__ = [
    "PRNGKey", "ball", "bernoulli", "beta", "binomial", "bits", "categorical", "cauchy", "chisquare", "choice", "clone",
    "dirichlet", "double_sided_maxwell", "exponential", "f", "fold_in", "gamma", "generalized_normal", "geometric",
    "gumbel", "key", "key_data", "key_dtype", "key_impl", "laplace", "loggamma", "logistic", "lognormal", "maxwell",
    "multinomial", "multivariate_normal", "normal", "orthogonal", "pareto", "permutation", "poisson", "rademacher",
    "randint", "rayleigh", "split", "t", "triangular", "truncated_normal", "uniform", "wald", "weibull_min",
    "wrap_key_data",
]  # fmt: skip
