"""The tests that suit any backend, on emulated cards. Each kind of card takes a different sample of them."""

import os
import re

import pytest

# Cards, whether they have hipBLAS and the other libraries, and the release of ROCm.
MACHINES = [("gfx942", True, 6), ("gfx1100", False, 6), ("gfx906", False, 7), ("gfx1201", True, 7), ("gfx90a", True, 6)]
# The paths of each suite, which of their tests are quick enough to sample, and the share that a machine takes.
SUITES = {
    "primitives": ("lax/primitives/test_primitives.py", "compile", 0.2),
    "transforms": (
        "transforms lax/control numpy/test_functions.py random/test_random.py",
        "not (jax or test_solves or test_profiling)",
        0.03,
    ),
    "random_programs": (
        "compiler/test_random_programs.py compiler/test_exact_programs.py compiler/test_corner_programs.py",
        "",
        0.05,
    ),
    "tile_programs": (
        "compiler/test_tile_programs.py compiler/blocks/test_stencils.py compiler/planning/test_placement.py",
        "",
        0.12,
    ),
    "large_schedules": ("backends/gpu/test_large_schedules.py", "exact", 0.12),
    "schedules": (
        "backends/gpu/test_schedules.py",
        "(cpu or numpy or rounded) and not (rows_read_again or in_shared_memory)",
        0.2,
    ),
}


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("number", range(len(MACHINES)), ids=[cards for cards, _, _ in MACHINES])
def test_suite_passes(emulate, number, suite):
    (cards, blas, release), (paths, quick, share) = MACHINES[number], SUITES[suite]
    command = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *[f"tests/{path}" for path in paths.split()],
    ]
    if not os.environ.get("OFX_TEST_EVERYTHING"):
        bounds = [str(at * share) for at in (number, number + 1)]
        command += ["-p", "tests.emulator.sample", "--share", *bounds, "-k", quick]
    process = emulate(command, cards=cards, blas=blas, release=release, timeout=None)
    assert int(re.findall(r"(\d+) passed", process.stdout)[-1]) >= 3
