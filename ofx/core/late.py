"""The few links from a lower layer to a higher one, each found by name at its first use, as a backend is."""

import importlib
from typing import Any


class LateModule:
    """Stands for the module `name`, which is imported when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Tools that walk a module, such as doctest, probe for these.
            raise AttributeError(attribute)
        setattr(self, attribute, value := getattr(importlib.import_module(self._name), attribute))
        return value
