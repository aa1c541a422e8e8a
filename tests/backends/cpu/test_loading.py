"""Loading generated code."""

import subprocess
import sys

import pytest

# Leaves the system only single pages to give out, each 3 GiB from the next, as a long-lived process may.
SCATTERED = """
import ctypes, mmap
from ofx.backends.cpu.codegen import llvm

code = llvm.compile_module("define float @scale(float %x) #0 { %y = fmul float %x, 2.5  ret float %y }")
libraries = [llvm.Library([code], ["scale"])]
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t

def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_size_t(0))

floor = reserve(2**37)
for power in range(30, 11, -1):
    while reserve(2**power) > floor:
        pass
for hole in range(1, 40):
    libc.munmap(ctypes.c_size_t(floor + hole * 3 * 2**30), mmap.PAGESIZE)
libraries += [llvm.Library([code], ["scale"]) for _ in range(30)]
for library in libraries:
    assert ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(library.addresses["scale"])(2) == 5
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_code_reaches_its_constants_when_free_memory_is_scattered():
    result = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True)
    assert result.returncode == 0, result.stderr
