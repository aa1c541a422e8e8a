"""The warm path of `jit`: straight-line Python, generated for one signature.

Walking pytrees and hashing types costs microseconds a call. The generated function instead checks, step by
step, that the arguments are like those it was made for, and returns `MISS` at the first difference.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.runtime import devices
from ofx.core.runtime.config import config
from ofx.core.tracing.array import ConcreteArray
from ofx.transforms.jit.launch import Runnable, memory_of

Dispatcher = Callable[[tuple[Any, ...], dict[str, Any]], Any]
MISS = object()
# From this many bytes on, a view on a CPU is copied once and for all, and not for each call.
_WORTH_KEEPING_DENSE = 2**16


def always_miss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


class _Writer:
    """The source of one dispatcher. It names every outside value through `refer`, so no user's text gets into it."""

    def __init__(self) -> None:
        self.checks: list[str] = []
        self.body: list[str] = []
        self.scope: dict[str, Any] = {"MISS": MISS, "Concrete": ConcreteArray, "memory_of": memory_of}
        self.names: dict[int, str] = {}
        self.variables = (f"v{number}" for number in itertools.count())

    def refer(self, value: Any) -> str:
        name = self.names.setdefault(id(value), f"k{len(self.names)}")
        self.scope[name] = value
        return name

    def miss_if(self, condition: str) -> None:
        self.checks.append(f"if {condition}: return MISS")

    def take_apart(self, variable: str, nodes: Iterator[tree.Node]) -> list[str]:
        """Checks the structure of the pytree in `variable`, and returns the variables that then hold its leaves."""
        node = next(nodes)
        if node is None:
            return [variable]
        cls, rest, count = node
        children = list(itertools.islice(self.variables, count))
        self.miss_if(f"type({variable}) is not {self.refer(cls)}")
        if cls is dict:
            self.miss_if(f"len({variable}) != {count}")
            self.checks += [f"{child} = {variable}[{self.refer(key)}]" for child, key in zip(children, rest)]
        elif cls is not type(None):
            if cls not in (tuple, list) and cls in tree.registry:
                self.checks.append(f"{variable}, rest = {self.refer(tree.registry[cls].flatten)}({variable})")
                self.miss_if(f"rest is not {self.refer(rest)} and rest != {self.refer(rest)}")
            self.checks.append(f"[{', '.join(children)}] = {variable}")
        return [leaf for child in children for leaf in self.take_apart(child, nodes)]

    def memory(self, variable: str, leaf: Any, passed: Any, device: Any) -> str:
        """Checks that `variable` is like `leaf`, and returns an expression for its memory on `device`."""
        if type(leaf) is ConcreteArray:
            self.miss_if(
                f"type({variable}) is not Concrete or {variable}.type != {self.refer(leaf.type)}"
                f" or {variable}.device is not {self.refer(leaf.device)} or {variable}.memory is None"
                f" or {'not ' if leaf.committed else ''}{variable}.committed"
            )
            if leaf.device is device and (device.platform != "cpu" or leaf.type.nbytes < _WORTH_KEEPING_DENSE):
                return f"{variable}.memory"
        else:
            self.miss_if(f"type({variable}) is not {self.refer(type(leaf))}")
            if isinstance(leaf, np.ndarray):
                self.miss_if(f"({variable}.shape, {variable}.dtype) != {self.refer((leaf.shape, leaf.dtype))}")
        return f"memory_of({variable}, {self.refer(passed)}, {self.refer(device)})"

    def put_together(self, nodes: Iterator[tree.Node], leaves: Iterator[str]) -> str:
        """An expression for a pytree. Each container gets a statement, since Python limits the nesting of brackets."""
        node = next(nodes)
        if node is None:
            return next(leaves)
        cls, rest, count = node
        children = [self.put_together(nodes, leaves) for _ in range(count)]
        items = "".join(f"{child}, " for child in children)
        if cls is dict:
            value = "{" + ", ".join(f"{self.refer(key)}: {child}" for key, child in zip(rest, children)) + "}"
        elif cls in (tuple, list):
            value = f"({items})" if cls is tuple else f"[{items}]"
        else:
            value = f"{self.refer(tree.registry.get(cls, tree.NAMEDTUPLE).unflatten)}({self.refer(rest)}, ({items}))"
        variable = next(self.variables)
        self.body.append(f"{variable} = {value}")
        return variable

    def finish(self) -> Dispatcher:
        lines = [
            "def dispatch(args, kwargs):",
            "  try:",
            *(f"    {line}" for line in self.checks),
            "  except (KeyError, ValueError): return MISS",  # Other keys in a dict, or another length.
            *(f"  {line}" for line in self.body),
        ]
        exec(compile("\n".join(lines), __file__.replace(".py", " (generated)"), "exec"), self.scope)
        return self.scope.pop("dispatch")


def make_dispatcher(
    compiled: Runnable,
    argument_tree: tree.PyTreeDef,
    leaves: Sequence[Any],
    committed: bool,
    is_stale: Callable[[], bool] | None,
) -> Dispatcher:
    """A function that runs `compiled` on an (args, kwargs) like this one, in today's configuration."""
    writer = _Writer()
    refer = writer.refer
    writer.miss_if(f"{refer(config)}.state != {refer(config.state)}")
    writer.miss_if(f"{refer(devices.chosen_device.get)}() is not {refer(devices.chosen_device.get())}")
    nodes = iter(argument_tree.nodes[1:])
    variables = writer.take_apart("args", nodes) + writer.take_apart("kwargs", nodes)
    memories = "".join(
        f"{writer.memory(*leaf, compiled.device)}, " for leaf in zip(variables, leaves, compiled.types, strict=True)
    )
    if is_stale:
        writer.miss_if(f"{refer(is_stale)}()")
    if compiled.donated:
        call = f"{refer(compiled.donating)}([{', '.join(variables)}], [{memories}])"
    else:
        constants = "".join(f"{refer(memory)}, " for memory in compiled.constants)
        call = f"{refer(compiled.execute)}({constants}{memories})"
    types = compiled.staged.program.output_types
    results = list(itertools.islice(writer.variables, len(types)))
    writer.body.append(f"[{', '.join(results)}] = {call}")
    device = refer(compiled.device)
    arrays = (f"Concrete({refer(type)}, {result}, {device}, {committed})" for type, result in zip(types, results))
    writer.body.append(f"return {writer.put_together(iter(compiled.staged.result_tree.nodes), arrays)}")
    return writer.finish()
