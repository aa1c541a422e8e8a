"""Configs, and reading them from JSON. The annotation of each field says which values a file may give it."""

import dataclasses
import math
import typing
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


Size = Annotated[int, "a positive integer", lambda value: type(value) is int and value > 0]
Count = Annotated[int, "an integer from 0 up", lambda value: type(value) is int and value >= 0]
Positive = Annotated[float, "a positive number", lambda value: _is_number(value) and value > 0]
Probability = Annotated[float, "a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1]
# An object, as pairs. Unlike a dict they cannot change, so a compiled function need not look.
Pairs = Annotated[Any, "an object", lambda value: isinstance(value, dict)]
_PLAIN = {bool: "true or false", int: "an integer", str: "a string", NoneType: "null"}


def _rule(hint: Any) -> tuple[str, Callable[[Any], bool]]:
    """What a field needs, in words and as a test."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return parts[1], parts[2]
    if origin is Literal:
        return f"one of {', '.join(parts)}", parts.__contains__
    if origin is tuple:
        words, test = _rule(parts[0])
        return f"a list with each item {words}", lambda value: isinstance(value, list) and all(map(test, value))
    if origin in (Union, UnionType):
        rules = [_rule(part) for part in parts]
        return " or ".join(words for words, _ in rules), lambda value: any(test(value) for _, test in rules)
    return _PLAIN[hint], lambda value: type(value) is hint


def _hashable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return tuple((key, _hashable(item)) for key, item in sorted(value.items()))
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base of every config."""

    def __post_init__(self) -> None:
        vars(self).update({name: _hashable(value) for name, value in vars(self).items()})
        self.check()

    def check(self) -> None:
        """Raises if the values do not fit together."""

    def require_multiple(self, whole: str, part: str) -> None:
        if getattr(self, part) and getattr(self, whole) % getattr(self, part):
            raise ValueError(f"{whole}={getattr(self, whole)} is no multiple of {part}={getattr(self, part)}.")

    def require_as_many(self, first: str, second: str) -> None:
        if not 0 < len(getattr(self, first)) == len(getattr(self, second)):
            raise ValueError(f"{first} and {second} need an item each for every stage.")

    @classmethod
    def translated(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings of a file, in whichever way they were written, by the names of the fields."""
        return settings

    @classmethod
    def from_json(cls, settings: dict[str, Any]) -> Self:
        values = {field.name: settings[field.name] for field in dataclasses.fields(cls) if field.name in settings}
        hints = typing.get_type_hints(cls, include_extras=True)
        for name, value in values.items():
            words, test = _rule(hints[name])
            if not test(value):
                raise ValueError(f"{name} is {value!r:.80}, but {words} is needed.")
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        hints = typing.get_type_hints(type(self), include_extras=True)
        objects = [name for name, hint in hints.items() if Pairs in typing.get_args(hint) and getattr(self, name)]
        return vars(self) | {name: dict(getattr(self, name)) for name in objects}
