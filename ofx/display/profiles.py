"""What `profile` measured, as a table with the slowest kernel first."""

from ofx.display.markup import CODE, FAINT, Markup, element, table
from ofx.display.reports import lines_html
from ofx.transforms.jit.profiling import HEADINGS, Profile

_MOST_ROWS = 100
_MOST_LINES = 6
_BAR_PIXELS = 80


def _bar(share: float) -> Markup:
    return element("div", style=f"width:{share * _BAR_PIXELS:.0f}px;height:10px;margin-top:4px;background:#4c8ed9")


def profile_html(profile: Profile) -> str:
    total = profile.seconds or 1.0
    rows = [
        [
            _bar(kernel.seconds / total),
            *[element("span", figure, style="white-space:nowrap") for figure in figures],
            element("span", f"{kernel.name:.40}", style=CODE),
            lines_html(kernel.lines[:_MOST_LINES]),
        ]
        for kernel, figures in profile.rows()[:_MOST_ROWS]
    ]
    parts = [element("div", element("b", profile.summary)), table(["", *HEADINGS, "Kernel", "From"], rows)]
    if left := len(profile.kernels) - len(rows):
        parts.append(element("div", f"and {left:,} more, in the profile's kernels", style=FAINT))
    return element("div", *parts)
