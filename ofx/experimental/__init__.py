"""What JAX keeps under this name."""

from ofx.callbacks import io_callback
from ofx.experimental import checkify, ode

__all__ = ["checkify", "io_callback", "ode"]
