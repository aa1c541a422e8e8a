"""Operations across the examples of a named axis: `psum` and its relatives.

Under the `vmap` that they name, each becomes an ordinary operation on the mapped dimension. Where that dimension
is split across devices, the partitioner then turns it into a collective.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ofx.core import tree
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Point
from ofx.core.ir.scalar import Operand, Scalar
from ofx.core.ir.types import ArrayType
from ofx.core.sharding.factors import Factors, Shard
from ofx.core.sharding.layout import Layout
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, as_array, constant
from ofx.core.tracing.basics import move_axis, move_batch
from ofx.core.tracing.named_axes import NamedAxis, find_axis, named_axes
from ofx.core.tracing.primitive import Batched, Linear, LinearPrimitive, Role, Tangent
from ofx.lax.operands import canonical_axis, replaced
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives import movement, reductions
from ofx.lax.primitives.constraint import constrain
from ofx.lax.primitives.indexing import dynamic_index_in_dim, gather_p, scatter_p

AxisName = Hashable | Sequence[Hashable]
# Lists of equally many examples, which between them name each example once.
Groups = Sequence[Sequence[int]] | None
Pairs = tuple[tuple[int, int], ...]


class Permute(LinearPrimitive):
    """For each (source, destination) in `pairs`, moves that slice along `axis`. The other slices become zero."""

    role = Role.MOVEMENT

    def infer(self, x: ArrayType, *, axis: int, pairs: Pairs) -> ArrayType:
        return x

    def evaluate(self, x: np.ndarray, *, axis: int, pairs: Pairs) -> np.ndarray:
        result = np.zeros(x.shape, x.dtype)
        for source, destination in pairs:
            np.moveaxis(result, axis, 0)[destination] = np.moveaxis(x, axis, 0)[source]
        return result

    def transpose(self, cotangent: Array, x: Linear, *, axis: int, pairs: Pairs) -> list[Tangent]:
        return [self.bind(cotangent, axis=axis, pairs=_inverted(pairs))]

    def batch(self, x: Batched, *, axis: int, pairs: Pairs) -> Batched:
        return Batched(self.bind(x.value, axis=x.shift((axis,))[0], pairs=pairs), x.axis)

    def factors(self, x: ArrayType, *, axis: int, pairs: Pairs) -> Factors:
        return Factors.aligned([x], [[0]])._replace(one_each=[axis])

    def on_shard(self, shard: Shard, x: Array, *, axis: int, pairs: Pairs) -> Array:
        if (rank := shard.start(axis)) is None:
            return self.bind(x, axis=axis, pairs=pairs)
        received = shard.permute(x, axis, pairs)
        for idle in sorted(set(range(shard.size(axis))) - {destination for _, destination in pairs}):
            received = basics.select(lax.eq(rank, idle), basics.zero_like(x), received)
        return received

    def lower(self, at: Point, x: Operand, *, axis: int, pairs: Pairs) -> Scalar:
        result: Scalar = scalar.zero(x.type.dtype)
        for source, destination in pairs:
            moved = x[replaced(at, axis, ZERO + source)]
            result = scalar.select(scalar.in_range(at[axis] - destination, 1), moved, result)
        return result


class Across(LinearPrimitive):
    """An operation on `x` across the `size` examples that the second operand numbers. Any others only lend their type.

    `whole` does it, given the `Batched` operands. An example's result loses or gains a leading dimension of `size`
    according to `growth`. `adjoint` is the transpose, if it is linear.
    """

    def __init__(self, name: str, whole: Callable[..., Batched], growth: int = 0) -> None:
        super().__init__(name)
        self.whole = whole
        self.growth = growth
        self.adjoint: Across | None = None

    def infer(self, x: ArrayType, *others: ArrayType, size: int, **_: Any) -> ArrayType:
        return x.with_shape((size, *x.shape) if self.growth > 0 else x.shape[-self.growth :])

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Tangent]:
        if tangents[0] is None:
            return self.bind(*primals, **params), None
        return super().jvp(primals, tangents, **params)

    def transpose(self, cotangent: Array, x: Linear, *others: Array, **params: Any) -> list[Tangent]:
        assert self.adjoint is not None
        if "pairs" in params:
            params["pairs"] = _inverted(params["pairs"])
        return [self.adjoint.bind(cotangent, *others, **params), *[None] * len(others)]

    def batch(self, x: Batched, position: Batched, *others: Batched, **params: Any) -> Batched:
        if position.axis is not None:
            return self.whole(x, *others, **params)
        # Some other vmap: keep its axis last, out of the way.
        value = x.value if x.axis is None else move_axis(x.value, x.axis, x.value.ndim - 1)
        result = self.bind(value, position.value, *[other.value for other in others], **params)
        return Batched(result, None if x.axis is None else result.ndim - 1)


def _inverted(pairs: Pairs) -> Pairs:
    return tuple((destination, source) for source, destination in pairs)


def _sum(x: Batched, *, size: int) -> Batched:
    return Batched(lax.mul(x.value, size) if x.axis is None else basics.reduce_sum(x.value, (x.axis,)), None)


class Extremum(Across):
    """The largest or least. Its derivative is the mean of those of the examples that reach it."""

    def __init__(self, name: str, reduce: Callable[..., Array]) -> None:
        super().__init__(name, lambda x, size: x if x.axis is None else Batched(reduce(x.value, (x.axis,)), None))

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Tangent]:
        (x, position), best = primals, self.bind(*primals, **params)
        reached = basics.convert(lax.eq(x, best), x.dtype)
        total, count = (psum_p.bind(term, position, **params) for term in (lax.mul(tangents[0], reached), reached))
        return best, lax.div(total, count)


def _adjoints(one: Across, other: Across | None = None) -> tuple[Across, Across]:
    other = other or one
    one.adjoint, other.adjoint = other, one
    return one, other


permute_along_p = Permute("permute_along")
psum_p, _ = _adjoints(Across("psum", _sum))
pmax_p = Extremum("pmax", reductions.reduce_max)
pmin_p = Extremum("pmin", reductions.reduce_min)
pvary_p, _ = _adjoints(Across("pvary", lambda x, size: Batched(move_batch(x, size), 0)))
gather_across_p, psum_scatter_p = _adjoints(
    Across("gather_across", lambda x, size: Batched(move_batch(x, size), None), growth=1),
    Across("psum_scatter", lambda x, size: Batched(_sum(x, size=size).value, 0), growth=-1),
)
swap_across_p, _ = _adjoints(Across("swap_across", lambda x, size: Batched(move_batch(x, size), 1)))
ppermute_p, _ = _adjoints(
    Across(
        "ppermute", lambda x, size, pairs: Batched(permute_along_p.bind(move_batch(x, size), axis=0, pairs=pairs), 0)
    )
)
# Every example differentiates its own copy of everything. Where the examples share an argument, its gradient is the
# sum of theirs, and where they share a result, it counts once. These two are identities with such transposes.
_into_shared_p, _ = _adjoints(
    Across("into_derivative", lambda x, primal, size: x),
    Across("sum_if_shared", lambda x, primal, size: _sum(x, size=size) if primal.axis is None else x),
)
_from_shared_p, _ = _adjoints(
    Across("from_derivative", lambda x, primal, size: x),
    Across(
        "share_if_shared", lambda x, primal, size: Batched(lax.div(x.value, size), x.axis) if primal.axis is None else x
    ),
)


def _whole_cotangent(x: Batched, primal: Batched, *, size: int) -> Batched:
    return _sum(x, size=size) if primal.axis is None else Batched(move_batch(x, size), 0)


def _part_of_cotangent(x: Batched, primal: Batched, *, size: int) -> Batched:
    return Batched(lax.div(x.value, size), None) if primal.axis is None and x.axis is None else x


# A user's backward rule gets the whole cotangent of a shared result, and may give that of a shared argument.
_from_rule_p, _ = _adjoints(Across("from_rule", lambda x, primal, size: x), Across("whole_cotangent", _whole_cotangent))
_into_rule_p, _ = _adjoints(
    Across("into_rule", lambda x, primal, size: x), Across("part_cotangent", _part_of_cotangent)
)


def mark_tangents(tangents: Sequence[Any], primals: Sequence[Array], *, of_results: bool) -> Sequence[Any]:
    """Marks the tangents of a differentiated function's arguments or results, for axes that share gradients."""
    return _marked(_from_shared_p if of_results else _into_shared_p, tangents, primals)


def mark_rule_tangents(tangents: Sequence[Any], primals: Sequence[Array], *, of_results: bool) -> Sequence[Any]:
    """As `mark_tangents`, for the arguments or results of a `custom_vjp` function."""
    return _marked(_from_rule_p if of_results else _into_rule_p, tangents, primals)


def _marked(primitive: Across, tangents: Sequence[Any], primals: Sequence[Array]) -> Sequence[Any]:
    for axis in named_axes.get():
        if axis.shares_gradients:
            pairs = zip(tangents, primals, strict=True)
            tangents = [t if t is None else primitive.bind(t, axis.position, x, size=axis.size) for t, x in pairs]
    return tangents


def _axes(axis_name: AxisName) -> list[NamedAxis]:
    return list(map(find_axis, axis_name if isinstance(axis_name, tuple | list) else [axis_name]))


def _across(primitive: Across, x: Any, axes: Sequence[NamedAxis], **params: Any) -> Array:
    x = as_array(x)
    for axis in axes:
        x = primitive.bind(x, axis.position, size=axis.size, **params)
    return x


def axis_size(axis_name: AxisName) -> int:
    """The number of examples along a named axis, or along several together."""
    return math.prod(axis.size for axis in _axes(axis_name))


def axis_index(axis_name: AxisName) -> Array:
    """This example's number along a named axis. Of several axes, the first varies slowest.

    >>> ofx.vmap(lambda x: x + lax.axis_index("i"), axis_name="i")(jnp.array([10, 10, 10]))
    Array([10, 11, 12], dtype=int32)
    """
    first, *others = _axes(axis_name)
    index = first.position
    for axis in others:
        index = lax.add(lax.mul(index, axis.size), axis.position)
    return index


def _of_group(x: Any, axis_name: AxisName, groups: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    """The values of this example's group, stacked, and its rank in that. It takes them from all the examples'."""
    size = axis_size(axis_name)
    if len(set(map(len, groups))) != 1 or sorted(member for group in groups for member in group) != list(range(size)):
        raise ValueError(f"axis_index_groups must divide range({size}) into groups of one size, but is {groups}.")
    rows = sorted((member, rank, *group) for group in groups for rank, member in enumerate(group))
    own = dynamic_index_in_dim(constant(rows, dtypes.int32), axis_index(axis_name), keepdims=False)
    members = movement.slice_in_dim(own, 2, None)
    return gather_p.bind(all_gather(x, axis_name), members, axes=(0,), batch=0), movement.index_in_dim(own, 1, 0, False)


def _reduced(primitive: Across, reduce: Callable[..., Array], x: Any, axis_name: AxisName, groups: Groups) -> Array:
    if groups is None:
        return _across(primitive, x, _axes(axis_name))
    return reduce(_of_group(x, axis_name, groups)[0], (0,))


def _group_size(axis_name: AxisName, groups: Groups) -> int:
    return axis_size(axis_name) if groups is None else len(groups[0])


def psum(x: Any, axis_name: AxisName, *, axis_index_groups: Groups = None) -> Any:
    """The sum of a pytree over the examples along a named axis. Booleans are counted.

    >>> ofx.vmap(lambda x: x / ofx.lax.psum(x, "i"), axis_name="i")(jnp.array([1.0, 3.0])).tolist()
    [0.25, 0.75]
    """

    def total(leaf: Any) -> Any:
        if isinstance(leaf, int | float):
            return leaf * _group_size(axis_name, axis_index_groups)
        leaf = as_array(leaf)
        leaf = basics.convert(leaf, dtypes.int32) if leaf.dtype == bool else leaf
        return _reduced(psum_p, basics.reduce_sum, leaf, axis_name, axis_index_groups)

    return tree.tree_map(total, x)


def pmean(x: Any, axis_name: AxisName, *, axis_index_groups: Groups = None) -> Any:
    """The mean of a pytree over the examples along a named axis.

    `axis_name` is one that an enclosing `vmap`, `pmap` or `shard_map` gave.

    >>> ofx.vmap(lambda x: x - lax.pmean(x, "i"), axis_name="i")(jnp.array([1.0, 3.0]))
    Array([-1.,  1.], dtype=float32)
    """
    count = _group_size(axis_name, axis_index_groups)

    def mean(total: Any) -> Array:
        total = as_array(total)
        return lax.div(basics.convert(total, dtypes.to_inexact(total.dtype), total.weak_type), count)

    return tree.tree_map(mean, psum(x, axis_name, axis_index_groups=axis_index_groups))


def pmax(x: Any, axis_name: AxisName, *, axis_index_groups: Groups = None) -> Any:
    """The maximum of a pytree over the examples along a named axis."""
    return tree.tree_map(lambda leaf: _reduced(pmax_p, reductions.reduce_max, leaf, axis_name, axis_index_groups), x)


def pmin(x: Any, axis_name: AxisName, *, axis_index_groups: Groups = None) -> Any:
    """The minimum of a pytree over the examples along a named axis."""
    return tree.tree_map(lambda leaf: _reduced(pmin_p, reductions.reduce_min, leaf, axis_name, axis_index_groups), x)


def pvary(x: Any, axis_name: AxisName) -> Any:
    """A pytree as each example's own, even if they share it: its gradient is then not summed over them."""
    return tree.tree_map(lambda leaf: _across(pvary_p, leaf, _axes(axis_name)), x)


def pcast(x: Any, axis_name: AxisName, *, to: str) -> Any:
    """`pvary`, with `to="varying"`."""
    if to != "varying":
        raise ValueError(f'pcast casts to "varying" only, not to {to!r}.')
    return pvary(x, axis_name)


def _merged(x: Array, axis: int, tiled: bool) -> Array:
    """Moves the leading dimension to `axis`, and if `tiled` joins it with the one that is there."""
    axis = canonical_axis(axis, x.ndim - tiled)
    x = move_axis(x, 0, axis)
    return movement.collapse(x, axis, axis + 2) if tiled else x


def _dealt(name: str, x: Any, axis: int, count: int, tiled: bool) -> Array:
    """The inverse of `_merged`: a leading dimension of `count`, taken from `axis`."""
    x = as_array(x)
    axis = canonical_axis(axis, x.ndim)
    if x.shape[axis] % count or not (tiled or x.shape[axis] == count):
        wanted = "a multiple of " if tiled else ""
        raise ShapeError(
            f"{name} needs dimension {axis} of {x.type} to be {wanted}{count}, the size of the named axis."
        )
    if tiled:
        x = movement.reshape(x, replaced(x.shape, axis, count, x.shape[axis] // count))
    return move_axis(x, axis, 0)


def all_gather(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: Groups = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """Every example's value, stacked along `axis`, or concatenated along it if `tiled`.

    >>> ofx.vmap(lambda x: lax.all_gather(x, "i"), axis_name="i")(jnp.array([1, 2])).tolist()
    [[1, 2], [1, 2]]
    """
    axes = _axes(axis_name)

    def gathered(leaf: Any) -> Array:
        if axis_index_groups is not None:
            return _merged(_of_group(leaf, axis_name, axis_index_groups)[0], axis, tiled)
        stacked = _across(gather_across_p, leaf, axes[::-1])
        if only := tuple(str(axis.name) for axis in axes if axis.on_mesh):
            # Left to itself, the partitioner would keep the stack split for as long as it could.
            stacked = constrain(stacked, None, Layout.broadcast(stacked.ndim), only=only)
        stacked = movement.collapse(stacked, 0, len(axes))
        varying = [axis for axis in axes if axis.shares_gradients and to == "varying"]
        return _across(pvary_p, _merged(stacked, axis, tiled), varying)

    return tree.tree_map(gathered, x)


def psum_scatter(
    x: Any, axis_name: AxisName, *, scatter_dimension: int = 0, axis_index_groups: Groups = None, tiled: bool = False
) -> Any:
    """The sum over the examples, of which each keeps its own slice along `scatter_dimension`, or tile if `tiled`."""
    axes = _axes(axis_name)

    def scattered(leaf: Any) -> Array:
        pieces = _dealt("psum_scatter", leaf, scatter_dimension, _group_size(axis_name, axis_index_groups), tiled)
        if axis_index_groups is not None:
            return basics.reduce_sum(
                dynamic_index_in_dim(*_of_group(pieces, axis_name, axis_index_groups), 1, False), (0,)
            )
        return _across(psum_scatter_p, movement.reshape(pieces, (*(a.size for a in axes), *pieces.shape[1:])), axes)

    return tree.tree_map(scattered, x)


def all_to_all(
    x: Any,
    axis_name: AxisName,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: Groups = None,
    tiled: bool = False,
) -> Any:
    """Sends piece `i` along `split_axis` to example `i`, and puts the pieces that arrive along `concat_axis`."""
    axes = _axes(axis_name)

    def traded(leaf: Any) -> Array:
        pieces = _dealt("all_to_all", leaf, split_axis, _group_size(axis_name, axis_index_groups), tiled)
        if axis_index_groups is not None:
            own = dynamic_index_in_dim(*_of_group(pieces, axis_name, axis_index_groups), 1, False)
            return _merged(own, concat_axis, tiled)
        pieces = movement.reshape(pieces, (*(axis.size for axis in axes), *pieces.shape[1:]))
        for dim, axis in enumerate(axes):
            pieces = move_axis(_across(swap_across_p, move_axis(pieces, dim, 0), [axis]), 0, dim)
        return _merged(movement.collapse(pieces, 0, len(axes)), concat_axis, tiled)

    return tree.tree_map(traded, x)


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: AxisName,
    axis_index_groups: Groups = None,
) -> Array:
    """`output`, overwritten by the runs of rows that the examples along a named axis send to this one.

    Run `i` is `send_sizes[i]` rows of `operand` from `input_offsets[i]`, and lands at `output_offsets[i]` of its
    receiver, whose `recv_sizes` say the same from its side. Each example gets equally many consecutive runs. Every pair
    exchanges as many rows as the shorter of `operand` and `output` has, however few are used.

    >>> def swap(x):
    ...     me, ones = lax.axis_index("i"), jnp.ones(2, int)
    ...     return lax.ragged_all_to_all(x, jnp.zeros(3, int), jnp.arange(2), ones, me * ones, ones, axis_name="i")
    >>> ofx.vmap(swap, axis_name="i")(jnp.array([[1, 2], [3, 4]])).tolist()
    [[1, 3, 0], [2, 4, 0]]
    """
    x, output = as_array(operand), as_array(output)
    runs = list(map(as_array, (input_offsets, send_sizes, output_offsets, recv_sizes)))
    count = _group_size(axis_name, axis_index_groups)
    if not (x.ndim and output.ndim) or (x.shape[1:], x.dtype) != (output.shape[1:], output.dtype):
        raise ShapeError(f"ragged_all_to_all cannot put rows of {x.type} in {output.type}.")
    if any(z.shape != (runs[0].size,) or z.size % count or not z.size or not dtypes.is_integer(z.dtype) for z in runs):
        raise ShapeError(
            f"ragged_all_to_all needs four integer vectors of one length, a multiple of {count}, "
            f"but got {[z.type for z in runs]}."
        )
    if not (room := min(len(x), len(output))):
        return output
    sources, sizes, goals = (basics.convert(z, dtypes.int32).reshape(count, -1, 1) for z in runs[:3])
    # A receiver's runs are packed one after another.
    slots, ends = movement.iota(dtypes.int32, room), sizes.cumsum(1)
    within, is_in_run = slots - (ends - sizes), (ends - sizes <= slots) & (slots < ends)
    picked, places = (lax.select(is_in_run, firsts + within, -1).max(1) for firsts in (sources, goals))
    sent = gather_p.bind(x, picked, axes=(0,), batch=0), places
    received = all_to_all(sent, axis_name, 0, 0, axis_index_groups=axis_index_groups)
    return scatter_p.bind(output, *received, axes=(0,), batch=0, combine="set")


def ppermute(x: Any, axis_name: AxisName, perm: Sequence[tuple[int, int]]) -> Any:
    """For each (source, destination) in `perm`, gives that destination the source's value. The others get zeros.

    >>> ofx.vmap(lambda x: lax.ppermute(x, "i", [(0, 1), (1, 2)]), axis_name="i")(jnp.array([7, 8, 9]))
    Array([0, 7, 8], dtype=int32)
    """
    axes, pairs = _axes(axis_name), tuple((int(source), int(destination)) for source, destination in perm)
    size = axis_size(axis_name)
    if any(len(set(side)) < len(pairs) or not set(side) <= set(range(size)) for side in zip(*pairs)):
        raise ValueError(f"ppermute needs distinct sources and distinct destinations in range({size}), not {perm}.")
    if len(axes) == 1:
        return tree.tree_map(lambda leaf: _across(ppermute_p, leaf, axes, pairs=pairs), x)

    def by_gathering(leaf: Any) -> Array:
        moved = permute_along_p.bind(all_gather(leaf, axis_name), axis=0, pairs=pairs)
        return dynamic_index_in_dim(moved, axis_index(axis_name), keepdims=False)

    return tree.tree_map(by_gathering, x)


def pshuffle(x: Any, axis_name: AxisName, perm: Sequence[int]) -> Any:
    """Gives example `i` the value of example `perm[i]`."""
    if sorted(perm) != list(range(len(perm))):
        raise ValueError(f"pshuffle needs a permutation, not {perm}.")
    return ppermute(x, axis_name, [(source, destination) for destination, source in enumerate(perm)])


def pswapaxes(x: Any, axis_name: AxisName, axis: int, *, axis_index_groups: Groups = None) -> Any:
    """Swaps the named axis with the dimension `axis`, which is of the same size."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def pbroadcast(x: Any, axis_name: AxisName, source: int) -> Any:
    """Gives every example the value of the example `source`."""
    is_source = lax.eq(axis_index(axis_name), source)

    def sent(leaf: Any) -> Array:
        leaf = as_array(leaf)
        return basics.convert(psum(basics.select(is_source, leaf, basics.zero_like(leaf)), axis_name), leaf.dtype)

    return tree.tree_map(sent, x)
