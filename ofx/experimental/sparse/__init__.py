"""Sparse arrays, as pytrees that pass through `jit`, `grad` and `vmap`.

>>> matrix = ofx.experimental.sparse.BCOO.fromdense(jnp.array([[0.0, 2.0], [3.0, 0.0]]))
>>> matrix.nse, (matrix @ jnp.array([1.0, 10.0])).tolist()
(2, [20.0, 3.0])
"""

from ofx.experimental.sparse.arrays import BCOO, BCSR, JAXSparse, bcoo_dot_general, bcsr_dot_general
from ofx.experimental.sparse.functions import empty, eye, grad, sparsify, todense, value_and_grad

__all__ = [
    "BCOO", "BCSR", "JAXSparse", "bcoo_dot_general", "bcsr_dot_general", "empty", "eye", "grad", "sparsify", "todense",
    "value_and_grad",
]  # fmt: skip
