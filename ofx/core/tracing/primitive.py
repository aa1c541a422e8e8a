"""Primitives, the rules that they define, and the current trace that they are sent to."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ofx.core.debug import errors
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.runtime import limits
from ofx.core.sharding.factors import Factors
from ofx.core.tracing import eager
from ofx.core.tracing.array import Array

if TYPE_CHECKING:
    from ofx.core.ir.program import Equation

Params = dict[str, Any]
# A tangent or cotangent. None is a zero that is known without being computed.
Tangent = Array | None


class Linear(NamedTuple):
    """Stands, in a `transpose` rule, for an operand that the primitive is linear in.

    One that the primitive `accesses` only to read a part may come with the `total` of its cotangent so far.
    The rule then adds to that, and returns the sum.
    """

    type: ArrayType
    total: Any = None


class Batched(NamedTuple):
    """A value under `vmap`, and the axis that is mapped: None if all examples share the value."""

    value: Array
    axis: int | None

    @property
    def shape(self) -> Shape:
        """The shape of one example."""
        shape = self.value.shape
        return shape if self.axis is None else shape[: self.axis] + shape[self.axis + 1 :]

    def shift(self, axes: Axes) -> Axes:
        """Where an example's `axes` are in `value`."""
        return axes if self.axis is None else tuple(axis + (axis >= self.axis) for axis in axes)


class Role(Enum):
    """How a primitive's result relates to its operands, as far as passes over any program need to know."""

    ELEMENTWISE = "each element depends on the same element of each operand"
    MOVEMENT = "each element is a copy of some element of an operand"
    OTHER = "anything else"


class Access(IntEnum):
    """How much an equation does with an operand, from least to most."""

    NONE = 0
    # It reads a small part.
    READ = 1
    # It may also give the operand as a result, with a small part changed.
    UPDATE = 2
    WHOLE = 3


class Primitive:
    """An operation of the IR, with all of its rules.

    Each rule takes the operands in order, then the parameters by keyword. Parameters are hashable, and
    their `repr` identifies them. The attributes say what a primitive can do, so that no pass need list primitives.
    """

    role = Role.OTHER
    # Every result and cotangent in the rules is a list. It says nothing else about the primitive.
    multiple_results = False
    has_effects = False
    # Some parameter is a `Program`, or a tuple of them.
    holds_programs = False
    # Runs its parameter `body` again and again, on `num_consts` constants and then a carry.
    is_loop = False
    # Combines the elements along its parameter `axes`.
    is_reduction = False
    # Sums products of its two operands' elements, as a matrix product or a convolution does.
    is_contraction = False
    # Exchanges data among the devices of its parameter `group`.
    is_collective = False
    # Returns its operands. The compiler neither merges work nor moves it across.
    is_barrier = False
    # Runs the user's own code, which ofx cannot look into.
    is_foreign = False
    # Two equations that are alike may be merged into one.
    allows_cse = True
    # The result is the operand's bytes unchanged, so it may share the operand's memory.
    keeps_bytes = False
    # Compiled code hands it to a library, to Python or to a ready-made kernel, on whole arrays in memory.
    is_routine = False
    # It has sharding rules that its composition would lose.
    expands_after_partitioning = False
    # A sweep can do it without storing its operand, and would not recognise its composition.
    expands_after_sweeps = False
    # Outside `jit` on a CPU, `evaluate` serves up to this many elements. Past that the operation is compiled.
    eager_limit: float = 2**17

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def is_opaque(self) -> bool:
        """Whether compiled code runs it as a step of its own, with all its operands and results in memory."""
        return self.is_routine or self.holds_programs or self.is_collective or self.is_barrier

    def bind(self, *operands: Array, **params: Any) -> Any:
        """Applies the primitive under the current trace."""
        return current_trace().process(self, operands, params)

    def infer(self, *operands: Any, **params: Any) -> Any:
        """The `ArrayType` of the result, from those of the operands. Raises if they do not fit."""
        raise NotImplementedError

    def evaluate(self, *operands: Any, **params: Any) -> Any:
        """The result in NumPy, of exactly the inferred dtype. It may be a view of an operand, never a change to one."""
        raise NotImplementedError

    def interpret(self, equation: "Equation", operands: Sequence[np.ndarray]) -> Any:
        """The reference result of one of its equations, as NumPy arrays."""
        result = self.evaluate(*operands, **equation.params)
        return list(map(np.asarray, result)) if self.multiple_results else np.asarray(result)

    def scratch_size(self, *operands: Any, **params: Any) -> int:
        """How many elements `evaluate` holds on the side, from the operands' types, if that may far exceed them."""
        return 0

    def jvp(self, primals: Any, tangents: Any, **params: Any) -> Any:
        """The result and its tangent. Some, but not all, `tangents` may be None; integers always have None."""
        raise errors.DTypeError(f"{self.name} cannot be differentiated.")

    def squared(self, *operands: Any, **params: Any) -> Callable[[], Array] | None:
        """For a root of a sum of squares, what computes that sum, which has derivatives where the root has a corner."""
        return None

    def is_square(self, *operands: Any, **params: Any) -> bool:
        """Whether the result is the square of the first operand."""
        return False

    def partial_eval(self, *trace_and_operands: Any, **params: Any) -> Any:
        """The result when some operands are unknown, with what can be computed now. NotImplemented means: nothing."""
        return NotImplemented

    def transpose(self, *cotangent_and_operands: Any, **params: Any) -> Any:
        """A cotangent for each operand: None for a zero, or for an operand that is not `Linear`."""
        raise errors.DTypeError(f"{self.name} is not linear in its operands, so it cannot be transposed.")

    def batch(self, *operands: Any, **params: Any) -> Any:
        """The `Batched` result, from `Batched` operands of which at least one is mapped."""
        raise NotImplementedError(f"{self.name} has no rule for vmap.")

    def factors(self, *operands: Any, **params: Any) -> Factors:
        """Which dimensions may be split across devices, from the operands' types. By default, none."""
        result = self.infer(*operands, **params)
        return Factors([(None,) * operand.ndim for operand in operands], (None,) * result.ndim)

    def line_up(self, *operands: Any, **params: Any) -> Factors:
        """Which dimensions belong together, for a mask to follow. By default, those that are split together."""
        return self.factors(*operands, **params)

    def on_shard(self, *shard_and_pieces: Any, **params: Any) -> Any:
        """One device's piece of the result, from a `Shard` and its pieces of the operands."""
        return self.bind(*shard_and_pieces[1:], **params)

    def lower(self, *at_and_operands: Any, **params: Any) -> Any:
        """The `Scalar` at one `Point` of the result, read from `Operand`s. No array involved is complex."""
        raise NotImplementedError(f"{self.name} cannot be compiled.")

    def expand(self, *operands: Any, **params: Any) -> Any:
        """The result as a composition of other primitives, for compiling. NotImplemented means: use `lower`."""
        return NotImplemented

    def expand_complex(self, *operands: Any, **params: Any) -> Any:
        """As `expand`, where an operand or result is complex: each such array is a (real, imaginary) pair."""
        raise errors.DTypeError(f"{self.name} cannot be compiled for complex numbers.")

    def accesses(self, equation: "Equation") -> Mapping[int, Access]:
        """By their places, the operands that it does not use whole."""
        return {}

    def asks_what_is_used(self) -> bool:
        """Whether `transpose` wants a mask that also leaves out the elements that indexing passed over."""
        return False

    def passes_masks(self, equation: "Equation") -> bool:
        """Whether `transpose` takes and returns `Masked` cotangents as well as arrays."""
        return False

    def only_adds(self, **params: Any) -> bool:
        """Whether each element of the result is a plain sum of some elements of the operands, or a copy of one."""
        return self.role is Role.MOVEMENT

    def prune(self, equation: "Equation", used: Sequence[bool]) -> "Equation":
        """`equation`, or a cheaper one that still defines the outputs that are `used`."""
        return equation

    def __repr__(self) -> str:
        return self.name


class LinearPrimitive(Primitive):
    """A primitive that is linear in its first operand. Any others are integers."""

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Tangent]:
        return self.bind(*primals, **params), self.bind(tangents[0], *primals[1:], **params)

    def expand_complex(self, parts: tuple[Array, Array], *others: Array, **params: Any) -> tuple[Array, ...]:
        return tuple(self.bind(part, *others, **params) for part in parts)


class Trace:
    """One interpretation of primitives. Within `with trace:`, every primitive is sent to its `process`."""

    def __init__(self) -> None:
        self.parent = current_trace()
        self.depth: int = self.parent.depth + 1
        if self.depth > limits.MOST_NESTED_TRACES:
            raise limits.traces_too_deep()

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        """Operands that are not this trace's own tracers are constants to it."""
        raise NotImplementedError

    def owns(self, array: Array) -> bool:
        """Whether `array` is one of this trace's own tracers."""
        return isinstance(array, Tracer) and array.owner is self

    def forward(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        """Leaves an operation that does not concern this trace to its parent."""
        token = _current.set(self.parent)
        try:
            return primitive.bind(*operands, **params)
        finally:
            _current.reset(token)

    def __enter__(self) -> Any:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)


class under:
    """Makes `trace` current for a `with` block: how a trace runs a rule under its parent."""

    __slots__ = ("token", "trace")

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __enter__(self) -> None:
        self.token = _current.set(self.trace)

    def __exit__(self, *exception: object) -> None:
        _current.reset(self.token)


class Tracer(Array):
    """An array that stands for a value while `owner` traces a function."""

    __slots__ = ("owner",)

    owner: Trace

    def origin(self) -> str:
        """A sentence on where this came from, for errors."""
        return ""

    def concrete(self, error: Any, use: str) -> Any:
        raise error(
            f"{use} needs the value of a traced {self.type}, of which only the shape and dtype are known. "
            "Use ofx.numpy, with where, lax.cond or lax.while_loop to choose by value, "
            f"or name the argument in static_argnums.{self.origin()}"
        )

    def __copy__(self) -> "Tracer":
        return self

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self

    def __repr__(self) -> str:
        return f"Traced<{self.type}>"


class EagerTrace(Trace):
    """The outermost trace, which computes each primitive at once."""

    def __init__(self) -> None:
        self.parent, self.depth = self, 0

    process = staticmethod(eager.run)


EAGER = EagerTrace()
_current: ContextVar[Trace] = ContextVar("trace", default=EAGER)
current_trace = _current.get
