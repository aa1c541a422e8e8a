"""The kinds of matrix core that fragments.h is written for."""

import re
from typing import NamedTuple

from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType

_NARROW = (dtypes.float16, dtypes.bfloat16)


class MatrixCores(NamedTuple):
    name: str
    header: str
    definition: str
    dtypes: tuple[DType, ...]
    # The neighbouring sums that a lane holds.
    run: int
    # The bytes of operands and sums that a sweep may keep for each line, and the registers for those and its scores.
    line_bytes: int
    tile_registers: int
    # Whether a copy to shared memory goes on while the thread computes.
    copies_ahead: bool = False
    # The registers that a staged product may fill with sums.
    staged_sums: int = 128
    # How many lanes hold each element of an operand.
    operand_copies: int = 1
    # The dtypes for which an instruction reads both of its operands from shared memory.
    shared_operand_dtypes: tuple[DType, ...] = ()
    # Whether four wavefronts multiply together while they go on, and a copy engine fills their tiles.
    is_asynchronous: bool = False
    # Whether one instruction gives a maximum that keeps NaN.
    has_nan_maximum: bool = False
    # Whether the own operand of a score has its depths in another order than sums have, which `held_place` gives.
    pairs_depths: bool = False
    # Whether it multiplies float32 as TensorFloat-32.
    rounds: bool = False

    def instruction(self, squares: int) -> str:
        """What the header needs in order to multiply a tile that is `squares` wide."""
        if not self.is_asynchronous:
            return ""
        *sums, a0, a1, a2, a3, own, other, adds, own_turned, turned = (f"%{at}" for at in range(8 * squares + 9))
        texts = [f"m64n{16 * squares}", *[f"{{{', '.join(each)}}}" for each in (sums, (a0, a1, a2, a3))]]
        texts += [own, other, adds, own_turned, turned]
        arguments = [str(squares), *[f'"{text}"' for text in texts], *[f"SQUARE({at})" for at in range(squares)]]
        return f"DEFINE_WGMMA({', '.join(arguments)})\n"


_ALL = (*_NARROW, dtypes.float32)
MMA = MatrixCores(
    "mma.sync", "fragments_nvidia.h", "WARP_GROUPS false", _ALL, 2, 1200, 160, True, has_nan_maximum=True, rounds=True
)
WGMMA = MMA._replace(
    name="wgmma",
    definition="WARP_GROUPS true",
    line_bytes=1536,
    shared_operand_dtypes=_NARROW,
    is_asynchronous=True,
)
MFMA = MatrixCores("MFMA", "fragments_amd.h", "GENERATION 9", _ALL, 4, 1536, 64, staged_sums=64, pairs_depths=True)
WMMA_12 = MatrixCores("WMMA", "fragments_amd.h", "GENERATION 12", _NARROW, 8, 1024, 96)
WMMA_11 = WMMA_12._replace(definition="GENERATION 11", line_bytes=800, staged_sums=96, operand_copies=2)

_ARCHITECTURES = {
    r"sm_90": WGMMA,
    r"sm_(8\d|\d\d\d)": MMA,
    r"gfx9(0a|4\d|50)": MFMA,
    r"gfx11\d\d": WMMA_11,
    r"gfx120\d": WMMA_12,
}


def matrix_cores(architecture: str) -> MatrixCores | None:
    return next((cores for pattern, cores in _ARCHITECTURES.items() if re.fullmatch(pattern, architecture)), None)


def format_of(dtype: DType) -> str:
    """Its name in fragments.h. A card has one kind of 8-bit float, so their fields name them."""
    return dtypes.short_name(dtype).upper().removeprefix("F8_")[:4]
