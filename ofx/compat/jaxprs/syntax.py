"""The parts of a jaxpr, and the ways between a jaxpr and a program."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ofx.compat.jaxprs.traces import Primitive, Trace, Tracer
from ofx.core.debug.errors import ShapeError
from ofx.core.ir.program import Program, variable_names
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array, as_array
from ofx.core.tracing.basics import convert
from ofx.core.tracing.primitive import Params
from ofx.core.tracing.python_floats import PYTHON_FLOAT, as_passed
from ofx.core.tracing.staging import stage
from ofx.core.tracing.subprograms import cut
from ofx.transforms.arguments import abstract_type
from ofx.transforms.avals import ShapedArray, aval_of

_EFFECTS = frozenset({"callback"})


@dataclass(eq=False)
class Var:
    aval: ShapedArray


class DropVar(Var):
    """A result that nothing uses."""


@dataclass(eq=False)
class Literal:
    val: Any
    aval: ShapedArray


Atom = Var | Literal


@dataclass(eq=False)
class JaxprEqn:
    invars: list[Atom]
    outvars: list[Var]
    primitive: Primitive
    params: Params
    effects: frozenset[Any] = field(default=frozenset())
    source_info: Any = None
    ctx: Any = None

    replace = replace


class Jaxpr:
    """One that was traced stays a program, and runs as one, until its parts are first looked at."""

    _PARTS = ("constvars", "invars", "outvars", "eqns")
    _program: Program | None = None
    _num_consts = 0
    debug_info = None

    def __init__(
        self,
        constvars: Sequence[Var],
        invars: Sequence[Var],
        outvars: Sequence[Atom],
        eqns: Sequence[JaxprEqn],
        effects: frozenset[Any] = frozenset(),
        debug_info: Any = None,
    ) -> None:
        self.constvars, self.invars, self.outvars, self.eqns = list(constvars), list(invars), list(outvars), list(eqns)
        self.effects = effects

    @classmethod
    def of(cls, program: Program, num_consts: int = 0) -> "Jaxpr":
        jaxpr = object.__new__(cls)
        jaxpr._program, jaxpr._num_consts = program, num_consts
        jaxpr.effects = _EFFECTS if program.has_effects else frozenset()
        return jaxpr

    def __getattr__(self, name: str) -> Any:
        if name not in self._PARTS or self._program is None:
            raise AttributeError(f"A Jaxpr has no attribute {name!r}.")
        inputs = [Var(aval_of(type)) for type in self._program.input_types]
        with _Recorder() as recorder:
            outputs = self._program(*[_Recorded(recorder, var) for var in inputs])
        parts = *cut(inputs, self._num_consts), list(map(_atom, outputs)), recorder.eqns
        vars(self).update(zip(self._PARTS, parts), _program=None)
        return vars(self)[name]

    @property
    def in_avals(self) -> list[ShapedArray]:
        if self._program is None:
            return [var.aval for var in self.invars]
        return list(map(aval_of, self._program.input_types[self._num_consts :]))

    @property
    def out_avals(self) -> list[ShapedArray]:
        if self._program is None:
            return [atom.aval for atom in self.outvars]
        return list(map(aval_of, self._program.output_types))

    def replace(self, **changes: Any) -> "Jaxpr":
        return Jaxpr(**{name: getattr(self, name) for name in (*self._PARTS, "effects")} | changes)

    def as_program(self) -> tuple[Program, list[Array]]:
        """A program that takes the arrays beside it, then the values of `constvars` and `invars`."""
        if self._program is not None:
            return self._program, []
        types = [abstract_type(var.aval) for var in (*self.constvars, *self.invars)]
        return stage(lambda *inputs: eval_jaxpr(self, (), *inputs), types)

    def pretty_print(self, **options: Any) -> str:
        return repr(self)

    def __repr__(self) -> str:
        # Printing a copy leaves this one a program.
        return _format(self if self._program is None else Jaxpr.of(self._program, self._num_consts), variable_names())


class ClosedJaxpr:
    """A jaxpr, and the values of its `constvars`."""

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any]) -> None:
        self.jaxpr, self.consts = jaxpr, list(consts)

    @property
    def literals(self) -> list[Any]:
        return self.consts

    def __getattr__(self, name: str) -> Any:
        if name not in (*Jaxpr._PARTS, "in_avals", "out_avals", "effects", "debug_info", "pretty_print"):
            raise AttributeError(f"A ClosedJaxpr has no attribute {name!r}.")
        return getattr(self.jaxpr, name)

    def replace(self, *, jaxpr: Jaxpr | None = None, consts: Sequence[Any] | None = None) -> "ClosedJaxpr":
        return ClosedJaxpr(self.jaxpr if jaxpr is None else jaxpr, self.consts if consts is None else consts)

    def map_jaxpr(self, function: Callable[[Jaxpr], Jaxpr]) -> "ClosedJaxpr":
        return ClosedJaxpr(function(self.jaxpr), self.consts)

    def as_program(self) -> tuple[Program, list[Array]]:
        """A program that takes the arrays beside it, then the values of `invars`."""
        program, captured = self.jaxpr.as_program()
        return program, [*captured, *map(as_array, self.consts)]

    def __repr__(self) -> str:
        return repr(self.jaxpr)


class _Recorded(Tracer):
    __slots__ = ("variable",)

    def __init__(self, trace: Trace, var: Var) -> None:
        super().__init__(trace, var.aval)
        self.variable = var


def _atom(value: Array) -> Atom:
    return value.variable if isinstance(value, _Recorded) else Literal(value, aval_of(value.type))


class _Recorder(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.eqns: list[JaxprEqn] = []

    def process_primitive(self, primitive: Primitive, tracers: Sequence[Any], params: Params) -> Any:
        program = staged(primitive, [x.type for x in tracers], params)
        outvars = [Var(aval_of(type)) for type in program.output_types]
        effects = _EFFECTS if program.has_effects else frozenset()
        self.eqns.append(JaxprEqn(list(map(_atom, tracers)), outvars, primitive, params, effects))
        results = [_Recorded(self, var) for var in outvars]
        return results if primitive.multiple_results else results[0]


def staged(primitive: Primitive, types: Sequence[ArrayType], params: Params) -> Program:
    """What `primitive` does to operands of these types."""

    def flat(*operands: Array) -> Sequence[Array]:
        result = primitive.apply(*operands, **params)
        return result if primitive.multiple_results else [result]

    return stage(flat, types)[0]


def fitted(values: Sequence[Any], types: Sequence[ArrayType]) -> list[Array]:
    """`values` as the arguments of a program that takes `types`."""
    arrays = [as_passed(x) if type == PYTHON_FLOAT else as_array(x) for x, type in zip(values, types)]
    arrays = [convert(x, *type[1:]) if x.weak_type or type == PYTHON_FLOAT else x for x, type in zip(arrays, types)]
    if len(values) != len(types) or not all(x.type.matches(type) for x, type in zip(arrays, types)):
        raise ShapeError(f"A jaxpr that takes {list(types)} got {[as_array(x).type for x in values]}.")
    return arrays


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any, propagate_source_info: bool = True) -> list[Any]:
    if jaxpr._program is not None:
        return jaxpr._program(*map(as_array, [*consts, *args]))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Sequence[Atom]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        result = eqn.primitive.bind(*read(eqn.invars), **eqn.params)
        values.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result], strict=True))
    return read(jaxpr.outvars)


def jaxpr_as_fun(closed_jaxpr: ClosedJaxpr) -> Callable[..., list[Any]]:
    return lambda *args: eval_jaxpr(closed_jaxpr.jaxpr, closed_jaxpr.consts, *args)


def jaxprs_in_params(params: Params) -> Iterator[Jaxpr]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, Jaxpr | ClosedJaxpr):
                yield item if isinstance(item, Jaxpr) else item.jaxpr


def subjaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    return itertools.chain.from_iterable(jaxprs_in_params(eqn.params) for eqn in jaxpr.eqns)


def _format(jaxpr: Jaxpr, fresh: Iterator[str]) -> str:
    names: dict[Var, str] = {}

    def define(variables: Sequence[Var]) -> str:
        names.update(zip(variables, fresh))
        return " ".join(f"{names[var]}:{abstract_type(var.aval)}" for var in variables)

    def use(atoms: Sequence[Atom]) -> list[str]:
        return [names[x] if isinstance(x, Var) else f"{x.val}:{abstract_type(x.aval)}" for x in atoms]

    def show(name: str, value: Any) -> str:
        inner = [_format(jaxpr, fresh).replace("\n", "\n    ") for jaxpr in jaxprs_in_params({name: value})]
        return f"{name}={' '.join(inner) or value}"

    lines = [f"{{ lambda {define(jaxpr.constvars)}; {define(jaxpr.invars)}. let"]
    for eqn in jaxpr.eqns:
        results = define(eqn.outvars)
        params = " ".join(show(name, value) for name, value in sorted(eqn.params.items()) if value is not None)
        operation = f"{eqn.primitive}[{params}]" if params else str(eqn.primitive)
        lines.append(f"    {results} = {' '.join([operation, *use(eqn.invars)])}")
    return "\n".join([*lines, f"  in ({', '.join(use(jaxpr.outvars))}{',' if len(jaxpr.outvars) == 1 else ''}) }}"])
