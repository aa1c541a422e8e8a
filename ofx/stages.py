"""The stages of ahead-of-time compilation: `jit(f).lower(*args).compile()`."""

from ofx.transforms.jit.jitted import Jitted as Wrapped
from ofx.transforms.jit.stages import Compiled, Lowered

__all__ = ["Compiled", "Lowered", "Traced", "Wrapped"]

Traced = Lowered
