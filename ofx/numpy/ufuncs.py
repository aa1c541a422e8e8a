"""Elementwise functions with NumPy's methods: `add.reduce`, `maximum.accumulate`, `multiply.outer` and so on."""

import functools
from collections.abc import Callable
from typing import Any

from ofx import lax
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.lax.operands import canonical_axes, canonical_axis
from ofx.numpy import arithmetic, reductions, transcendental
from ofx.numpy.creation import arange, asarray, full
from ofx.numpy.mapping import vectorize
from ofx.numpy.promotion import no_out, operand, truth
from ofx.numpy.shapes import broadcast_to, moveaxis


class ufunc:
    """A function of `nin` 0-d arrays that broadcasts, with NumPy's methods. `call` does the same for whole arrays."""

    def __init__(
        self,
        func: Callable[..., Any],
        /,
        nin: int,
        nout: int,
        *,
        name: str | None = None,
        identity: Any = None,
        call: Callable[..., Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, func, updated=())
        self.__name__ = name or str(getattr(func, "__name__", ""))
        self.nin, self.nout, self.nargs, self.identity = nin, nout, nin + nout, identity
        self._function = call or vectorize(func)
        # What the built-in ones add: a scan in parallel, and the function that does their `reduce`.
        self._is_associative = False
        self._reduction: Callable[..., Array] | None = None

    def __call__(self, *args: Any, out: None = None, where: None = None) -> Array:
        if out is not None or where is not None:
            raise NotImplementedError(f"Arrays are immutable, so {self} takes neither `out` nor `where`.")
        return self._function(*args)

    def __repr__(self) -> str:
        return f"<ufunc {self.__name__!r}>"

    def __reduce__(self) -> Any:
        return (_named, (self.__name__,)) if globals().get(self.__name__) is self else super().__reduce__()

    def _prepared(self, a: ArrayLike, dtype: Any, out: None) -> Array:
        """`a` in the dtype that combining its elements gives."""
        if (self.nin, self.nout) != (2, 1):
            raise ValueError(f"Only a function of two operands and one result can combine elements, not {self}.")
        no_out(repr(self), out)
        x = asarray(operand(a), dtype)
        none = x.ravel()[:0]
        return x.astype(dtype or (self._reduction(none, initial=0) if self._reduction else self(none, none)).dtype)

    def reduce(
        self,
        a: ArrayLike,
        axis: Any = 0,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Array:
        """Combines the elements along `axis`, from `initial` on, leaving out those that `where` does."""
        x = self._prepared(a, dtype, out)
        if self._reduction:
            return self._reduction(x, axis=axis, keepdims=keepdims, initial=initial, where=where).astype(x.dtype)
        axes = canonical_axes(range(x.ndim) if axis is None else axis, x.ndim)

        def in_rows(y: Array) -> Array:
            return lax.collapse(moveaxis(y, axes, range(len(axes)))[None], 0, len(axes) + 1)

        rows, start = in_rows(x), self.identity if initial is None else initial
        if start is None and (where is not None or not len(rows)):
            raise ValueError(f"{self} has no identity, so it needs `initial` if there may be nothing to combine.")
        if where is None and initial is None and len(rows):
            result = self.accumulate(rows, dtype=x.dtype)[-1]
        else:
            counted = in_rows(broadcast_to(truth(True if where is None else where), x.shape))

            def step(total: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
                return arithmetic.where(row[1], self(total, row[0]).astype(x.dtype), total), None

            result = lax.scan(step, full(rows.shape[1:], asarray(start).astype(x.dtype)), (rows, counted))[0]
        return lax.expand_dims(result, axes) if keepdims else result

    def accumulate(self, a: ArrayLike, axis: int = 0, dtype: Any = None, out: None = None) -> Array:
        """Each element combined with all those before it along `axis`."""
        x = self._prepared(a, dtype, out)
        axis = canonical_axis(axis, x.ndim)

        def combine(left: Array, right: Array) -> Array:
            return self(left, right).astype(x.dtype)

        if self._is_associative or x.shape[axis] < 2:
            return lax.associative_scan(combine, x, axis=axis)
        rows = moveaxis(x, axis, 0)
        later = lax.scan(lambda total, row: (combine(total, row),) * 2, rows[0], rows[1:])[1]
        return moveaxis(lax.concatenate([rows[:1], later], 0), 0, axis)

    def reduceat(self, a: ArrayLike, indices: Any, axis: int = 0, dtype: Any = None, out: None = None) -> Array:
        """Combines the elements along `axis` from each of `indices` up to the next, and always at least one."""
        rows, starts = moveaxis(self._prepared(a, dtype, out), axis, 0), asarray(indices)
        if starts.ndim != 1:
            raise ShapeError(f"reduceat takes a vector of indices, not {starts.type}.")
        stops = lax.concatenate([starts, full(1, len(rows), starts.dtype)], 0)[1:]

        def step(totals: Array, i: Array) -> tuple[Array, None]:
            inside = lax.expand_dims((starts < i) & (i < stops), range(1, rows.ndim))
            return arithmetic.where(inside, self(totals, rows[i]).astype(rows.dtype), totals), None

        return moveaxis(lax.scan(step, rows[starts], arange(len(rows)))[0], 0, axis)

    def outer(self, A: ArrayLike, B: ArrayLike, /) -> Any:
        """The function of every element of `A` with every element of `B`."""
        x, y = operand(A), operand(B)
        return self(x.reshape(x.shape + (1,) * y.ndim), y)

    def at(self, a: ArrayLike, indices: Any, b: ArrayLike | None = None, /, *, inplace: bool = True) -> Array:
        """`a` with the function applied at `indices`, once for each time that one occurs. `inplace` must be False."""
        if inplace:
            raise NotImplementedError("Arrays are immutable: pass inplace=False, and use the result.")
        x = operand(a)
        if method := {add: "add", multiply: "multiply", maximum: "max", minimum: "min"}.get(self):
            return getattr(x.at[indices], method)(b)
        places = arange(x.size).reshape(x.shape)[indices]
        others = [] if b is None else [broadcast_to(b, places.shape).ravel()]

        def step(flat: Array, update: list[Array]) -> tuple[Array, None]:
            return flat.at[update[0]].set(self(flat[update[0]], *update[1:]).astype(x.dtype)), None

        return lax.scan(step, x.ravel(), [places.ravel(), *others])[0].reshape(x.shape)


def _named(name: str) -> ufunc:
    return globals()[name]


def frompyfunc(func: Callable[..., Any], /, nin: int, nout: int, *, identity: Any = None) -> ufunc:
    """A `ufunc` from a function of `nin` 0-d arrays that can be traced."""
    return ufunc(func, nin, nout, identity=identity)


def _built_in(function: Callable[..., Array], nin: int, identity: Any = None) -> ufunc:
    return ufunc(function, nin, 1, identity=identity, call=function)


def _associative(function: Callable[..., Array], identity: Any, reduction: Callable[..., Array] | None = None) -> ufunc:
    made = _built_in(function, 2, identity)
    made._is_associative, made._reduction = True, reduction
    return made


add = _associative(arithmetic.add, 0, reductions.sum)
multiply = _associative(arithmetic.multiply, 1, reductions.prod)
maximum = _associative(arithmetic.maximum, None, reductions.max)
minimum = _associative(arithmetic.minimum, None, reductions.min)
subtract, negative = _built_in(arithmetic.subtract, 2), _built_in(arithmetic.negative, 1)
bitwise_and, logical_and = _associative(arithmetic.bitwise_and, -1), _associative(arithmetic.logical_and, True)
bitwise_or, logical_or = _associative(arithmetic.bitwise_or, 0), _associative(arithmetic.logical_or, False)
bitwise_xor, logical_xor = _associative(arithmetic.bitwise_xor, 0), _associative(arithmetic.logical_xor, False)
logaddexp = _associative(transcendental.logaddexp, -float("inf"))
logaddexp2 = _associative(transcendental.logaddexp2, -float("inf"))
