"""What a type checker must know of a user's program. `make lint` runs mypy on it, where an unused ignore fails."""
# mypy: warn-unused-ignores

from typing import assert_type

import ofx
import ofx.numpy as jnp
from ofx import Array


def methods_and_operators_give_arrays(x: Array) -> None:
    assert_type(x.reshape(2, 2).sum(), Array)
    assert_type(x.astype("int32").T.mean(axis=0, keepdims=True), Array)
    assert_type(x.nonzero(), tuple[Array, ...])
    assert_type(-(1 + x * 2) @ x[:, None] ** 2, Array)
    assert_type((x < 0) | (x == 1), Array)
    assert_type(x.at[0].set(1).at[1:].add(x), Array)
    assert_type(x.block_until_ready().shape, tuple[int, ...])
    assert_type(next(iter(x)), Array)


def functions_give_arrays() -> None:
    assert_type(jnp.zeros(3), Array)
    assert_type(jnp.tanh(jnp.arange(3.0)), Array)
    assert_type(jnp.where(jnp.ones(3) > 0, 1, 0), Array)
    assert_type(jnp.maximum(jnp.ones(3), 0), Array)
    assert_type(jnp.zeros(3, jnp.float8_e4m3fn).astype(jnp.int4), Array)
    assert_type(ofx.random.normal(ofx.random.key(0), (3,)), Array)


def mistakes_are_refused(x: Array) -> None:
    x.reshpe(2, 2)  # type: ignore[attr-defined]
    ofx.jitt(abs)  # type: ignore[attr-defined]
    x.sum(axes=0)  # type: ignore[call-arg]
    x.at[0].sett(1)  # type: ignore[attr-defined]
    x[0] = 1  # type: ignore[index]
