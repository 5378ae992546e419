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
