"""What the cost model knows of each kind of card. Only Hopper's figures are measured: the rest are from data sheets."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ofx.backends.gpu.codegen.matrix_cores import matrix_cores as matrix_cores_of
from ofx.backends.gpu.driver import Hardware
from ofx.compiler import cost
from ofx.compiler.target import Machine
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.kernel.tiling import MatrixInstruction

_FLOAT16, _BFLOAT16, _FLOAT32, _INT8 = dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.int8
_OCP, _FNUZ = (
    tuple(map(dtypes.named, names))
    for names in (("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz"))
)
# Of the bus's peak bandwidth.
_REACHED_SHARE = 0.816


def _family(family: Any, shape: tuple[int, int, int, int], *members: tuple[Any, ...]) -> list[MatrixInstruction]:
    """Instructions of one layout. Each member has the name of a function in words.h, a dtype, depths and a rate."""
    return [
        MatrixInstruction(name, family, dtype, cost.sum_dtype(dtype), *shape, depths, rate, rounds="tf32" in name)
        for name, dtype, depths, rate in members
    ]


def _mma(rate: int) -> list[MatrixInstruction]:
    narrow = ("mma_f16", _FLOAT16, 4, rate), ("mma_bf16", _BFLOAT16, 4, rate)
    return _family(
        "nvidia", (32, 4, 2, 2), *narrow, ("mma_tf32", _FLOAT32, 2, rate // 2), ("mma_i8", _INT8, 8, 2 * rate)
    )


def _mfma(
    rate: int, bytes_deep: int, floats: Sequence[DType] = (), *, halves_deep: int = 4, widens_halves: bool = False
) -> list[MatrixInstruction]:
    """`rate` is that of 16-bit instructions in which a lane has four depths."""
    deeper = rate * halves_deep // 4
    halves = "mfma_f16", _FLOAT16, halves_deep, 128 if widens_halves else deeper
    narrow = halves, ("mfma_bf16", _BFLOAT16, halves_deep, deeper)
    integers = "mfma_i8", _INT8, bytes_deep, rate * bytes_deep // 4
    codes = [("mfma_f8", dtype, *integers[2:]) for dtype in floats]
    return _family("amd", (64, 4, 1, 4), *narrow, ("mfma_f32", _FLOAT32, 1, 128), integers, *codes)


def _wmma(family: str, depths: int, rate: int, floats: Sequence[DType] = ()) -> list[MatrixInstruction]:
    members = ("wmma_f16", _FLOAT16), ("wmma_bf16", _BFLOAT16), ("wmma_i8", _INT8)
    codes = [("wmma_f8", dtype, depths, 2 * rate) for dtype in floats]
    return _family(family, (32, 2, 1, 8), *[(*member, depths, rate) for member in members], *codes)


class _Facts(NamedTuple):
    """A processor's share of the bandwidth, in bytes a cycle, lets one entry serve a whole generation."""

    clock: float
    bandwidth: float
    launch: float
    instructions: list[MatrixInstruction]
    library_lead: float = 1.2
    doubles: int = 2


_ARCHITECTURES = {
    r"sm_90": _Facts(1.75e9, 17.0, 1.1e-6, _mma(1300), library_lead=1.45, doubles=64),
    r"sm_10[03]": _Facts(1.8e9, 25.0, 1.4e-6, _mma(1300), library_lead=3.0, doubles=64),
    r"sm_80": _Facts(1.4e9, 11.0, 2e-6, _mma(950), doubles=32),
    r"sm_(8\d|\d\d\d)": _Facts(2.0e9, 4.0, 2e-6, _mma(256)),
    r"gfx90a": _Facts(1.7e9, 7.5, 3e-6, _mfma(450, 4, widens_halves=True), doubles=64),
    r"gfx94\d": _Facts(1.9e9, 7.0, 3e-6, _mfma(700, 8, _FNUZ), doubles=64),
    r"gfx950": _Facts(2.2e9, 11.0, 3e-6, _mfma(700, 8, _OCP, halves_deep=8), doubles=64),
    r"gfx11\d\d": _Facts(2.3e9, 7.5, 3e-6, _wmma("rdna3", 16, 400)),
    r"gfx120\d": _Facts(2.5e9, 7.5, 3e-6, _wmma("amd", 8, 800, _OCP)),
    r".*": _Facts(1.6e9, 6.0, 3e-6, []),
}


@cache
def machine_of(hardware: Hardware, *, matrix_cores: bool) -> Machine:
    facts = next(facts for pattern, facts in _ARCHITECTURES.items() if re.fullmatch(pattern, hardware.architecture))
    rates = {**dict.fromkeys((_FLOAT16, _BFLOAT16, _FLOAT32), 100), _INT8: 50, dtypes.float64: facts.doubles}
    shape = hardware.wavefront, hardware.wavefront // 8, 1, 1
    plain = _family("scalar", shape, *[("multiply-add", dtype, 1, rate) for dtype, rate in rates.items()])
    cores = matrix_cores_of(hardware.architecture) if matrix_cores else None
    staged = [
        (each.dtype, int(each.rate * (facts.library_lead if cores.is_asynchronous else 1)))
        for each in facts.instructions
        if cores and each.dtype in (*cores.dtypes, *_OCP, *_FNUZ)
    ]
    return Machine(
        processors=hardware.processors,
        wavefront=hardware.wavefront,
        clock=facts.clock,
        bandwidth=_REACHED_SHARE * hardware.peak_bandwidth or facts.bandwidth * facts.clock * hardware.processors,
        launch=facts.launch,
        vector_atomics=hardware.vector_atomics,
        shared_bytes=hardware.shared_bytes,
        instructions=(*facts.instructions, *plain) if matrix_cores else tuple(plain),
        library_lead=facts.library_lead,
        staged_rates=tuple(staged),
        staged_sums=cores.staged_sums if cores else 0,
        copies_ahead=bool(cores and cores.copies_ahead),
        is_asynchronous=bool(cores and cores.is_asynchronous),
    )
