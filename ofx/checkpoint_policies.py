"""What `ofx.checkpoint` stores. A policy takes a primitive, its operands' types and its parameters."""

from collections.abc import Callable
from typing import Any

from ofx.core.tracing.primitive import Primitive

__all__ = [
    "checkpoint_dots", "checkpoint_dots_with_no_batch_dims", "dots_saveable", "dots_with_no_batch_dims_saveable",
    "everything_saveable", "nothing_saveable", "save_any_names_but_these", "save_anything_except_these_names",
    "save_from_both_policies", "save_only_these_names",
]  # fmt: skip


def everything_saveable(*_: Any, **params: Any) -> bool:
    """Stores all that the backward pass needs, as if there were no checkpoint."""
    return True


def nothing_saveable(*_: Any, **params: Any) -> bool:
    """Stores only the arguments, which is the default."""
    return False


def dots_saveable(primitive: Primitive, *_: Any, **params: Any) -> bool:
    """Stores the results of matrix products and convolutions."""
    return primitive.name in ("dot_general", "conv_general_dilated")


def dots_with_no_batch_dims_saveable(primitive: Primitive, *_: Any, **params: Any) -> bool:
    """Stores products with weights, but not those between activations, such as attention scores."""
    return primitive.name == "dot_general" and not params["batch"][0]


def save_only_these_names(*names: str) -> Callable[..., bool]:
    """The policy that stores the values to which `ad_checkpoint.checkpoint_name` gave one of `names`."""
    return lambda primitive, *_, **params: primitive.name == "name" and params["name"] in names


def save_any_names_but_these(*names: str) -> Callable[..., bool]:
    """The policy that stores the values with any other name."""
    return lambda primitive, *_, **params: primitive.name == "name" and params["name"] not in names


def save_anything_except_these_names(*names: str) -> Callable[..., bool]:
    """The policy that stores all but the values with one of `names`."""
    return lambda primitive, *_, **params: primitive.name != "name" or params["name"] not in names


def save_from_both_policies(policy_1: Callable[..., bool], policy_2: Callable[..., bool]) -> Callable[..., bool]:
    """The policy that stores what either of two stores."""
    return lambda *args, **params: policy_1(*args, **params) or policy_2(*args, **params)


checkpoint_dots = dots_saveable
checkpoint_dots_with_no_batch_dims = dots_with_no_batch_dims_saveable
