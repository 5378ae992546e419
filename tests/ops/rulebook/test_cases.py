"""Small inputs with known answers, and every kind of bad input."""

import numpy as np
import pytest

import voxtool
from tests.helpers.errors import raises_for_a_command
from tests.helpers.oracle import random_voxels
from tests.helpers.rulebooks import check
from voxtool.core.geometry import LAYOUTS

SUBM = {"kernel": 3, "subm": True}
STRIDED = {"kernel": 3, "stride": 2, "padding": 1}
TRANSPOSED = STRIDED | {"transposed": True}
each_mode = pytest.mark.parametrize(
    "options", [SUBM, STRIDED, TRANSPOSED], ids=["subm", "strided", "transposed"]
)


@pytest.mark.parametrize(
    ("cells", "size", "options", "out_size", "outputs", "counter", "pairs"),
    [
        ([2, 0, 1], 3, SUBM, 3, [2, 0, 1], [2, 3, 2], [[1, 2, 0, 1, 2, 0, 2], [2, 0, 0, 1, 2, 2, 1]]),
        ([0, 1, 2], 3, SUBM | {"dilation": 2}, 3, [0, 1, 2], [1, 3, 1], [[0, 0, 1, 2, 2], [2, 0, 1, 2, 0]]),
        ([0, 1], 2, SUBM | {"padding": 7}, 2, [0, 1], [1, 2, 1], [[0, 0, 1, 1], [1, 0, 1, 0]]),
        ([1, 2], 4, STRIDED, 2, [0, 1], [1, 1, 1], [[0, 1, 0], [1, 1, 0]]),
        ([0, 1, 2], 3, {"kernel": 1, "stride": 2}, 2, [0, 1], [2], [[0, 2], [0, 1]]),
        ([3], 4, STRIDED, 2, [1], [0, 0, 1], [[0], [0]]),
        ([7], 8, {"kernel": 3, "stride": 2}, 3, [], [0, 0, 0], [[], []]),
        ([0, 1], 2, TRANSPOSED, 3, [0, 1, 2], [1, 2, 1], [[1, 0, 1, 0], [1, 0, 2, 1]]),
    ],
)
def test_one_dimension(backend, cells, size, options, out_size, outputs, counter, pairs):
    book = backend.get(voxtool.rulebook(backend.put([(0, cell) for cell in cells]), [size], **options))
    assert book.out_shape == (out_size,)
    assert book.out_indices[:, 1].tolist() == outputs
    assert book.counter.tolist() == counter
    assert book.rulebook.tolist() == pairs


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [None, 8])
def test_no_rows(backend, options, layout, shape):
    book = voxtool.rulebook(backend.put(np.empty((0, 4), np.int64)), shape, layout=layout, **options)
    assert backend.get(book).counter.tolist() == [0] * 27
    assert (book.num_inputs, book.num_outputs, book.num_pairs, book.batch_size) == (0, 0, 0, 0)
    assert book.spatial_shape == (shape or 0,) * 3
    assert book.inverse().num_outputs == 0


def test_frames_stay_apart_past_32_bit_keys(backend):
    coords = backend.put([(0, 5, 6, 7), (1, 5, 6, 7)])
    assert voxtool.rulebook(coords, (2048, 2048, 1024), **SUBM).num_pairs == 2


def test_lines_and_frames_do_not_wrap(backend):
    coords = backend.put([(0, 0, 0, 27), (0, 0, 1, 0), (0, 1, 1, 27), (1, 0, 0, 0)])
    assert backend.get(voxtool.rulebook(coords, (2, 2, 28), **SUBM)).rulebook.tolist() == [
        [0, 0, 1, 2, 3, 2],
        [2, 0, 1, 2, 3, 0],
    ]


def test_the_grid_is_inferred(backend):
    coords = random_voxels(np.random.default_rng(0), 5000, 3, (7, 900, 11))
    book = voxtool.rulebook(backend.put(coords), **SUBM)
    assert (book.batch_size, *book.spatial_shape) == tuple(coords.max(0) + 1)


def test_options_may_be_arrays_and_numpy_integers(backend):
    coords = backend.put([(0, 1, 1)])
    book = voxtool.rulebook(
        coords, np.array([4, 4]), kernel=np.array([3, 3]), batch_size=np.int8(2), subm=True
    )
    assert (book.kernel, book.spatial_shape, book.batch_size) == ((3, 3), (4, 4), 2)


@each_mode
@pytest.mark.parametrize(
    ("row", "dtype", "message"),
    [
        (
            (0, 0, 0, 8),
            "i4",
            r"outside the grid 8 x 8 x 8 .*: 2 of 702\. The first is row 600, \(0, 0, 0, 8\)",
        ),
        ((2, 0, 0, 0), "i4", r"batch size 2"),
        ((0, 0, 0, 2**31 - 1), "i4", "outside the grid"),
        ((0, 2**32 + 1, 0, 0), "i8", r"row 600, \(0, 4294967297, 0, 0\)\.\n.*--shape"),
        ((0, 2**63 + 1, 0, 0), "u8", r"9223372036854775809"),
        ((0, 0, -1, 0), "i1", r"negative coordinate: 2 of 702\. The first is row 600.*\n.*--shift"),
        ((-(2**32), 0, 0, 0), "i8", "negative"),
    ],
)
def test_rows_off_the_grid(backend, options, row, dtype, message):
    coords = np.argwhere(np.ones((2, 8, 8, 8)))[:702].astype(dtype)
    coords[[600, 701]] = np.array(row, dtype)
    for layout in ("pairs", "table"):
        with raises_for_a_command(voxtool.DataError, message):
            voxtool.rulebook(backend.put(coords), 8, batch_size=2, layout=layout, **options)


def test_bad_rows_are_reported_before_a_bad_output_grid(backend):
    with pytest.raises(voxtool.DataError, match="negative"):
        voxtool.rulebook(backend.put([(0, -5)]), kernel=3, stride=2)


def test_a_row_past_its_line_is_not_merged_with_the_next(backend):
    with pytest.raises(voxtool.DataError, match=r"outside the grid.*row 0"):
        voxtool.rulebook(backend.put([(0, 0, 4), (0, 1, 0)]), (4, 4), **SUBM)


@pytest.mark.parametrize("options", [SUBM, STRIDED, TRANSPOSED, {"kernel": 2, "stride": 2}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_duplicates(backend, options, layout):
    rows = np.argwhere(np.ones((1, 9, 9, 9)))
    # The last row reaches no output of the 2 x 2 x 2 kernel.
    for original, place in [(0, 1), (511, 512), (100, 729), (728, 729)]:
        with raises_for_a_command(voxtool.DataError, rf"duplicate.*: 1 of 730.*row {place},.*\n.*--merge"):
            voxtool.rulebook(backend.put(np.insert(rows, place, rows[original], 0)), layout=layout, **options)


@pytest.mark.parametrize("original", [0, 8, 2303])
def test_a_duplicate_when_few_rows_reach_no_output(backend, original):
    rows = np.argwhere(np.ones((1, 16, 16, 9)))[::-1]
    assert voxtool.rulebook(backend.put(rows), (16, 16, 9), kernel=2, stride=2).num_pairs == 2048
    with pytest.raises(voxtool.DataError, match=r"duplicate.*: 1 of 2,305"):
        voxtool.rulebook(
            backend.put(np.concatenate([rows, rows[[original]]])), (16, 16, 9), kernel=2, stride=2
        )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": (9, 2), "kernel": 3, "stride": 2}, voxtool.DataError, "size 0 on axis 1"),
        ({"shape": 0, "kernel": 3}, voxtool.DataError, "outside the grid"),
        ({"kernel": 2, "cross": True}, voxtool.OptionError, "odd"),
        (SUBM | {"stride": 2}, voxtool.OptionError, "stride 1"),
        (SUBM | {"transposed": True}, voxtool.OptionError, "both"),
        ({"kernel": (3, 3, 3)}, voxtool.OptionError, "3 values.*2 spatial axes"),
        ({"kernel": 0}, voxtool.OptionError, "at least 1"),
        ({"kernel": 1.5}, voxtool.OptionError, "whole numbers"),
        ({"kernel": "3"}, voxtool.OptionError, "whole numbers"),
        ({"kernel": 1, "padding": -1}, voxtool.OptionError, "at least 0"),
        ({"kernel": 1, "output_padding": 1}, voxtool.OptionError, "transposed"),
        ({"kernel": 1, "layout": "csr"}, voxtool.OptionError, "pairs, paddle, spconv, table"),
        ({"kernel": 1, "layout": np.array([1, 2])}, voxtool.OptionError, "Unknown layout"),
        ({"kernel": 1, "subm": "no"}, voxtool.OptionError, "True or False"),
        ({"kernel": 65}, voxtool.LimitError, "4,225 offsets.*4,096"),
        ({"shape": 2**31, "kernel": 1}, voxtool.LimitError, r"2\*\*31 - 1"),
        ({"shape": 2**31 - 1, "batch_size": 3, "kernel": 1}, voxtool.LimitError, r"2\*\*63"),
        ({"shape": 2**30, "kernel": 1, "stride": 4, "transposed": True}, voxtool.LimitError, "output grid"),
    ],
)
def test_bad_options(backend, options, error, message):
    with pytest.raises(error, match=message):
        voxtool.rulebook(backend.put([(0, 1, 1)]), **options)


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        (np.zeros((2, 4)), "float64, not integers"),
        (np.zeros((2, 4), bool), "bool, not integers"),
        (np.zeros(4, int), r"shape \[4\]"),
        (np.zeros((2, 1), int), r"shape \[2, 1\]"),
        (np.zeros((2, 6), int), r"shape \[2, 6\]"),
    ],
)
def test_bad_arrays(backend, coords, message):
    with pytest.raises(voxtool.DataError, match=message):
        voxtool.rulebook(backend.put(coords), kernel=1)


def test_an_inferred_grid_past_the_limit_is_quoted(backend):
    with pytest.raises(voxtool.LimitError, match="4294967298"):
        voxtool.rulebook(backend.put([(0, 2**32 + 1)]), kernel=1)


def test_none_is_not_an_array():
    with pytest.raises(voxtool.DataError, match="not None"):
        voxtool.rulebook(None, kernel=3)


def test_lists_and_big_endian_arrays_run_on_the_cpu():
    for coords in ([[0, 1], [0, 2]], np.array([[0, 1], [0, 2]], ">i4")):
        assert voxtool.rulebook(coords, **SUBM).counter.tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    "options", [{"kernel": 15, "subm": True, "layout": "spconv"}, {"kernel": 15}], ids=str
)
def test_a_result_too_large_for_the_host_is_refused(monkeypatch, options):
    monkeypatch.setattr("voxtool.host.memory.available_host_bytes", lambda: 100 << 20)
    coords = random_voxels(np.random.default_rng(0), 5000, 1, (999, 999, 999))
    with pytest.raises(voxtool.LimitError, match=r"needs .* MiB of host memory, but 100\.0 MiB"):
        voxtool.rulebook(coords, **options)


@pytest.mark.parametrize(
    "options", [SUBM | {"layout": "table"}, {"layout": "table"}, {"layout": "spconv"}], ids=str
)
def test_a_size_that_is_known_at_the_start_is_refused_before_any_work(monkeypatch, options):
    monkeypatch.setattr("voxtool.host.memory.available_host_bytes", lambda: 100 << 20)
    monkeypatch.setattr("voxtool.ops.rulebook.cpu.pairs_of", None)
    coords = random_voxels(np.random.default_rng(0), 20_000, 1, (999, 999, 999))
    with pytest.raises(voxtool.LimitError, match="20,000 voxels"):
        voxtool.rulebook(coords, **options | {"kernel": 15})


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_array_has_a_negative_stride(backend, options, layout):
    """torch aborts the process when it is handed one."""
    coords = backend.put(random_voxels(np.random.default_rng(0), 50, 1, (5, 5, 5)))
    book, strides = voxtool.rulebook(coords[::-1], layout=layout, **options), []
    for each in (book, book.inverse()):
        each.map_arrays(lambda array: strides.extend(array.strides))
    assert min(strides) > 0
    assert book.pair_bwd is book.pair_bwd


def test_inputs_of_any_density_in_turn(backend):
    """A GPU guesses each one's pairs from the one before, and may be right, too low or too high."""
    for seed, count in enumerate((300, 310, 290, 1500, 1400, 40, 41)):
        rows = random_voxels(np.random.default_rng(seed), count, 1, (9, 11, 13))
        check(backend, rows, (9, 11, 13), SUBM)
    with pytest.raises(voxtool.DataError, match="duplicate"):
        voxtool.rulebook(backend.put([*rows, rows[0]]), (9, 11, 13), **SUBM)


@each_mode
@pytest.mark.parametrize("layout", ["pairs", "table"])
def test_the_same_call_again_on_other_rows(backend, options, layout):
    """A GPU takes a shortcut, which must not skip what depends on the rows."""
    rng, options = np.random.default_rng(0), options | {"shape": (5, 6, 7), "batch_size": 2, "layout": layout}
    rows, fewer = (random_voxels(rng, count, 2, (5, 6, 7)) for count in (200, 30))
    books = []
    for given, view in (
        (rows, ...),
        (fewer, ...),
        (rows[:0], ...),
        (rows, slice(None, None, 2)),
        (rows.astype("u4"), ...),
    ):
        books.append(voxtool.rulebook(backend.put(given)[view], **options))
        found, expected = backend.get(books[-1]), voxtool.rulebook(given[view], **options)
        np.testing.assert_equal(vars(found), vars(expected.map_arrays(np.asarray)))
    assert books[0].attrs is not books[1].attrs
    for bad, message in (([*rows, rows[0]], "duplicate"), ([*rows, (2, 0, 0, 0)], "outside")):
        with pytest.raises(voxtool.DataError, match=message):
            voxtool.rulebook(backend.put(bad, np.int32), **options)
    with pytest.raises(voxtool.DataError, match="not integers"):
        voxtool.rulebook(backend.put(rows, np.float32), **options)
    with pytest.raises(voxtool.OptionError, match="2 spatial axes"):
        voxtool.rulebook(backend.put(rows)[:, :3], **options)
