"""Runs a small case of every kind of kernel, for a tool such as compute-sanitizer to watch.

`python -m tests.backends.gpu.small_kernels [PART PARTS]` takes one of several parts of them.
"""

import sys

import ofx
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

if __name__ == "__main__":
    part, parts = map(int, sys.argv[1:] or (0, 1))
    for case in list(matrix_programs.CASES.values())[part::parts]:
        matrix_programs.check(case)
    algorithms = algorithm_programs.CASES | factorization_programs.CASES | fourier_programs.CASES
    for case in list(algorithms.values())[part::parts]:
        algorithm_programs.check(case)
    names = [name for name in test_schedules.CASES if name not in test_schedules.LARGE]
    for name in names[part::parts]:
        function, *specs = test_schedules.CASES[name]
        ofx.block_until_ready(ofx.jit(function)(*test_schedules.inputs(specs)))
    for seed in range(part, 24, parts):
        with drawn_schedules(seed):
            check(*(tile_programs.random_product(2 * seed + 1) if seed % 4 else tile_programs.random_convolution(seed)))
    test_large_schedules.treat_all_as_large(setattr)
    tile_programs.fuse_every_chain(setattr)
    tile_programs.sweep_every_chain(setattr)
    for seed in range(part, 30, parts):
        check(*tile_programs.random_table(seed))
        tile_programs.generate_products(setattr, staged=seed % 2)
        check(*tile_programs.random_product(seed))
        check(*test_large_schedules.PROGRAMS[seed % 4](seed))
        function, arguments, tolerance = (tile_programs.random_loop if seed % 3 else tile_programs.random_chain)(seed)
        check(function, arguments, tolerance=tolerance)
    print(f"Part {part} of {parts} ran on {ofx.devices()[0].device_kind}.")
