"""An arena gives no byte to two requests at once, and reuses what it can."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from tests.helpers.optional import OnFirstUse, installed

arenas, pytestmark = OnFirstUse("voxtool.networks.training.arena"), installed("cupy")


class HostStream:
    def scratch(self, nbytes):
        return 4096, nbytes

    def typed(self, owner, shape, dtype):
        return np.empty(shape, dtype)


def run(arena, requests):
    """Each request's addresses, and the times from which and until which it needs them."""
    leases, found = {}, []
    for number, (nbytes, earlier, lasts) in enumerate(requests):
        address, leases[number] = arena.scratch(nbytes, max(number - earlier, 0))
        found.append((range(address, address + nbytes), range(max(number - earlier, 0), number + lasts + 1)))
        for each in [each for each in leases if each + requests[each][2] <= number]:
            del leases[each]
    return found


def overlap(one, other):
    return max(one.start, other.start) < min(one.stop, other.stop)


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 3), st.integers(0, 6)), max_size=25))
def test_requests_that_overlap_in_time_share_no_memory(requests):
    run(arena := arenas.Arena(), requests)
    arena.settle(HostStream(), arena.lay_out())
    found = run(arena, requests)
    arena.check()
    for number, (addresses, times) in enumerate(found):
        assert addresses.start % 256 == 0
        assert addresses.stop <= 4096 + len(arena.memory)
        assert not any(overlap(addresses, a) and overlap(times, t) for a, t in found[:number])


def test_two_small_requests_make_way_for_a_large_one():
    run(arena := arenas.Arena(), [(1024, 0, 1), (1024, 0, 0), (2048, 0, 0)])
    arena.settle(HostStream(), arena.lay_out())
    assert len(arena.memory) == 2048
    run(arena, [(1024, 0, 1), (2048, 0, 0)])
    with pytest.raises(AssertionError, match="did not use its memory"):
        arena.check()
