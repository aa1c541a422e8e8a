"""Writing unrolled expressions, whose loads are vectors of words."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.bit_fields import Widened
from ofx.backends.gpu.codegen.pairing import Lanes, paired
from ofx.backends.gpu.codegen.unrolling import Part, Placing, Vector, store_runs
from ofx.backends.gpu.codegen.writer import Writer
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import ZERO, Axis, Index
from ofx.core.ir.interning import Node
from ofx.core.ir.scalar import Scalar
from ofx.kernel.loop_ir import Nest, Store
from ofx.kernel.tile_ir import BLOCK_THREADS


class Code(Scalar):
    """A value that the schedule keeps itself, as the C++ `text` with the value of `index` for its braces."""

    dtype: DType
    text: str
    index: Node | None

    def find_inputs(self) -> tuple[Node, ...]:
        return () if self.index is None else (self.index,)


class VectorWriter(Writer):
    """Writes for a block of `BLOCK_THREADS`. Shared memory from byte `spare` on is free for a stage's own use."""

    def __init__(self, nest: Nest, hardware: Hardware, spare: int = 0) -> None:
        super().__init__(nest, Axis("lane", 1), hardware, False)
        self.thread = Axis("thread", BLOCK_THREADS)
        self.bind_axis(self.thread, "thread", "threadIdx.x")
        self.spare = self.shared_bytes = spare
        # The slots whose every element one wavefront alone reads.
        self.read_once: set[int] = set()

    def new_axis(self, name: str, extent: int, expression: str) -> Axis:
        axis = Axis(self.name(name), extent)
        self.bind_axis(axis, axis.name, expression)
        return axis

    @contextmanager
    def each(self, name: str, extent: int, unroll: int | None, start: str = "0", stride: int = 1) -> Iterator[Axis]:
        """A loop, which what does not depend on it is hoisted out of."""
        axis = Axis(self.name(name), extent)
        with self.loop(f"{self.index} {axis.name} = {start}; {axis.name} < {extent}; {axis.name} += {stride}", unroll):
            self.bind(axis, [axis.name])
            yield axis

    @contextmanager
    def pipelined(self, counter: Axis, vectors: Sequence[Vector], unroll: int) -> Iterator[dict[Vector, str]]:
        """A loop in which each of `vectors` is loaded during the iteration before. Yields the variables with them."""

        def load(vector: Vector, iteration: Index) -> tuple[str, str]:
            moved = Placing({counter: iteration})(vector)
            guard = scalar.all_of(scalar.in_range(iteration, counter.extent), moved.guard or scalar.TRUE)
            return self.load_text(Vector(moved.dtype, moved.slot, moved.offset, guard, moved.width))

        ahead, name = {vector: self.name("ahead") for vector in vectors}, self.name("t")
        for vector, variable in ahead.items():
            type, first = load(vector, ZERO)
            self.line(f"{type} {variable} = {first};")
        with self.loop(f"{self.index} {name} = 0; {name} < {counter.extent}; {name}++", unroll):
            self.bind(counter, [name])
            held = {vector: self.define("auto", variable) for vector, variable in ahead.items()}
            for vector, variable in ahead.items():
                self.line(f"{variable} = {load(vector, counter.as_index() + 1)[1]};")
            yield held

    def text(self, node: Node) -> str:
        return self.value(node)[0]

    def load_text(self, vector: Vector) -> tuple[str, str]:
        """The type of a vector, and the expression that loads it."""
        address, guard = f"b{vector.slot} + {self.text(vector.offset)}", vector.guard and self.text(vector.guard)
        if vector.words:
            verb = "stream" if vector.slot in self.read_once else "load"
            return f"Words<{vector.words}>", f"{verb}_words<{vector.words}>({address}{f', {guard}' if guard else ''})"
        load = f"*(const u{8 * vector.width * vector.dtype.itemsize}*)({address})"
        return "Words<1>", f"{{{{{f'{guard} ? (u32){load} : 0u' if guard else load}}}}}"

    def _compute(self, node: Node) -> list[str]:
        match node:
            case Vector():
                return [self.define(*self.load_text(node))]
            case Part():
                return [self.define(syntax.type_name(node.dtype), self._extract(node))]
            case Lanes():
                return [self.text(node.first), self.text(node.second)]
            case Widened():
                return self._widen(node)
            case Code():
                return [node.text.format(node.index and self.text(node.index))]
        return super()._compute(node)

    def _word_of(self, part: Part) -> tuple[str, int]:
        """The word that an element starts in, and its first byte there."""
        word, byte = divmod(part.place * part.dtype.itemsize, 4)
        return f"{self.text(part.vector)}.at[{word}]", byte

    def _extract(self, part: Part) -> str:
        (word, byte), type = self._word_of(part), syntax.element_name(part.dtype)
        if part.dtype.itemsize == 8:
            return f"bitcast<{type}>((u64){self.text(part.vector)}.at[{2 * part.place + 1}] << 32 | {word})"
        if part.dtype.itemsize == 4:
            return f"bitcast<{type}>({word})"
        return f"({type})({word} >> {8 * byte})" + (" != 0" if part.dtype == dtypes.bool_ else "")

    def _widen(self, node: Widened) -> list[str]:
        """Words are shifted by less than a byte, so that their fields share the shifts, and then bytes are picked."""
        words, picks, mask = [], [], 2 ** node.sources[0].width - 1
        for part, start, *_ in node.sources:
            word, byte = self._word_of(part)
            words.append(f"{word} >> {start % 8}")
            picks.append(byte + start // 8)
        if node.dtype == dtypes.float32:
            flipped = f"({words[0]}) ^ {node.zero % 256 * 0x01010101:#x}" if mask == 255 else words[0]
            bits = f"permute({flipped}, {node.zero & ~255:#x}, {0x7650 + picks[0]:#x})"
            bits = bits if mask == 255 else f"{words[0]} >> {8 * picks[0]} & {mask} ^ {node.zero:#x}"
            return [self.define("float", f"bitcast<float>({bits}) - bitcast<float>({node.zero:#x})")]
        both = f"permute({', '.join(words)}, {0x400 + (picks[1] << 8) + picks[0]:#x})"
        raised, taken = _masked(both, mask, node.zero), syntax.pack([hex(node.zero)] * 2)
        if node.dtype == dtypes.bfloat16 and mask == 255:
            # 128 and the low seven bits, less 128, which the sign doubles as the last bit of its exponent.
            raised, taken = (_masked(both, bits, node.zero - 128) for bits in (127, 128))
        pair = self.define("Pair", f"sub_{syntax.type_name(node.dtype)}({raised}, {taken})")
        return [f"{pair}.at[0]", f"{pair}.at[1]"]

    def word(self, elements: Sequence[Scalar]) -> str:
        """Four bytes' worth of `elements` in one word."""
        size = elements[0].dtype.itemsize
        if size == 4:
            return f"bitcast<u32>({self.text(elements[0])})"
        if not all(isinstance(element, Part) for element in elements):
            if size == 2:
                return self.define("u32", f"join({', '.join(self.values(elements))})")
            return self.define(
                "u32", " | ".join(f"(u32)(u8){self.text(x)} << {8 * at}" for at, x in enumerate(elements))
            )
        places = [self._word_of(element) for element in elements]  # type: ignore[arg-type]
        if places == [(places[0][0], byte) for byte in range(0, 4, size)]:
            return places[0][0]
        while len(places) > 1:
            joined = []
            for (low, first), (high, second) in zip(places[::2], places[1::2]):
                picks = [*range(first, first + size), *range(4 + second, 4 + second + size)]
                choice = sum(pick << 4 * at for at, pick in enumerate(picks))
                joined.append((self.define("u32", f"permute({low}, {high}, {choice:#x})"), 0))
            places, size = joined, 2 * size
        return places[0][0]

    def values(self, elements: Sequence[Scalar]) -> list[str]:
        """Computes `elements`, narrow floats two at a time."""
        if elements[0].dtype not in dtypes.NARROW_FLOATS or len(elements) % 2:
            return list(map(self.text, elements))
        pairs = [self.value(paired(*pair)) for pair in zip(elements[::2], elements[1::2])]
        return [text for pair in pairs for text in (pair[0], pair[-1])]

    def store_vectors(self, stores: Sequence[Store]) -> None:
        """Does `stores`, after all of their loads."""
        if any(store.combine for store in stores):
            return self.store_all(stores)
        runs = [(run[0], self.values([store.value for store in run])) for run in store_runs(stores)]
        places = [(self.text(first.offset), first.guard and self.text(first.guard)) for first, _ in runs]
        for (first, values), (offset, guard) in zip(runs, places):
            statement = f"store<{len(values)}>(b{first.slot} + {offset}, {syntax.pack(values)});"
            self.line(f"if ({guard}) {statement}" if guard else statement)


def _masked(word: str, mask: int, bits: int) -> str:
    """Each half of `word`, masked and joined to `bits`."""
    return f"bitcast<Pair>(masked({word}, {mask * 0x10001:#x}, {bits * 0x10001:#x}))"
