"""Reporting what a function compiles to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ofx.core.debug import errors
from ofx.core.ir.program import Program
from ofx.core.late import LateModule
from ofx.core.runtime import devices
from ofx.core.runtime.backend import Backend, KernelReport, Note
from ofx.core.runtime.memory import size_text
from ofx.core.sharding.layout import Layout
from ofx.core.sharding.mesh import Mesh
from ofx.parallel.launch import find_mesh, plan_for
from ofx.transforms.arguments import name_of
from ofx.transforms.jit.jitted import Jitted, jit
from ofx.transforms.jit.planned import PlannedCall

_display = LateModule("ofx.display.reports")
_LINES_SHOWN = 6


@dataclass(frozen=True)
class Collective:
    """An exchange of `bytes` from each device along the mesh `axes`, made `count` times: None if data decides."""

    kind: str
    axes: tuple[str, ...]
    devices: int
    bytes: int
    count: int | None
    line: str
    # How many of the `devices` send anything.
    senders: int
    reason: str

    @property
    def bytes_sent(self) -> float:
        """What a device sends each time, on average, on a ring."""
        others = (self.devices - 1) / self.devices
        shares = {"all_reduce": 2 * others, "all_gather": self.devices - 1, "permute": self.senders / self.devices}
        return self.bytes * shares.get(self.kind, others)


def _collectives(program: Program, count: int | None) -> Iterator[Collective]:
    for equation in program.equations:
        if equation.primitive.is_collective:
            group, size = equation.params["group"], equation.inputs[0].type.nbytes
            senders = len(equation.params.get("pairs", range(group.size)))
            details = count, equation.line, senders, equation.params["site"].reason
            yield Collective(equation.primitive.name, group.names, group.size, size, *details)
        for inner in equation.subprograms():
            yield from _collectives(
                inner, count and count * equation.params["length"] if "length" in equation.params else None
            )


@dataclass(frozen=True, repr=False)
class Report:
    """One call of a compiled function. `launches` is None if it depends on data.

    `notes` say why each large intermediate is stored, and why each loop is not one kernel.
    """

    name: str
    target: str
    kernels: tuple[KernelReport, ...]
    collectives: tuple[Collective, ...]
    launches: int | None
    peak_bytes: int
    notes: tuple[Note, ...]
    # The layouts, if `shard` chose them, in the form in which it takes them.
    in_specs: Any = None
    out_specs: Any = None

    @property
    def summary(self) -> str:
        launches = "launches that depend on data" if self.launches is None else _count(self.launches, "launch", "es")
        kernels = _count(len(self.kernels), "kernel", "s")
        return f"{self.name} on {self.target}: {kernels}, {launches}, {size_text(self.peak_bytes)} at the peak"

    def _repr_html_(self) -> str | None:
        return _display.report_html(self)

    def __repr__(self) -> str:
        lines = [self.summary]
        if self.in_specs is not None:
            lines += [f"in_specs={self.in_specs},", f"out_specs={self.out_specs},"]
        for kernel in self.kernels:
            lines.append(f"{kernel.name:.60} ({', '.join(kernel.facts)}, touches {size_text(kernel.bytes)})")
            lines += [errors.quote(line) for line in kernel.lines[:_LINES_SHOWN] if line]
            if len(kernel.lines) > _LINES_SHOWN:
                lines.append(f"  and {_count(len(kernel.lines) - _LINES_SHOWN, 'more line', 's')}")
        for collective in self.collectives:
            times = "" if collective.count == 1 else f", {collective.count or 'any number of'} times"
            lines.append(f"{collective.kind} over {', '.join(collective.axes)} ({size_text(collective.bytes)}{times})")
            lines.append(f"  because {collective.reason}")
            lines += [errors.quote(collective.line)] if collective.line else []
        for note in self.notes:
            lines += [note.text, errors.quote(note.line)] if note.line else [note.text]
        return "\n".join(lines)


def _count(number: int, noun: str, plural: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}{plural}"


def _specs(call: PlannedCall, inputs: list[Layout], outputs: list[Layout]) -> tuple[Any, Any]:
    args, _ = call.argument_tree.unflatten([layout.as_spec() for layout in inputs[len(call.staged.captured) :]])
    return args, call.staged.result_tree.unflatten([layout.as_spec() for layout in outputs])


def _backend_for(target: str) -> Backend:
    for prefix, name in (("cpu", "cpu"), ("gfx", "rocm"), ("sm_", "cuda")):
        if isinstance(target, str) and target.startswith(prefix):
            return devices.load_backend(name)
    raise errors.ArgumentValueError(
        f'A target is None, "cpu", or a GPU architecture such as "gfx942" or "sm_90", not {target!r}.'
    )


def explain(f: Callable[..., Any], target: str | None = None) -> Callable[..., Report]:
    """A function that compiles `jit(f)` for its arguments, runs nothing, and reports the kernels and the memory.

    The arguments may be `ShapeDtypeStruct`s. `target` is an architecture such as "gfx942" or "sm_90", for which
    no card is needed; by default it is the device that the call would run on.

    >>> ofx.explain(lambda x: (x * x).sum())(ofx.ShapeDtypeStruct((1000,), "float32")).launches
    1
    """
    jitted = f if isinstance(f, Jitted) else jit(f)
    chosen = None if target is None else _backend_for(target)

    def report(*args: Any, **kwargs: Any) -> Report:
        call = jitted._plan(args, kwargs)
        if call.is_on_mesh:
            mesh = find_mesh(call.staged.program, call.operands)
            device = mesh.device_list[0] if isinstance(mesh, Mesh) else devices.current_device()
            donated = call.donated_on_mesh
        else:
            device, donated = call.device, call.donated
        backend = chosen or device.backend
        describe = lru_cache(1)(lambda program: backend.explain(program, target, donated))
        program, specs = call.staged.program, (None, None)
        if call.is_on_mesh:
            program, *layouts, is_automatic = plan_for(program, call.operands, lambda each: describe(each).peak_bytes)
            specs = _specs(call, *layouts) if is_automatic else specs
        result = describe(program)
        return Report(
            name_of(f),
            target or backend.name,
            result.kernels,
            tuple(_collectives(program, 1)),
            result.launches,
            result.peak_bytes,
            result.notes,
            *specs,
        )

    return report
