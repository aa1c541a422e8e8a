"""Learning rates as functions of the step, which counts from 0."""

from collections.abc import Callable
from typing import Any

from ofx import numpy as jnp

Schedule = Callable[[Any], Any]


def _require_steps(steps: int) -> None:
    if steps < 1:
        raise ValueError(f"A schedule needs at least one step, not {steps}.")


def _progress(steps: int) -> Schedule:
    _require_steps(steps)
    return lambda step: jnp.clip(step / steps, 0, 1)


def linear_decay(start: float, steps: int, end: float = 0.0) -> Schedule:
    """A line from `start` to `end` over `steps`, and `end` after that.

    >>> ofx.optim.linear_decay(1.0, 4)(jnp.arange(6)).tolist()
    [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    progress = _progress(steps)
    return lambda step: start + (end - start) * progress(step)


def cosine_decay(start: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `start` to `end` over `steps`, and `end` after that.

    >>> ofx.optim.cosine_decay(1.0, 3)(jnp.arange(4)).round(3).tolist()
    [1.0, 0.75, 0.25, 0.0]
    """
    progress = _progress(steps)
    return lambda step: end + (start - end) * (1 + jnp.cos(jnp.pi * progress(step))) / 2


def exponential_decay(start: float, steps: int, factor: float) -> Schedule:
    """From `start`, smoothly multiplied by `factor` every `steps`.

    >>> ofx.optim.exponential_decay(1.0, 2, 0.25)(jnp.arange(3)).round(3).tolist()
    [1.0, 0.5, 0.25]
    """
    _require_steps(steps)
    return lambda step: start * jnp.power(factor, step / steps)


def with_warmup(schedule: Schedule | float, steps: int) -> Schedule:
    """A line from 0 to where `schedule` starts, over `steps`, and then `schedule`. The two meet without a jump.

    >>> rate = ofx.optim.with_warmup(ofx.optim.linear_decay(1.0, 4), 2)
    >>> [float(rate(step)) for step in range(5)]
    [0.0, 0.5, 1.0, 0.75, 0.5]
    """
    after = schedule if callable(schedule) else lambda _: schedule
    if steps == 0:
        return after
    progress = _progress(steps)
    return lambda step: progress(step) * after(jnp.maximum(step - steps, 0))
