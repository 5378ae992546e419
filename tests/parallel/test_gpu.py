import pickle

import numpy as np
import pytest

from voxtool.backends.device import choose_device
from voxtool.parallel.gpu import GpuService
from voxtool.parallel.transfer import SharedMemory, pack

pytestmark = pytest.mark.gpu


def doubled(values, device):
    return device.put(2 * values)


class Caller:
    """Stands in for a worker, in this process."""

    def __init__(self, service):
        self.service, self.memories, self.answers = service, [SharedMemory(), SharedMemory()], []
        self._requests = SharedMemory(self.memories[0].descriptor)

    def call(self, value):
        request = pack((pickle.dumps(doubled), (np.array([value]),)))
        self.service.accept(self, self._requests.fill(request))

    def send(self, parcel):
        self.answers += self.memories[1].unpack(parcel)[0].tolist()

    def is_pinned(self, pinned):
        return self.memories[0].bytes.ctypes.data in pinned


@pytest.fixture
def callers(monkeypatch):
    """Two callers of one service, and the addresses that it has pinned."""
    service, pinned = GpuService(choose_device("cuda")), []
    monkeypatch.setattr(type(service._copier), "pin", lambda _, memory: pinned.append(memory.ctypes.data))
    yield service, (both := [Caller(service), Caller(service)]), pinned
    for caller in both:
        service.forget(caller)
        for memory in caller.memories:
            memory.close()


def finish(service, more_to_come):
    while service.has_chores:
        service.do_chore(more_to_come)


def test_a_first_call_waits_for_those_of_workers_that_already_take_part(callers):
    service, (old, new), pinned = callers
    old.call(1)
    finish(service, True)
    new.call(2)
    old.call(3)
    service.do_chore(True)
    assert (old.answers, new.answers, len(pinned)) == ([2, 6], [], 2)
    finish(service, True)
    assert new.answers == [4]
    assert new.is_pinned(pinned)


def test_memory_is_not_pinned_for_one_last_call(callers):
    service, (caller, _), pinned = callers
    for value, expected in ((1, False), (2, True)):
        caller.call(value)
        finish(service, False)
        assert (caller.answers[-1], caller.is_pinned(pinned)) == (2 * value, expected)


def test_a_worker_that_dies_while_it_waits_is_not_served(callers):
    service, (caller, _), _ = callers
    caller.call(1)
    service.forget(caller)
    assert not service.has_chores
