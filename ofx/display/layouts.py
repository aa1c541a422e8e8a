"""Meshes, and which device holds which piece of an array, as HTML and as text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofx.core.ir.types import ArrayType, Shape
from ofx.core.sharding.layout import Layout, NamedSharding, Split
from ofx.core.sharding.mesh import AbstractMesh
from ofx.display.markup import CODE, FAINT, Markup, code, element

_MOST_DRAWN = 256
# A piece's place in the array as text, and the positions in the mesh that hold it.
Cell = tuple[str, list[int]]


def _label(mesh: AbstractMesh, position: int) -> str:
    return str(getattr(mesh, "device_list", range(mesh.size))[position])


def _grid(mesh: AbstractMesh, rows: Sequence[Sequence[Cell]], caption: str, joint: str = " ") -> Markup:
    def cell(place: str, positions: list[int]) -> Markup:
        names = joint.join(_label(mesh, position) for position in positions[:8]) + (" …" if len(positions) > 8 else "")
        colour = f"background:hsl({positions[0] * 137.5 % 360:.0f},60%,85%);color:#111;border:2px solid #fff"
        style = f"{CODE};{colour};padding:8px 10px;text-align:center;max-width:16em;white-space:normal"
        return element("td", element("div", names), element("div", place, style=FAINT), style=style)

    lines = [element("tr", *[cell(*each) for each in row]) for row in rows] if mesh.size <= _MOST_DRAWN else []
    drawn = element("table", *lines, style="border-collapse:collapse;margin:0")
    return element("div", drawn, element("div", caption, style=f"{CODE};{FAINT}"))


def mesh_html(mesh: AbstractMesh) -> str | None:
    if mesh.empty:
        return None

    def place(position: int) -> str:
        return " ".join(f"{name}={i}" for name, i in zip(mesh.axis_names, np.unravel_index(position, mesh.axis_sizes)))

    positions = np.arange(min(mesh.size, _MOST_DRAWN * mesh.axis_sizes[-1])).reshape(-1, mesh.axis_sizes[-1])
    return _grid(mesh, [[(place(at), [at]) for at in row] for row in positions.tolist()], repr(mesh))


def _pieces(mesh: AbstractMesh, layout: Layout, shape: Shape | None) -> list[list[Cell]]:
    """A row for each piece of the leading dimensions, and a column for each piece of the last."""

    def written(part: slice) -> str:
        if part.start is None:
            return ":"
        return f"{part.start}:{part.stop}" if shape else f"part {part.start}"

    counts = tuple(map(mesh.count, layout.splits))
    holders: dict[Any, list[int]] = defaultdict(list)
    for position in range(mesh.size):
        holders[tuple(part.start or 0 for part in layout.part_at(counts, mesh, position))].append(position)
    rows: dict[Any, list[Cell]] = defaultdict(list)
    for corner, positions in sorted(holders.items()):
        parts = layout.part_at(shape or counts, mesh, positions[0])
        rows[corner[:-1]].append((f"[{', '.join(map(written, parts))}]", positions))
    return list(rows.values())


def pieces_html(mesh: AbstractMesh, layout: Layout, shape: Shape | None) -> Markup:
    caption = ", ".join(f"{name}: {layout.along(name)}" for name in mesh.axis_names)
    return _grid(mesh, _pieces(mesh, layout, shape) if mesh.size <= _MOST_DRAWN else [], caption)


def sharding_html(sharding: NamedSharding) -> str:
    dims = [placement.dim for placement in sharding.sbp if isinstance(placement, Split)]
    rank = max([2, *(dim + 1 if dim >= 0 else -dim for dim in dims)])
    layout = sharding.spec.layout(ArrayType((1,) * rank, np.dtype(bool)), sharding.mesh)
    return element("div", code(repr(sharding)), pieces_html(sharding.mesh, layout, None))


def pieces_text(shape: Shape, sharding: Any) -> str:
    if not isinstance(sharding, NamedSharding):
        return f"[{', '.join(':' * len(shape))}] on {sharding.device}"
    mesh = sharding.mesh
    rows = _pieces(mesh, sharding.spec.layout(ArrayType(shape, np.dtype(bool)), mesh), shape)
    texts = [
        [f"{place} on {','.join(_label(mesh, at) for at in positions)}" for place, positions in row] for row in rows
    ]
    width = max(len(text) for row in texts for text in row)
    rule = "+" + f"{'-' * (width + 2)}+" * len(texts[0])
    return "\n".join([rule, *(f"| {' | '.join(text.ljust(width) for text in row)} |\n{rule}" for row in texts)])
