"""Autotuning: timing the schedules that the cost model ranks best for each long kernel, on the user's own card."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ofx.backends.gpu.compiled_module import Toolchain
from ofx.backends.gpu.machines import machine_of
from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.executable import GpuExecutable
from ofx.compiler import estimates
from ofx.compiler.cache import cached
from ofx.compiler.planning.plan import Branch, Buffer, Call, Launch, Plan, Repeat, Step, While
from ofx.compiler.target import Machine
from ofx.compiler.tile_search import best_few
from ofx.core.ir.index import Dynamic
from ofx.kernel.loop_ir import Kernel
from ofx.kernel.printer import show
from ofx.kernel.tile_ir import Contraction

_CANDIDATES, _LAUNCHES, _ROUNDS = 6, 4, 4
# A shorter kernel has little to gain. Another schedule must take at most this share of the time, which noise does not.
_LONG_SECONDS, _CLEAR_GAIN = 10e-6, 0.97


def tuned(plan: Plan, toolchain: Toolchain, context: Context) -> Plan:
    """`plan` with the quickest schedules. The compile cache keeps each verdict, so later runs give the same bits."""
    target, verdicts = toolchain.target(), dict[str, int]()
    machine = machine_of(toolchain.hardware, matrix_cores=True)

    def tune(step: Step) -> Step:
        if isinstance(step, Repeat | While):
            return dataclasses.replace(step, body=tuple(map(tune, step.body)))
        if isinstance(step, Branch):
            return dataclasses.replace(step, branches=tuple(tuple(map(tune, branch)) for branch in step.branches))
        if not isinstance(step, Launch) or len(options := candidates(step, machine)) < 2:
            return step
        if (key := f"tuning {target.name} {show(step.calls[0].kernel)}") not in verdicts:
            verdicts[key] = cached(key, lambda: _quickest(options, toolchain, context))
        return options[verdicts[key]]

    return dataclasses.replace(plan, steps=tuple(map(tune, plan.steps)))


def candidates(launch: Launch, machine: Machine) -> list[Launch]:
    """The model's choice and then the next best, unless the time depends on where data points."""
    (nest, buffers), *others = launch.calls
    gathers = any(isinstance(node, Dynamic) and node.axes for node in nest.nodes)
    if others or gathers or estimates.of_step(machine, launch) < _LONG_SECONDS:
        return [launch]
    if isinstance(nest, Contraction):
        return [dataclasses.replace(launch, calls=(Call(x, buffers),)) for x in best_few(nest, machine, _CANDIDATES)]
    count = _CANDIDATES if isinstance(nest, Kernel) and not nest.loops else 1
    return [dataclasses.replace(launch, rank=rank) for rank in range(count)]


def _quickest(options: Sequence[Launch], toolchain: Toolchain, context: Context) -> int:
    [(nest, buffers)] = options[0].calls
    scratch = tuple(Buffer("argument", place, buffer.nbytes) for place, buffer in enumerate(buffers))
    launches = [dataclasses.replace(each, calls=(Call(each.calls[0].kernel, scratch),)) for each in options]
    compiled = toolchain.assemble(Plan(tuple(buffer.nbytes for buffer in buffers), (), 0, (), tuple(launches)))
    # Zero is the one index that is in any array, and one is a divisor that takes no detour.
    values = [np.full(buffer.nbytes // x.itemsize, x.kind not in "iu", x) for buffer, x in zip(buffers, nest.slots)]
    with context:
        arguments = list(map(context.upload, values))
    times = []
    for step in compiled.plan.steps:
        run = GpuExecutable(
            compiled._replace(plan=dataclasses.replace(compiled.plan, steps=(step,) * _LAUNCHES)), context
        )
        with context:
            events = [context.driver.create_event(timed=True) for _ in range(_ROUNDS)]
            for event in events:
                run(*arguments)
                context.driver.record_event(event, context.stream)
            context.wait()
            times.append(min(map(context.driver.seconds_between, events, events[1:])))
            for event in events:
                context.driver.destroy_event(event)
    return int(np.argmin([times[0] * _CLEAR_GAIN, *times[1:]]))
