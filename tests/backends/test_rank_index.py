from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("bits", [4, 20, 27, 40, 63])
def test_the_rank_index_ranks_and_lists_keys_at_any_depth(bits):
    from voxtool.backends.cuda import runtime
    from voxtool.backends.cuda.rank_index import plan_index

    rng = np.random.default_rng(bits)
    keys = rng.choice(rng.integers(0, 2**bits, 3000), 5000)
    distinct, ranks = np.unique(keys, return_inverse=True)

    kernel = runtime.kernel(str(Path(__file__).with_name("ranks.cu")), "ranks")
    sizes = plan_index(-(-(2**bits) // 32), len(keys), len(keys))
    out, listed, cells = (
        runtime.empty(len(keys), "i4"),
        runtime.empty(len(keys), "i8"),
        runtime.empty(1, "i8"),
    )
    nodes, ids = runtime.filled(sizes.capacity, "i8"), runtime.empty(sizes.capacity, "i8")
    job = {"keys": runtime.upload(keys), "count": len(keys), "out": out, "listed": listed, "cells": cells}
    job |= {
        "state": runtime.filled(runtime.GRID_STATE_BYTES, "u1"),
        "index": sizes.at(nodes.data.ptr, ids.data.ptr),
    }
    kernel(kernel.resident_blocks(128), 128, **job, cooperative=True)

    assert cells.get()[0] == len(distinct)
    np.testing.assert_array_equal(out.get(), ranks)
    np.testing.assert_array_equal(listed.get()[: len(distinct)], distinct)
