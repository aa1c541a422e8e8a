"""Inner loops that take their sizes as arguments, so that each is compiled once for all kernels."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.builder import BITS, Function, Value, module
from ofx.compiler.cache import cached

# Object code, by processor and helper.
_objects: dict[tuple[llvm.Host, str], bytes] = {}


class Rendered(NamedTuple):
    """A function that does any range of its `units`, and the instructions that all of them take."""

    code: Function
    units: int
    cost: float


class Helper(Protocol):
    @property
    def name(self) -> str: ...

    def function(self) -> Function: ...


def call(code: Function, helper: Helper, *arguments: Value | int) -> None:
    code.helpers[helper.name] = helper.function
    values = [code.constant(x, "i64") if isinstance(x, int) else x for x in arguments]
    code.do(code.call(helper.name, "void", *values))


def object_code(name: str, write: Callable[[], Function]) -> bytes:
    if ((host := llvm.host()), name) not in _objects:
        key = f"{host.name} {sorted(host.features)}\n{name}"
        _objects[host, name] = cached(key, lambda: llvm.compile_module(module({name: write()})))
    return _objects[host, name]


def whole_lanes(element: str) -> int:
    return llvm.host().vector_bytes * 8 // BITS[element]


def first_lanes(count: Value, lanes: int) -> Value:
    return count.code.vector(range(lanes), "i32") < count.resized("i32")


def masks_freely() -> bool:
    """Whether a masked load or store is as quick as a whole one."""
    return llvm.host().vector_bytes == 64
