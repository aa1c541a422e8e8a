"""Runs a small case of every kind of kernel, for a tool such as compute-sanitizer to watch.

`python -m tests.backends.gpu.small_kernels [PART PARTS] [GROUP ...]` takes one of several parts of the cases, and
only the named groups.
"""

import sys
from functools import partial

import pytest

import ofx
from ofx.backends.gpu.codegen.row_layout import RowLayout
from tests.backends.gpu import (
    algorithm_programs,
    factorization_programs,
    fourier_programs,
    matrix_programs,
    test_large_schedules,
    test_schedules,
)
from tests.backends.gpu.drawn_schedules import drawn_schedules
from tests.compiler import tile_programs
from tests.compiler.interpreted import check
from tests.compiler.spellings.test_scatter_sums import random_deposit


def schedules(name, _):
    function, *specs = test_schedules.CASES[name]
    ofx.block_until_ready(ofx.jit(function)(*test_schedules.inputs(specs)))


def team_barriers(team, setattr):
    """Blocks of 512 threads that loop over rows, in teams that each have a barrier."""
    deals, wanted = RowLayout.deals, (team, 512, "registers")
    setattr(RowLayout, "deals", lambda *args: [x for x in deals(*args) if x[:3] == wanted] or deals(*args))
    x, gain = test_schedules.f32(2**18 // team + 5, 4 * team), test_schedules.f32(4 * team)
    check(test_schedules.layer_norm_gradients, test_schedules.inputs([x, gain, x]), tolerance=1e-4)


def drawn(seed, _):
    with drawn_schedules(seed):
        check(*(tile_programs.random_product(2 * seed + 1) if seed % 4 else tile_programs.random_convolution(seed)))


def products(seed, setattr):
    tile_programs.generate_products(setattr, staged=seed % 2)
    check(*tile_programs.random_product(seed))


def large(seed, setattr):
    test_large_schedules.treat_all_as_large(setattr)
    programs = [*test_large_schedules.PROGRAMS, test_large_schedules.crossed_scatter]
    check(*programs[seed % len(programs)](seed // len(programs)))


def blocks(seed, setattr):
    tile_programs.fuse_every_chain(setattr)
    function, arguments, tolerance = (tile_programs.random_loop if seed % 3 else tile_programs.random_chain)(seed)
    check(function, arguments, tolerance=tolerance)


def swept(program, seed, setattr):
    tile_programs.sweep_every_chain(setattr)
    tile_programs.split_every_sweep(setattr, 1 + seed % 4)
    check(*program(seed), tolerance=2e-7, has_nan=True)


def forced(program, seed, setattr):
    check(*program(seed, setattr))


ALGORITHMS = algorithm_programs.CASES | factorization_programs.CASES | fourier_programs.CASES
# What runs a case, given a `setattr` that is undone after it, and the cases.
GROUPS = {
    "attention": (lambda case, _: matrix_programs.check(case), matrix_programs.CASES.values()),
    "algorithms": (lambda case, _: algorithm_programs.check(case), ALGORITHMS.values()),
    "schedules": (schedules, [name for name in test_schedules.CASES if name not in test_schedules.LARGE]),
    "team_barriers": (team_barriers, [64, 128, 256]),
    "drawn": (drawn, range(24)),
    "products": (products, range(30)),
    "symmetric": (partial(forced, tile_programs.random_gram_matrix), range(8)),
    "transposing": (partial(forced, tile_programs.random_transposed_result), range(8)),
    "deposits": (partial(forced, random_deposit), range(12)),
    "large": (large, range(36)),
    "blocks": (blocks, range(30)),
    "tables": (partial(swept, tile_programs.random_table), range(30)),
    "searches": (partial(swept, tile_programs.random_search), range(18)),
    "decoding": (partial(swept, tile_programs.random_decoding), range(12)),
}

if __name__ == "__main__":
    part, parts = [int(word) for word in sys.argv[1:] if word.isdigit()] or (0, 1)
    groups = [GROUPS[word] for word in sys.argv[1:] if not word.isdigit()] or GROUPS.values()
    for run, case in [(run, case) for run, cases in groups for case in cases][part::parts]:
        with pytest.MonkeyPatch.context() as patch:
            run(case, patch.setattr)
    print(f"Part {part} of {parts} ran on {ofx.devices()[0].device_kind}.")
