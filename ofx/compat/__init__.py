"""Running code that was written for JAX, and the libraries built on it, without changing an import."""

import sys

from ofx.compat import importer, members, widths
from ofx.core.runtime.config import config

__all__ = ["install"]


def install() -> None:
    """Makes `import jax` give ofx for the rest of the process, whether or not JAX is installed.

    Libraries rely on three of JAX's habits, which this restores: 64-bit dtypes that are asked for by name become
    32-bit unless x64 is on, NumPy integers that do not fit those bits wrap, and a Python index out of range is clamped.
    Call it before anything imports JAX.
    """
    if importer.finder in sys.meta_path:
        return
    if "jax" in sys.modules:
        raise RuntimeError(
            "JAX is already imported, so ofx cannot take its place. Call ofx.compat.install() first "
            "(in a notebook, after restarting the kernel), or run `python -m ofx.compat script.py`."
        )
    config.update("clamp_python_indices", True)
    config.update("wrap_wide_integers", True)
    members.attach()
    widths.narrow_methods()
    sys.meta_path.insert(0, importer.finder)
