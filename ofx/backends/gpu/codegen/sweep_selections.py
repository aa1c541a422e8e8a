"""The part of a sweep's kernel that finds the lowest keys of its lines, over fragments_lowest.h."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.substitution import Substitution
from ofx.backends.gpu.codegen.tiles import TileWriter, Variable
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.scalar import TRUE, Scalar
from ofx.kernel.loop_ir import Store
from ofx.kernel.sweep_ir import Sweep, selections_in


class Selections:
    """A tile is `across` squares long."""

    def __init__(self, sweep: Sweep, writer: TileWriter, across: int) -> None:
        self.selections, self.writer, self.across = sweep.selections, writer, across
        writer.headers += ["fragments_lowest.h"] * bool(self.selections)

    @property
    def gain_by_jumps(self) -> bool:
        """Whether to take tiles out of order. In order, keys that fall along a line would all be inserted."""
        return {selection.value.dtype for selection in self.selections} == {dtypes.int32}

    def start(self, first: str) -> None:
        for i, selection in enumerate(self.selections):
            kind = "FirstLowest" if selection.value.dtype == dtypes.float32 else f"Lowest<{selection.place.extent}>"
            self.writer.line(f"{kind} lowest{i}[{self.writer.squares}][LINES_PER_LANE];")
            self._on_each_line(f"lowest{i}[m][slot].start({first});")

    @contextmanager
    def taking(self, first: str) -> Iterator[None]:
        """Takes the keys that the body notes, which are those of the tile from position `first`."""
        shape = f"[{self.writer.squares}][LINES_PER_LANE][{self.across} * PLACES]"
        for i, selection in enumerate(self.selections):
            self.writer.line(f"{syntax.type_name(selection.value.dtype)} keys{i}{shape};")
        yield
        for i in range(len(self.selections)):
            self._on_each_line(f"lowest{i}[m][slot].take(keys{i}[m][slot], {first});")

    def note(self, keys: Sequence[Scalar]) -> None:
        """Within `each_run`."""
        for i, key in enumerate(keys):
            for lane, code in enumerate(self.writer.lanes(key)):
                self.writer.line(f"keys{i}[m][slot][n * PLACES + part / LINES_PER_LANE * RUN + {lane}] = {code};")

    def store(self, stores: Sequence[Store]) -> list[Store]:
        """Does those of `stores` that take a selection, and returns the others."""
        writer, leads = self.writer, Variable(dtypes.bool_, "(place_of(0) == 0)", frozenset())
        for i, selection in enumerate(self.selections):
            name, count = f"lowest{i}[m][slot]", selection.place.extent
            codes = {selection: "(i32)entry", selection.giving("key"): f"{name}.key_of(entry)"}
            given = {result: Variable(result.dtype, code, frozenset()) for result, code in codes.items()}
            places = f"int place = 0; place < {count}; place++"
            with writer.each_line(), writer.lanes_along(Axis("lane", 1)), writer.loop(places, 1):
                writer.line(f"const i64 entry = {name}.pop();")
                writer.bind(selection.place, ["place"])
                writer.set(leads, *given.values())
                own = [store for store in stores if selections_in([store]) == [selection]]
                writer.store_real(list(map(Substitution(given, writer.lane, TRUE), own)), leads)
        return [store for store in stores if not selections_in([store])]

    def _on_each_line(self, statement: str) -> None:
        self.writer.line(f"EACH(m, {self.writer.squares}) EACH(slot, LINES_PER_LANE) {statement}")
