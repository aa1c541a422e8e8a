"""Products of 1 to 16 rows with weights that are too large for the caches, on the CPU.

    python benchmarks/thin_products.py [--rows 1,2,4,8,16] [--dtypes float32,bfloat16] [--shapes 4096x4096,576x1536]

Each has two limits: the quickest pass over the same weights, by a plain reduction or by any of the products, and its
multiplications at the rate of OpenBLAS on large square matrices. Its share is the slower limit's time over its own.
The quickest of some rounds counts.
"""

import argparse
import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ofx
import ofx.numpy as jnp

WEIGHT_BYTES, SQUARE_SIDE = 2**28, 2048
# Whether the weights are stored as [columns, depth], and the product of rows `x` with them.
LAYOUTS: dict[str, tuple[bool, Callable[[Any, Any], Any]]] = {
    "x @ w.T": (True, lambda x, w: x @ w.T),
    "x @ w": (False, lambda x, w: x @ w),
    "w @ x.T": (True, lambda x, w: w @ x.T),
    "w.T @ x.T": (False, lambda x, w: w.T @ x.T),
}


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def on_each(function: Callable[..., Any]) -> Any:
    return ofx.jit(lambda weights, *args: [function(*args, w) for w in weights])


def blas_rate() -> float:
    """Multiplications a second, by NumPy's OpenBLAS on all cores."""
    square = np.ones((SQUARE_SIDE, SQUARE_SIDE), np.float32)
    return SQUARE_SIDE**3 / min(seconds(lambda: square @ square) for _ in range(8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in ("rows", "1,2,4,8,16"), ("dtypes", "float32,bfloat16"), ("shapes", "4096x4096,576x1536"):
        parser.add_argument(f"--{name}", default=default, type=lambda text: text.split(","))
    parser.add_argument("--layouts", default=len(LAYOUTS), type=int, help="how many of them")
    parser.add_argument("--rounds", default=10, type=int)
    options = parser.parse_args()
    rate = blas_rate()
    print(f"OpenBLAS reaches {2 * rate / 1e9:.0f} GFLOP/s on {len(os.sched_getaffinity(0))} cores. Shares, by rows:")
    print(f"{'':10}{'depth x columns':16}{'':10}{'read GB/s':>10}" + "".join(f"{rows:>7}" for rows in options.rows))
    reading = on_each(lambda w: ofx.lax.bitcast_convert_type(w, f"uint{8 * w.itemsize}").max(-1))
    for dtype, shape, layout in itertools.product(options.dtypes, options.shapes, list(LAYOUTS)[: options.layouts]):
        (depth, columns), (is_transposed, product) = map(int, shape.split("x")), LAYOUTS[layout]
        count = -(-WEIGHT_BYTES // (depth * columns * jnp.dtype(dtype).itemsize))
        stored = (columns, depth) if is_transposed else (depth, columns)
        weights = [jnp.asarray(np.full(stored, n % 7, jnp.dtype(dtype))) for n in range(count)]
        calls = [functools.partial(on_each(product), weights, jnp.ones((int(m), depth), dtype)) for m in options.rows]
        calls.append(functools.partial(reading, weights))
        *taken, read = np.min([list(map(seconds, calls)) for _ in range(1 + options.rounds)], 0)
        read = min(read, *taken)
        limits = [max(read, int(m) * count * depth * columns / rate) for m in options.rows]
        shares = "".join(f"{limit / own:7.0%}" for limit, own in zip(limits, taken))
        print(f"{dtype:10}{shape:16}{layout:10}{count * weights[0].nbytes / read / 1e9:10.1f}{shares}", flush=True)


if __name__ == "__main__":
    main()
