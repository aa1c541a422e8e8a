import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ofx.compiler.planning.plan import Matrices, Product
from ofx.core.ir.types import ArrayType
from tests.backends.cpu.harness import buffers, call_fenced, compiled

SIZES = [
    (1, 1, 1, 1), (3, 2, 3, 5), (1, 7, 16, 9), (1, 16, 256, 64), (5, 13, 33, 17), (1, 101, 530, 401), (1, 1, 300, 70),
    (2, 300, 1, 70), (1, 290, 32, 900), (3, 64, 64, 1), (1, 50, 24, 500), (2, 9, 4, 390), (1, 20, 43, 800),
    (1, 5, 1024, 300), (1, 509, 20, 403),
]  # fmt: skip


def operand(rng, batch, rows, columns, transposed, dtype):
    """Small integers, so that sums are exact, inside a larger array."""
    lines, length = (columns, rows) if transposed else (rows, columns)
    padded = rng.integers(-4, 5, (batch, lines + 1, length + 3)).astype(dtype)
    matrices = padded[:, 1:, 3:]
    layout = length + 6, padded[0].size, length + 3, transposed
    return padded, layout, matrices.swapaxes(1, 2) if transposed else matrices


@pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)
def test_library_products_of_every_layout(dtype):
    rng = np.random.default_rng(0)
    for (batch, m, n, k), flips in itertools.product(SIZES, itertools.product([False, True], repeat=2)):
        arguments, layouts, values = zip(
            operand(rng, batch, m, k, flips[0], dtype), operand(rng, batch, k, n, flips[1], dtype)
        )
        left, right = (Matrices(buffer, *layout) for buffer, layout in zip(buffers("argument", arguments), layouts))
        types = [ArrayType((batch, m, n), dtype)]
        step = Product(*buffers("result", types), left, right, batch, m, n, k, dtype, dtype, True, ())
        assert_array_equal(call_fenced(compiled([step], arguments, types), arguments)[0], values[0] @ values[1])
