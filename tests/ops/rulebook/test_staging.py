"""A submanifold's paths on a GPU for each size and order, forced on inputs that the oracle can check."""

import numpy as np
import pytest

import voxtool
from tests.helpers.backend import Backend
from tests.helpers.oracle import assert_arrays, brute_force_rulebook, in_layout, random_voxels
from tests.helpers.rulebooks import check, sorted_rows
from voxtool.backends.arrays import operands
from voxtool.core.geometry import LAYOUTS, Geometry
from voxtool.ops.rulebook import Level, build, count

pytestmark = pytest.mark.gpu
CUBE = {"kernel": 3, "subm": True}
SHAPE = (6, 9, 70)


@pytest.fixture(params=["noted", "staged", "dealt"])
def cuda(request, monkeypatch):
    from voxtool.ops.rulebook.cuda.plan import plan_for

    plan_for.cache_clear()  # A plan that has just seen sorted rows does not stage.
    monkeypatch.setattr("voxtool.ops.rulebook._shortcuts", {})
    if request.param != "noted":
        monkeypatch.setattr("voxtool.ops.rulebook.cuda.workspace.STAGE_FROM_ROWS", 1)
    if request.param == "dealt":
        monkeypatch.setattr("voxtool.ops.rulebook.cuda.workspace.DEAL_FROM_ROWS", 1)
    return Backend("cuda")


def mixed_voxels(shape=SHAPE, rows=2500):
    """Shuffled rows. A record holds the neighbours' rows in the first frame, and overflows in the second."""
    rng = np.random.default_rng(5)
    cells = np.argwhere(np.ones((3, *shape)))
    kept = cells[rng.random(len(cells)) < np.array([0.1, 0.95, 0.5])[cells[:, 0]]]
    return rng.permutation(kept[kept[:, -1] < np.sort(kept[:, -1])[rows] + 1])[:rows].astype(np.int32)


@pytest.mark.parametrize(
    "options", [{"kernel": 3}, {"kernel": 5}, {"kernel": 3, "dilation": 2}, {"kernel": (3, 3, 1)}], ids=str
)
@pytest.mark.parametrize("layout", ["pairs", "table"])
def test_geometries(cuda, options, layout):
    for shape in (SHAPE, (6, 9000, 7000)):
        check(cuda, mixed_voxels(), shape, options | {"subm": True}, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_whole_and_ragged_tiles(cuda, layout):
    for rows in (512, 1023, 1025, 1):
        check(cuda, mixed_voxels(rows=rows), SHAPE, CUBE, layout)


@pytest.mark.parametrize("shape", [(2000,), (20, 70), (3, 4, 4, 40)], ids=str)
def test_other_numbers_of_axes(cuda, shape):
    for grid in (shape, (2**31 - 1, *shape[1:])):
        check(cuda, mixed_voxels(shape, 1300), grid, CUBE, "table")


def test_an_index_whose_ids_outgrow_the_records(cuda):
    shape = (2**20, 2**20, 2**20)
    scattered = np.random.default_rng(6).integers(3, (4, *shape), (1500, 4), np.int32)
    check(cuda, np.concatenate([scattered, mixed_voxels(rows=100)]), shape, CUBE)


def test_more_tiles_than_the_blocks_start_with(cuda):
    check(cuda, mixed_voxels((6, 40, 70), 12_000), (6, 9000, 7000), {"kernel": (3, 1, 3), "subm": True})


@pytest.mark.parametrize("cuda", ["noted"], indirect=True)
@pytest.mark.parametrize(
    "options", [{"kernel": 3}, {"kernel": 5}, {"kernel": 3, "dilation": 2}, {"kernel": (1, 1, 17)}], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sorted_rows_give_both_halves_and_their_own_ranks(cuda, options, layout):
    check(cuda, sorted_rows(mixed_voxels(rows=1500)), (6, 90000, 70), options | {"subm": True}, layout)


def test_sorted_and_nearly_sorted_rows(cuda):
    coords = sorted_rows(mixed_voxels())
    check(cuda, coords, SHAPE, CUBE)
    for _ in range(2):  # First with no room for staging.
        check(cuda, np.roll(coords, 1, axis=0), SHAPE, CUBE)


@pytest.mark.parametrize("layout", ["pairs", "table"])
@pytest.mark.parametrize("place", [0, 700, 2499])
def test_bad_rows(cuda, layout, place):
    coords = mixed_voxels()
    for row, message in (
        (coords[9], "duplicate"),
        ((0, 2**31 - 1, 0, 0), "outside"),
        ((0, 0, -1, 0), "negative"),
    ):
        bad = coords.copy()
        bad[place] = row
        with pytest.raises(voxtool.DataError, match=message):
            voxtool.rulebook(cuda.put(bad), SHAPE, batch_size=3, layout=layout, **CUBE)


def test_later_layers_reuse_the_index(cuda):
    coords, shape = random_voxels(np.random.default_rng(7), 1200, 2, SHAPE), (6, 9000, 7000)
    for kernels in ((3, 5, 3), ((7, 7, 5), 3)):  # The largest is not staged.
        with operands(cuda.put(coords)) as (rows,):
            level = Level.of(rows, shape, 2)
            for kernel in kernels:
                expected = brute_force_rulebook(coords, shape, kernel=kernel, subm=True)
                geometry = Geometry.create(3, kernel, subm=True)
                assert_arrays(cuda.get(build(level, geometry)[0]), in_layout(expected, "pairs"))
                per_frame = [np.bincount(each) for each in (coords[:, 0], coords[expected.rulebook[0], 0])]
                np.testing.assert_array_equal(cuda.get(count(level, geometry)[0]), per_frame)


@pytest.mark.parametrize("cuda", ["noted"], indirect=True)
def test_running_out_of_memory_gives_up_the_notes(cuda, monkeypatch):
    from voxtool.backends.cuda.streams import Stream, current_stream

    assert current_stream().grid_state
    real, sizes = Stream.scratch, []

    def short_of_memory(stream, nbytes):
        sizes.append(nbytes)
        if len(sizes) == 1:
            raise MemoryError
        return real(stream, nbytes)

    monkeypatch.setattr(Stream, "scratch", short_of_memory)
    check(cuda, mixed_voxels(rows=600), SHAPE, {"kernel": 7, "subm": True}, "spconv")
    assert sizes[1] < sizes[0] - 200 * 600


@pytest.mark.parametrize("cuda", ["staged", "dealt"], indirect=True)
@pytest.mark.parametrize(("allocate", "granted"), [("scratch", 1), ("reserve", 0)])
def test_running_out_of_memory_gives_up_staging_first(cuda, monkeypatch, allocate, granted):
    from voxtool.backends.cuda.streams import Stream, current_stream

    assert current_stream().grid_state
    real, calls = getattr(Stream, allocate), []

    def short_of_memory(*arguments):
        calls.append(allocate)
        if len(calls) == granted + 1:  # The staging, or the result's largest array.
            raise MemoryError
        return real(*arguments)

    monkeypatch.setattr(Stream, allocate, short_of_memory)
    for layout in ("pairs", "table"):
        calls.clear()
        check(cuda, mixed_voxels(), SHAPE, CUBE, layout)
        assert len(calls) > granted + 1
