"""The launch of scans.h, with its elements and its combiner written as C++ functions."""

from collections.abc import Mapping, Sequence

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.algorithms.templates import calling, stored_element
from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.codegen.writer import Writer
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.algorithms.formulas import Formula
from ofx.compiler.algorithms.scans import Step, Tiling
from ofx.compiler.planning.plan import Routine
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import Load, Scalar
from ofx.kernel.sizes import ceil_div


def render_scan(routine: Routine, hardware: Hardware, any_size: bool) -> Entry:
    elements: Formula = routine.params["elements"]
    step: Step = routine.params["step"]
    tiling: Tiling = routine.params["tiling"]

    def returning(type: str, values: Sequence[Scalar], formula: Formula, known: Mapping[Node, str]) -> str:
        writer = Writer(formula, Axis("lane", 1), hardware, False)
        for axis in formula.over:
            writer.bind_axis(axis, axis.name, f"at.{axis.name}")
        for node, name in known.items():
            writer.bind(node, [name])
        fields = ", ".join(f"({syntax.type_name(value.dtype)}){writer.value(value)[0]}" for value in values)
        writer.line(f"return {type}{{{fields}}};")
        return writer.finish("scan", 0, 0).body

    loads, parts = [node for node in elements.nodes if isinstance(node, Load)], elements.values
    pair = _fields("earlier", step.earlier) | _fields("later", step.later)
    functions = [
        _function("ScanPoint<Index> at", returning("Loaded", loads, elements, {})),
        _function("ScanPoint<Index> at, Loaded loaded", returning("State", parts, elements, _fields("loaded", loads))),
        _function("State earlier, State later", returning("State", step.both.values, step.both, pair)),
        _function("Index at", f"return State{{{', '.join(_totals(routine, parts))}}};"),
        _function("Index at, State state", "\n".join(_stores(routine, parts))),
    ]
    types = ["typedef KERNEL_plan::Index Index;", _struct("Loaded", loads), _struct("State", parts)]
    body = "\n".join([*types, f"scan_chunk<KERNEL_plan, State>({', '.join(functions)});"])
    outer, _, inner = (axis.extent for axis in elements.over)
    blocks = ceil_div(outer * inner, tiling.rows * tiling.width) * tiling.chunks
    threads = tiling.rows * tiling.segments * tiling.width
    plan = _plan(routine, elements, tiling)
    return calling(["scans.h"], routine, body, stored_element, blocks=blocks, threads=threads, declarations=plan)


def _plan(routine: Routine, elements: Formula, tiling: Tiling) -> str:
    constants = dict(zip(("outer", "length", "inner"), (axis.extent for axis in elements.over))) | tiling._asdict()
    constants |= {name: routine.params[name] for name in ("reverse", "totals")}
    listed = ", ".join(f"{name.upper()} = {int(value)}" for name, value in constants.items())
    index = "u64" if elements.needs_wide_indices else "u32"
    return f"struct KERNEL_plan {{\n  typedef {index} Index;\n  static constexpr Index {listed};\n}};\n"


def _totals(routine: Routine, parts: Sequence[Scalar]) -> list[str]:
    if routine.params["tiling"].chunks == 1 or routine.params["totals"]:
        return []
    first = len(routine.operands) - len(parts)
    return [f"({syntax.type_name(part.dtype)})b{slot}[at]" for slot, part in enumerate(parts, first)]


def _stores(routine: Routine, parts: Sequence[Scalar]) -> list[str]:
    stores = []
    for slot, (part, type) in enumerate(routine.params["stored"], len(routine.operands)):
        value, dtype = f"state.v{part}", parts[part].dtype
        narrowed = value if dtype == type.dtype else syntax.operation("convert", [value], dtype, type.dtype)
        stores.append(f"b{slot}[at] = {narrowed};")
    return stores


def _function(parameters: str, body: str) -> str:
    return f"[&]({parameters}) LAMBDA {{\n{body}".replace("\n", "\n  ") + "\n}"


def _struct(name: str, values: Sequence[Scalar]) -> str:
    fields = " ".join(f"{syntax.type_name(value.dtype)} v{place};" for place, value in enumerate(values))
    return f"struct {name} {{ {fields} }};"


def _fields(name: str, values: Sequence[Scalar]) -> dict[Node, str]:
    return {value: f"{name}.v{place}" for place, value in enumerate(values)}
