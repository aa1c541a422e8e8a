"""What `explain` found, as tables in which each kernel opens to show its source."""

from collections.abc import Sequence

from ofx.core.debug import errors
from ofx.core.runtime.backend import KernelReport
from ofx.core.runtime.memory import size_text
from ofx.display.markup import CODE, FAINT, Markup, code, element, table
from ofx.transforms.jit.explain import Collective, Report

# A page with more would be slow to show.
_MOST_ROWS = 300
_MOST_SOURCE_BYTES = 2**21


def lines_html(lines: Sequence[str]) -> Markup:
    return code("\n".join(errors.quote(line).strip() for line in lines if line))


def _kernel_row(kernel: KernelReport, with_source: bool) -> list[str]:
    name = element("summary", f"{kernel.name:.40}", style=f"{CODE};cursor:pointer;display:list-item")
    source = kernel.source if with_source else "See the report's kernels[i].source."
    opened = element("details", name, code(source, "max-height:30em;max-width:60em;overflow:auto"))
    return [opened, ", ".join(kernel.facts), size_text(kernel.bytes), lines_html(kernel.lines)]


def _collective_row(collective: Collective) -> list[str]:
    what = f"{collective.kind} over {', '.join(collective.axes)}"
    times = "any" if collective.count is None else f"{collective.count:,}"
    return [what, size_text(collective.bytes), times, collective.reason, lines_html([collective.line])]


def report_html(report: Report) -> str:
    kernels, collectives = report.kernels[:_MOST_ROWS], report.collectives[:_MOST_ROWS]
    with_source = sum(len(kernel.source) for kernel in kernels) <= _MOST_SOURCE_BYTES
    parts = [element("div", element("b", report.summary))]
    if kernels:
        rows = [_kernel_row(kernel, with_source) for kernel in kernels]
        parts.append(table(["Kernel", "Kind", "Memory touched", "From"], rows))
    if collectives:
        parts.append(table(["Collective", "Size", "Times", "Why", "From"], map(_collective_row, collectives)))
    if report.notes:
        rows = [[note.text, lines_html([note.line])] for note in report.notes[:_MOST_ROWS]]
        parts.append(table(["Note", "From"], rows))
    if left := len(report.kernels) + len(report.collectives) - len(kernels) - len(collectives):
        parts.append(element("div", f"and {left:,} more, in the report's kernels and collectives", style=FAINT))
    return element("div", *parts)
