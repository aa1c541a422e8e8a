"""The schedule of a sweep: a block keeps its own lines in registers, and streams the others through shared memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.codegen.matrix_cores import MatrixCores
from ofx.backends.gpu.codegen.substitution import Substitution
from ofx.backends.gpu.codegen.sweep_selections import Selections
from ofx.backends.gpu.codegen.sweep_terms import MODERATE_PEAK, Terms, found_peak, line_values
from ofx.backends.gpu.codegen.tiles import (
    SIDE,
    TILE_ALIGNMENT,
    WAVES,
    Span,
    Tile,
    TileWriter,
    Variable,
    counter,
    in_squares,
)
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Axis
from ofx.core.ir.interning import in_order
from ofx.core.ir.scalar import TRUE, Load, Scalar
from ofx.kernel.loop_ir import Store, identity
from ofx.kernel.sizes import ceil_div, round_up
from ofx.kernel.sweep_ir import PLACE_BYTES, SQUARE, SQUARES_PER_WORD, Sweep, feature_of
from ofx.kernel.tile_ir import Dot

# Blocks that run together should stream no more than this, which then stays in the cache.
_CACHED_BYTES = 2**24
_CROWDED_REGISTERS = 136
# Operands and sums that leave a thread within 256 registers, and so keep the sums out of CDNA's accumulator registers.
_LEAN_REGISTERS = 152
# Jumps of this share of a line visit it most evenly.
_GOLDEN = 0.618
_MINUS_INFINITY = scalar.const(-math.inf, dtypes.float32)
_EVERYWHERE: frozenset[Axis] = frozenset()


class Tiling(NamedTuple):
    """A wavefront's squares of own lines, the streamed lines of a tile, and the blocks on a processor."""

    squares: int
    lines: int
    residents: int
    # Whether the own operands of scores stay in shared memory, where registers are too few for them.
    shares_own: bool
    fetches_ahead: bool = True


def choose_tilings(sweep: Sweep, hardware: Hardware, cores: MatrixCores) -> list[Tiling]:
    """First the longest tiles that registers and shared memory have room for. Small blocks overlap each other best."""

    def line_bytes(values: Sequence[Scalar]) -> int:
        return sum(_features(x).length * x.dtype.itemsize for x in values)

    held = line_bytes([dot.right for dot in sweep.scores if not _in_teams(dot, sweep, cores)])
    copies = cores.operand_copies * (2 if sweep.exact and cores.rounds and held else 1)
    streamed, kept = line_bytes(_streamed_operands(sweep)), held * copies + line_bytes(sweep.mixes)
    kept += sum(selection.place.extent for selection in sweep.selections) * PLACE_BYTES
    crowded = kept * SIDE // (4 * hardware.wavefront) > _CROWDED_REGISTERS
    shares_own = crowded and held * SQUARE + 3 * SIDE * streamed <= hardware.shared_bytes
    kept, room = kept - held * copies * shares_own, hardware.shared_bytes - held * SQUARE * shares_own

    def registers(lines: int) -> int:
        return (kept + 4 * lines * len(sweep.scores)) * SIDE // (4 * hardware.wavefront)

    lines = SQUARE
    while lines > SIDE and (
        registers(lines) > cores.tile_registers or 4 * lines * streamed > room or lines >= 2 * sweep.streamed.extent
    ):
        lines //= 2
    # A third block on a processor is worth a tight fit, which a bias or mask from memory would not leave.
    is_lean = not any(isinstance(node, Load) and {sweep.own, sweep.streamed} <= node.axes for node in sweep.nodes)
    fits_three = cores.shared_operand_dtypes and not held and is_lean and registers(lines) <= 128
    tiling = Tiling(squares=1, lines=lines, residents=3 if fits_three else 1, shares_own=shares_own)
    # Without wgmma each wavefront reads whole tiles from shared memory, and a second square of lines halves that.
    blocks = sweep.split.extent * sweep.batch.extent * ceil_div(sweep.own.extent, 2 * SQUARE)
    may_double = blocks >= hardware.processors and sweep.own.extent > SQUARE and is_lean
    if cores.copies_ahead:
        short = min(lines, SQUARE // 2)
        doubles = may_double and held and not shares_own and 2 * registers(short) <= cores.tile_registers
        return [Tiling(2, short, residents=1, shares_own=False), tiling] if doubles else [tiling]
    shapes = dict.fromkeys([(2, lines), (2, max(lines // 2, SIDE))] * may_double + [(1, lines)] * (not shares_own))
    lean = [
        Tiling(squares, length, residents=2, shares_own=False)
        for squares, length in shapes
        if squares * registers(length) + length * streamed // (4 * WAVES * hardware.wavefront) <= _LEAN_REGISTERS
    ]
    return [*lean, tiling, tiling._replace(lines=max(lines // 2, SIDE), fetches_ahead=False)]


def render_sweep(sweep: Sweep, hardware: Hardware, cores: MatrixCores) -> Iterator[Entry]:
    """The kernel, and then others for the same work that need fewer registers."""
    return (_SweepWriter(sweep, hardware, cores, each).write() for each in choose_tilings(sweep, hardware, cores))


def _in_teams(score: Dot, sweep: Sweep, cores: MatrixCores) -> bool:
    """Whether an instruction reads both of its operands from shared memory. It would cut float32 short."""
    return score.right.dtype in cores.shared_operand_dtypes or (sweep.factors == "rounded" and cores.is_asynchronous)


def _sides(score: Dot, sweep: Sweep) -> tuple[Scalar, Scalar]:
    """The own operand of a score, and the streamed one."""
    return (score.right, score.left) if sweep.streamed in score.left.axes else (score.left, score.right)


def _streamed_operands(sweep: Sweep) -> list[Scalar]:
    return list(dict.fromkeys([*(_sides(dot, sweep)[1] for dot in sweep.scores), *(mix.right for mix in sweep.mixes)]))


def _features(value: Scalar) -> Span:
    return Span(feature_of(value), ZERO, in_squares(feature_of(value).extent))


class _SweepWriter:
    """Shared memory has two stages. One holds the tiles of `tile`, while the other is filled for `following`."""

    def __init__(self, sweep: Sweep, hardware: Hardware, cores: MatrixCores, tiling: Tiling) -> None:
        self.sweep, self.tiling, self.shortcuts = sweep, tiling, sweep.shortcuts
        self.writer = TileWriter(sweep, hardware, cores, sweep.own, tiling.squares)
        self.writer.fetches_ahead &= tiling.fetches_ahead
        self.folds, self.mixes, self.scores, self.peak = sweep.folds, sweep.mixes, sweep.scores, found_peak(sweep)
        self.tile_count, self.across = ceil_div(sweep.streamed.extent, tiling.lines), tiling.lines // SIDE
        self.selections = Selections(sweep, self.writer, self.across)
        # The tiles that a block takes, as C++.
        self.first, self.stop = ("first", "stop") if sweep.split.extent > 1 else ("0", str(self.tile_count))
        self.is_ragged = sweep.streamed.extent % tiling.lines > 0
        self.variants = [Terms(sweep, plain=True)]
        self.may_doubt = bool(self.shortcuts and (self.shortcuts.gates or self.variants[0].needs_moderate_peak))
        if self.may_doubt or self.is_ragged:
            self.variants.append(Terms(sweep, plain=False))
        # Where a maximum that keeps NaN takes several instructions, the sum of the weights shows a NaN instead.
        self.total = self.variants[0].total if self.may_doubt and not cores.has_nan_maximum else None
        own_values, streamed_values = line_values(sweep, [root for terms in self.variants for root in terms.roots])
        self.own_values = {x: Variable(x.dtype, f"own{i}[m][slot]", _EVERYWHERE) for i, x in enumerate(own_values)}

        self.tiles: dict[Scalar, Tile] = {}
        end = 0
        for operand in _streamed_operands(sweep):
            self.tiles[operand] = self._tile(operand, tiling.lines, end)
            end = self.tiles[operand].end
        # Each streamed line's shared values lie beside the tiles.
        self.notes: dict[Scalar, str] = {}
        for value in streamed_values:
            self.notes[value] = f"(({syntax.element_name(value.dtype)}*)({{stage}} + {end}))"
            end += tiling.lines * value.dtype.itemsize
        self.stage_bytes = round_up(end, TILE_ALIGNMENT)
        end = 2 * self.stage_bytes
        self.own_tiles: dict[Dot, Tile] = {}
        for score in self.scores:
            if _in_teams(score, sweep, cores) or tiling.shares_own:
                self.own_tiles[score] = self._tile(score.right, self.writer.own_lines, end)
                end = self.own_tiles[score].end
        self.tile_bytes = end
        # AMD's shared memory is a power of two, as the stages often are, so there the votes borrow a stage.
        self.votes = end if cores.copies_ahead else 0

    def _tile(self, operand: Scalar, lines: int, offset: int) -> Tile:
        special = {"exact": "SPLIT", "rounded": "ROUNDED"}.get(self.sweep.factors, "")
        is_special = self.writer.cores.rounds and operand.dtype == dtypes.float32
        return Tile(operand.dtype, lines, _features(operand).length, offset, special if is_special else "")

    def _format(self, dot: Dot) -> str:
        return self._tile(dot.right, SIDE, 0).format

    def write(self) -> Entry:
        writer, sweep = self.writer, self.sweep
        self._number_blocks()
        self._hold_own_lines()
        self._open_route()
        for i, mix in enumerate(self.mixes):
            writer.line(f"Sums mix{i}{writer.shape_of_sums(_features(mix).length)};")
        for i, fold in enumerate(self.folds):
            writer.line(f"{syntax.type_name(fold.dtype)} fold{i}[{self.tiling.squares}][LINES_PER_LANE];")
        self.selections.start(f"{self.first} * {self.tiling.lines}")
        if self.peak and self.may_doubt:
            # A second attempt, without shortcuts, is for rows that turn out to be masked entirely or huge.
            with writer.block("for (;; careful = true)"):
                writer.line("bool doubt = false;")
                self._write_sweep()
                self._check_peaks()
        else:
            self._write_sweep()
        self._write_results()
        blocks = sweep.split.extent * sweep.batch.extent * writer.own_tiles
        return writer.entry("sweep", blocks, max(self.tile_bytes, self.votes + 4 * WAVES), self.tiling.residents)

    def _number_blocks(self) -> None:
        """Under a causal mask the last rows and the first columns take longest, so they start first."""
        writer, sweep, count = self.writer, self.sweep, self.writer.own_tiles
        streamed_bytes = self.stage_bytes * self.tile_count
        most = max(1, min(_CACHED_BYTES // max(streamed_bytes, 1), sweep.batch.extent))
        together = next(size for size in range(most, 0, -1) if sweep.batch.extent % size == 0)
        block, each_split = "blockIdx.x", sweep.batch.extent * count
        if sweep.split.extent > 1:
            block, tiles = f"blockIdx.x % {each_split}", sweep.part // self.tiling.lines
            writer.bind_axis(sweep.split, "split", f"blockIdx.x / {each_split}")
            writer.line(f"const int first = split * {tiles}, stop = least(first + {tiles}, {self.tile_count});")
        batch = f"{block} / {count * together} * {together} + {block} % {together}"
        writer.bind_axis(sweep.batch, "batch", batch)
        turn = f"{block} / {together} % {count}"
        writer.take_own_tile(f"{count - 1} - {turn}" if sweep.own.name == "row" else turn)

    def _address(self, start: Load | Store) -> str:
        return f"b{start.slot} + {self.writer.value(start.offset)[0]}"

    def _open_route(self) -> None:
        writer, shortcuts = self.writer, self.shortcuts
        careful = writer.value(shortcuts.is_wary)[0] if shortcuts else "false"
        if shortcuts and self.may_doubt and not self.peak:
            careful = f"any_of({self._address(shortcuts.doubts)}, {shortcuts.doubt_count})"
        writer.line(f"bool careful = {careful};")
        if shortcuts and shortcuts.route:
            words = ceil_div(self.sweep.streamed.extent, SQUARE * SQUARES_PER_WORD)
            table, start = f"{ceil_div(self.sweep.own.extent, SQUARE)}, {words}", self._address(shortcuts.route)
            writer.line(f"const Route<{writer.own_lines // SQUARE}, {table}> route{{{start}, top / {SQUARE}}};")
            # Four wavefronts decide together, since on Hopper they multiply together.
            first = f"top / {SQUARE} + first_line_of<{self.tiling.squares}>(0) / {SQUARE}"
            writer.line(f"const Route<{self.tiling.squares}, {table}> team{{{start}, {first}}};")

    def _hold_own_lines(self) -> None:
        writer, squares = self.writer, self.tiling.squares
        for i, value in enumerate(self.own_values):
            writer.line(f"{syntax.type_name(value.dtype)} own{i}[{squares}][LINES_PER_LANE];")
            with writer.each_line():
                writer.line(f"own{i}[m][slot] = {writer.value(value)[0]};")
        for i, score in enumerate(self.scores):
            operand, span = _sides(score, self.sweep)[0], _features(score.right)
            if score in self.own_tiles:
                through = "rounded" if self._format(score) == "ROUNDED" else ""
                writer.copy(operand, writer.own_span, span, self.own_tiles[score].in_stage("tiles"), through)
                continue
            writer.line(f"Sums lines{i}[{squares}][{span.length // SIDE}];")
            place = f"held_place<{self._format(score)}, {span.length // SIDE}>(n, at)"
            with writer.each_run(span.length // SIDE, place if writer.cores.pairs_depths else None):
                along = writer.along_runs(span)
                value = scalar.convert(along(operand), dtypes.float32)
                self._assign(f"lines{i}", scalar.select(along.inside, value, scalar.zero(value.dtype)))
            self._narrow(f"held{i}", f"lines{i}", score, span.length // SIDE)

    def _assign(self, sums: str, value: Scalar) -> None:
        lanes = self.writer.lanes(value)
        self.writer.line(" ".join(f"{sums}[m][n].at[at + {lane}] = {code};" for lane, code in enumerate(lanes)))

    def _narrow(self, name: str, sums: str, dot: Dot, count: int) -> None:
        kind, squares = self._format(dot), self.tiling.squares
        self.writer.line(f"Fragment<{kind}> {name}[{squares}][{count}];")
        self.writer.line(f"EACH(m, {squares}) EACH(n, {count}) {name}[m][n] = narrow<{kind}>({sums}[m][n]);")

    def _write_sweep(self) -> None:
        writer, lines = self.writer, self.tiling.lines
        for i, mix in enumerate(self.mixes):
            writer.line(f"EACH(m, {self.tiling.squares}) EACH(n, {_features(mix).length // SIDE}) mix{i}[m][n] = {{}};")
        for i, fold in enumerate(self.folds):
            start = syntax.literal(identity(fold.operation, fold.dtype))
            writer.line(f"EACH(m, {self.tiling.squares}) EACH(slot, LINES_PER_LANE) fold{i}[m][slot] = {start};")
        header, following, has_tile, has_following = self._order_of_tiles()
        with writer.loop(header, 1):
            writer.line(f"const int following = {following}, square = tile / {SQUARE // lines};")
            writer.line(f"u8* const stage = tiles + turn * {self.stage_bytes};")
            writer.line(f"u8* const filling = tiles + (turn ^ 1) * {self.stage_bytes};")
            writer.line("await_tiles<0>();")
            span = self._span("following")
            copies = [(x, span, _features(x), tile.in_stage("filling")) for x, tile in self.tiles.items()]
            with writer.copying(copies, partial(self._refilling, has_following)):
                fetched = self._fetch_notes()
                with writer.block(f"if ({has_tile})"):
                    self._write_tile()
            self._write_notes(fetched)
            writer.line("tile = following;")
        writer.line("await_copies<0>();")
        with writer.each_line():
            for i, fold in enumerate(self.folds):
                if fold is not self.peak:
                    name = f"fold{i}[m][slot]"
                    writer.line(f"{name} = across_line({name}, {syntax.fold(fold.operation, fold.dtype)});")
                    if self.peak:  # Unfused, such a row subtracts infinity from itself.
                        is_masked = f"{self._peak} == {syntax.literal(_MINUS_INFINITY)}"
                        writer.line(f"if ({is_masked}) {name} = 0 * {self._peak};")

    def _order_of_tiles(self) -> tuple[str, str, str, str]:
        """The loop's header, the tile after `tile`, and whether each of those two exists."""
        first, stop, lines = self.first, self.stop, self.tiling.lines
        if self.selections.gain_by_jumps:
            tiles = min(self.sweep.part // lines, self.tile_count)
            counts = tiles * (self.tile_count % tiles or 1)
            jump = next(jump for jump in itertools.count(int(tiles * _GOLDEN)) if math.gcd(jump, counts) == 1)
            self.writer.line(f"const int jump = {jump} % ({stop} - {first});")
            header = f"int step = {first} - 1, tile = {first} - jump, turn = 0; step < {stop}; step++, turn ^= 1"
            following = f"tile + jump - (tile + jump < {stop} ? 0 : {stop} - {first})"
            return header, following, f"step >= {first}", f"step + 1 < {stop}"
        skips = bool(self.shortcuts and self.shortcuts.route and self.shortcuts.skips)
        following = f"careful ? tile + 1 : route.next<{SQUARE // lines}>(tile + 1)" if skips else "tile + 1"
        header = f"int tile = {first} - 1, turn = 0; tile < {stop}; turn ^= 1"
        return header, following, f"tile >= {first}", f"following < {stop}"

    @property
    def _peak(self) -> str:
        assert self.peak
        return f"fold{self.folds.index(self.peak)}[m][slot]"

    def _span(self, name: str) -> Span:
        lines = self.tiling.lines
        return Span(self.sweep.streamed, counter(name, self.tile_count).as_index() * lines, lines)

    @contextmanager
    def _refilling(self, has_following: str) -> Iterator[None]:
        with self.writer.block(f"if ({has_following})"):
            self.writer.bind(counter("following", self.tile_count), ["following"])
            yield

    def _fetch_notes(self) -> dict[Load, str]:
        """Loads what the notes are made of. They are finished after the tile, when those loads have arrived."""
        writer = self.writer
        loads = [node for node in in_order(self.notes, lambda node: isinstance(node, Load)) if isinstance(node, Load)]
        fetched = {load: writer.name("fetched") for load in loads}
        # Before it wrote a zero there, AMD's compiler would wait for all loads, those of the next tile too.
        start = "" if writer.fetches_ahead else " = 0"
        for load, name in fetched.items():
            writer.line(f"{syntax.type_name(load.dtype)} {name}{start};")
        if fetched:
            with self._noting():
                for load, name in fetched.items():
                    writer.line(f"{name} = {writer.value(load)[0]};")
        return fetched

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """One thread for each line of the following tile."""
        streamed, lines = self.sweep.streamed, self.tiling.lines
        with self.writer.block(f"if (threadIdx.x < {lines})"):
            self.writer.bind_axis(streamed, "noted", f"least(following * {lines} + threadIdx.x, {streamed.extent - 1})")
            yield

    def _write_notes(self, fetched: dict[Load, str]) -> None:
        if self.notes:
            with self._noting():
                for load, name in fetched.items():
                    self.writer.bind(load, [name])
                for value, note in self.notes.items():
                    self.writer.line(f"{note.format(stage='filling')}[threadIdx.x] = {self.writer.value(value)[0]};")

    def _write_tile(self) -> None:
        writer, shape = self.writer, self.writer.shape_of_sums(self.across * SIDE)
        for i, score in enumerate(self.scores):
            tile = self.tiles[_sides(score, self.sweep)[1]].in_stage("stage")
            writer.line(f"Sums scores{i}{shape};")
            if own := self.own_tiles.get(score):
                writer.line(f"multiply_tiles<false, false, false>(scores{i}, {own.in_stage('tiles')}, {tile}, 0);")
            else:
                writer.line(f"multiply<false, false>(scores{i}, held{i}, {tile});")
        for i, score in enumerate(self.scores):
            writer.line(f"finish<{self._format(score)}>(scores{i});")
        for i in range(len(self.mixes)):
            writer.line(f"Sums weights{i}{shape};")
        is_plain = [*["!careful"] * self.may_doubt, *[f"tile < {self.tile_count - 1}"] * self.is_ragged]
        is_plain += ["team.open_everywhere(square)"] if self.shortcuts and self.shortcuts.route else []
        headers = (f"if ({' && '.join(is_plain)})", "else") if len(self.variants) > 1 else ("",)
        for header, terms in zip(headers, self.variants):
            with writer.block(header):
                self._write_points(terms)
        for i, mix in enumerate(self.mixes):
            self._narrow(f"narrowed{i}", f"weights{i}", mix, self.across)
            writer.line(f"multiply<true, true>(mix{i}, narrowed{i}, {self.tiles[mix.right].in_stage('stage')});")
        for i, mix in enumerate(self.mixes):
            writer.line(f"finish<{self._format(mix)}>(mix{i});")

    def _write_points(self, terms: Terms) -> None:
        writer, run = self.writer, self.writer.lane.extent
        notes = {
            value: Variable(value.dtype, f"load<{run}>({note.format(stage='stage')} + place).at[{{lane}}]", _EVERYWHERE)
            for value, note in self.notes.items()
        }
        variables = [*terms.variables, *self.own_values.values(), *notes.values()]
        writer.bind(counter("tile", self.tile_count), ["tile"])
        along = writer.along_runs(self._span("tile"), self.own_values | notes, whole=terms.plain)
        if terms.logit:
            self._raise_peaks(terms, scalar.select(along.inside, along(terms.logit), _MINUS_INFINITY), variables)
        keys = [_or_identity(along, key, "min") for key in terms.keys]
        with self.selections.taking(f"tile * {self.tiling.lines}"), writer.each_run(self.across):
            writer.set(*variables)
            self.selections.note(keys)
            for i, term in terms.folds.items():
                operation = self.folds[i].operation
                self._fold_into(f"fold{i}[m][slot]", operation, _or_identity(along, term, operation))
            for i, weight in enumerate(terms.weights):
                self._assign(f"weights{i}", _or_identity(along, weight, "add"))
            writer.store_real([along(store) for store in terms.stores])

    def _fold_into(self, name: str, operation: str, value: Scalar) -> None:
        for code in self.writer.lanes(value):
            self.writer.line(f"{name} = {syntax.operation(operation, [name, code], value.dtype, value.dtype)};")

    def _raise_peaks(self, terms: Terms, logit: Scalar, variables: Sequence[Scalar]) -> None:
        """Takes the tile's logits into each line's peak, and scales the sums so far to match."""
        writer, squares, lowest = self.writer, self.tiling.squares, syntax.literal(_MINUS_INFINITY)
        writer.line(f"Sums logits[{squares}][{self.across}];")
        writer.line(f"float bases[{squares}][LINES_PER_LANE], shrink[{squares}][LINES_PER_LANE];")
        writer.line(f"EACH(m, {squares}) EACH(slot, LINES_PER_LANE) bases[m][slot] = {lowest};")
        with writer.each_run(self.across):
            writer.set(*variables)
            self._assign("logits", logit)
            if is_quick := terms.plain and self.total is not None:
                writer.line(" ".join(f"bases[m][slot] = fmaxf(bases[m][slot], {x});" for x in writer.lanes(logit)))
            else:
                self._fold_into("bases[m][slot]", "max", logit)
        with writer.each_line():
            fold = "[](float a, float b) { return fmaxf(a, b); }" if is_quick else syntax.fold("max", dtypes.float32)
            highest, larger = f"across_line(bases[m][slot], {fold})", "fmaxf" if is_quick else "maximum"
            writer.line(f"const float peak = {larger}({self._peak}, {highest} * {terms.scale!r}f);")
            if terms.needs_moderate_peak:
                writer.line(f"doubt |= !(fabsf(peak) < {MODERATE_PEAK}f);")
            writer.line(f"bases[m][slot] = {'' if terms.needs_moderate_peak else f'peak == {lowest} ? 0 : '}peak;")
            writer.line(f"shrink[m][slot] = quick_exp2f(({self._peak} - bases[m][slot]) * {terms.rate!r}f);")
            rescaled = [f"fold{i}[m][slot] *= shrink[m][slot];" for i in terms.folds]
            writer.line(" ".join([f"{self._peak} = peak;", *rescaled]))
        for i, mix in enumerate(self.mixes):
            with writer.each(m=squares, n=_features(mix).length // SIDE):
                writer.line(f"SCALE_LINES(mix{i}[m][n], shrink[m]);")

    def _check_peaks(self) -> None:
        writer, shortcuts = self.writer, self.shortcuts
        assert shortcuts
        limit = MODERATE_PEAK if self.variants[0].needs_moderate_peak else math.inf
        low, high = (syntax.literal(scalar.const(x, dtypes.float32)) for x in (max(shortcuts.lowest, -limit), limit))
        with writer.each_line():
            writer.line(f"doubt |= !({low} < {self._peak} && {self._peak} < {high});")
        if self.total is not None:
            with writer.each_line():
                writer.line(f"doubt |= fold{self.total}[m][slot] != fold{self.total}[m][slot];")
        if self.votes < self.tile_bytes:
            writer.line("__syncthreads();")
        writer.line(f"if (careful || !any_in_block<{writer.threads}>(doubt, (u32*)(tiles + {self.votes}))) break;")

    def _write_results(self) -> None:
        writer, sweep = self.writer, self.sweep
        given: dict[Scalar, Scalar] = {
            fold: Variable(fold.dtype, f"fold{i}[m][slot]", _EVERYWHERE) for i, fold in enumerate(self.folds)
        }
        for i, mix in enumerate(self.mixes):
            writer.line(f"settle(mix{i});")
            given[mix] = Variable(mix.dtype, f"mix{i}[m][n].at[at + {{lane}}]", _EVERYWHERE)
        for store in self.selections.store(sweep.stores):
            if not store.axes <= {sweep.batch, sweep.own, sweep.streamed, sweep.split}:
                writer.store_sums(store, _features(store.value), given, self.tile_bytes)
            elif sweep.streamed not in store.axes:
                with writer.each_line(), writer.lanes_along(Axis("lane", 1)):
                    leads = Variable(dtypes.bool_, "(place_of(0) == 0)", _EVERYWHERE)
                    writer.set(leads, *[given[fold] for fold in self.folds])
                    writer.store_real([Substitution(given, writer.lane, TRUE)(store)], leads)
        if self.shortcuts and self.peak:
            square = f"top / {SQUARE} + threadIdx.x"
            is_mine = f"threadIdx.x < {writer.own_lines // SQUARE} && {square} < {self.shortcuts.doubt_count}"
            is_mine += " && split == 0" * (sweep.split.extent > 1)
            writer.line(f"if ({is_mine}) ({self._address(self.shortcuts.doubts)})[{square}] = careful;")


def _or_identity(along: Substitution, term: Scalar, operation: str) -> Scalar:
    return scalar.select(along.inside, along(term), identity(operation, term.dtype))
