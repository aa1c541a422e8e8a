"""Indices, loads and stores for a vector of points: uniform, contiguous, strided or gathered."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from ofx.backends.cpu.codegen import operations
from ofx.backends.cpu.codegen.builder import Function, Value, type_name
from ofx.backends.cpu.codegen.helpers import masks_freely
from ofx.backends.cpu.codegen.lanes import MAX_SHUFFLED_STRIDE, Lanes
from ofx.core.ir.index import Digit, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import InRange, Load
from ofx.kernel.loop_ir import Store

LINE_BYTES, PAGE_BYTES = 64, 4096
_PAGES_AT_ONCE = 8
# Steering an empty mask to a safe address costs about this share of letting it touch a missing page.
_STEERING_COST = 1 / 256


class Access:
    """Reads and writes a kernel's buffers, given the `values` of the nodes under each access.

    An atom with a constant stride across the lanes has the i64 value of its first lane; any other is a vector.
    """

    def __init__(self, code: Function, lanes: Lanes, values: Mapping[Node, Value], streamed: frozenset[int]) -> None:
        self.code, self.lanes, self.values, self.streamed = code, lanes, values, streamed
        # False under a branch that is all that keeps the loads within bounds.
        self.hoists = True
        self.index_element = "i64" if lanes.kernel.needs_wide_indices else "i32"

    @cached_property
    def _nowhere(self) -> Value:
        """Stands in for the address of an access whose guard is false."""
        return self.code.stack(self.lanes.width * 8)

    def buffer(self, slot: int) -> Value:
        return self.code.load(self.code.parameters[0].advanced(slot, "ptr"), "ptr")

    def _terms(self, index: Index) -> list[Value]:
        """The scalar terms, those of outer loops first so that their sums are hoisted."""
        terms = [self.values[atom] * weight for atom, weight in index.terms if self.lanes.stride(atom) is not None]
        return sorted(terms, key=lambda term: term.scope.depth)

    def first(self, index: Index) -> Value:
        return sum(self._terms(index), self.code.constant(index.offset, "i64"))

    def each(self, index: Index) -> Value:
        """The index in every lane: a scalar if they agree."""
        if self.lanes.stride(index) == 0:
            return self.first(index)
        stride, varying = 0, []
        for atom, weight in index.terms:
            if (step := self.lanes.stride(atom)) is None:
                varying.append(self.values[atom] * weight)
            else:
                stride += step * weight
        total = self.first(index).resized(self.index_element)
        if stride:
            total += self.code.vector(range(0, stride * self.lanes.width, stride), self.index_element)
        return sum(varying, total)

    def digit(self, node: Digit) -> Value:
        if self.lanes.stride(node) is None and self.lanes.is_periodic(node):
            return self._first_digit(node).resized(self.index_element) + self.code.vector(
                self.lanes.digits(node), self.index_element
            )
        number = self.each(node.number) if self.lanes.stride(node) is None else self.first(node.number)
        quotient = number // node.divisor
        return quotient % node.modulus if node.modulus else quotient

    def _first_digit(self, node: Digit) -> Value:
        """That of the first lane, for one that is periodic."""
        return self.code.constant(0, "i64") if node.modulus else self.first(node.number) // node.divisor

    def pointer(self, slot: int, offset: Index, element: str) -> Value:
        """The address of the first lane."""
        pointer = self.buffer(slot)
        for term in self._terms(offset):
            pointer = pointer.advanced(term, element)
        return pointer.advanced(offset.offset, element)

    def holds_throughout(self, node: InRange) -> Value:
        """For an index with a constant stride."""
        first = self.first(node.index)
        last = first + (self.lanes.stride_of_sum(node.index) or 0) * (self.lanes.width - 1)
        return first.below(node.size) & last.below(node.size)

    def prefetch(self, node: Load, distance: Value | int, locality: int = 3) -> None:
        """Asks for the lines that a contiguous access would touch `distance` elements on. Any address is safe.

        A `locality` of 3 brings them to the first-level cache, and 2 to the second.
        """
        element = operations.stored_element_of(node.dtype)
        pointer = self.pointer(node.slot, node.offset, element)
        for lane in range(0, self.lanes.width, LINE_BYTES // node.dtype.itemsize):
            self._prefetch_line(pointer.advanced(distance + lane, element), locality)

    def prefetch_pages(self, node: Load) -> None:
        """While a few pages are read in order, asks for the next few side by side.

        A processor's own prefetcher follows each page apart, and one page alone does not keep memory busy.
        """
        lines = self.lanes.width * node.dtype.itemsize // LINE_BYTES
        pages = max(lines, _PAGES_AT_ONCE)
        address = self.pointer(node.slot, node.offset, operations.stored_element_of(node.dtype)).cast("ptrtoint", "i64")
        block, within = pages * PAGE_BYTES, address % (pages * PAGE_BYTES)
        turn = within // (lines * LINE_BYTES) % (pages // lines)
        first = address - within + block + within // pages + turn * (lines * PAGE_BYTES)
        for page in range(lines):
            self._prefetch_line(first.cast("inttoptr", "ptr").advanced(page * PAGE_BYTES, "i8"), 3)

    def _prefetch_line(self, line: Value, locality: int) -> None:
        for_reading, level, as_data = (self.code.constant(number, "i32") for number in (0, locality, 1))
        self.code.do(self.code.call("llvm.prefetch.p0", "void", line, for_reading, level, as_data))

    def load(self, node: Load) -> Value:
        code, width, element = self.code, self.lanes.width, operations.stored_element_of(node.dtype)
        stride = self.lanes.stride(node.offset)
        guard = self.values[node.guard] if node.guard else None
        if picks := self.lanes.picks(node):
            value = self._load_picks(node, element, picks)
        elif stride is None or (guard and stride not in (0, 1)):
            value = self._gather(node, element, guard)
        else:
            pointer = self.pointer(node.slot, node.offset, element)
            if stride == 1 and guard and guard.lanes > 1:
                if not self.hoists or _strays(node):  # Even an empty mask is very slow over a page that is not there.
                    pointer = code.select(code.any(guard), pointer, self._nowhere)
                value = code.load(pointer, element, width, guard, hoist=self.hoists)
            elif stride in (0, 1):
                pointer = code.select(code.any(guard), pointer, self._nowhere) if guard else pointer
                value = code.load(pointer, element, width if stride else 1, hoist=self.hoists)
            else:
                value = self._load_strided(pointer, element, stride)
        value = operations.from_memory(value, node.dtype)
        return value if self.lanes.stride(node) == 0 else value.spread(width)

    def _load_strided(self, pointer: Value, element: str, stride: int) -> Value:
        code, width = self.code, self.lanes.width
        positions = range(0, stride * width, stride)
        if abs(stride) <= MAX_SHUFFLED_STRIDE:
            low = min(positions)
            span = code.load(pointer.advanced(low, element), element, max(positions) - low + 1, hoist=self.hoists)
            return span.shuffled([position - low for position in positions])
        vector = Value(code, "poison", element, width, code.entry)
        for lane, position in enumerate(positions):
            one = code.load(pointer.advanced(position, element), element, hoist=self.hoists)
            vector = code.pure(element, width, f"insertelement {vector}, {one}, i32 {lane}", vector, one)
        return vector

    def _load_picks(self, node: Load, element: str, picks: Mapping[int, int]) -> Value:
        low, pointer = min(picks.values()), self.pointer(node.slot, node.offset, element)
        for atom, weight in node.offset.terms:
            if isinstance(atom, Digit) and self.lanes.stride(atom) is None:
                pointer = pointer.advanced(self._first_digit(atom) * weight, element)
        count = max(picks.values()) - low + 1
        whole, mask = self._in_registers(count)
        span = self.code.load(pointer.advanced(low, element), element, whole, mask, hoist=self.hoists)
        return span.shuffled([picks.get(lane, low) - low for lane in range(self.lanes.width)]) if count > 1 else span

    def _in_registers(self, count: int) -> tuple[int, Value | None]:
        """The lanes and the mask with which to move `count` elements. Without a mask, an odd count goes in parts."""
        whole = 1 << (count - 1).bit_length()
        if whole == count or not masks_freely():
            return count, None
        return whole, self.code.vector([int(lane < count) for lane in range(whole)], "i1")

    def _gather(self, node: Load, element: str, guard: Value | None) -> Value:
        code, width = self.code, self.lanes.width
        offsets = self.each(node.offset)
        # No buffer is empty, so element 0 is always there to be read.
        pointers = self.buffer(node.slot).advanced(code.select(guard, offsets, 0) if guard else offsets, element)
        zeros, everywhere = code.constant(0, element, width), code.constant(1, "i1", width)
        name = f"llvm.masked.gather.{zeros.mangled}.{pointers.mangled}"
        text = code.call(name, type_name(element, width), pointers, code.constant(1, "i32"), everywhere, zeros)
        if self.lanes.slides(node):
            steps = offsets - offsets.lane(0)
            is_run = code.all(steps.equals(code.vector(range(width), offsets.element)))
            start = code.select(is_run, self.buffer(node.slot).advanced(offsets.lane(0), element), self._nowhere)
            return code.rarely(~is_run, text, code.load(start, element, width, hoist=self.hoists))
        return code.pure(element, width, text, pointers) if self.hoists else code.effect(element, width, text)

    def store(self, node: Store, fresh: Value | None) -> None:
        """Stores the lanes that are `fresh`, or all of them."""
        code, width, element = self.code, self.lanes.width, operations.stored_element_of(node.value.dtype)
        value = operations.to_memory(self.values[node.value])
        guard, mask = self.values[node.guard] if node.guard else None, fresh
        if guard and guard.lanes > 1:
            mask = guard & fresh if fresh else guard
            guard = None
        stride = self.lanes.stride(node.offset)
        if not mask and (group := self.lanes.interleaved.get(node)):
            if node is group[0]:
                code.store(self.pointer(node.slot, node.offset, element), self._interleave(group))
            return
        with code.when(guard):
            if stride == 1:
                self._store_vector(node, self.pointer(node.slot, node.offset, element), value.spread(width), mask)
                return
            once = stride == 0 and value.lanes == 1 and not mask and not node.combine
            for lane in range(1 if once else width):
                if stride is None:
                    pointer = self.buffer(node.slot).advanced(self.each(node.offset).lane(lane), element)
                else:
                    pointer = self.pointer(node.slot, node.offset, element).advanced(lane * stride, element)
                pointer = code.select(mask.lane(lane), pointer, self._nowhere) if mask else pointer
                code.store(pointer, self._combined(node, pointer, value.lane(lane)))

    def _interleave(self, group: Sequence[Store]) -> Value:
        width = self.lanes.width
        joined = [operations.to_memory(self.values[store.value]).spread(width) for store in group]
        while len(joined) > 1:
            pairs = zip(joined[::2], [*joined[1::2], None])
            joined = [first.shuffled(range(2 * first.lanes), second) for first, second in pairs]
        return joined[0].shuffled([member * width + lane for lane in range(width) for member in range(len(group))])

    def _store_vector(self, node: Store, pointer: Value, value: Value, mask: Value | None) -> None:
        code, line = self.code, LINE_BYTES // node.value.dtype.itemsize
        if node.slot in self.streamed and not mask and self.lanes.starts_aligned(node.offset, line):
            code.stream(pointer, value, LINE_BYTES)
            return
        whole, lanes = self._in_registers(value.lanes)
        if lanes and not (mask or node.combine) and value.lanes.bit_count() > 2:
            code.store(pointer, value.shuffled([*range(value.lanes), *[0] * (whole - value.lanes)]), lanes)
            return
        # A masked store is slow on some processors, and most masks are full.
        full = mask and code.all(mask)
        with code.when(full):
            code.store(pointer, self._combined(node, pointer, value))
        if mask and full:
            with code.when(~full & code.any(mask)):
                code.store(pointer, self._combined(node, pointer, value, mask), mask)

    def _combined(self, node: Store, pointer: Value, value: Value, mask: Value | None = None) -> Value:
        if node.combine in (None, "set"):
            return value
        old = self.code.load(pointer, value.element, value.lanes, mask, hoist=False)
        return operations.combine(node.combine, node.value.dtype, old, value)


def _strays(load: Load) -> bool:
    """Whether many of the addresses at which the guard fails may be pages away from the array."""
    steps, span = dict(load.offset.terms), load.offset.high - load.offset.low
    for test in in_order([load.guard] if load.guard else []):
        if isinstance(test, InRange):
            step = max(abs(steps.get(atom, 0) / weight) for atom, weight in test.index.terms)
            beyond = step * max(-test.index.low, test.index.high + 1 - test.size)
            if beyond > max(PAGE_BYTES // load.dtype.itemsize, _STEERING_COST * span):
                return True
    return False
