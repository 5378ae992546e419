import os
from contextlib import closing

import numpy as np
import pytest

from voxtool.backends.device import Later
from voxtool.parallel import transfer
from voxtool.parallel.transfer import SharedMemory, pack


@pytest.fixture
def ends():
    with closing(SharedMemory()) as sender, closing(SharedMemory(os.dup(sender.descriptor))) as receiver:
        yield sender, receiver


def test_arrays_of_every_kind_arrive_and_stay_shared(ends):
    sender, receiver = ends
    grid = np.arange(6000, dtype=np.int16).reshape(20, 300)
    arrays = [
        grid,
        grid.T,
        grid[::-1, ::7],
        grid[:0],
        np.array(1j),
        np.array([b"ab"]),
        np.array([{}, 1]),
        grid,
    ]
    parcel = sender.fill(pack({"arrays": arrays, "scalar": np.float32(2)}))
    value = receiver.unpack(parcel)
    assert len(parcel.pickled) < grid.nbytes / 4
    for sent, received in zip(arrays, value["arrays"], strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)
    assert value["arrays"][0] is value["arrays"][-1]
    assert value["scalar"] == 2


def test_memory_is_reused_grows_and_gives_back_what_one_large_file_took(ends, monkeypatch):
    monkeypatch.setattr(transfer, "LARGEST_KEPT", 4 << 20)
    sender, receiver = ends
    sizes = []
    for count in (0, 2 << 20, 100, 9 << 20, 100):
        array = np.full(count, len(sizes), np.uint8)
        assert np.array_equal(receiver.unpack(sender.fill(pack(array))), array)
        sizes.append(os.fstat(sender.descriptor).st_size)
    assert sizes[0] == sizes[4] < sizes[1] == sizes[2] < sizes[3]


def test_joined_arrays_arrive_as_one(ends):
    sender, receiver = ends
    parts = [np.arange(3 * rows, dtype=np.int16).reshape(rows, 3)[::-1] for rows in (5, 0, 2)]
    joined, after = receiver.unpack(sender.fill(pack([transfer.Joined(parts), np.ones(3)])))
    np.testing.assert_array_equal(joined, np.concatenate(parts), strict=True)
    assert (after.tolist(), after.flags.aligned) == ([1, 1, 1], True)


def test_a_late_part_is_asked_for_after_the_rest_is_pickled():
    order = []

    class Noted:
        def __reduce__(self):
            order.append("rest")
            return int, ()

    late, memory = Later(lambda: order.append("late") or np.arange(3)), transfer.SharedMemory()
    first, _, again = memory.unpack(memory.fill(pack([late, Noted(), late])))
    memory.close()
    assert order == ["rest", "late"]
    assert first is again
    assert first.value.tolist() == [0, 1, 2]
