"""Writing expressions as statements, each in the outermost block that has its inputs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.access import alignment
from ofx.backends.gpu.codegen.narrow import PAIRED
from ofx.backends.gpu.driver import Hardware
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis, Digit, Dynamic, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Const, InRange, Load, Position
from ofx.kernel.loop_ir import Kernel, Loop, LoopResult, Nest, Store, Total
from ofx.kernel.rewriting import operands_if
from ofx.kernel.tile_ir import VECTOR_BYTES, BlockProgram

# Stands in a procedure's body for each of its numbers, around that number's position.
MARK = "@"
# In operations of one thread: how many go between looks at the cancel flag, which is across the bus, and how many
# make a loop long. A card runs about `_RESIDENT_THREADS` at full speed.
_STRETCH, _LONG, _RESIDENT_THREADS = 2**19, 2**24, 2**15
# A constant divisor between this and its inverse takes a multiplication and a correction.
_MODERATE = 2**20
# The functions that take all lanes of float32 at once, and so branch once.
_ON_PACKS = {"div": "divide", "sqrt": "square_root", "pow": "power"}
# On floats these have a branch for rare operands, which compilers move no load across.
_BRANCHING = ("div", "rem", "sqrt", "sin", "cos", "tan", "pow", "atan2")
_EARLY_WORDS = 32


class Procedure(NamedTuple):
    """One kernel as C++ statements, which may use `parameters`, the number of their `block`, and shared `scratch`.

    A procedure for any size only marks its `numbers` in `body`. They become literals or parameters later.
    """

    kind: str
    parameters: tuple[str, ...]
    body: str
    threads: int
    scratch_bytes: int
    # The blocks that registers must leave room for on a processor.
    residents: int
    blocks: int
    numbers: tuple[int, ...]
    # The estimate by which its schedule was chosen, if it has one of its own.
    seconds: float | None = None

    @property
    def code(self) -> tuple[object, ...]:
        """Equal for procedures that differ in their numbers alone."""
        return self[:-3]


class Block:
    """Statements between braces, and the C++ for each value that they define: one for each lane, or one for all."""

    def __init__(self, parent: "Block | None") -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.lines: list[str] = []
        self.values: dict[Node, list[str]] = {}


class Writer:
    """Collects the body of a procedure. A thread works on all of `lane` at once, in straight-line code."""

    def __init__(self, kernel: Nest, lane: Axis, hardware: Hardware, any_size: bool) -> None:
        self.kernel, self.lane, self.hardware, self.any_size = kernel, lane, hardware, any_size
        splits = kernel.splits if isinstance(kernel, Kernel) else 1
        totals = [node.stride * splits for node in kernel.nodes if isinstance(node, Total)]
        wide = kernel.needs_wide_indices or max(totals, default=0) >= 2**31
        self.index, self._unsigned = ("i64", "u64") if wide else ("i32", "u32")
        # Whether stores should keep out of the cache, to leave it to what is prefetched.
        self.streams = False
        # Nothing is hoisted out of `_floor`.
        self._root = self._floor = self._block = Block(None)
        self._root.values[lane] = [str(number) for number in range(lane.extent)]
        self._serials = itertools.count()
        self._numbers: list[int] = []

    def finish(
        self,
        kind: str,
        blocks: int,
        threads: int,
        scratch_bytes: int = 0,
        residents: int = 1,
        seconds: float | None = None,
    ) -> Procedure:
        written, aliased = self.kernel.written_slots, self.kernel.aliased_slots
        parameters = tuple(
            f"{'' if slot in written else 'const '}{syntax.element_name(dtype)}*"
            f"{'' if slot in aliased else ' __restrict__'} b{slot}"
            for slot, dtype in enumerate(self.kernel.slots)
        )
        parameters += ("const volatile u8* cancelled",) * runs_long(self.kernel)
        body = "\n".join(self._root.lines)
        return Procedure(
            kind, parameters, body, threads, scratch_bytes, residents, blocks, tuple(self._numbers), seconds
        )

    def number(self, value: int) -> str:
        """A size or stride, of the index type."""
        return f"({self.index}){self._mark(value)}" if self.any_size else syntax.integer(value)

    def _mark(self, value: int) -> str:
        self._numbers.append(value)
        return f"{MARK}{len(self._numbers) - 1}{MARK}"

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serials)}"

    def line(self, text: str) -> None:
        self._block.lines.append(text)

    def define(self, type: str, expression: str) -> str:
        name = self.name("v")
        self.line(f"const {type} {name} = {expression};")
        return name

    def bind(self, node: Node, values: Sequence[str]) -> None:
        """Says what `node` is, from here to the end of the current block."""
        self._block.values[node] = list(values)

    def bind_axis(self, axis: Axis, name: str, expression: str) -> None:
        self.line(f"const {self.index} {name} = {expression};")
        self.bind(axis, [name])

    def loop(self, header: str, unroll: int | None) -> AbstractContextManager[None]:
        """A `for` statement, unrolled that many times or else entirely."""
        return self.block(f"#pragma unroll {unroll}" if unroll else "#pragma unroll", f"for ({header})")

    @contextmanager
    def block(self, *header: str) -> Iterator[None]:
        """Statements between braces, after the lines of `header`. What is hoisted lands before those."""
        outer, inner = self._block, Block(self._block)
        self._block = inner
        yield
        self._block = outer
        outer.lines += [*header[:-1], f"{header[-1]} {{".lstrip(), *[f"  {line}" for line in inner.lines], "}"]

    @contextmanager
    def sealed(self, *header: str) -> Iterator[None]:
        """A block that nothing is hoisted out of."""
        with self.block(*header):
            outer, self._floor = self._floor, self._block
            yield
            self._floor = outer

    @contextmanager
    def lanes_along(self, lane: Axis) -> Iterator[None]:
        """Works on another number of elements at once."""
        usual, self.lane = self.lane, lane
        self._root.values[lane] = [str(number) for number in range(lane.extent)]
        yield
        self.lane = usual

    def lanes(self, node: Node) -> list[str]:
        """The value of `node` in each lane."""
        values = self.value(node)
        return values * self.lane.extent if len(values) == 1 else values

    def value(self, root: Node) -> list[str]:
        """The value of `root` in each lane if they may differ, or else once. Computes it if need be."""
        here = self._block
        stack: list[tuple[Node, Sequence[Node] | None]] = [(root, None)]
        while stack:
            node, inputs = stack.pop()
            if self._home(node):
                continue
            if inputs is None:
                inputs = _captured(node) if isinstance(node, Loop) else node.inputs
                stack.append((node, inputs))
                stack.extend((child, None) for child in reversed(inputs))
            else:
                homes = [self._home(child) or self._root for child in inputs]
                self._block = max([self._floor, *homes], key=lambda block: block.depth)
                self.bind(node, self._compute(node))
                self._block = here
        return self._known(root)

    def load_first(self, roots: Iterable[Node]) -> None:
        """Starts the loads that `roots` need, if a branch among their operations would hold some of them back."""
        nodes = in_order(roots, lambda node: isinstance(node, Loop) or bool(self._home(node)))
        for load in held_back([node for node in nodes if not self._home(node)], self.lane, _EARLY_WORDS):
            self.value(load)

    def store_all(self, stores: Iterable[Store]) -> None:
        """Does `stores`, after all of their loads."""
        stores = list(stores)
        self.load_first(stores)
        for store in stores:
            for node in store.inputs:
                self.value(node)
        for store in stores:
            if store.combine in (None, "set"):
                self._store(store)
            else:
                self._combine(store, store.combine)

    def _home(self, node: Node) -> Block | None:
        block: Block | None = self._block
        while block and node not in block.values:
            block = block.parent
        return block

    def _known(self, node: Node) -> list[str]:
        home = self._home(node)
        assert home, node
        return home.values[node]

    def _each(self, *nodes: Node) -> Iterator[tuple[str, ...]]:
        """The values of `nodes` lane by lane, or once if no lane differs."""
        values = [self._known(node) for node in nodes]
        count = max(map(len, values))
        return zip(*[value * count if len(value) == 1 else value for value in values])

    def _compute(self, node: Node) -> list[str]:
        match node:
            case Const():
                if self.any_size and node.bits and node.dtype != dtypes.bool_:
                    signed = node.bits - (node.bits >> 63 << 64)
                    return [syntax.from_bits(self._mark(signed), node.dtype)]
                return [syntax.literal(node)]
            case Apply():
                return self._apply(node)
            case Index():
                return self._sum(node)
            case Digit():
                digit = f" / ({self._unsigned}){self.number(node.divisor)}" if node.divisor > 1 else ""
                digit += f" % ({self._unsigned}){self.number(node.modulus)}" if node.modulus else ""
                return [self.define(self.index, f"({self._unsigned}){n}{digit}") for n in self._known(node.number)]
            case Dynamic():
                return [f"({self.index}){value}" for value in self._known(node.value)]
            case Position():
                return [f"({syntax.type_name(node.dtype)}){value}" for value in self._known(node.index)]
            case InRange():
                # A limit past any index only asks whether the index is negative.
                limit = f"({self._unsigned}){self.number(min(node.size, 2 ** (int(self.index[1:]) - 1) - 1))}"
                return [self.define("bool", f"({self._unsigned}){i} < {limit}") for i in self._known(node.index)]
            case Load():
                return self._load(node)
            case Loop():
                return self._run(node)
            case LoopResult():
                return [self._known(node.loop)[node.position]]
        raise AssertionError(f"{node} is used outside the loop that gives it a value.")

    def _apply(self, node: Apply) -> list[str]:
        type, last, lanes = syntax.type_name(node.dtype), node.operands[-1], list(self._each(*node.operands))
        if node.operation == "convert" and last.dtype == dtypes.bfloat16 and operands_if(last, "convert"):
            return [self.define(type, f"round_to_bf16({wide})") for wide in self._known(last.inputs[0])]
        converts_several = node.operation == "convert" and len(lanes) > 1
        if node.dtype in dtypes.NARROW_FLOATS and (node.operation in PAIRED or converts_several):
            return self._in_pairs(node, lanes)
        is_division = node.operation == "div" and node.dtype == dtypes.float32
        if (
            is_division
            and isinstance(last, Const)
            and not self.any_size
            and 1 / _MODERATE < abs(last.value) < _MODERATE
        ):
            inverse = syntax.literal(scalar.const(1 / float(last.value), node.dtype))
            form = "{0} * {2}" if last.bits % 2**23 == 0 else "divide_by_constant({}, {}, {})"
            return [self.define(type, form.format(*lane, inverse)) for lane in lanes]
        if node.operation in _ON_PACKS and node.dtype == dtypes.float32 and (len(lanes) > 1 or node.operation == "pow"):
            call = f"{_ON_PACKS[node.operation]}<{len(lanes)}>({', '.join(map(syntax.pack, zip(*lanes)))})"
            results = self.define(f"Pack<float, {len(lanes)}>", call)
            return [f"{results}.at[{lane}]" for lane in range(len(lanes))]
        is_extremum = node.operation in ("min", "max") and dtypes.is_integer(node.dtype)
        if is_extremum and not syntax.may_negate(node, in_block=isinstance(self.kernel, BlockProgram)):
            return [self.define(type, syntax.extremum(node.operation, *lane)) for lane in lanes]
        return [self.define(type, syntax.operation(node.operation, lane, last.dtype, node.dtype)) for lane in lanes]

    def _in_pairs(self, node: Apply, lanes: list[tuple[str, ...]]) -> list[str]:
        values, type = [], syntax.type_name(node.dtype)
        for first, second in zip(lanes[::2], lanes[1::2] or lanes):
            if node.operation in PAIRED:
                call = f"{node.operation}_{type}({', '.join(map(syntax.pack, zip(first, second)))})"
            else:
                call = f"pair_of_{type}({first[0]}, {second[0]})"
            pair = self.define("Pair", call)
            values += [f"{pair}.at[0]", f"{pair}.at[1]"]
        return values[: len(lanes)]

    def _sum(self, index: Index) -> list[str]:
        stride = index.stride(self.lane)
        terms = [(atom, weight) for atom, weight in index.terms if not (stride and atom is self.lane)]
        factors = ["" if weight == 1 else f" * {self.number(weight)}" for _, weight in terms]
        offset = [self.number(index.offset)] if index.offset else []
        if not terms:
            sums = [f"({self.index}){offset[0] if offset else 0}"]
        elif factors == [""] and not offset:
            sums = self._known(terms[0][0])
        else:
            sums = [
                self.define(self.index, " + ".join([atom + factor for atom, factor in zip(atoms, factors)] + offset))
                for atoms in self._each(*[atom for atom, _ in terms])
            ]
        if not stride:
            return sums
        step = "" if stride == 1 else f" * ({self.index}){self.number(stride)}"
        return [sums[0]] + [f"({sums[0]} + {lane}{step})" for lane in range(1, self.lane.extent)]

    def _pieces(self, offset: Index, dtype: DType) -> Iterator[tuple[int, int, range]]:
        """The aligned vectors that cover an access: their width, the lane at their start, and the lanes in them."""
        width, phase = alignment(offset, self.lane, dtype.itemsize)
        for start in range(-phase, self.lane.extent, width):
            yield width, start, range(max(start, 0), min(start + width, self.lane.extent))

    def is_vector(self, load: Load) -> bool:
        """Whether all lanes of `load` are one aligned vector of the greatest width."""
        width = alignment(load.offset, self.lane, load.dtype.itemsize)
        return width == (self.lane.extent, 0) and self.lane.extent * load.dtype.itemsize == VECTOR_BYTES

    def _guards(self, access: Load | Store, lanes: Iterable[int]) -> list[str]:
        """The distinct conditions on those lanes."""
        guards = self.lanes(access.guard) if access.guard else None
        return list(dict.fromkeys(guards[lane] for lane in lanes)) if guards else []

    def _load(self, load: Load) -> list[str]:
        type, offsets, values = syntax.element_name(load.dtype), self._known(load.offset), []
        uniform = len(offsets) == 1
        for width, start, lanes in [(1, 0, range(1))] if uniform else self._pieces(load.offset, load.dtype):
            wanted = " | ".join(self._guards(load, range(self.lane.extent) if uniform else lanes))
            if len(lanes) == 1:
                element = f"b{load.slot}[{offsets[lanes[0]]}]"
                values.append(self.define(type, f"{wanted} ? {element} : ({type})0" if wanted else element))
            else:
                # Buffers are padded, so a vector is safe to read if any element of it is.
                address = f"b{load.slot} + {offsets[0]}" + (f" + {start}" if start else "")
                pack = self.define(
                    f"Pack<{type}, {width}>", f"load<{width}>({address}{f', {wanted}' if wanted else ''})"
                )
                values += [f"{pack}.at[{lane - start}]" for lane in lanes]
        return [f"({value} != 0)" for value in values] if load.dtype == dtypes.bool_ else values

    def _store(self, store: Store) -> None:
        offsets, values = self.lanes(store.offset), self.lanes(store.value)
        if all(len(self._known(node)) == 1 for node in store.inputs):
            return self.line(_when(self._guards(store, [0]), f"b{store.slot}[{offsets[0]}] = {values[0]};"))
        for width, _, lanes in self._pieces(store.offset, store.value.dtype):
            singly = [
                _when(self._guards(store, [lane]), f"b{store.slot}[{offsets[lane]}] = {values[lane]};")
                for lane in lanes
            ]
            if width > 1 and len(lanes) == width:
                guards, pack = self._guards(store, lanes), syntax.pack(values[lane] for lane in lanes)
                verb = "stream" if self.streams and width * store.value.dtype.itemsize == 16 else "store"
                self.line(_when(guards, f"{verb}<{width}>(b{store.slot} + {offsets[lanes[0]]}, {pack});"))
                if len(guards) > 1:
                    self.line(f"else {{ {' '.join(singly)} }}")
            else:
                self.line(" ".join(singly))

    def _combine(self, store: Store, operation: str) -> None:
        dtype = store.value.dtype
        offsets, values = self.lanes(store.offset), self.lanes(store.value)
        vectors = self.hardware.vector_atomics and operation == "add" and dtype == dtypes.float32
        for width, _, lanes in self._pieces(store.offset, dtype):
            if vectors and 1 < width == len(lanes) and len(guards := self._guards(store, lanes)) < 2:
                into = f"b{store.slot} + {offsets[lanes[0]]}"
                self.line(_when(guards, syntax.atomic_vector(into, [values[lane] for lane in lanes])))
                continue
            for lane in lanes:
                update = syntax.atomic(operation, f"b{store.slot} + {offsets[lane]}", values[lane], dtype)
                self.line(_when(self._guards(store, [lane]), update))

    def _run(self, loop: Loop) -> list[str]:
        """Writes a serial loop, and returns its carries. Kernels with loops have one lane."""
        counter, names = self.name("t"), [self.name("c") for _ in loop.carries]
        types = [syntax.type_name(carry.dtype) for carry in loop.carries]
        for type, name, initial in zip(types, names, loop.initial):
            self.line(f"{type} {name} = {self.value(initial)[0]};")
        body = in_order([*loop.updated, *loop.stores], lambda node: loop.counter not in node.axes)
        # Unrolling a short body lets the loads of later iterations start early.
        short = len(body) < 120 and not any(isinstance(node, Loop) for node in body)
        unroll = 4 if short and any(isinstance(node, Load) and loop.counter in node.axes for node in body) else 1
        with self._counting(loop, counter, unroll):
            self.bind(loop.counter, [counter])
            for carry, name in zip(loop.carries, names):
                self.bind(carry, [name])
            self.load_first([*loop.updated, *loop.stores])
            updated = [self.define(type, self.value(value)[0]) for type, value in zip(types, loop.updated)]
            self.store_all(loop.stores)
            self.line(" ".join(f"{name} = {value};" for name, value in zip(names, updated)))
        return names

    @contextmanager
    def _counting(self, loop: Loop, counter: str, unroll: int) -> Iterator[None]:
        """The `for` statement of a serial loop. In a kernel that runs long, it is cut into stretches."""
        begin, end = "0", self.number(loop.counter.extent)
        with ExitStack() as stretches:
            if runs_long(self.kernel):
                begin, length = self.name("s"), self.number(max(_STRETCH // len(self.kernel.nodes), 1))
                stretches.enter_context(self.loop(f"i64 {begin} = 0; {begin} < {end}; {begin} += {length}", 1))
                self.line(f"if ({begin} && *cancelled) return;")
                end = self.define(self.index, f"{end} - {begin} < {length} ? {end} : {begin} + {length}")
            with self.loop(f"{self.index} {counter} = {begin}; {counter} < {end}; {counter}++", unroll):
                yield


def runs_long(kernel: Nest) -> bool:
    """Whether its loops may take so long that they look for a cancel flag, which is then its last parameter."""
    if isinstance(kernel, BlockProgram):
        return kernel.interruptible
    if not isinstance(kernel, Kernel) or kernel.passes or not kernel.loops:
        return False
    work = len(kernel.nodes) * sum(loop.counter.extent for loop in kernel.loops)
    return work > _STRETCH and work * max(kernel.row_count // _RESIDENT_THREADS, 1) > _LONG


def held_back(nodes: Sequence[Node], lane: Axis, words: int) -> list[Load]:
    """If any of `nodes` branches, their first loads that need not wait for it, as many as fill those `words`."""
    late, loads = set[Node](), []
    for node in nodes:
        if _branches(node) or not late.isdisjoint(node.inputs):
            late.add(node)
        elif isinstance(node, Load):
            words -= max(node.dtype.itemsize * (lane.extent if lane in node.axes else 1) // 4, 1)
            loads += [node] * (words >= 0)
    return loads if late else []


def _branches(node: Node) -> bool:
    if not (isinstance(node, Apply) and node.operation in _BRANCHING and node.dtype.kind == "f"):
        return False
    return not (node.operation == "div" and isinstance(node.operands[1], Const))


def _captured(loop: Loop) -> list[Node]:
    """The values that `loop` takes from outside."""

    def outside(node: Node) -> bool:
        return node.axes <= loop.axes and not isinstance(node, Store)

    return [node for node in in_order(loop.inputs, outside) if outside(node)]


def _when(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' & '.join(conditions)}) {statement}" if conditions else statement
