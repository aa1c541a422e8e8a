"""Matrix and tensor products."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axes
from ofx.lax.primitives.products import PrecisionLike, disorder
from ofx.numpy.arithmetic import conjugate
from ofx.numpy.creation import asarray
from ofx.numpy.datatypes import promote_types
from ofx.numpy.promotion import float_pair, no_out, operand, promote, promote_inexact
from ofx.numpy.shapes import moveaxis, ravel, stack


class Labelled(NamedTuple):
    """An array with a distinct label on each axis."""

    array: Array
    labels: tuple[Hashable, ...]

    def axes(self, labels: Sequence[Hashable]) -> tuple[int, ...]:
        return tuple(map(self.labels.index, labels))

    def without(self, labels: Sequence[Hashable]) -> tuple[Hashable, ...]:
        return tuple(label for label in self.labels if label not in labels)

    def squeezed_against(self, other: "Labelled") -> "Labelled":
        """Without the axes of size one that broadcast against `other`'s."""
        sizes = dict(zip(other.labels, other.array.shape))
        ones = [label for label, size in zip(self.labels, self.array.shape) if size == 1 and sizes.get(label, 1) != 1]
        return Labelled(lax.squeeze(self.array, self.axes(ones)), self.without(ones)) if ones else self

    def summed_to(self, kept: Sequence[Hashable]) -> "Labelled":
        summed = self.without(kept)
        return Labelled(basics.reduce_sum(self.array, self.axes(summed)), self.without(summed))

    def widened_to(self, dtype: Any) -> "Labelled":
        return Labelled(asarray(self.array, promote_types(self.array.dtype, dtype)), self.labels)


def contract(x: Labelled, y: Labelled, wanted: Sequence[Hashable], precision: PrecisionLike, dtype: Any) -> Labelled:
    """The product of two arrays, summed over all labels but `wanted`, and as near to that order as comes free."""
    x, y = x.squeezed_against(y), y.squeezed_against(x)
    for_x, for_y = (*wanted, *y.labels), (*wanted, *x.labels)
    if dtype is not None and (x.without(for_x) or y.without(for_y)):
        # An operand that is summed on its own would overflow in its narrower dtype.
        x, y = x.widened_to(dtype), y.widened_to(dtype)
    x, y = x.summed_to(for_x), y.summed_to(for_y)
    batch = tuple(label for label in wanted if label in x.labels and label in y.labels)
    summed, rows, columns = x.without(wanted), x.without(y.labels), y.without(x.labels)
    present = [label for label in wanted if label in x.labels or label in y.labels]
    straight, swapped = batch + rows + columns, batch + columns + rows
    if disorder(list(map(present.index, swapped))) < disorder(list(map(present.index, straight))):
        x, y, straight = y, x, swapped
    numbers = (x.axes(summed), y.axes(summed)), (x.axes(batch), y.axes(batch))
    return Labelled(lax.dot_general(x.array, y.array, numbers, precision, dtype), straight)


def matmul(a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None, preferred_element_type: Any = None) -> Array:
    """`a @ b`: the product of the matrices in the last two axes. The other axes broadcast.

    A vector is taken for a row on the left, and for a column on the right. `precision="highest"` keeps all of float32
    on a GPU that would round its operands. `preferred_element_type` is the dtype of the result.

    >>> jnp.matmul(jnp.array([[1, 2], [3, 4]]), jnp.array([1, 10]))
    Array([21, 43], dtype=int32)
    """
    x, y = float_pair(a, b) or promote(a, b)
    if not x.ndim or not y.ndim:
        raise ShapeError(f"matmul needs at least one axis in each operand, but got {x.type} and {y.type}.")
    left, right = x.ndim - 1, max(y.ndim - 2, 0)
    if x.shape[left] != y.shape[right]:
        raise ShapeError(f"matmul cannot contract {x.type} with {y.type}: {x.shape[left]} is not {y.shape[right]}.")
    if y.ndim <= 2 or x.ndim == 1:
        return lax.dot_general(x, y, (((left,), (right,)), ((), ())), precision, preferred_element_type)
    wanted = *range(-len(lax.broadcast_shapes(x.shape[:-2], y.shape[:-2])), 0), "row", "column"
    rows = Labelled(x, (*range(2 - x.ndim, 0), "row", "inner"))
    columns = Labelled(y, (*range(2 - y.ndim, 0), "inner", "column"))
    result = contract(rows, columns, wanted, precision, preferred_element_type)
    return basics.transpose(result.array, result.axes(wanted))


def tensordot(
    a: ArrayLike, b: ArrayLike, axes: Any = 2, *, precision: PrecisionLike = None, preferred_element_type: Any = None
) -> Array:
    """Sums products over pairs of axes: the last `axes` of `a` and the first of `b`, or two lists of them.

    The result has the other axes of `a`, and then those of `b`.

    >>> jnp.tensordot(jnp.ones((2, 3, 4)), jnp.ones((3, 5)), axes=([1], [0])).shape
    (2, 4, 5)
    """
    x, y = promote(a, b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    summed = canonical_axes(left, x.ndim), canonical_axes(right, y.ndim)
    return lax.dot_general(x, y, (summed, ((), ())), precision, preferred_element_type)


def dot(a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None, preferred_element_type: Any = None) -> Array:
    """Sums products over the last axis of `a` and the second last of `b`. A 0-d operand scales the other.

    `precision` and `preferred_element_type` are as in `matmul`.

    >>> jnp.dot(jnp.array([1, 2, 3]), jnp.array([4, 5, 6]))
    Array(32, dtype=int32)
    """
    x, y = promote(a, b)
    if not x.ndim or not y.ndim:
        return asarray(x, preferred_element_type) * asarray(y, preferred_element_type)
    return lax.dot_general(x, y, (((x.ndim - 1,), (max(y.ndim - 2, 0),)), ((), ())), precision, preferred_element_type)


def inner(a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None, preferred_element_type: Any = None) -> Array:
    """Sums products over the last axes."""
    axes = (-1, -1) if operand(a).ndim and operand(b).ndim else 0
    return tensordot(a, b, axes, precision=precision, preferred_element_type=preferred_element_type)


def vdot(a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None, preferred_element_type: Any = None) -> Array:
    """The inner product of the flattened arrays, with `a` conjugated."""
    return dot(conjugate(ravel(a)), ravel(b), precision=precision, preferred_element_type=preferred_element_type)


def vecdot(
    x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1, precision: Any = None, preferred_element_type: Any = None
) -> Array:
    """The inner products of the vectors along `axis`, with `x1` conjugated. The other axes broadcast."""
    rows, columns = conjugate(moveaxis(x1, axis, -1))[..., None, :], moveaxis(x2, axis, -1)[..., None]
    return matmul(rows, columns, precision=precision, preferred_element_type=preferred_element_type)[..., 0, 0]


def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The products of matrices with vectors. The leading axes broadcast."""
    return matmul(x1, operand(x2)[..., None])[..., 0]


def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The products of conjugated vectors with matrices. The leading axes broadcast."""
    return matmul(conjugate(x1)[..., None, :], x2)[..., 0, :]


def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Array:
    """The product of every element of `a` with every element of `b`.

    Both are flattened first.

    >>> jnp.outer(jnp.array([1, 2]), jnp.array([1, 10, 100]))
    Array([[  1,  10, 100],
           [  2,  20, 200]], dtype=int32)
    """
    no_out("outer", out)
    return ravel(a)[:, None] * ravel(b)


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: a copy of `b` scaled by each element of `a`."""
    x, y = promote(a, b)
    x, y = lax.broadcast_to_rank(x, y.ndim), lax.broadcast_to_rank(y, x.ndim)
    blocks = lax.expand_dims(x, range(1, 2 * x.ndim, 2)) * lax.expand_dims(y, range(0, 2 * x.ndim, 2))
    return lax.reshape(blocks, [m * n for m, n in zip(x.shape, y.shape)])


def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """The cross product of vectors of three elements. One of two has a zero third, and two such give a number."""
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = lax.unstack(operand(a), axisa), lax.unstack(operand(b), axisb)
    if not {len(u), len(v)} <= {2, 3}:
        raise ShapeError(f"cross takes vectors of two or three elements, not {len(u)} and {len(v)}.")
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = (*u, basics.zeros(u[0].type)), (*v, basics.zeros(v[0].type))
    return stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


def correlate(
    a: ArrayLike, v: ArrayLike, mode: str = "valid", *, precision: Any = None, preferred_element_type: Any = None
) -> Array:
    """The correlation of two vectors: `convolve` with `v` reversed and conjugated."""
    x, y = operand(a), conjugate(v)
    options = {"precision": precision, "preferred_element_type": preferred_element_type}
    if x.size < y.size:
        # Where "same" cannot centre the result, it leans the other way for the longer vector.
        return convolve(y, x[::-1], mode, **options)[::-1]
    return convolve(x, y[::-1], mode, **options)


def convolve(
    a: ArrayLike, v: ArrayLike, mode: str = "full", *, precision: Any = None, preferred_element_type: Any = None
) -> Array:
    """The convolution of two vectors: wherever they overlap ("full"), at the longer's size ("same"), or "valid"."""
    x, y = sorted(promote_inexact(a, v), key=lambda vector: -vector.size)
    if x.ndim != 1 or y.ndim != 1 or not y.size:
        raise ShapeError(f"convolve takes vectors that are not empty, but got {x.type} and {y.type}.")
    margins = {"full": (y.size - 1, y.size - 1), "same": (y.size // 2, (y.size - 1) // 2), "valid": (0, 0)}
    if mode not in margins:
        raise ValueError(f'mode is "full", "same" or "valid", not {mode!r}.')
    options = {"precision": precision, "preferred_element_type": preferred_element_type}
    return lax.conv_general_dilated(x[None, None], y[None, None, ::-1], (1,), [margins[mode]], **options)[0, 0]
