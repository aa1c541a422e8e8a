"""Which launches of a graph run side by side."""

import itertools
import random

import pytest

import ofx
import ofx.numpy as jnp
from ofx.backends.gpu.runtime.branches import BRANCHES, Extent, Footprint, deal
from ofx.compiler.planning.arena import Block, place_blocks
from ofx.compiler.planning.plan import Buffer, Copy


def drawn_footprint(rng):
    def extents(most):
        starts = [rng.randrange(12) for _ in range(rng.randint(0, most))]
        return tuple(Extent(rng.randrange(3), start, start + rng.randint(1, 4)) for start in starts)

    return Footprint(extents(3), extents(2), rng.choice([1e-6, 2e-5, 1e-3])) if rng.random() > 0.05 else None


def conflict(a, b):
    if a is None or b is None:
        return True
    pairs = [*itertools.product(a.writes, b.reads + b.writes), *itertools.product(a.reads, b.writes)]
    return any(x.place == y.place and set(range(x.start, x.stop)) & set(range(y.start, y.stop)) for x, y in pairs)


@pytest.mark.parametrize("seed", range(20))
def test_work_that_shares_memory_keeps_its_order(seed):
    rng = random.Random(seed)
    footprints = [drawn_footprint(rng) for _ in range(60)]
    turns, before, last = deal(footprints), [], {}
    for number, (branch, waits) in enumerate(turns):
        direct = [*waits, last[branch]] if branch in last else waits
        before.append(set(direct).union(*[before[other] for other in direct]))
        last[branch] = number
        assert {other for other in range(number) if conflict(footprints[other], footprints[number])} <= before[number]
    assert len(last) == BRANCHES


def test_a_chain_and_launches_shorter_than_a_crossing_stay_in_one_branch():
    chain = [Footprint((Extent(0, at, at + 1),), (Extent(0, at + 1, at + 2),), 1e-3) for at in range(9)]
    tiny = [Footprint((), (Extent(at, 0, 1),), 1e-6) for at in range(3)]
    assert set(deal(chain)) == set(deal(tiny)) == {(0, ())}


@pytest.mark.parametrize(("slack", "places"), [(None, 1), (0, 1), (1024, 2), (2**20, 3)])
def test_memory_rests_as_far_as_the_slack_allows(slack, places):
    given, steps = Block(1024, Buffer("argument", 0, 1024)), []
    for number in range(3):
        spare = Block(1024)
        steps += [Copy(spare, given), Copy(Block(1024, Buffer("result", number, 1024)), spare)]
    placed, nbytes, _ = place_blocks(steps, slack)
    assert (len({step.destination for step in placed[::2]}), nbytes) == (places, places * 1024)


def towers(x, weights):
    """Chains that meet only at their ends, in a loop, with their gradients."""

    def step(h, _):
        return sum(ofx.nn.softmax(jnp.sort(jnp.tanh(h @ w), 1) * 3) for w in weights), h.sum(0)

    last, sums = ofx.lax.scan(step, x, length=3)
    return (last**2).sum() + (sums**2).sum()


def test_replayed_calls_give_the_bits_of_the_first():
    x, *weights = (ofx.random.normal(ofx.random.key(n), (48, 48)) for n in range(5))
    step = ofx.jit(ofx.grad(lambda weights, x: towers(x, weights)))
    first = [x.tobytes() for x in step(weights, x)]
    step(weights, x + 1)
    for _ in range(4):
        assert [x.tobytes() for x in step(weights, x)] == first
