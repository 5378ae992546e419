"""The tables that a framework builds with its own stream and allocator."""

import numpy as np
import pytest

import voxtool
from tests.helpers.backend import Backend
from tests.helpers.oracle import random_voxels
from tests.helpers.rulebooks import each_mode
from voxtool.core.geometry import Geometry
from voxtool.ops.rulebook import Level

pytestmark = pytest.mark.gpu
SHAPE, CUBE = (7, 9, 40), {"kernel": 3, "subm": True}
ROWS = random_voxels(np.random.default_rng(0), 700, 2, SHAPE)


def tables(level, options, backward=True):
    from voxtool.backends.cuda.streams import current_stream
    from voxtool.ops.rulebook.cuda import build_tables

    return build_tables(level, Geometry.create(3, **options), current_stream(), backward)


def level_of(rows):
    return Level.of(Backend("cuda").put(rows, np.int32), SHAPE, 2)


def assert_tables(arrays, rows, shape, options):
    expected = voxtool.rulebook(rows, shape, layout="table", **options)
    for name, array in arrays.items():
        np.testing.assert_array_equal(array.get(), getattr(expected, name), name)


@each_mode
@pytest.mark.parametrize("backward", [True, False])
def test_only_what_is_asked_for_is_made(options, backward):
    level = level_of(ROWS)
    assert_tables(tables(level, options, backward)[0], ROWS, SHAPE, options)
    arrays, _ = tables(level, options, backward)
    assert_tables(arrays, ROWS, SHAPE, options)
    extra = {"pair_bwd"} if backward and "subm" not in options else set()
    assert set(arrays) == {"pair_fwd", "counter", "out_indices"} | extra


def test_a_submanifold_on_an_indexed_level_does_not_wait(monkeypatch):
    first = level_of(ROWS)
    tables(first, CUBE)
    _, second = tables(first, {"kernel": 2, "stride": 2})
    monkeypatch.setattr("voxtool.backends.cuda.runtime.Mailbox.receive", None)
    for level in (first, second):
        assert_tables(tables(level, CUBE)[0], level.coords.get(), level.shape, CUBE)


@each_mode
def test_repeats_are_left_to_the_caller_and_other_faults_are_not(options):
    assert tables(level_of([*ROWS, ROWS[5]]), options) is None
    with pytest.raises(voxtool.DataError, match="outside"):
        tables(level_of([*ROWS, ROWS[5], (0, 7, 0, 0)]), options)


@each_mode
def test_a_fixed_chain_has_the_same_tables_and_forgets_each_call(options):
    from voxtool.backends.cuda.occupancy import Buffers, Count
    from voxtool.backends.cuda.rows import strided_rows
    from voxtool.backends.cuda.schedule import Schedule
    from voxtool.backends.cuda.streams import current_stream
    from voxtool.networks.chain import StepList
    from voxtool.networks.fixed.chain import FixedChain

    stream, cuda, geometry = current_stream(), Backend("cuda"), Geometry.create(3, **options)
    buffers = Buffers(stream, 2)
    steps, schedule, rows = StepList(), Schedule(), cuda.put(ROWS, np.int32)
    level = steps[steps.forward("first", 0, geometry)].target
    steps.forward("second", level, Geometry.create(3, **CUBE))
    chain = FixedChain(
        buffers, steps.finished(), (2, *SHAPE), {0: 800, 1: 20_000}, lambda _: ("pair_fwd", "pair_bwd")
    )
    chain.schedule(schedule, *schedule.lanes * 3)
    for length in (len(ROWS), 30, 0, 600):
        count = cuda.put([length], np.int32)
        chain.enqueue_input(stream.handle, strided_rows(rows), len(rows), Count(count.data.ptr))
        schedule.run(stream.handle)
        first = voxtool.rulebook(ROWS[:length], SHAPE, batch_size=2, layout="table", **options)
        second = voxtool.rulebook(first.out_indices, first.out_shape, batch_size=2, layout="table", **CUBE)
        layers = chain.layers
        for found, expected in (
            (layers[0].pair_fwd, first.pair_fwd),
            (layers[0].pair_bwd, first.pair_bwd),
            (layers[0].target.buffer, first.out_indices),
            (layers[-1].pair_fwd, second.pair_fwd),
        ):
            room = np.subtract(found.array.shape, expected.shape)
            np.testing.assert_array_equal(
                found.array.get(), np.pad(expected, [(0, n) for n in room], constant_values=-1)
            )
        assert buffers.status.get()[[0, layers[0].target.rows.slot], 0].tolist() == [0, first.num_outputs]
