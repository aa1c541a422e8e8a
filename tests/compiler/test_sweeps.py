"""Which tables of scores a GPU's plan sweeps, and what it says of those that it stores."""

import ml_dtypes
import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax, nn
from ofx.kernel.sweep_ir import Sweep
from tests.compiler.interpreted import nests, plan_of

BF16 = ml_dtypes.bfloat16
HEADS = [(8, 2048, 64)] * 3


def planned(function, shapes, dtype=BF16):
    return plan_of(function, *[ofx.ShapeDtypeStruct(shape, dtype) for shape in shapes])


def scores(q, k, precision=None):
    return jnp.matmul(q, k.mT, precision=precision)


def attend(q, k, v, precision=None):
    return jnp.matmul(nn.softmax(scores(q, k, precision)), v, precision=precision)


def with_a_sink(q, k, v):
    return nn.softmax(jnp.concatenate([scores(q, k), q[..., :1]], -1))[..., :-1] @ v


def in_a_cond(q, k, v):
    return lax.cond(q[0, 0, 0] > 0, attend, lambda q, k, v: q, q, k, v)


def causally(q, k, v):
    return nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores(q, k), -jnp.inf)) @ v


def gradient(function):
    return ofx.grad(lambda *arrays: function(*arrays).astype(np.float32).sum(), (0, 1, 2))


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (with_a_sink, HEADS, "it is concatenated"),
        (lambda q, k, v: nn.softmax(scores(q, k)[..., 1:]) @ v[:, 1:], HEADS, "it is sliced"),
        (lambda q, k, v: (p := nn.softmax(scores(q, k)), p @ v), HEADS, "it is returned"),
        (lambda q, k, v: lax.top_k(scores(q, k), 64), HEADS, "64 of each line are chosen"),
        (lambda q, k, v: nn.softmax(scores(q, k)).argmax(-1), HEADS, "exponentials of it are compared"),
        (lambda q, k, v: nn.softmax(scores(q, k)) * nn.softmax(scores(v, k)) @ v, HEADS, "meets another table"),
        (attend, [(64, 8192, 512)] * 3, "is stored in chunks, because"),
        (attend, [(8, 2048, 512)] * 3, "a depth of 512"),
        (attend, [(64, 8192, 64), *[(64, 8, 64)] * 2], "summed along fewer than 16 lines"),
        (attend, [(8192, 1, 64), *[(8192, 256, 64)] * 2], "and only 256 the other"),
        (gradient(attend), [(8, 2048, 256)] * 3, "2,048 bytes of registers"),
        (gradient(in_a_cond), HEADS, "unless that body is under checkpoint"),
        (gradient(lambda x, w, _: nn.log_softmax(scores(x, w)) ** 2), [(1024, 256)] * 3, "is estimated to take"),
    ],
)
def test_a_note_at_the_users_line_says_why_scores_are_stored(function, shapes, reason):
    (note,) = [note for note in planned(function, shapes).notes if reason in note.text]
    assert note.text.startswith("The table of scores bf16[")
    assert str(note.line) == f"{__file__}:{scores.__code__.co_firstlineno + 1}"


def test_a_note_says_that_a_product_is_written_out():
    plan = planned(lambda q, k, v: nn.softmax((q[:, :, None] * k[:, None]).sum(-1)) @ v, HEADS, np.float32)
    assert "written as a broadcast and a sum" in plan.notes[0].text


def test_the_hidden_layer_of_a_network_is_no_table_of_scores():
    plan = planned(gradient(lambda x, a, b: nn.gelu(x @ a) @ b), [(8192, 768), (768, 3072), (3072, 768)])
    assert not any("scores" in note.text for note in plan.notes)


@pytest.mark.parametrize(
    "search",
    [
        lambda table: table.argmin(-1),
        lambda table: table.argmax(0),
        lambda table: lax.top_k(table, 10),
        lambda table: lax.approx_min_k(table, 10),
        lambda table: jnp.argsort(jnp.sqrt(table))[:, :5],
        lambda table: jnp.argsort(table)[:, ::-1][:, :5],
    ],
)
@pytest.mark.parametrize("queries", [512, 16384])
def test_a_search_takes_one_sweep_and_stores_no_table(search, queries):
    plan = planned(lambda x, y: search((y * y).sum(1) - 2 * scores(x, y)), [(queries, 64), (65536, 64)])
    assert len(nests(plan, Sweep)) == 1 and not plan.notes
    assert plan.arena_bytes < queries * 65536 / 4


def test_attention_at_the_highest_precision_stores_no_scores():
    plan = planned(lambda *arrays: attend(*arrays, "highest"), HEADS, np.float32)
    assert [sweep.exact for sweep in nests(plan, Sweep)] == [True] and plan.arena_bytes < 2**20


@pytest.mark.parametrize("group", [1, 4])
def test_one_query_over_a_long_cache_is_a_sweep_in_parts_and_a_kernel_that_combines_them(group):
    plan = planned(nn.dot_product_attention, [(1, 1, 8 * group, 64), *[(1, 4096, 8, 64)] * 2])
    (sweep,) = nests(plan, Sweep)
    assert (sweep.own.extent, sweep.batch.extent, len(plan.steps)) == (group, 8, 2)
    assert 64 <= 8 * sweep.split.extent <= 4 * 132


def test_a_cache_that_a_sweep_would_need_a_copy_of_is_read_in_place():
    def quantized(q, k, v):
        return attend(q, *[x.astype(np.int8).astype(BF16) * 2 for x in (k, v)])

    def layers(q, ks, vs):
        return lax.scan(lambda q, cache: (attend(q, *cache), None), q, (ks, vs))[0]

    for function, cache in ((quantized, (8, 4096, 64)), (layers, (6, 8, 4096, 64))):
        assert planned(function, [(8, 1, 64), cache, cache]).arena_bytes < 8 * 4096 * 64


@pytest.mark.parametrize(("length", "is_swept"), [(2048, False), (8192, True)])
def test_the_gradient_of_wide_float32_heads_is_swept_only_for_its_memory(length, is_swept):
    assert bool(nests(planned(gradient(causally), [(16, length, 128)] * 3, np.float32), Sweep)) == is_swept
