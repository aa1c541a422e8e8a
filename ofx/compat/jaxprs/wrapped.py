"""JAX's `linear_util`: functions under a stack of transformations, which may leave a second result on the side."""

import functools
from collections.abc import Callable, Generator
from typing import Any

from ofx.core import tree


class StoreException(Exception):
    """A second result was asked for before its function had run."""


class WrappedFun:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.call_wrapped = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call_wrapped(*args, **kwargs)


def wrap_init(f: Callable[..., Any], params: Any = None, *, debug_info: Any = None) -> WrappedFun:
    return WrappedFun(functools.partial(f, **dict(params)) if params else f)


def transformation(steps: Callable[..., Generator[Any, Any, None]]) -> Callable[..., WrappedFun]:
    """`steps` yields the (args, kwargs) for the function, is sent its result, and yields the result to give."""

    def run(fun: WrappedFun, static: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
        generator = steps(*static, *args, **kwargs)
        args, kwargs = next(generator)
        try:
            result = fun(*args, **kwargs)
        except BaseException as error:
            generator.throw(error)  # So that it leaves its `with` blocks.
            raise
        return generator.send(result)

    return lambda fun, *static: WrappedFun(functools.partial(run, fun, static))


def _with_aux(function: Callable[..., tuple[Any, Any]]) -> tuple[WrappedFun, Callable[[], Any]]:
    store: list[Any] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        result, aux = function(*args, **kwargs)
        store[:] = [aux]
        return result

    def read() -> Any:
        if not store:
            raise StoreException("The function has not run yet.")
        return store[0]

    return WrappedFun(run), read


def transformation_with_aux(steps: Callable[..., Generator[Any, Any, None]]) -> Callable[..., Any]:
    """As `transformation`, where `steps` yields a pair last. It also returns a function that gives the second part."""
    return lambda fun, *static: _with_aux(transformation(steps)(fun, *static))


def merge_linear_aux(first: Callable[[], Any], second: Callable[[], Any]) -> tuple[bool, Any]:
    try:
        return True, first()
    except StoreException:
        return False, second()


def flatten_fun_nokwargs(function: Callable[..., Any], arguments: tree.PyTreeDef) -> tuple[Any, Any]:
    """`function` on leaves, and a function that gives its result's structure once it has run."""
    return _with_aux(lambda *leaves: tree.flatten(function(*arguments.unflatten(leaves))))


def flatten_fun(function: Callable[..., Any], arguments: tree.PyTreeDef) -> tuple[Any, Any]:
    """As `flatten_fun_nokwargs`, where `arguments` is the structure of (args, kwargs)."""
    return flatten_fun_nokwargs(lambda args, kwargs: function(*args, **kwargs), arguments)
