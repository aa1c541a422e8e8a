"""The operators and NumPy methods of `Array`. Each hands its work to `ofx.numpy`."""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ofx.core.ir.sizes import SymbolicSize
from ofx.core.late import LateModule

if TYPE_CHECKING:
    from ofx.core.tracing.array import Array, ArrayLike

PASSES_INDICES_ON = ("",)  # See `check_index`.
PASSES_CALLS_ON = True  # See `is_called_by_user`.

Axis = int | Sequence[int] | None

_numpy = LateModule("ofx.numpy")
_arithmetic = LateModule("ofx.numpy.arithmetic")
_interop = LateModule("ofx.numpy.interop")
_methods = LateModule("ofx.numpy.methods")
_products = LateModule("ofx.numpy.products")
_shapes = LateModule("ofx.numpy.shapes")
_layouts = LateModule("ofx.lax.out_sharding")
_subscripts = LateModule("ofx.numpy.subscripts")
_python_floats = LateModule("ofx.core.tracing.python_floats")


class At(Protocol):
    """What `Array.at` offers."""

    def __getitem__(self, index: Any) -> "At": ...

    def get(self, *, fill_value: Any = None, **options: Any) -> "Array":
        """`x[index]`. With `mode="fill"`, elements that are out of range are `fill_value`."""

    def set(self, values: Any, **options: Any) -> "Array":
        """`x[index] = values`."""

    def add(self, values: Any, **options: Any) -> "Array":
        """`x[index] += values`."""

    def subtract(self, values: Any, **options: Any) -> "Array":
        """`x[index] -= values`."""

    def multiply(self, values: Any, **options: Any) -> "Array":
        """`x[index] *= values`."""

    def mul(self, values: Any, **options: Any) -> "Array":
        """`x[index] *= values`."""

    def divide(self, values: Any, **options: Any) -> "Array":
        """`x[index] /= values`."""

    def power(self, values: Any, **options: Any) -> "Array":
        """`x[index] **= values`."""

    def min(self, values: Any, **options: Any) -> "Array":
        """`x[index] = minimum(x[index], values)`."""

    def max(self, values: Any, **options: Any) -> "Array":
        """`x[index] = maximum(x[index], values)`."""

    def apply(self, func: Callable[["Array"], "Array"], **options: Any) -> "Array":
        """`x[index] = func(x[index])`, once for each time that an element is indexed."""


def _is_other_operand(value: Any) -> bool:
    """Lists and tuples are let in so that they meet a clear error. A named tuple may define the operator itself."""
    return (isinstance(value, list | tuple) and not hasattr(value, "_fields")) or hasattr(value, "__jax_array__")


def _operator(name: str, module: LateModule = _arithmetic, reflected: bool = False) -> Callable[[Any, Any], "Array"]:
    function: Any = None

    def method(self: Any, other: Any) -> Any:
        nonlocal function
        if isinstance(other, _OPERANDS) or _is_other_operand(other):
            if function is None:
                function = getattr(module, name)
            x, y = (other, self) if reflected else (self, other)
            return function(x, y) if self.type.shape else _python_floats.keeping_digits(function, x, y)
        return NotImplemented

    return method


class ArrayMethods:
    """The base of `Array`. A method that is named after a function of `ofx.numpy` is explained there."""

    __slots__ = ()

    __add__ = _operator("add")
    __radd__ = _operator("add", reflected=True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", reflected=True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", reflected=True)
    __truediv__ = _operator("true_divide")
    __rtruediv__ = _operator("true_divide", reflected=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __mod__ = _operator("remainder")
    __rmod__ = _operator("remainder", reflected=True)
    __pow__ = _operator("power")
    __rpow__ = _operator("power", reflected=True)
    __lshift__ = _operator("left_shift")
    __rlshift__ = _operator("left_shift", reflected=True)
    __rshift__ = _operator("right_shift")
    __rrshift__ = _operator("right_shift", reflected=True)
    __and__ = _operator("bitwise_and")
    __rand__ = _operator("bitwise_and", reflected=True)
    __or__ = _operator("bitwise_or")
    __ror__ = _operator("bitwise_or", reflected=True)
    __xor__ = _operator("bitwise_xor")
    __rxor__ = _operator("bitwise_xor", reflected=True)
    __matmul__ = _operator("matmul", _products)
    __rmatmul__ = _operator("matmul", _products, reflected=True)
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __divmod__: Callable[[Any, Any], Any] = _operator("divmod")
    __rdivmod__: Callable[[Any, Any], Any] = _operator("divmod", reflected=True)

    def __neg__(self) -> "Array":
        return _python_floats.keeping_digits(_arithmetic.negative, self)

    def __pos__(self) -> "Array":
        return _arithmetic.positive(self)

    def __abs__(self) -> "Array":
        return _python_floats.keeping_digits(_arithmetic.absolute, self)

    def __invert__(self) -> "Array":
        return _arithmetic.invert(self)

    def __round__(self, ndigits: int | None = None) -> "Array":
        return self.round().astype(int) if ndigits is None else self.round(ndigits)

    def __getitem__(self, index: Any) -> "Array":
        return _subscripts.getitem(self, index)

    def __iter__(self) -> Iterator["Array"]:
        return _methods.iterate(self)

    def __contains__(self, value: Any) -> bool:
        return bool(_arithmetic.equal(self, value).any())

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The module of this array's functions, `ofx.numpy`."""
        return _numpy.standard.namespace(api_version)

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return _interop.to_dlpack(self, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _interop.dlpack_device(self)

    @property
    def at(self) -> At:
        """`x.at[index]`, whose methods return a changed copy. Under `jit` the change is made in place if it can be.

        Repeated indices all take part, except in `set`, where one of them wins. An array index that is out of range
        is clamped when reading and dropped when writing, unless `mode` says "clip", or "fill" or "drop". The other
        options are `wrap_negative_indices`, `out_sharding`, and the hints `indices_are_sorted` and `unique_indices`.

        >>> jnp.zeros(3).at[jnp.array([0, 0, 2])].add(1.0)
        Array([2., 0., 1.], dtype=float32)
        """
        return _subscripts.Indexer(self)

    @property
    def T(self) -> "Array":
        """The array with its axes in reverse order."""
        return _numpy.transpose(self)

    @property
    def mT(self) -> "Array":
        """The array with its last two axes exchanged."""
        return _numpy.matrix_transpose(self)

    @property
    def real(self) -> "Array":
        """The real part."""
        return _arithmetic.real(self)

    @property
    def imag(self) -> "Array":
        """The imaginary part."""
        return _arithmetic.imag(self)

    def astype(self, dtype: Any, copy: bool = False, device: Any = None) -> "Array":
        """The array in another dtype."""
        return _numpy.astype(self, dtype, copy=copy, device=device)

    def view(self, dtype: Any = None, type: None = None) -> "Array":
        """The same bytes as another dtype. The last axis grows or shrinks to fit."""
        return _methods.view(self, dtype, type)

    def byteswap(self) -> "Array":
        """Each number with its bytes in the opposite order."""
        return _methods.byteswap(self)

    def to_device(self, /, device: Any, *, stream: None = None) -> "Array":
        """This array on a device, or in a layout."""
        return _methods.to_device(self, device, stream)

    def reshape(self, *shape: Any, order: str = "C", out_sharding: Any = None) -> "Array":
        """The same elements in another shape, given as a tuple or as separate sizes."""
        result = _shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order)
        return result if out_sharding is None else _layouts.laid_out(result, out_sharding)

    def transpose(self, *axes: Any) -> "Array":
        """Reorders the axes, given as a tuple or one by one; by default in reverse."""
        return _numpy.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def compress(self, condition: Any, axis: int | None = None, **options: Any) -> "Array":
        """The slices along `axis` for which `condition` holds."""
        return _numpy.compress(condition, self, axis, **options)

    def ravel(self, order: str = "C", *, out_sharding: Any = None) -> "Array":
        """All the elements, as a vector."""
        return _numpy.ravel(self, order, out_sharding=out_sharding)

    def flatten(self, order: str = "C", *, out_sharding: Any = None) -> "Array":
        """All the elements, as a vector."""
        return _numpy.ravel(self, order, out_sharding=out_sharding)

    def squeeze(self, axis: Axis = None) -> "Array":
        """Removes the given axes of size one, or all of them."""
        return _numpy.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> "Array":
        """Exchanges two axes."""
        return _numpy.swapaxes(self, axis1, axis2)

    def repeat(
        self, repeats: Any, axis: int | None = None, *, total_repeat_length: int | None = None, out_sharding: Any = None
    ) -> "Array":
        """Repeats each element along `axis`. Traced `repeats` need `total_repeat_length`, the size of the result."""
        return _numpy.repeat(self, repeats, axis, total_repeat_length=total_repeat_length, out_sharding=out_sharding)

    def conj(self) -> "Array":
        """The complex conjugate."""
        return _numpy.conj(self)

    def conjugate(self) -> "Array":
        """The complex conjugate."""
        return _numpy.conjugate(self)

    def round(self, decimals: int = 0, out: None = None) -> "Array":
        """Rounds to `decimals` decimal places, and halves to the even digit."""
        return _numpy.round(self, decimals, out)

    def clip(self, min: "ArrayLike | None" = None, max: "ArrayLike | None" = None) -> "Array":
        """The array limited to the range from `min` to `max`. None leaves that side open."""
        return _numpy.clip(self, min, max)

    def copy(self, order: str | None = None) -> "Array":
        """An equal array that outlives the donation or deletion of this one."""
        return _numpy.copy(self, order)

    def dot(self, b: "ArrayLike", *, precision: Any = None, preferred_element_type: Any = None) -> "Array":
        """Sums products over the last axis and the second last of `b`. A 0-d operand scales the other."""
        return _products.dot(self, b, precision=precision, preferred_element_type=preferred_element_type)

    def sum(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
        promote_integers: bool = True,
    ) -> "Array":
        """The sum along `axis`, or of all elements. Narrow floats accumulate in float32."""
        return _numpy.sum(self, axis, dtype, out, keepdims, initial, where, promote_integers)

    def prod(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
        promote_integers: bool = True,
    ) -> "Array":
        """The product along `axis`, or of all elements."""
        return _numpy.prod(self, axis, dtype, out, keepdims, initial, where, promote_integers)

    def mean(
        self, axis: Axis = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Any = None
    ) -> "Array":
        """The arithmetic mean along `axis`."""
        return _numpy.mean(self, axis, dtype, out, keepdims, where=where)

    def var(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        ddof: int = 0,
        keepdims: bool = False,
        *,
        where: Any = None,
        mean: Any = None,
        correction: Any = None,
    ) -> "Array":
        """The variance along `axis`, with `ddof` taken off the count."""
        return _numpy.var(self, axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction)

    def std(
        self,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        ddof: int = 0,
        keepdims: bool = False,
        *,
        where: Any = None,
        mean: Any = None,
        correction: Any = None,
    ) -> "Array":
        """The square root of `var`."""
        return _numpy.std(self, axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction)

    def max(
        self, axis: Axis = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
    ) -> "Array":
        """The largest element along `axis`, or NaN if there is one."""
        return _numpy.max(self, axis, out, keepdims, initial, where)

    def min(
        self, axis: Axis = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
    ) -> "Array":
        """The smallest element along `axis`, or NaN if there is one."""
        return _numpy.min(self, axis, out, keepdims, initial, where)

    def ptp(self, axis: Axis = None, out: None = None, keepdims: bool = False) -> "Array":
        """The largest element less the smallest."""
        return _numpy.ptp(self, axis, out, keepdims)

    def all(self, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: Any = None) -> "Array":
        """Whether every element along `axis` is true."""
        return _numpy.all(self, axis, out, keepdims, where=where)

    def any(self, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: Any = None) -> "Array":
        """Whether some element along `axis` is true."""
        return _numpy.any(self, axis, out, keepdims, where=where)

    def argmax(self, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> "Array":
        """The position of the first maximum along `axis`, or in the flattened array."""
        return _numpy.argmax(self, axis, out, keepdims)

    def argmin(self, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> "Array":
        """The position of the first minimum along `axis`, or in the flattened array."""
        return _numpy.argmin(self, axis, out, keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None, out: None = None) -> "Array":
        """The running sum along `axis`, or of the flattened array."""
        return _numpy.cumsum(self, axis, dtype, out)

    def cumprod(self, axis: int | None = None, dtype: Any = None, out: None = None) -> "Array":
        """The running product along `axis`, or of the flattened array."""
        return _numpy.cumprod(self, axis, dtype, out)

    def take(
        self,
        indices: "ArrayLike",
        axis: int | None = None,
        out: None = None,
        mode: str | None = None,
        unique_indices: bool = False,
        indices_are_sorted: bool = False,
        fill_value: Any = None,
    ) -> "Array":
        """The elements at `indices` along `axis`. `mode` says what those out of range give."""
        return _numpy.take(self, indices, axis, out, mode, unique_indices, indices_are_sorted, fill_value)

    def choose(self, choices: Any, out: None = None, mode: str = "raise") -> "Array":
        """At each element, the choice that it numbers. A traced array needs the mode "clip" or "wrap"."""
        return _numpy.choose(self, choices, out, mode)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "Array":
        """The diagonals of the matrices in two axes, along a new last axis."""
        return _numpy.diagonal(self, offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None) -> "Array":
        """The sum of a diagonal."""
        return _numpy.trace(self, offset, axis1, axis2, dtype, out)

    def nonzero(self, *, size: int | None = None, fill_value: Any = None) -> "tuple[Array, ...]":
        """For each axis, the positions of the nonzero elements. Under `jit`, `size` says how many to give."""
        return _numpy.nonzero(self, size=size, fill_value=fill_value)

    def sort(
        self,
        axis: int | None = -1,
        *,
        kind: None = None,
        order: None = None,
        stable: bool = True,
        descending: bool = False,
    ) -> "Array":
        """The elements in order along `axis`, with NaN as the largest."""
        return _numpy.sort(self, axis, kind=kind, order=order, stable=stable, descending=descending)

    def argsort(
        self,
        axis: int | None = -1,
        *,
        kind: None = None,
        order: None = None,
        stable: bool = True,
        descending: bool = False,
        dtype: Any = None,
    ) -> "Array":
        """The positions that sort the array along `axis`. Equal elements keep their order."""
        return _numpy.argsort(self, axis, kind=kind, order=order, stable=stable, descending=descending, dtype=dtype)

    def argpartition(self, kth: int, axis: int = -1) -> "Array":
        """The positions that `partition` takes its elements from."""
        return _numpy.argpartition(self, kth, axis)

    def searchsorted(self, v: "ArrayLike", side: str = "left", sorter: Any = None, *, method: str = "scan") -> "Array":
        """Where to insert `v` to keep this vector sorted: to the "left" or "right" of equal elements."""
        return _numpy.searchsorted(self, v, side, sorter, method=method)


_OPERANDS = (ArrayMethods, float, int, np.ndarray, np.generic, complex, SymbolicSize)
