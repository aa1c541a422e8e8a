"""Where collectives stand in a plan: small ones merged, and on a GPU each beside work that does not need it."""

import dataclasses
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import P, compiler
from ofx.backends.cpu import compiled_module
from ofx.compiler.planning.plan import Await, Branch, Collective, Copy, Launch, Product, Repeat, While, walk
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.staging import stage_closed
from ofx.kernel.loop_ir import Store, Total
from ofx.parallel.launch import plan_for
from ofx.sharding import AbstractMesh

MESH = AbstractMesh((4,), ("x",))


def plan(function, specs, *args, mesh=MESH, overlaps=True):
    leaves, structure = ofx.tree.flatten(args)
    sharded = ofx.shard(function, mesh, *specs)
    types = [ArrayType(leaf.shape, np.dtype(leaf.dtype)) for leaf in leaves]
    program = stage_closed(lambda *leaves: ofx.tree.leaves(sharded(*structure.unflatten(leaves))), types)
    # With these vectors, large products are the library's steps on any host.
    target = dataclasses.replace(compiled_module.target(), overlaps_collectives=overlaps, vector_bytes=32)
    return compiler.lower(plan_for(program, leaves, lambda _: 0).program, target, frozenset(range(1, len(leaves) + 1)))


def array(*shape):
    return ofx.ShapeDtypeStruct(shape, np.float32)


def loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x.sum()


def only(kind, steps):
    return [step for step in steps if isinstance(step, kind)]


def under_way(steps):
    """Each step that is not part of a collective, with the collectives that run beside it."""
    started = {}
    for step in steps:
        if isinstance(step, Await):
            del started[step.number]
            continue
        yield step, list(started.values())
        if isinstance(step, Collective):
            started[step.number] = step
    assert not started


@pytest.mark.parametrize("overlaps", [False, True])
def test_small_gradients_are_summed_in_one_collective(overlaps):
    steps = plan(ofx.grad(loss), [(P(), P("x")), P()], [array(16, 16)] * 6, array(256, 16), overlaps=overlaps).steps
    [merged] = only(Collective, steps)
    assert (merged.kind, len(merged.transfers)) == ("all_reduce", 6)
    assert len(only(Await, steps)) == overlaps


def test_different_operations_and_dtypes_are_not_merged():
    def reductions(x, y):
        return x.sum(), y.sum(), (x * y).astype(int).sum(), y.astype(int).max()

    found = only(Collective, plan(reductions, [P("x"), P()], array(64), array(64)).steps)
    described = sorted((step.dtype.name, step.operation, len(step.transfers)) for step in found)
    assert described == [("float32", "add", 2), ("int32", "add", 1), ("int32", "max", 1)]


def test_a_large_gradient_is_summed_while_earlier_layers_are_differentiated():
    steps = plan(ofx.grad(loss), [(P(), P("x")), P()], [array(1024, 1024)] * 6, array(16384, 1024)).steps
    assert [len(step.transfers) for step in only(Collective, steps)] == [1] * 6
    hidden = {other.number for step, others in under_way(steps) if isinstance(step, Product) for other in others}
    assert len(hidden) >= 5


def test_sharded_weights_are_fetched_one_layer_ahead():
    steps = plan(loss, [(P("x"), P("x"))], [array(1024, 1024)] * 6, array(65536, 1024)).steps
    beside = [[other.kind for other in others] for step, others in under_way(steps) if isinstance(step, Product)]
    assert beside == [["all_gather"]] * 5 + [[]]


def accesses(step):
    """The buffers that a step, or any inside it, touches, each with whether it writes there."""
    for inner in walk([step]):
        match inner:
            case Launch():
                for kernel, buffers in inner.calls:
                    written = {node.slot for node in kernel.nodes if isinstance(node, Store | Total)}
                    yield from ((buffer, slot in written) for slot, buffer in enumerate(buffers))
            case Product():
                yield from [(inner.result, True), (inner.left.buffer, False), (inner.right.buffer, False)]
            case Copy():
                yield from [(inner.destination, True), (inner.source, False)]
            case Collective():
                yield from (pair for ends in inner.transfers for pair in zip(ends, (True, False)))
            case Repeat():
                yield inner.counter, True
            case While() | Branch():
                yield inner.flag if isinstance(inner, While) else inner.index, False


def share_bytes(a, b):
    if a.space == b.space == "arena":
        return a.place < b.place + b.nbytes and b.place < a.place + a.nbytes
    return a[:2] == b[:2]


@pytest.mark.parametrize("name", ["fully sharded", "data x tensor"])
def test_nothing_touches_the_buffers_of_a_collective_under_way(name):
    gpt = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "examples" / "parallel_gpt.py")))
    sizes = gpt.Sizes(2, 512, 8, 1024, 128, 32)
    axes, *specs = gpt.scheme(name, 4, sizes)
    state = ofx.eval_shape(lambda key: gpt.initial_state(key, sizes), ofx.random.key(0))
    windows = ofx.ShapeDtypeStruct((sizes.batch, sizes.length + 1), np.int32)
    steps = plan(gpt.train_step, [tuple(specs)], state, windows, mesh=AbstractMesh(axes.values(), axes)).steps
    pairs = [(step, other) for step, others in under_way(steps) for other in others]
    assert len(pairs) > 10
    for step, other in pairs:
        for buffer, writes in accesses(step):
            assert not any((writes or is_result) and share_bytes(buffer, held) for held, is_result in accesses(other))
