"""The modules that `import jax...` finds: each a face for one of ofx's, or for a part of JAX's insides."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ofx.compat import inert, internals, scalars, widths

# A name under these that `internals` does not supply is inert for code that needs it, and otherwise absent.
_INSIDES = (
    "jaxlib", "jax._src", "jax.api_util", "jax.core", "jax.experimental", "jax.export", "jax.extend",
    "jax.interpreters", "jax.lib", "jax.monitoring", "jax.profiler", "jax.ref",
)  # fmt: skip
# Packages that ofx has under the same name as JAX, but with other contents.
_UNRELATED = ("jax.core", "jax.extend")


def _is_within(name: str, packages: tuple[str, ...]) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def _counterpart(name: str) -> ModuleType | None:
    """ofx's module for JAX's module `name`. It may be an attribute of its package that is no file."""
    if not _is_within(name, ("jax",)) or _is_within(name, _UNRELATED):
        return None
    module: Any = importlib.import_module("ofx")
    for part in name.split(".")[1:]:
        found = getattr(module, part, None)
        if not isinstance(found, ModuleType):
            if not (hasattr(module, "__path__") and importlib.util.find_spec(f"{module.__name__}.{part}")):
                return None
            found = importlib.import_module(f"{module.__name__}.{part}")
        module = found
    return module


def _is_module(name: str) -> bool:
    return name in internals.MODULES or name in _INSIDES or _counterpart(name) is not None


class _Face(ModuleType):
    """Looks each name up at its first use. It is not ofx's own module, so patching it leaves ofx alone."""

    def __getattr__(self, attribute: str) -> Any:
        name, own = f"{self.__name__}.{attribute}", _counterpart(self.__name__)
        supplied = internals.MODULES.get(self.__name__, {})
        if attribute in supplied:
            value = supplied[attribute]
        elif attribute.startswith("__") and attribute != "__all__":
            raise AttributeError(attribute)
        elif own is not None and not isinstance(value := getattr(own, attribute, own), ModuleType):
            value = widths.narrowing(scalars.tracing_scalars(value))
        elif _is_module(name):
            value = importlib.import_module(name)
        elif name in internals.ABSENT or (_is_within(name, _INSIDES) and attribute != "__all__" and inert.is_needed()):
            return inert.named(name)
        else:
            raise AttributeError(f"{name} does not exist in ofx, which ofx.compat has put in the place of JAX.")
        setattr(self, attribute, value)
        return value

    def __dir__(self) -> list[str]:
        public = getattr(_counterpart(self.__name__), "__all__", ())
        return sorted({*vars(self), *public, *internals.MODULES.get(self.__name__, ())})


class _Release(importlib.metadata.Distribution):
    """Some libraries ask the installed package for JAX's version, and not the module."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: jax\nVersion: {internals.MODULES['jax']['__version__']}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_distributions(self, context: Any = None) -> list[_Release]:
        return [_Release()] if getattr(context, "name", None) == "jax" else []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _is_within(name, ("jax", "jaxlib")):
            return None
        if _is_module(name) or (_is_within(name, _INSIDES) and inert.is_needed()):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Face(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = __file__


finder = _Finder()
