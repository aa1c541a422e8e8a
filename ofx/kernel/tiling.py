"""Tile layouts: which elements of a product's operands and sums each lane of a wavefront holds.

A layout follows from the matrix instruction. The order of the terms of a sum is free, and so is the order of the lines
as long as the results follow it, so a lane is given whichever elements it can load as whole vectors. Positions here
are computed alike from integers and from `Index` expressions.
"""

from dataclasses import dataclass
from typing import Any, Literal

from ofx.core.ir.dtypes import DType
from ofx.kernel.sizes import ceil_div

# The rows of a staged tile come in runs of this many, one for each instruction of a team.
TEAM_ROWS = 64


@dataclass(frozen=True)
class MatrixInstruction:
    """What a wavefront multiplies at once. Each lane is on one *line* of the left operand and in one of `groups`.

    A lane gives `depths` terms for each of `left_slots` lines on the left, and for one line on the right. It gets the
    sums of its own left lines with the `right_slots` right lines of its group. `rate` is in multiply-adds for each
    processor and cycle.
    """

    name: str
    family: Literal["nvidia", "amd", "rdna3", "scalar"]
    dtype: DType
    sum_dtype: DType
    lanes: int
    groups: int
    left_slots: int
    right_slots: int
    depths: int
    rate: int
    # Whether the factors lose bits, as they do in TensorFloat-32.
    rounds: bool = False

    @property
    def lines(self) -> int:
        return self.lanes // self.groups

    @property
    def depth_groups(self) -> int:
        """Among how many groups the depth is shared out. Otherwise they all hold the same terms."""
        return self.groups if self.family in ("nvidia", "amd") else 1

    def place(self, lane: Any) -> tuple[Any, Any]:
        """A lane's line and group."""
        if self.family in ("nvidia", "scalar"):
            return lane // self.groups, lane % self.groups
        return lane % self.lines, lane // self.lines

    def right_line(self, line: Any, group: Any) -> tuple[Any, Any]:
        """The group, and the slot in it, that gets the sums of the right line which a lane gives."""
        if self.family == "scalar":
            return group, 0
        if self.family == "rdna3":
            return line % self.groups, line // self.groups
        return line // self.right_slots, line % self.right_slots


@dataclass(frozen=True)
class Tiling:
    """A wavefront's tile: `left_count` by `right_count` instructions, and `depth_count` deep in each step.

    If `transposed`, the columns of the product are the instruction's left lines. A lane's lines and terms come in
    *runs* of neighbours. `depth_parts` wavefronts share the depth of one tile (split-K within a block), and the tiles
    of a block come from `band` rows of tiles. A wavefront that `prefetches` loads each step during the one before.
    Registers are to leave room for `residents` blocks on a processor.
    """

    instruction: MatrixInstruction
    transposed: bool
    left_count: int
    right_count: int
    depth_count: int
    left_run: int
    right_run: int
    depth_run: int
    depth_parts: int = 1
    band: int = 1
    prefetches: bool = False
    residents: int = 1

    @property
    def left_slots(self) -> int:
        return self.left_count * self.instruction.left_slots

    @property
    def depth_slots(self) -> int:
        return self.depth_count * self.instruction.depths

    @property
    def sum_slots(self) -> int:
        return self.left_slots * self.right_count * self.instruction.right_slots

    @property
    def instructions(self) -> int:
        """The matrix instructions in a step."""
        return self.left_count * self.right_count * self.depth_count

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of a tile."""
        instruction = self.instruction
        left = self.left_slots * instruction.lines
        right = self.right_count * instruction.groups * instruction.right_slots
        return (right, left) if self.transposed else (left, right)

    @property
    def step(self) -> int:
        """The depth that a wavefront takes at a time."""
        return self.depth_slots * self.instruction.depth_groups

    def left_position(self, line: Any, slot: Any) -> Any:
        return _in_runs(line, self.instruction.lines, slot, self.left_run)

    def right_position(self, group: Any, within: Any, count: Any) -> Any:
        """Where the right line is that has slot `within` of `group` in the `count`-th instruction."""
        groups, slots = self.instruction.groups, self.instruction.right_slots
        # Long runs are vectors by themselves, and neighbouring lanes then store neighbouring ones.
        line = within * groups + group if self.right_run >= 4 else group * slots + within
        return _in_runs(line, groups * slots, count, self.right_run)

    def depth_position(self, group: Any, slot: Any) -> Any:
        groups = self.instruction.depth_groups
        return _in_runs(group, groups, slot, self.depth_run) if groups > 1 else slot

    def __str__(self) -> str:
        parts = f", depth in {self.depth_parts} parts" if self.depth_parts > 1 else ""
        return f"{self.instruction.name} on tiles of {self.shape[0]}x{self.shape[1]}x{self.step}{parts}"


def _in_runs(holder: Any, holders: int, slot: Any, run: int) -> Any:
    """The position of a holder's `slot`, if positions are dealt out `run` at a time."""
    return (slot // run * holders + holder) * run + slot % run


@dataclass(frozen=True)
class Staging:
    """A block's tile, whose operands pass through shared memory in slices `depth` deep, `stages` of them at a time.

    It is shared by `teams` of four wavefronts, each with `squares` times 16 of its rows. Registers are to leave room
    for `residents` blocks on a processor. This suits operands that are used many times.

    With `helpers`, a block stays on its processor for many tiles (it is *persistent*) and has that many more teams
    (*warp specialisation*). The first fills the stages, and any others finish one tile while the next is summed.
    """

    squares: int
    columns: int
    depth: int
    stages: int
    teams: int = 1
    helpers: int = 0
    residents: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return TEAM_ROWS * self.squares * self.teams, self.columns

    def tiles(self, m: int, n: int, *, is_triangular: bool) -> int:
        """How many cover a result, or its diagonal and what lies below that."""
        height, width = self.shape
        reaches = (min(top + height, n) for top in range(0, m, height))
        return sum(ceil_div(x, width) for x in reaches) if is_triangular else ceil_div(m, height) * ceil_div(n, width)

    def __str__(self) -> str:
        roles = f", with {self.teams} + {self.helpers} teams" * bool(self.helpers)
        return f"{self.stages} stages of {self.shape[0]}x{self.columns}x{self.depth} in shared memory{roles}"
