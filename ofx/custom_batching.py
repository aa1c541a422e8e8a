"""Giving a function its own rule for `vmap`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ofx import lax
from ofx.core import tree
from ofx.core.debug.errors import ArgumentTypeError, ShapeError
from ofx.core.ir.program import Program
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import batch_size, move_batch
from ofx.core.tracing.batching import batch_flat, is_mapped
from ofx.core.tracing.call import Inlined
from ofx.core.tracing.closures import Rebinding
from ofx.core.tracing.jvp import instantiate, jvp_flat, nonzero
from ofx.core.tracing.partial_eval import PartialEvalTrace
from ofx.core.tracing.primitive import EAGER, Batched, Tangent, current_trace
from ofx.core.tracing.staging import stage, stage_closed
from ofx.core.tracing.subprograms import Hidden, cut, merge, partition
from ofx.transforms.arguments import FlatFunction, flatten_arrays, name_of
from ofx.transforms.custom import Customized

__all__ = ["custom_vmap", "sequential_vmap"]


class _CustomVmap(Inlined):
    """`body`, mapped by `rule`, which takes the number of examples and operands mapped along axis 0 or not at all."""

    def batch(self, *operands: Batched, body: Program, rule: Hidden) -> list[Batched]:
        size = batch_size(operands)
        return rule.function(size, [x if x.axis is None else Batched(move_batch(x, size), 0) for x in operands])

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent], **params: Any) -> Any:
        body, count, given = params["body"], len(primals), nonzero(tangents)
        returned: Sequence[bool] = ()

        def pushed(function: Callable[..., Sequence[Array]], *values: Array) -> list[Array]:
            nonlocal returned
            results, slopes = jvp_flat(function, values[:count], merge(given, [None] * count, values[count:]))
            returned = returned or nonzero(slopes)
            return [*results, *[instantiate(t, x.type) for x, t, kept in zip(results, slopes, returned) if kept]]

        def rule(size: int, operands: Sequence[Batched]) -> list[Batched]:
            # A tangent is mapped as its value is. If only one of the two is, the other is repeated.
            flags = is_mapped(operands)
            either = [a or bool(b) for a, b in zip(flags, merge(given, [False] * count, flags[count:]))]
            # Where only tangents are, as in `jacfwd`, the rule has nothing to map and the results stay shared.
            either = either if any(flags[:count]) else [False] * count
            wanted = [*either, *partition(given, either)[1]]
            axes: list[int | None] = []

            def mapped(*values: Array) -> list[Array]:
                results = params["rule"].function(size, [Batched(x, 0 if f else None) for x, f in zip(values, either)])
                axes.extend(x.axis for x in results)
                return [x.value for x in results]

            if not any(either):
                return batch_flat(functools.partial(pushed, mapped), operands)
            values = pushed(mapped, *[move_batch(x, size) if flag else x.value for x, flag in zip(operands, wanted)])
            return list(map(Batched, values, [*axes, *partition(returned, axes)[1]]))

        operands = [*primals, *partition(given, tangents)[1]]
        program = stage_closed(functools.partial(pushed, body), [x.type for x in operands])
        results, slopes = cut(self.bind(*operands, body=program, rule=Hidden(rule)), len(returned))
        return results, merge(returned, [None] * len(returned), slopes)

    def partial_eval(self, trace: PartialEvalTrace, *operands: Array, body: Program, rule: Hidden) -> list[Array]:
        return body(*operands)


_custom_vmap_p = _CustomVmap("custom_vmap_call")


class custom_vmap(Customized):
    """A function that `vmap` maps by a rule of its own. A gradient taken inside the `vmap` is that of the function.

    The rule takes the number of examples, a list with a pytree of flags for each argument that says which arrays are
    mapped, and the arguments, mapped along their first axes. It returns the result, and such flags for that.

    >>> dot = ofx.custom_batching.custom_vmap(lambda u, v: u @ v)
    >>> rule = dot.def_vmap(lambda size, mapped, u, v: ((u * v).sum(-1), True))
    >>> ofx.vmap(dot, (0, None))(jnp.ones((2, 3)), jnp.ones(3))
    Array([3., 3.], dtype=float32)
    """

    def __init__(self, fun: Callable[..., Any]) -> None:
        super().__init__(fun)
        self.vmap_rule: Callable[..., Any] | None = None

    def def_vmap(self, vmap_rule: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the rule, and returns it, so that this can be a decorator."""
        self.vmap_rule = vmap_rule
        return vmap_rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name, own_rule = name_of(self.fun), self.vmap_rule
        if own_rule is None:
            raise AttributeError(f"{name} has no rule for vmap yet: call its def_vmap first.")
        if kwargs:
            bound = inspect.signature(self.fun).bind(*args, **kwargs)
            if bound.kwargs:
                raise ArgumentTypeError(f"custom_vmap passes arguments by position, but got {', '.join(bound.kwargs)}.")
            args = bound.args
        if current_trace() is EAGER:
            return self.fun(*args)
        leaves, argument_tree = flatten_arrays(args, f"In a call of {name}, args")
        flat = FlatFunction(self.fun, argument_tree)
        body, captured = stage(flat, [x.type for x in leaves])

        def rule(size: int, operands: Sequence[Batched]) -> list[Batched]:
            closure, given = cut(operands, len(captured))
            if any(is_mapped(closure)):
                raise ShapeError(
                    f"{name} closes over a mapped array, which its rule cannot be told. Make it an argument."
                )
            flags, values = (argument_tree.unflatten(each) for each in (is_mapped(given), [x.value for x in given]))
            with Rebinding(captured, [x.value for x in closure]) as rebinding:
                result, mapped = own_rule(size, list(flags), *values)
                results, result_tree = flatten_arrays(result, f"The result of the rule of {name}")
                results = rebinding.resolve(results)
            if not flat.result_tree == result_tree == tree.structure(mapped):
                raise ShapeError(
                    f"{name} returns {flat.result_tree}, but its rule for vmap returns {result_tree} "
                    f"with the flags {tree.structure(mapped)}."
                )
            found = [Batched(x, 0 if flag else None) for x, flag in zip(results, tree.leaves(mapped))]
            for x, one in zip(found, body.output_types):
                if x.value.shape != (one.shape if x.axis is None else (size, *one.shape)):
                    raise ShapeError(f"{name} gives {one}, but for {size} examples its rule gives {x.value.type}.")
            return found

        return flat.result_tree.unflatten(_custom_vmap_p.bind(*captured, *leaves, body=body, rule=Hidden(rule)))


def sequential_vmap(f: Callable[..., Any]) -> custom_vmap:
    """`f`, which `vmap` runs in a loop, one example at a time.

    >>> ofx.vmap(ofx.custom_batching.sequential_vmap(jnp.sum))(jnp.ones((2, 3)))
    Array([3., 3.], dtype=float32)
    """
    function = custom_vmap(f)

    @function.def_vmap
    def in_turn(size: int, mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        (leaves, structure), flags = tree.flatten(args), tree.leaves(mapped)
        shared, each = partition(flags, leaves)
        result = lax.map(lambda example: function(*structure.unflatten(merge(flags, shared, example))), list(each))
        return result, tree.tree_map(lambda _: True, result)

    return function
