"""Running a model that draws random numbers or keeps statistics, as a pure function."""

from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

from ofx import lax, random
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import current_trace
from ofx.nn.module import Module, map_fixed


@dataclass
class _Call:
    key: Array | None
    trace: object
    # The modules whose changes the call returns.
    modules: set[int]
    keys_drawn: int = 0


_current: ContextVar[_Call | None] = ContextVar("module_call", default=None)


def call(model: Any, /, *args: Any, key: Array | None = None, **kwargs: Any) -> tuple[Any, Any]:
    """`model(*args, **kwargs)`, and a copy of `model` with its running statistics brought up to date.

    Dropout draws on `key`. No gradient flows to buffers and frozen weights. For another method than `forward`,
    pass that, as in `call(model.encode, x)`.

    >>> y, norm = ofx.nn.call(ofx.nn.BatchNorm1d(1, momentum=0.5), jnp.array([[1.0], [3.0]]))
    >>> norm.running_mean.tolist()
    [1.0]
    """
    method = model.__func__ if isinstance(model, MethodType) else type(model).__call__
    model = model.__self__ if isinstance(model, MethodType) else model
    if not isinstance(model, Module):
        raise TypeError(f"nn.call takes an nn.Module, not a {type(model).__name__}.")
    copy = map_fixed(lax.stop_gradient, model)
    token = _current.set(_Call(key, current_trace(), {id(module) for _, module in copy.named_modules()}))
    try:
        return method(copy, *args, **kwargs), copy
    finally:
        _current.reset(token)


def _this_call(user: str, need: str) -> _Call:
    found = _current.get()
    if found is None:
        raise RuntimeError(f"In training, {user} {need}: run `y, model = nn.call(model, x, key=key)`, or model.eval().")
    if found.trace is not current_trace():
        raise RuntimeError(
            f"In training, {user} {need}, which cannot cross a scan, vmap, checkpoint or jit inside the model. "
            "Use nn.call again within it, with its own key from nn.next_key()."
        )
    return found


def next_key() -> Array:
    """Within `call`, a new random key each time.

    >>> class Noise(ofx.nn.Module):
    ...     def forward(self, x):
    ...         return x + ofx.random.normal(ofx.nn.next_key(), x.shape)
    >>> ofx.nn.call(Noise(), jnp.zeros(3), key=ofx.random.key(0))[0].shape
    (3,)
    """
    found = _this_call("dropout", "needs a key")
    if found.key is None:
        raise RuntimeError("In training, dropout needs a key: pass one to nn.call as key=, or use model.eval().")
    found.keys_drawn += 1
    return random.fold_in(found.key, found.keys_drawn)


def update_buffers(module: Module, **values: Array) -> None:
    """Within `call`, gives buffers of `module` the values that they have in the model that `call` returns.

    >>> class Counter(ofx.nn.Module):
    ...     def __init__(self):
    ...         self.register_buffer("calls", 0)
    ...
    ...     def forward(self):
    ...         ofx.nn.update_buffers(self, calls=self.calls + 1)
    >>> int(ofx.nn.call(Counter())[1].calls)
    1
    """
    if id(module) not in _this_call(type(module).__name__, "updates its buffers").modules:
        raise RuntimeError(f"This {type(module).__name__} is no part of the model that nn.call was given.")
    for name, value in values.items():
        if name not in module._buffers:
            raise ValueError(f"{type(module).__name__}.{name} is no buffer: set it with register_buffer first.")
        vars(module)[name] = lax.stop_gradient(value).astype(getattr(module, name).dtype)
