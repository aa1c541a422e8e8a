import os
import signal
import tempfile

# JAX is the reference, and stays on the CPU. The compile cache starts empty, so that the compiler is what is tested.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OFX_CPU_DEVICES", "8")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# On a busy machine, OpenBLAS's threads spend most of their time waiting for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
_cache = tempfile.TemporaryDirectory(prefix="ofx-tests-")
os.environ.setdefault("OFX_CACHE_DIR", _cache.name)
# Tolerances are set for float32, and a GPU's products have fewer bits unless they are asked for all.
if os.environ.get("OFX_BACKEND") in ("rocm", "cuda"):
    os.environ.setdefault("OFX_DEFAULT_MATMUL_PRECISION", "highest")
# A shell starts background jobs with Ctrl-C ignored, and the tests that interrupt endless loops would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
