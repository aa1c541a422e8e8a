"""The compile cache on disk.

An entry is a file named by the hash of its key, holding a checksum and a pickle. It is executable code, so
the folder must belong to the user and be closed to others. A cache that cannot be used only costs time.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from ofx.core.version import __version__

T = TypeVar("T")

MAX_BYTES = 2**30
_CHECKSUM_BYTES = 32
_SUFFIX = ".ofx"
# Listing the folder is slow, so about one small write in this many checks its size.
_WRITES_PER_TRIM = 32


def cached(key: str, build: Callable[[], T]) -> T:
    """What `build` returned for this key in any process of this version of ofx, or else `build()`."""
    folder = _private_folder()
    if folder is None:
        return build()
    digest = hashlib.sha256(f"{_code_version()}\n{key}".encode()).digest()
    entry = folder / (digest.hex() + _SUFFIX)
    # An intact entry may still fail to load, if it names something that this installation lacks.
    with contextlib.suppress(Exception):
        content = entry.read_bytes()
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] == hashlib.sha256(digest + payload).digest():
            with contextlib.suppress(OSError):
                os.utime(entry)
            return pickle.loads(payload)
    value = build()
    # What holds a Python callback, or is nested very deeply, refuses to be pickled.
    with contextlib.suppress(Exception):
        payload = pickle.dumps(value)
        _write_atomically(entry, hashlib.sha256(digest + payload).digest() + payload)
        if digest[0] % _WRITES_PER_TRIM == 0 or len(payload) > MAX_BYTES // _WRITES_PER_TRIM**2:
            trim(folder, MAX_BYTES)
    return value


def trim(folder: Path, max_bytes: int) -> None:
    """Removes the least recently used entries until the rest fit."""
    entries = []
    for entry in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
            entries.append((entry.stat(), entry))
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        max_bytes -= status.st_size
        if max_bytes < 0:
            entry.unlink(missing_ok=True)


def _private_folder() -> Path | None:
    try:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ofx")
        folder = Path(os.environ.get("OFX_CACHE_DIR") or default)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


def _write_atomically(entry: Path, content: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(_SUFFIX, "partial-", entry.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, entry)
    finally:
        Path(temporary).unlink(missing_ok=True)


@cache
def _code_version() -> str:
    """Changes with any edit to the code that generates kernels, so that a checkout never runs stale ones."""
    package = Path(__file__).parents[1]
    files = [
        file for part in ("core", "lax", "kernel", "compiler", "backends") for file in (package / part).rglob("*.*")
    ]
    stamps = sorted((file.name, file.stat().st_mtime_ns) for file in files if file.suffix != ".pyc")
    versions = f"{__version__} {sys.implementation.cache_tag} {np.__version__}"
    return f"{versions} {hashlib.sha256(repr(stamps).encode()).hexdigest()}"
