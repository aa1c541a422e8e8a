"""The failures that `checkify` deals in, and the primitive that asserts that there is none."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ofx import lax
from ofx import numpy as jnp
from ofx.core import tree
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import batch_size, move_batch
from ofx.core.tracing.primitive import EAGER, Batched, Primitive, Tangent, current_trace
from ofx.lax.primitives.callback import HostFunction, io_callback_p

# Every step of a program has a result.
_DONE = ArrayType((), dtypes.bool_)


class JaxRuntimeError(ValueError):
    """A check has failed."""


class JaxException(Exception):
    """A kind of failure."""


class FailedCheckError(JaxException):
    """The condition of a `check` was false."""


class NaNError(JaxException):
    """An operation gave NaN."""


class DivisionByZeroError(JaxException):
    """A divisor was zero."""


class OOBError(JaxException):
    """An index was out of bounds."""


class Site(NamedTuple):
    """A place where a program may fail. `arguments` is the structure of the (args, kwargs) that fill `message`."""

    category: type[JaxException]
    message: str
    arguments: tree.PyTreeDef

    @classmethod
    def plain(cls, category: type[JaxException], message: str, count: int = 0) -> "Site":
        return cls(category, message, tree.structure(((0,) * count, {})))


class Error:
    """A run's first failure, if any, as a pytree. `code` numbers its site, or is -1; `values` fill the messages."""

    def __init__(self, sites: tuple[Site, ...], code: Any, values: Sequence[Sequence[Any]]) -> None:
        self.sites, self.code, self.values = sites, code, values

    def get_exception(self) -> JaxException | None:
        """The failure, or under `vmap` that of each example, as an exception."""
        codes = np.asarray(self.code)
        if not (failed := [at for at in np.ndindex(codes.shape) if codes[at] >= 0]):
            return None
        messages = []
        for at in failed:
            site = self.sites[codes[at]]
            args, kwargs = site.arguments.unflatten([np.asarray(x)[at] for x in self.values[int(codes[at])]])
            place = f"at mapped index {', '.join(map(str, at))}: " if at else ""
            messages.append(place + site.message.format(*args, **kwargs))
        return self.sites[codes[failed[0]]].category("\n".join(messages))

    def get(self) -> str | None:
        """The message, or None if nothing failed."""
        exception = self.get_exception()
        return None if exception is None else str(exception)

    def throw(self) -> None:
        """Raises `JaxRuntimeError` if something failed."""
        check_p.on(self, debug=False)

    def only(self, categories: Collection[type[JaxException]]) -> "Error":
        """This failure, if it is of one of the `categories`."""
        if all(site.category in categories for site in self.sites):
            return self
        rows = enumerate(zip(self.sites, self.values))
        return first_of(*[failure(self.code == i, *row) for i, row in rows if row[0].category in categories])

    def __repr__(self) -> str:
        return f"Error({self.get()})"


tree.register(Error, lambda error: ((error.code, error.values), error.sites), lambda sites, parts: Error(sites, *parts))


def failure(has_failed: Array, site: Site, values: Sequence[Array] = ()) -> Error:
    return Error((site,), has_failed.astype(dtypes.int32) - 1, [list(map(lax.stop_gradient, values))])


def first_of(*errors: Error) -> Error:
    """The first failure among `errors`, with the sites of them all."""
    code: Array = constant(-1, dtypes.int32)
    sites: list[Site] = []
    for error in errors:
        if error.sites:
            code = jnp.where((code < 0) & (error.code >= 0), error.code + len(sites), code) if sites else error.code
            sites += error.sites
    return Error(tuple(sites), code, [values for error in errors for values in error.values])


def _first_example(operands: Sequence[Array]) -> list[Array]:
    """Of the leaves of an error with a first axis of examples, those of the first that failed."""
    at = jnp.argmax(operands[0] >= 0)
    return [lax.dynamic_index_in_dim(x, at, keepdims=False) for x in operands]


class Check(Primitive):
    """Raises if the `Error` whose leaves are the operands holds a failure, unless it is only for `debug`."""

    multiple_results = True
    has_effects = True

    def on(self, error: Error, debug: bool) -> None:
        if current_trace() is EAGER:
            if not debug and (message := error.get()) is not None:
                raise JaxRuntimeError(message)
        elif error.sites:
            leaves, structure = tree.flatten(error)
            self._of_all(list(map(jnp.asarray, leaves)), structure=structure, debug=debug)

    def _of_all(self, operands: Sequence[Array], **params: Any) -> None:
        if operands[0].size:
            while operands[0].shape:
                operands = _first_example(operands)
            self.bind(*operands, **params)

    def error(self, operands: Sequence[Any], *, structure: tree.PyTreeDef, **_: Any) -> Error:
        return structure.unflatten(operands)

    def bind(self, *operands: Array, **params: Any) -> list[Array]:
        if current_trace() is not EAGER:
            return super().bind(*operands, **params)
        self.on(self.error(operands, **params), params["debug"])
        return [constant(True, _DONE.dtype)]

    def infer(self, *operands: ArrayType, **_: Any) -> list[ArrayType]:
        return [_DONE]

    def evaluate(self, *operands: np.ndarray, **params: Any) -> list[np.ndarray]:
        if not params["debug"] and (message := self.error(operands, **params).get()) is not None:
            raise JaxRuntimeError(message)
        return [np.array(True)]

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent], **params: Any) -> Any:
        return self.bind(*primals, **params), [None]

    def batch(self, *operands: Batched, **params: Any) -> list[Batched]:
        self._of_all([move_batch(x, batch_size(operands)) for x in operands], **params)
        return [Batched(constant(True, _DONE.dtype), None)]

    def expand(self, *operands: Array, **params: Any) -> list[Array]:
        def report() -> None:
            function = HostFunction(lambda *values: self.evaluate(*values, **params), "check")
            io_callback_p.bind(*operands, function=function, types=(_DONE,), vmap_method="sequential")

        if not params["debug"]:
            lax.cond(operands[0] >= 0, report, lambda: None)
        return [constant(True, _DONE.dtype)]


check_p = Check("check")
