"""The allocator and graph replay, on a driver that only keeps a log."""

import ctypes
import itertools
from unittest import mock

import numpy as np
import pytest

from ofx.backends.gpu.codegen.entry import KernelLaunch
from ofx.backends.gpu.compiled_module import CompiledModule
from ofx.backends.gpu.driver import Binary, Driver, Hardware
from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.executable import GpuExecutable
from ofx.compiler.planning.plan import Buffer, Plan, Repeat
from ofx.core.runtime.backend import Device

ARGUMENT, RESULT, COUNTER = Buffer("argument", 0, 4), Buffer("result", 0, 4), Buffer("arena", 0, 4)
HARDWARE = Hardware("sm_90", 32, 132, 2**15, 2**16)


class Card:
    """Host memory for device memory. A kernel logs its addresses, and the integer at its first one."""

    def __init__(self, capacity=2**20):
        self.capacity, self.blocks, self.log, self.recording = capacity, {}, [], None
        self.pinned = []
        self.driver = driver = mock.create_autospec(Driver, instance=True)
        driver.name = "mock"
        driver.allocate.side_effect, driver.free.side_effect = self.allocate, self.blocks.pop
        driver.allocate_pinned.side_effect, driver.memory_size.return_value = self.pin, capacity
        for copy in (driver.copy_to_device, driver.copy_to_host, driver.copy_on_device):
            copy.side_effect = lambda to, source, nbytes, stream: ctypes.memmove(to, source, nbytes)
        driver.launcher.side_effect = lambda *launch: lambda stream: self.queue(tuple(launch[-1]))
        driver.begin_capture.side_effect = lambda stream: setattr(self, "recording", [])
        driver.end_capture.side_effect = self.end_capture
        driver.replay.side_effect = lambda graph, stream: list(map(self.queue, graph))
        backend = mock.Mock(memory_use=lambda device: self.context.memory_use())
        self.context = Context(driver, 0, Device(backend, 0, "mock"), mock.Mock(why_no_graphs="", hardware=HARDWARE))

    def pin(self, nbytes):
        self.pinned.append(ctypes.create_string_buffer(nbytes))
        return ctypes.addressof(self.pinned[-1])

    def allocate(self, nbytes):
        if nbytes + sum(map(len, self.blocks.values())) > self.capacity:
            raise MemoryError
        block = ctypes.create_string_buffer(nbytes)
        self.blocks[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def queue(self, words):
        if self.recording is None:
            self.log.append((words, ctypes.c_int32.from_address(words[0]).value))
        else:
            self.recording.append(words)

    def end_capture(self, stream):
        graph, self.recording = self.recording, None
        return graph

    def load(self, *steps, donations=()):
        return GpuExecutable(
            CompiledModule(Plan((4,), (4,), 1024, donations, steps), {"k": Binary(b"", {})}, ()), self.context
        )

    def number(self, value):
        return self.context.upload(np.array(value, np.int32))


def launch(*buffers):
    return KernelLaunch("k", 1, 64, 0, buffers, ())


def test_freed_memory_is_used_again():
    card = Card()
    first = card.context.pool(1000).take().address
    assert card.context.pool(1001).take().address == first
    assert len(card.blocks) == 1


def test_exhaustion_empties_the_cache_and_then_names_the_size():
    card = Card()
    card.context.pool(2**19 + 2**18).take()
    held = card.context.pool(2**19).take()
    assert list(card.blocks) == [held.address]
    with pytest.raises(MemoryError, match="1,048,576 more bytes"):
        card.context.pool(2**20).take()


def test_an_upload_longer_than_the_ring_arrives_whole():
    card = Card(2**25)
    value = np.arange(3_000_002, dtype=np.int32).reshape(2, -1).T
    memory = card.context.upload(value)
    np.testing.assert_array_equal(card.context.read(memory.address, np.empty(value.shape, np.int32)), value)


def test_small_uploads_do_not_wait():
    card = Card()
    for value in range(1000):
        card.number(value)
    assert not card.driver.is_idle.called
    assert not card.driver.has_passed.called


def test_graphs_follow_arguments_that_take_turns():
    card = Card()
    run, arguments = card.load(*[launch(ARGUMENT, RESULT)] * 4), [card.number(0), card.number(1)]
    for argument in itertools.islice(itertools.cycle(arguments), 12):
        (result,) = run(argument)
        assert [words for words, _ in card.log[-4:]] == [(argument.address, result.address)] * 4
    assert card.driver.end_capture.call_count == 2
    assert card.driver.replay.call_count == 10


def test_a_result_that_is_always_kept_leaves_the_rest_in_a_graph():
    card = Card()
    run, argument = card.load(*[launch(ARGUMENT, ARGUMENT)] * 4, launch(ARGUMENT, RESULT)), card.number(0)
    kept = [run(argument)[0] for _ in range(30)]
    assert [words[1] for words, _ in card.log[4::5]] == [result.address for result in kept]
    assert card.driver.replay.call_count >= 20


@pytest.mark.parametrize("count", [1, 100, 1000])
def test_a_counted_loop_sees_every_iteration_in_order(count):
    card = Card()
    run = card.load(Repeat(count, COUNTER, (launch(COUNTER),)))
    for _ in range(3):
        run(card.number(0))
    assert [seen for _, seen in card.log] == list(range(count)) * 3


def test_an_interrupted_loop_leaves_only_a_few_graphs_queued():
    card = Card()
    run = card.load(Repeat(2**31 - 1, COUNTER, (launch(COUNTER),)))
    looks = itertools.count()

    def has_passed(event):
        """The card finishes nothing, and the user loses patience."""
        if next(looks) == 100:
            raise KeyboardInterrupt
        return card.driver.record_event.call_count < 4

    card.driver.has_passed.side_effect = has_passed
    with pytest.raises(KeyboardInterrupt):
        run(card.number(0))
    assert len(card.log) == 5 * 256


def test_donation_overwrites_only_memory_that_no_other_array_sees():
    card = Card()
    run = card.load(launch(ARGUMENT), donations=((0, 0),))
    alone, shared = card.number(5), card.number(7).view()
    assert run(alone)[0] is alone
    assert run(shared)[0].address != shared.address
    assert [seen for _, seen in card.log] == [5, 7]
