"""Matrix products for a card without the vendor's BLAS: one tiled kernel for each dtype, at any size."""

import re

from ofx.backends.gpu.codegen.entry import Entry, KernelLaunch, named, read_header
from ofx.backends.gpu.codegen.syntax import type_name
from ofx.compiler.planning.plan import Matrices, Product
from ofx.core.ir import dtypes
from ofx.kernel.sizes import ceil_div

_TILE = 64
_THREADS = 256


def render_product(product: Product) -> Entry:
    operand, result = type_name(product.dtype), type_name(product.result_dtype)
    words = {
        "OPERAND": operand,
        "RESULT": result,
        "SUM": type_name(dtypes.accumulator(product.dtype)),
        "WIDEN": f"from_{operand}" * (product.dtype in dtypes.NARROW_FLOATS),
        "NARROW": f"to_{result}" * (product.result_dtype in dtypes.NARROW_FLOATS),
    }
    name, source = named("product", re.sub("|".join(words), lambda word: words[word[0]], read_header("product.h")))
    left, right = product.left, product.right
    numbers = (product.m, product.n, product.k, *_walk(left, not left.transposed), *_walk(right, right.transposed))
    blocks = product.batch * ceil_div(product.m, _TILE) * ceil_div(product.n, _TILE)
    return Entry(KernelLaunch(name, blocks, _THREADS, 0, (product.result, left.buffer, right.buffer), numbers), source)


def _walk(matrices: Matrices, contiguous_in_k: bool) -> tuple[int, ...]:
    """The offset, and the strides along the batch, the kept axis and the contracted one."""
    strides = (matrices.leading, 1) if contiguous_in_k else (1, matrices.leading)
    return matrices.offset, matrices.batch_stride, *strides
