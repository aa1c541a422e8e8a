"""Linear algebra on the matrices in the last two axes. A matrix that has no result gives NaN or infinity."""

from ofx.lax.out_sharding import with_out_sharding
from ofx.numpy.linalg.decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from ofx.numpy.linalg.determinants import det, slogdet
from ofx.numpy.linalg.norms import cond, matrix_norm, matrix_rank, norm, vector_norm
from ofx.numpy.linalg.products import cross, diagonal, matrix_power, multi_dot, outer, trace
from ofx.numpy.linalg.systems import inv, lstsq, pinv, solve, tensorinv, tensorsolve
from ofx.numpy.products import matmul, tensordot, vecdot
from ofx.numpy.shapes import matrix_transpose

__all__ = [
    "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace", "vecdot", "vector_norm",
]  # fmt: skip

# Only the public names take the keyword, so that calls within the package do not pay for it.
tensordot = with_out_sharding(tensordot, __name__)
