"""Hopper's persistent product, in which each team of a block has one role (warp specialisation).

The *producer* fills the ring of stages, running on from one tile into the next. *Consumers* multiply, and leave their
sums in shared memory for the teams that do the epilogue. Roles meet only at barriers that count arrivals, so that
memory, the matrix cores and the other arithmetic all work at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ofx.backends.gpu.codegen.epilogue import Epilogue
from ofx.backends.gpu.codegen.pipeline import AsynchronousPipeline
from ofx.backends.gpu.codegen.tiles import SIDE, WAVES
from ofx.compiler.staged_cost import Registers
from ofx.kernel.tiling import Staging


class SpecializedPipeline(AsynchronousPipeline):
    """The ring lies after the epilogue's tile."""

    def write_roles(
        self, staging: Staging, registers: Registers, epilogue: Epilogue, tiles: int, take: Callable[[str], None]
    ) -> int:
        """`take` binds the indices of a tile, given its number. Returns the shared memory needed."""
        writer, wavefront, ends = self.writer, self.writer.hardware.wavefront, staging.helpers > 1
        team = WAVES * wavefront
        self.tiles, self.take, self.registers = tiles, take, registers
        self._declare(team)
        self.open("emptied", self.stages, staging.teams * (team if self._holds_left else WAVES))
        if self._transposes:
            self.open("turned", self.stages, team)
        if ends:
            self.open("gathered", 1, staging.teams * team)
            self.open("drained", 1, (staging.helpers - 1) * team)
        writer.line("__syncthreads();")
        # A value that comes from a shuffle is known to be the same in all lanes.
        writer.line(f"const u32 team = __shfl_sync(~0u, threadIdx.x / {team}, 0);")
        writer.line(f"u8* const ring = tiles + {ends * epilogue.tile.end};")
        with writer.role(f"if (team < {staging.teams})", 0, staging.teams * team, 1):
            self._take_registers(registers.consumer)
            self._consume(epilogue, ends)
        # A thread that waited but never arrived could be lapped, so those with nothing to copy leave.
        producers = team if self._transposes or len(self.bulk) < len(self.operands) else wavefront
        with writer.role(f"else if (team == {staging.teams})", staging.teams * team, producers, 2):
            self._take_registers(registers.producer)
            writer.line(f"if (rank >= {producers}) return;")
            self._produce(epilogue)
        if ends:
            with writer.role("else", (staging.teams + 1) * team, (staging.helpers - 1) * team, 3):
                self._take_registers(registers.epilogue)
                with self._each_tile():
                    needed = epilogue.write_from_tile("await_phase(gathered, visit & 1);", registers.epilogue // 3)
                    writer.line("arrive(drained);")
            assert needed == epilogue.tile.end
        writer.threads = (staging.teams + staging.helpers) * team
        return ends * epilogue.tile.end + self.shared_bytes

    def _take_registers(self, count: int) -> None:
        self.writer.line(f"take_registers<{count}, {self.registers.usual}>();")

    @contextmanager
    def _each_tile(self) -> Iterator[None]:
        with self.writer.loop(f"u32 tile = blockIdx.x, visit = 0; tile < {self.tiles}; tile += gridDim.x, visit++", 1):
            self.take("tile")
            yield

    def _consume(self, epilogue: Epilogue, hands_over: bool) -> None:
        writer = self.writer
        writer.line(f"Cursor<{self.stages}> read;")
        widest = str(self.registers.widest // SIDE)
        writer.use_instructions(
            min(self.registers.widest, epilogue.tile.width),
            epilogue.tile.width % self.registers.widest or self.registers.widest,
        )
        with self._each_tile():
            writer.line(f"Sums sums[1]{writer.shape_of_sums(epilogue.tile.width)} = {{}};")
            writer.line(self._pins)
            # Each thread arrives for what it has read itself, and one lane will do for what wgmma has.
            leader = "" if self._holds_left else " && lane_number() == 0"
            release = f"if (slice > first{leader}) arrive(emptied + read.before());"
            with writer.loop("int slice = first; slice < stop; slice++, read.advance()", 1):
                writer.line(f"u8* const stage = ring + read.turn * {self.stage_bytes};")
                writer.line(f"await_phase({'turned' if self._transposes else 'filled'} + read.turn, read.lap);")
                if self._holds_left:
                    writer.line(f"await_products<0>(); {release}")
                    tiles = {
                        x.right: x.right.tile.transposed if x.right.turned else x.right.tile for x in self.products
                    }
                    self._start_from_registers({right: tile.in_stage("stage") for right, tile in tiles.items()}, widest)
                else:
                    self._multiply("multiply_in_teams", widest)
                    writer.line(f"await_products<{len(self.products)}>(); {release}")
            writer.line(f"await_products<0>(); {self._pins}")
            writer.line(release.replace("slice", "stop"))
            if hands_over:
                writer.line("await_phase(drained, ~visit & 1);")
                epilogue.gather()
                writer.line("arrive(gathered);")
            else:
                epilogue.write_from_registers()

    def _produce(self, epilogue: Epilogue) -> None:
        writer = self.writer
        writer.line(f"Cursor<{self.stages}> fill, turn;")
        self._declare_transposer()
        # Slices are transposed this far behind, so that copies are on their way meanwhile and consumers have the rest.
        lag = max(self.stages - 2, 1)
        writer.line("int behind = 0;")
        with self._each_tile():
            with writer.loop("int slice = first; slice < stop; slice++, fill.advance()", 1):
                writer.line("const u32 refilled = fill.turn;")
                writer.line(f"u8* const filling = ring + refilled * {self.stage_bytes};")
                writer.bind_axis(self.ahead, "ahead", "slice")
                writer.line("await_phase(emptied + refilled, fill.lap ^ 1);")
                self._refill()
                writer.line("__syncwarp();")
                self._transpose(f"for (behind++; behind > {lag}; behind--)")
            with writer.sealed(""):
                epilogue.prefetch()
        self._transpose("for (; behind > 0; behind--)")

    def _transpose(self, loop: str) -> None:
        if not self._transposes:
            return
        writer = self.writer
        with writer.block(loop):
            writer.line("await_phase(filled + turn.turn, turn.lap);")
            for tile in dict.fromkeys(product.right.tile for product in self.products):
                tiles = (each.in_stage(f"ring + turn.turn * {self.stage_bytes}") for each in (tile.transposed, tile))
                writer.line(f"transpose({', '.join(tiles)}, [] {{ {writer.barrier} }});")
            writer.line("arrive(turned + turn.turn);")
            writer.line("turn.advance();")
