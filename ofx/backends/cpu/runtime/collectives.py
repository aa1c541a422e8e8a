"""Collectives on host memory. Terms are combined in order of rank, so every device gets the same bits."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ofx.backends.distributed.lockstep import Meeting
from ofx.compiler.planning.plan import Collective
from ofx.core.ir import dtypes

_OPERATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
# One end of the messages between any two ranks: an array of bytes for each transfer.
_End = Callable[[int, int], list[np.ndarray]]


def combine(step: Collective, terms: Sequence[np.ndarray], into: np.ndarray) -> None:
    """Reduces `terms`, which like `into` are bytes."""
    operation, wide = _OPERATIONS[step.operation], dtypes.accumulator(step.dtype)
    result = into.view(step.dtype)
    total = result if wide == step.dtype else np.empty(result.shape, wide)
    total[...] = terms[0].view(step.dtype)
    with np.errstate(all="ignore"):
        for term in terms[1:]:
            operation(total, term.view(step.dtype), out=total, dtype=wide)
        if total is not result:
            result[...] = total


def exchange_locally(meeting: Meeting) -> None:
    """Carries out a collective whose members are all here. Each run gives the bytes of any buffer."""
    step, runs = meeting.step, [meeting.runs[rank] for rank in meeting.circle.local_ranks]

    def join(terms: Sequence[np.ndarray], into: np.ndarray) -> None:
        if step.kind in ("all_reduce", "reduce_scatter"):
            combine(step, terms, into)
        else:
            np.concatenate(terms, out=into)

    for transfer in step.transfers:
        sources, results = ([run[buffer] for run in runs] for buffer in (transfer.source, transfer.result))
        if step.kind == "permute":
            for source, destination in step.pairs:
                results[destination][...] = sources[source]
        elif step.kind in ("all_reduce", "all_gather"):
            join(sources, results[0])
            for result in results[1:]:
                result[...] = results[0]
        else:
            rows = [source.reshape(len(runs), -1) for source in sources]
            for result, terms in zip(results, zip(*rows)):
                join(terms, result)


def exchange_remotely(meeting: Meeting) -> None:
    """Carries out a collective with other processes. Each rank sums one piece, so the bytes sent are a ring's."""
    step, size = meeting.step, len(meeting.circle.devices)
    sources = {rank: [run[transfer.source] for transfer in step.transfers] for rank, run in meeting.runs.items()}
    results = {rank: [run[transfer.result] for transfer in step.transfers] for rank, run in meeting.runs.items()}
    everyone = sorted({pair for rank in meeting.runs for peer in range(size) for pair in ((rank, peer), (peer, rank))})

    def pieces(arrays: list[np.ndarray], rank: int) -> list[np.ndarray]:
        elements = [x.reshape(-1, step.dtype.itemsize) for x in arrays]
        return [x[len(x) * rank // size : len(x) * (rank + 1) // size].reshape(-1) for x in elements]

    if step.kind == "permute":
        _deliver(meeting, step.pairs, lambda a, b: sources[a], lambda a, b: results[b])
    elif step.kind == "all_gather":
        _deliver(meeting, everyone, lambda a, b: sources[a], lambda a, b: pieces(results[b], a))
    elif step.kind == "all_to_all":
        _deliver(meeting, everyone, lambda a, b: pieces(sources[a], b), lambda a, b: pieces(results[b], a))
    else:
        sums = results if step.kind == "reduce_scatter" else {rank: pieces(results[rank], rank) for rank in results}
        terms = {rank: [np.empty((size, x.size), np.uint8) for x in sums[rank]] for rank in sums}
        _deliver(meeting, everyone, lambda a, b: pieces(sources[a], b), lambda a, b: [x[a] for x in terms[b]])
        for rank in sums:
            for rows, into in zip(terms[rank], sums[rank]):
                combine(step, list(rows), into)
        if step.kind == "all_reduce":
            others = [(a, b) for a, b in everyone if a != b]
            _deliver(meeting, others, lambda a, b: sums[a], lambda a, b: pieces(results[b], a))


def _deliver(meeting: Meeting, pairs: Iterable[tuple[int, int]], sent: _End, received: _End) -> None:
    """For each pair of ranks (a, b), copies the arrays `sent(a, b)` to `received(a, b)`, in one message."""
    (devices, local, team), sends, receives, unpack = meeting.circle, [], [], []
    assert team
    for a, b in pairs:
        if a in local and b in local:
            for source, result in zip(sent(a, b), received(a, b)):
                result[...] = source
        elif a in local:
            arrays = sent(a, b)
            sends.append((devices[b].process_index, arrays[0] if len(arrays) == 1 else np.concatenate(arrays)))
        elif b in local:
            arrays = received(a, b)
            packed = arrays[0] if len(arrays) == 1 else np.empty(sum(x.size for x in arrays), np.uint8)
            receives.append((devices[a].process_index, packed))
            unpack += [(packed, arrays)] * (len(arrays) > 1)
    team.swap(sends, receives, meeting.step)
    for packed, arrays in unpack:
        for result in arrays:
            result[...], packed = packed[: result.size], packed[result.size :]


def carry_out(meetings: list[Meeting]) -> None:
    for meeting in meetings:
        exchange = exchange_remotely if meeting.circle.team else exchange_locally
        exchange(meeting)
