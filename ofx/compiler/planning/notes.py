"""Saying why a large intermediate is stored, or a loop stays outside a kernel, for `explain`."""

from collections.abc import Container, Iterator, Sequence

from ofx.compiler.fusion.fuse import Task
from ofx.compiler.primitives import join_p, matmul_p, place_p, repeat_p, uninitialized_p
from ofx.core.ir.program import Equation, Var
from ofx.core.runtime.backend import Note
from ofx.core.runtime.memory import size_text

_LARGE_BYTES = 2**26


def of_loop(equation: Equation) -> list[Note]:
    reason = equation.params["reason"] if equation.primitive is repeat_p else ""
    return [Note(f"A loop launches its kernels at every step, because {reason}.", equation.line)] if reason else []


def of_stored(tasks: Sequence[Task], needed: Container[Var], outputs: Container[Var]) -> Iterator[Note]:
    for task in tasks:
        for equation in [root.equation for root in task.roots.values() if not root.base] or [task.equation]:
            if equation.primitive in (uninitialized_p, place_p) or equation.primitive.is_barrier:
                continue
            for var in equation.outputs:
                if var.type.nbytes >= _LARGE_BYTES and var in needed and var not in outputs:
                    readers = sorted((x for x in task.consumers if var in x.reads), key=lambda x: x.order)
                    text = f"{var.type} ({size_text(var.type.nbytes)}) is stored, because {_reason(task, readers)}."
                    yield Note(text, equation.line)


def _reason(maker: Task, readers: list[Task]) -> str:
    if not maker.roots and maker.equation.primitive is not join_p:
        return f"{_name(maker.equation)} makes it"
    if opaque := [reader for reader in readers if not reader.roots]:
        return f"{_name(opaque[0].equation)} reads it from memory"
    if len(readers) > 1:
        return f"{len(readers)} kernels read it, which is cheaper than computing it in each"
    return "the kernel that reads it takes its elements in another order, or must wait for another step"


def _name(equation: Equation) -> str:
    names = {matmul_p: "the library's matrix product", repeat_p: "a loop"}
    return names.get(equation.primitive, f"a step of its own ({equation.primitive})")
