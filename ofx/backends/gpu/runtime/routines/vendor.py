"""A vendor's FFT, BLAS and LAPACK. AMD's functions mirror NVIDIA's, so only their names and enums differ."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ofx.backends.gpu.driver import DeviceError


class Library:
    """A shared library whose functions all start with `prefix` and return a status.

    Where a function also exists with `suffix`, that one is meant.
    """

    def __init__(self, path: str, prefix: str, suffix: str = "") -> None:
        self.suffix = suffix
        try:
            self._library, self.prefix = ctypes.CDLL(path), prefix
        except OSError as error:
            raise DeviceError(f"{path} does not load: {error}") from error

    def has(self, name: str) -> bool:
        return hasattr(self._library, self.prefix + name)

    def __call__(self, name: str, *arguments: Any) -> None:
        """A Python integer is passed as an `int`. Anything wider must be a ctypes value."""
        function = getattr(self._library, self.prefix + name + self.suffix * self.has(name + self.suffix))
        if status := function(*arguments):
            raise DeviceError(f"{self.prefix}{name} failed with status {status}.")

    def create(self, name: str = "Create") -> ctypes.c_void_p:
        """A new handle. Where that is an `int`, as for cuFFT, it fills the low half and is passed the same way."""
        handle = ctypes.c_void_p()
        self(name, ctypes.byref(handle))
        return handle


@dataclass(frozen=True)
class Libraries:
    """`load` takes "fft", "blas" or "solver". `enums` has the value of each argument that names a choice."""

    load: Callable[[str], Library]
    enums: Mapping[str, int]
    # Whether any Fourier transform may overwrite what it reads.
    spoils_operands: bool
    # For a library whose results do not repeat by default, the function and the mode that make them.
    repeatable: Mapping[str, tuple[str, int]] = field(default_factory=dict, kw_only=True)
    # Why "blas" and "solver" must not be called on a card of this architecture, if they must not.
    why_no_algebra: Callable[[str], str | None] = lambda architecture: None
