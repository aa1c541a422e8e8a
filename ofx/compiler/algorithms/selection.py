"""A few order statistics of long rows by radix select: each pass over a row settles one byte of each."""

from ofx import lax
from ofx.compiler.algorithms.sorting import DIGITS, LONGEST_ROW
from ofx.compiler.passes.movement import as_rows, reshape, stack_last
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Primitive
from ofx.kernel.sizes import ceil_div
from ofx.lax.primitives.indexing import take_along
from ofx.lax.primitives.order_statistics import by_sorting

_SHORTEST_CHUNK = 4096


class CountCandidates(Primitive):
    """For each `chunk` of each row and the row's first `counted` searches, the counts of the byte at `shift`.

    A search is the higher bytes of a rank, and how many keys that share them come before the one that is sought.
    """

    is_routine = True

    def infer(self, keys: ArrayType, searches: ArrayType, *, chunk: int, counted: int, shift: int) -> ArrayType:
        return ArrayType((keys.shape[0], ceil_div(keys.shape[1], chunk), counted, DIGITS), dtypes.int32)


class ChooseDigit(Primitive):
    """The searches, with the byte at `shift` settled by those counts."""

    is_routine = True

    def infer(self, counts: ArrayType, searches: ArrayType, *, shift: int) -> ArrayType:
        return searches


class Locate(Primitive):
    """The position that each finished search stands for."""

    is_routine = True

    def infer(self, keys: ArrayType, searches: ArrayType, counts: ArrayType, *, chunk: int) -> ArrayType:
        return ArrayType(searches.shape[:2], dtypes.int32)


count_candidates_p = CountCandidates("count_candidates")
choose_digit_p = ChooseDigit("choose_digit")
locate_p = Locate("locate")


def lower_order_statistics(target: Target, x: Array, places: Array, *, positions: bool) -> Array:
    if not target.has_algorithms or target.is_block or x.shape[-1] > LONGEST_ROW:
        return by_sorting(x, places, positions=positions)
    keys = as_rows(x, x.ndim - 1)
    rows, length = keys.shape
    before = basics.convert(lax.clamp(0, as_rows(places, x.ndim - 1), length - 1), dtypes.uint64)
    searches = stack_last([basics.zeros(before.type), before])
    chunk = max(ceil_div(length, min(ceil_div(target.busy_rows, rows), DIGITS)), _SHORTEST_CHUNK)
    for byte in reversed(range(x.itemsize)):
        # At first nothing is known, so all the searches of a row need the same counts.
        counted = 1 if byte == x.itemsize - 1 else places.shape[-1]
        counts = count_candidates_p.bind(keys, searches, chunk=chunk, counted=counted, shift=8 * byte)
        searches = choose_digit_p.bind(counts, searches, shift=8 * byte)
    found = reshape(locate_p.bind(keys, searches, counts, chunk=chunk), places.shape)
    if positions:
        return basics.convert(found, places.dtype)
    return reshape(take_along(keys, as_rows(found, x.ndim - 1), 1), places.shape)
