"""Writes LLVM IR as text.

No optimisation pass runs on the result, so the builder does the two that matter as it goes: a pure
instruction is placed in the outermost loop that knows all its operands, and is never written twice.
"""

import hashlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64, "ptr": 64}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


def type_name(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Scope:
    """The body of a function, loop or branch. `label` names the block that is being written."""

    def __init__(self, depth: int, label: str) -> None:
        self.depth = depth
        self.label = label
        self.lines: list[str] = []
        self.known: dict[str, Value] = {}
        self.is_open = True


def _operator(on_integers: str, on_floats: str = "", *, swapped: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        operands = (other, self) if swapped else (self, other)
        return self.code.binary(on_floats if self.is_float else on_integers, *operands)

    return apply


class Value:
    """A scalar or a vector. Operators take Python numbers, spread scalars over lanes, and treat integers as signed,
    except that `//` and `%` are for those that are never negative. `number` is set on integer constants."""

    __slots__ = ("code", "element", "lanes", "number", "scope", "text")

    def __init__(self, code: "Function", text: str, element: str, lanes: int, scope: Scope) -> None:
        self.code, self.text, self.element, self.lanes, self.scope = code, text, element, lanes, scope
        self.number: int | None = None

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def mangled(self) -> str:
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _MANGLED.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")
    below, logical_shift = _operator("icmp ult"), _operator("lshr")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self.code.pure(self.element, self.lanes, f"fneg {self}", self) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.code.intrinsic("fabs", self) if self.is_float else self.code.select(self < 0, -self, self)

    def cast(self, instruction: str, element: str) -> "Value":
        if element == self.element:
            return self
        text = f"{instruction} {self} to {type_name(element, self.lanes)}"
        return self.code.pure(element, self.lanes, text, self)

    def resized(self, element: str, *, signed: bool = False) -> "Value":
        """An integer in another width."""
        if self.number is not None and 0 <= self.number < 2 ** (BITS[self.element] - 1):
            return self.code.constant(self.number, element, self.lanes)
        return self.cast("trunc" if BITS[element] < BITS[self.element] else "sext" if signed else "zext", element)

    def as_bits(self) -> "Value":
        return self.cast("bitcast", f"i{BITS[self.element]}")

    def spread(self, lanes: int) -> "Value":
        """A scalar in every lane, or the vector itself."""
        code = self.code
        if self.lanes == lanes:
            return self
        if self.text[0] != "%":
            return Value(code, f"splat ({self})", self.element, lanes, code.entry)
        if self.element == "i1":
            # LLVM repacks a mask that crosses blocks, but moves a comparison down to its users.
            return self.cast("sext", "i32").spread(lanes) < 0
        vector = type_name(self.element, lanes)
        first = code.pure(self.element, lanes, f"insertelement {vector} poison, {self}, i32 0", self)
        text = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return code.pure(self.element, lanes, text, first)

    def lane(self, position: int) -> "Value":
        if self.lanes == 1:
            return self
        return self.code.pure(self.element, 1, f"extractelement {self}, i32 {position}", self)

    def shuffled(self, positions: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`."""
        other = other or self
        if BITS[self.element] <= 8 and len(positions) > 32:
            # LLVM can loop for ever over a shuffle of 64 bytes.
            return self.cast("sext", "i16").shuffled(positions, other.cast("sext", "i16")).cast("trunc", self.element)
        text = f"shufflevector {self}, {other}, {self.code.vector(positions, 'i32')}"
        return self.code.pure(self.element, len(positions), text, self, other)

    def advanced(self, count: "Value | int", element: str) -> "Value":
        """This pointer, `count` elements further on."""
        count = self.code.constant(count, "i64") if isinstance(count, int) else count
        if count.number == 0:
            return self
        return self.code.pure("ptr", count.lanes, f"getelementptr {element}, {self}, {count}", self, count)


@dataclass
class Looping:
    """A loop's variables. Its body sets `updated`, which afterwards holds the results, and may set `stop`."""

    counter: Value
    carries: list[Value]
    updated: list[Value] = field(default_factory=list)
    stop: Value | None = None


class Function:
    """One function without a result. `needs` holds the declarations and helpers that its module must have."""

    def __init__(self, **parameters: str) -> None:
        self.entry = self.scope = Scope(0, "entry")
        self.parameters = [Value(self, f"%{name}", element, 1, self.entry) for name, element in parameters.items()]
        self.needs: dict[str, str] = {}
        # The functions of other modules that it calls, each with what writes it.
        self.helpers: dict[str, Callable[[], Function]] = {}
        self._stack_slots: list[str] = []
        self._names = itertools.count()

    def text(self, name: str) -> str:
        body = "\n".join([*self._stack_slots, *self.entry.lines])
        return f"define void @{name}({', '.join(map(str, self.parameters))}) #0 {{\nentry:\n{body}\n  ret void\n}}\n"

    def constant(self, number: float, element: str, lanes: int = 1) -> Value:
        if element in ("float", "double"):
            rounded = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
            return Value(self, "0x" + struct.pack(">d", rounded).hex(), element, 1, self.entry).spread(lanes)
        value = Value(self, str(int(number) % (1 << BITS[element])), element, 1, self.entry).spread(lanes)
        value.number = int(number)
        return value

    def vector(self, numbers: Sequence[int], element: str) -> Value:
        text = f"<{', '.join([f'{element} {number}' for number in numbers])}>"
        return Value(self, text, element, len(numbers), self.entry)

    def pure(self, element: str, lanes: int, instruction: str, *operands: Value) -> Value:
        scope = self.entry
        for operand in operands:
            if operand.scope.depth > scope.depth:
                scope = operand.scope
        value = scope.known.get(instruction)
        if value is None:
            value = scope.known[instruction] = self.effect(element, lanes, instruction, scope)
        return value

    def effect(self, element: str, lanes: int, instruction: str, scope: Scope | None = None) -> Value:
        """An instruction that stays where it is written."""
        value = Value(self, f"%v{next(self._names)}", element, lanes, scope or self.scope)
        value.scope.lines.append(f"  {value.text} = {instruction}")
        return value

    def frozen(self, value: Value) -> Value:
        """A copy of `value` that belongs to the current scope, as will whatever is computed from it."""
        return self.effect(value.element, value.lanes, f"freeze {value}")

    def do(self, instruction: str) -> None:
        self.scope.lines.append(f"  {instruction}")

    def alike(self, *operands: Value | float, lanes: int = 1) -> list[Value]:
        """The operands in one type."""
        for operand in operands:
            if isinstance(operand, Value):
                element, lanes = operand.element, max(lanes, operand.lanes)
        return [x.spread(lanes) if isinstance(x, Value) else self.constant(x, element, lanes) for x in operands]

    def binary(self, instruction: str, left: Value | float, right: Value | float) -> Value:
        a, b = self.alike(left, right)
        if (instruction, b.number) in (("add", 0), ("sub", 0), ("mul", 1), ("udiv", 1)):
            return a
        if (instruction, a.number) == ("add", 0):
            return b
        if a.number == 0 and instruction in ("mul", "udiv", "urem"):
            return a
        if (instruction, b.number) == ("urem", 1):
            return self.constant(0, a.element, a.lanes)
        return self.pure("i1" if "cmp" in instruction else a.element, a.lanes, f"{instruction} {a}, {b.text}", a, b)

    def select(self, condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
        a, b = self.alike(if_true, if_false, lanes=condition.lanes)
        condition = condition.spread(a.lanes)
        return self.pure(a.element, a.lanes, f"select {condition}, {a}, {b}", condition, a, b)

    def call(self, name: str, result: str, *arguments: Value) -> str:
        """The text of a call, whose callee is declared unless a helper defines it."""
        if name not in self.needs:
            self.needs[name] = f"declare {result} @{name}({', '.join([argument.type for argument in arguments])})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def intrinsic(self, name: str, *operands: Value | float) -> Value:
        """An LLVM intrinsic whose operands and result have one type."""
        first, *rest = self.alike(*operands)
        text = self.call(f"llvm.{name}.{first.mangled}", first.type, first, *rest)
        return self.pure(first.element, first.lanes, text, first, *rest)

    def any(self, mask: Value) -> Value:
        return mask if mask.lanes == 1 else self._mask_bits(mask, "ne", 0)

    def all(self, mask: Value) -> Value:
        return mask if mask.lanes == 1 else self._mask_bits(mask, "eq", -1)

    def _mask_bits(self, mask: Value, relation: str, number: int) -> Value:
        bits = self.pure(f"i{mask.lanes}", 1, f"bitcast {mask} to i{mask.lanes}", mask)
        return self.pure("i1", 1, f"icmp {relation} {bits}, {number}", bits)

    def load(
        self, pointer: Value, element: str, lanes: int = 1, mask: Value | None = None, *, hoist: bool = True
    ) -> Value:
        """Reads the lanes under `mask`, the others being zero. Memory that changes must be read without `hoist`."""
        if mask:
            zeros, alignment = self.constant(0, element, lanes), self.constant(1, "i32")
            text = self.call(f"llvm.masked.load.{zeros.mangled}.p0", zeros.type, pointer, alignment, mask, zeros)
        else:
            text = f"load {type_name(element, lanes)}, {pointer}, align 1"
        return self.pure(element, lanes, text, pointer, mask or pointer) if hoist else self.effect(element, lanes, text)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        if mask:
            alignment = self.constant(1, "i32")
            self.do(self.call(f"llvm.masked.store.{value.mangled}.p0", "void", value, pointer, alignment, mask))
        else:
            self.do(f"store {value}, {pointer}, align 1")

    def stream(self, pointer: Value, value: Value, alignment: int) -> None:
        """A store that goes past the caches."""
        self.do(f"store {value}, {pointer}, align {alignment}, !nontemporal !{{i32 1}}")

    def stack(self, nbytes: int) -> Value:
        pointer = Value(self, f"%v{next(self._names)}", "ptr", 1, self.entry)
        self._stack_slots.append(f"  {pointer.text} = alloca [{nbytes} x i8], align 64")
        return pointer

    def table(self, numbers: Sequence[int]) -> Value:
        """The address of constant 64-bit words."""
        words = ", ".join([f"i64 {number}" for number in numbers])
        name = f"table.{hashlib.sha1(words.encode()).hexdigest()[:16]}"
        self.needs[name] = f"@{name} = private constant [{len(numbers)} x i64] [{words}], align 64"
        return Value(self, f"@{name}", "ptr", 1, self.entry)

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        previous, self.scope = self.scope, scope
        yield
        self.scope = previous

    @contextmanager
    def loop(
        self, begin: Value | int, end: Value | int, initial: Sequence[Value] = (), *, is_tight: bool = False
    ) -> Iterator[Looping]:
        """Counts from `begin` to `end`, which must be greater.

        Unless the loop `is_tight`, with no cycle to spare for addresses, a `freeze` hides its counter from LLVM's
        strength reduction, which would take a quarter of the time of compiling.
        """
        begin, end = (self.constant(x, "i64") if isinstance(x, int) else x for x in (begin, end))
        outer, head = self.scope, f"loop{next(self._names)}"
        inner = Scope(outer.depth + 1, head)
        starts = [begin, *initial]
        phis = [Value(self, f"%v{next(self._names)}", x.element, x.lanes, inner) for x in starts]
        counter = phis[0] if is_tight else self.effect("i64", 1, f"freeze {phis[0]}", inner)
        looping = Looping(counter, phis[1:])
        with self.within(inner):
            yield looping
            updated = [new.spread(old.lanes) for old, new in zip(initial, looping.updated, strict=True)]
            following = self.effect("i64", 1, f"add nuw nsw {looping.counter}, 1")
            again = following < end if looping.stop is None else (following < end) & ~looping.stop
            self.do(f"br {again}, label %{head}, label %{head}.end")
        outer.lines += [f"  br label %{head}", f"{head}:"]
        for phi, start, new in zip(phis, starts, [following, *updated]):
            sources = f"[{start.text}, %{outer.label}], [{new.text}, %{inner.label}]"
            outer.lines.append(f"  {phi.text} = phi {phi.type} {sources}")
        self._close(inner, f"{head}.end")
        looping.updated = [Value(self, x.text, x.element, x.lanes, outer) for x in updated]

    @contextmanager
    def when(self, condition: Value | None, *, rarely: bool = False) -> Iterator[None]:
        """Effects that happen only if the scalar `condition` holds, or always if there is none."""
        if condition is None:
            yield
            return
        head = f"then{next(self._names)}"
        inner = Scope(self.scope.depth + 1, head)
        with self.within(inner):
            yield
            self.do(f"br label %{head}.end")
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rarely else ""
        self.do(f"br {condition}, label %{head}, label %{head}.end{weights}")
        self.scope.lines.append(f"{head}:")
        self._close(inner, f"{head}.end")

    def rarely(self, condition: Value, instruction: str, usual: Value) -> Value:
        """`usual`, unless the scalar `condition` holds, when `instruction` is run to replace it."""
        with self.within(max(condition.scope, usual.scope, key=lambda scope: scope.depth)):
            before = self.scope.label
            with self.when(condition, rarely=True):
                unusual = self.effect(usual.element, usual.lanes, instruction)
            sources = f"[{usual.text}, %{before}], [{unusual.text}, %{unusual.scope.label}]"
            return self.effect(usual.element, usual.lanes, f"phi {usual.type} {sources}")

    def _close(self, inner: Scope, next_label: str) -> None:
        inner.is_open, inner.known = False, {}
        self.scope.lines += [*inner.lines, f"{next_label}:"]
        self.scope.label = next_label


def module(functions: dict[str, Function]) -> str:
    needs = {name: text for code in functions.values() for name, text in code.needs.items() if name not in functions}
    return "\n".join([*(code.text(name) for name, code in functions.items()), *needs.values(), ""])
