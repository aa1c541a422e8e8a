"""What an optimizer is, and how its updates are applied."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from ofx import nn, tree
from ofx import numpy as jnp
from ofx.nn.module import check_sharing, map_fixed


class GradientTransformation(NamedTuple):
    """`state = init(params)`, and then `updates, state = update(grads, state, params)` for each step.

    >>> signed = ofx.optim.GradientTransformation(
    ...     lambda params: (), lambda grads, state, params=None: (ofx.tree.map(jnp.sign, grads), state)
    ... )
    >>> optimizer = ofx.optim.chain(signed, ofx.optim.sgd(0.5))
    >>> float(optimizer.update(7.0, optimizer.init(0.0))[0])
    -0.5
    """

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]


def for_modules(init: Callable[[Any], Any], update: Callable[..., tuple[Any, Any]]) -> GradientTransformation:
    """An optimizer whose state outlives `train`, `eval`, `freeze` and other changes to a module's settings.

    It sees no gradient for buffers and frozen weights, and gives them updates of zero.
    """

    def checked_init(params: Any) -> Any:
        for module in _modules(params):
            check_sharing(module)
        return init(params)

    def renewing_update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = update(_zero_where_fixed(grads), _with_settings_of(grads, state), params)
        return _zero_where_fixed(updates), state

    return GradientTransformation(checked_init, renewing_update)


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _modules(values: Any) -> list[nn.Module]:
    return list(filter(_is_module, tree.leaves(values, _is_module)))


def _zero_where_fixed(values: Any) -> Any:
    return map_fixed(jnp.zeros_like, values) if _modules(values) else values


def _with_settings_of(grads: Any, state: Any) -> Any:
    """A state holds the modules of `grads` over and over, with the static attributes that they once had."""
    if not (modules := _modules(grads)):
        return state
    in_turn = itertools.cycle(modules)

    def renewed(old: Any) -> Any:
        if not _is_module(old):
            return old
        new = next(in_turn)
        if (structure := tree.structure(new)) == tree.structure(old):
            return old
        entries, names = old.state_dict(), new.state_dict()
        return structure.unflatten(map(entries.get, names)) if entries.keys() == names.keys() else old

    return tree.map(renewed, state, is_leaf=_is_module)


def chain(*stages: Any) -> GradientTransformation:
    """Each stage takes the updates of the one before as its gradients.

    >>> optimizer, params = ofx.optim.chain(ofx.optim.clip(1.0), ofx.optim.sgd(0.5)), jnp.array([2.0])
    >>> updates, state = optimizer.update(jnp.array([30.0]), optimizer.init(params), params)
    >>> updates.round(3).tolist()
    [-0.5]
    """

    def update(grads: Any, states: tuple[Any, ...], params: Any = None) -> tuple[Any, tuple[Any, ...]]:
        new_states = []
        for stage, state in zip(stages, states, strict=True):
            grads, state = stage.update(grads, state, params)
            new_states.append(state)
        return grads, tuple(new_states)

    return for_modules(lambda params: tuple(stage.init(params) for stage in stages), update)


def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates` in the dtypes of `params`. Buffers, integers, frozen weights and those given None stay.

    >>> ofx.optim.apply_updates({"a": jnp.ones(1), "b": jnp.ones(1)}, {"a": jnp.ones(1), "b": None})
    {'a': Array([2.], dtype=float32), 'b': Array([1.], dtype=float32)}
    """

    def updated(update: Any, param: Any) -> Any:
        if update is None or not jnp.issubdtype(dtype := jnp.result_type(param), jnp.inexact):
            return param
        return jnp.add(param, update).astype(dtype)

    return tree.map(updated, nn.trainable(updates), params, is_leaf=lambda update: update is None)
