"""Where the matrix instructions keep their elements, as AMD's matrix instruction calculator gives it.

A slot is a position in the vector that a lane passes. In all of these, A[i][k] and B[k][j] are in lanes whose
remainder by the tile's side is i or j, and so is column j of the sums.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

HALF, BFLOAT, SINGLE, BYTE, FLUSHED_HALF, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ = range(9)
# What gfx942 takes these formats for.
FNUZ = {E4M3: E4M3_FNUZ, E5M2: E5M2_FNUZ}


class Layout(NamedTuple):
    lanes: int
    side: int
    depth: int
    operand_slots: int
    # The k of an operand's element and the i of a sum, from its lane and slot.
    k: Callable[[int, int], int]
    i: Callable[[int, int], int]

    def words(self, formats):
        """The `Tile` of instructions.c."""
        groups, sum_slots = range(0, self.lanes, self.side), self.side**2 // self.lanes
        places = {self.k(lane, slot): (lane, slot) for lane in groups[::-1] for slot in range(self.operand_slots)}
        duplicated = len(groups) * self.operand_slots > self.depth
        first_lanes, slots = zip(*[places[k % self.depth] for k in range(32)])
        rows = [self.i(group * self.side, slot) for group in range(4) for slot in range(16)]
        sizes = self.lanes, self.side, self.depth, self.operand_slots, sum_slots
        return [*sizes, *formats, int(duplicated), *first_lanes, *slots, *rows]


def _cdna_16(lane, slot):
    return 4 * (lane // 16) + slot


def _cdna_32(lane, slot):
    return 8 * (slot // 4) + 4 * (lane // 32) + slot % 4


_MFMA_16 = Layout(64, 16, 16, 4, _cdna_16, _cdna_16)
_MFMA_32 = Layout(64, 32, 8, 4, lambda lane, slot: 4 * (lane // 32) + slot, _cdna_32)
_MFMA_DEEP = Layout(64, 16, 32, 8, lambda lane, slot: 8 * (lane // 16) + slot, _cdna_16)
_MFMA_SINGLE = Layout(64, 16, 4, 1, lambda lane, slot: lane // 16, _cdna_16)
_WMMA_11 = Layout(32, 16, 16, 16, lambda lane, slot: slot, lambda lane, slot: 2 * slot + lane // 16)
_WMMA_12 = Layout(
    32,
    16,
    16,
    8,
    lambda lane, slot: 8 * (slot // 4) + 4 * (lane // 16) + slot % 4,
    lambda lane, slot: 8 * (lane // 16) + slot,
)
_WMMA_12_BYTES = _WMMA_12._replace(k=lambda lane, slot: 8 * (lane // 16) + slot)

# By the intrinsic's name after `llvm.amdgcn.`: the layout and the format, or those of A and of B.
INSTRUCTIONS = {
    "mfma.f32.16x16x16f16": (_MFMA_16, HALF),
    "mfma.f32.16x16x16bf16.1k": (_MFMA_16, BFLOAT),
    "mfma.f32.32x32x8f16": (_MFMA_32, HALF),
    "mfma.f32.32x32x8bf16.1k": (_MFMA_32, BFLOAT),
    "mfma.f32.16x16x4f32": (_MFMA_SINGLE, SINGLE),
    "mfma.i32.16x16x16i8": (_MFMA_16, BYTE),
    "mfma.i32.16x16x32.i8": (_MFMA_DEEP, BYTE),
    "mfma.f32.16x16x32.f16": (_MFMA_DEEP, HALF),
    "mfma.f32.16x16x32.bf16": (_MFMA_DEEP, BFLOAT),
    "wmma.i32.16x16x16.iu8.v8i32.v4i32": (_WMMA_11, BYTE),
    "wmma.i32.16x16x16.iu8.v8i32.v2i32": (_WMMA_12_BYTES, BYTE),
    "wmma.f32.16x16x16.f16.v8f32.v16f16": (_WMMA_11, HALF),
    "wmma.f32.16x16x16.bf16.v8f32.v16i16": (_WMMA_11, BFLOAT),
    "wmma.f32.16x16x16.f16.v8f32.v8f16": (_WMMA_12, HALF),
    "wmma.f32.16x16x16.bf16.v8f32.v8i16": (_WMMA_12, BFLOAT),
}
for (a, a_format), (b, b_format) in itertools.product({"fp8": E4M3, "bf8": E5M2}.items(), repeat=2):
    INSTRUCTIONS[f"mfma.f32.16x16x32.{a}.{b}"] = _MFMA_DEEP, a_format, b_format
    INSTRUCTIONS[f"wmma.f32.16x16x16.{a}.{b}.v8f32.v2i32"] = _WMMA_12_BYTES, a_format, b_format
