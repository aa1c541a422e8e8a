"""Products of 1 to 16 rows with weights of 16, 8 and 4 bits, as a share of the bandwidth of a copy, on a GPU.

    python benchmarks/narrow_weights.py [--rows 1,4,16] [--bits 16,8,4] [--shapes 8192x8192,16384x32768]

There are as many matrices as make 256 MiB as stored. Integer weights have a scale for each 128 terms.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any

import ofx
import ofx.numpy as jnp

WEIGHT_BYTES, GROUP, CALLS = 2**28, 128, 20
DTYPES = {16: jnp.bfloat16, 8: jnp.int8, 4: jnp.int4}


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    def burst() -> float:
        start = time.perf_counter()
        ofx.block_until_ready([function(*arguments) for _ in range(CALLS)][-1])
        return (time.perf_counter() - start) / CALLS

    return min(burst() for _ in range(4))


def widened(codes: ofx.Array, scales: ofx.Array, axis: int) -> ofx.Array:
    if codes.dtype == jnp.bfloat16:
        return codes
    groups = codes.astype(jnp.bfloat16).reshape(*codes.shape[:axis], -1, GROUP, *codes.shape[axis + 1 :])
    return (groups * jnp.expand_dims(scales, axis + 1)).reshape(codes.shape)


def shares(bits: int, depth: int, columns: int, axis: int, rows: list[int], bandwidth: float) -> list[float]:
    """`axis` is that of the depth in the stored weights."""
    shape, coarse = ((size, columns) if axis == 0 else (columns, size) for size in (depth, depth // GROUP))
    nbytes = depth * columns * bits // 8
    draw = ofx.jit(lambda key: (ofx.random.bits(key, shape, jnp.uint8) % 15 - 7.0).astype(DTYPES[bits]))
    layers = [
        (draw(ofx.random.key(n)), jnp.full(coarse, 0.01, jnp.bfloat16)) for n in range(-(-WEIGHT_BYTES // nbytes))
    ]
    multiply = ofx.jit(lambda x, layers: [jnp.tensordot(x, widened(*each, axis), (1, axis)) for each in layers])
    inputs = [ofx.random.normal(ofx.random.key(0), (m, depth), jnp.bfloat16) for m in rows]
    return [len(layers) * nbytes / seconds(multiply, x, layers) / bandwidth for x in inputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in ("rows", "1,4,16"), ("bits", "16,8,4"), ("shapes", "8192x8192,16384x32768"):
        parser.add_argument(f"--{name}", default=default, type=lambda text: text.split(","))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".* has been compiled")  # Once for each shape, on purpose.
    block = jnp.ones(WEIGHT_BYTES // 4, jnp.float32)
    bandwidth = 2 * block.nbytes / seconds(ofx.jit(jnp.negative), block)
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. Shares, for {', '.join(options.rows)} rows:")
    for bits, shape, axis in itertools.product(map(int, options.bits), options.shapes, (1, 0)):
        depth, columns = map(int, shape.split("x"))
        found = shares(bits, depth, columns, axis, list(map(int, options.rows)), bandwidth)
        print(
            f"{bits:2} bits {shape:12} {('x @ w', 'x @ w.T')[axis]:8}" + "".join(f"{x:6.0%}" for x in found), flush=True
        )


if __name__ == "__main__":
    main()
