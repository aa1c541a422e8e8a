"""What JAX keeps under this name."""

from ofx.callbacks import io_callback
from ofx.experimental import checkify, ode, sparse

__all__ = ["checkify", "io_callback", "ode", "sparse"]
