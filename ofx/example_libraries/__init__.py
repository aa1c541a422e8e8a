"""JAX's two minimal libraries, on which NumPyro and many papers build. New code has `ofx.nn` and `ofx.optim`."""

from ofx.example_libraries import optimizers, stax

__all__ = ["optimizers", "stax"]
