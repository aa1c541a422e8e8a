"""Kernels for the passes of `ofx.compiler.algorithms`, each a template in a header with a few lines to call it."""

from collections.abc import Callable

from ofx.backends.gpu.codegen.algorithms import factorizations, fourier, scans, selection, sorting
from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.algorithms.factorizations import bisection_p, jacobi_p, substitute_p
from ofx.compiler.algorithms.fourier_kernel import fourier_p
from ofx.compiler.algorithms.scans import scan_chunks_p
from ofx.compiler.algorithms.selection import choose_digit_p, count_candidates_p, locate_p
from ofx.compiler.algorithms.sorting import count_digits_p, move_by_digit_p, order_in_block_p, order_in_lanes_p
from ofx.compiler.planning.plan import Routine
from ofx.lax.linalg.cholesky_lu import cholesky_p, lu_p

# By the routine's name. The last argument asks for code that serves other sizes too.
RENDERERS: dict[str, Callable[[Routine, Hardware, bool], Entry]] = {
    count_digits_p.name: sorting.render_count_digits,
    move_by_digit_p.name: sorting.render_move_by_digit,
    order_in_block_p.name: sorting.render_order_in_block,
    order_in_lanes_p.name: sorting.render_order_in_lanes,
    count_candidates_p.name: selection.render_count_candidates,
    choose_digit_p.name: selection.render_choose_digit,
    locate_p.name: selection.render_locate,
    scan_chunks_p.name: scans.render_scan,
    fourier_p.name: fourier.render_fourier,
    cholesky_p.name: factorizations.render_cholesky,
    lu_p.name: factorizations.render_lu,
    substitute_p.name: factorizations.render_substitute,
    bisection_p.name: factorizations.render_bisection,
    jacobi_p.name: factorizations.render_jacobi,
}
