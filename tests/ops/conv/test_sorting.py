"""Sorted tables, beside the same order from NumPy."""

import numpy as np
import pytest

from voxtool.ops.conv import tiles

pytestmark = pytest.mark.gpu
UNIT = 128


@pytest.fixture
def region(request, monkeypatch):
    """The rows of a region, which are fewer for the emulator."""
    from voxtool.ops.conv.cuda import plans

    if request.config.getoption("--emulate-gpu"):
        monkeypatch.setattr(tiles, "REGION_ROWS", 1024)
        monkeypatch.setattr(plans, "SORT", plans.SORT._replace(defines="#define REGION 1024"))
    return tiles.REGION_ROWS


def table_of(offsets, rows, shuffled=False):
    """Each row has one of a few masks, and reads inputs near its own number unless they are shuffled."""
    rng = np.random.default_rng(0)
    masks = (rng.random((offsets, 9)) < rng.random(9)) | (np.arange(offsets) == 0)[:, None]
    inputs = (rng.permutation(rows) if shuffled else np.arange(rows)) + rng.integers(9, size=(offsets, 1))
    return np.where(masks[:, rng.integers(9, size=rows)], inputs, -1).astype(np.int32)


def sorted_order(table, in_regions, rows):
    """The order of the table's first `rows` columns, once it is certain that the sorted table has it."""
    from voxtool.backends.cuda import runtime, streams
    from voxtool.ops.conv.cuda import plans

    offsets, capacity = table.shape
    given, count = runtime.upload(table), runtime.upload(np.int32([rows]))
    result, scratch = (
        runtime.filled(size // 4, np.int32, 0x7F) for size in plans.sort_bytes(offsets, capacity)
    )
    view = plans.TableView(given.data.ptr, capacity, capacity + 9, capacity, row_count=count.data.ptr)
    plans.sort_table(streams.current_stream(), view, offsets, in_regions, result.data.ptr, scratch.data.ptr)
    lines = result.get().reshape(offsets + 1, -1)
    np.testing.assert_array_equal(lines[:-1, :rows], table[:, lines[-1, :rows]])
    assert (lines[:, rows:] == 0x7F7F7F7F).all()
    return lines[-1, :rows]


def by_mask(table, regions, bits):
    """A stable order by region, and then by the top bits of each mask's place in the Gray code."""
    present = table >= 0
    code = np.bitwise_xor.accumulate(np.vstack([present[::2][::-1], present[1::2][::-1]]))
    return np.lexsort([*code[:bits][::-1], regions])


def by_work(table, order, regions):
    """The whole units of each region by their offsets: descending in the last, and in turn before it."""
    whole = len(order) // UNIT * UNIT
    units, numbers = order[:whole].reshape(-1, UNIT), regions[:whole:UNIT]
    offsets = (table[:, units] >= 0).any(2).sum(0)
    units = units[np.lexsort([np.where((regions.max(initial=0) - numbers) % 2, offsets, -offsets), numbers])]
    return np.concatenate([units.ravel(), order[whole:]])


@pytest.mark.parametrize("rows", [0, 100, 1200, 1280])
@pytest.mark.parametrize("offsets", [2, 8, 15, 27, 32])
def test_equal_masks_come_together_and_the_heaviest_units_first(offsets, rows):
    table = table_of(offsets, 1300)
    used, regions = table[:, :rows], np.zeros(rows, int)
    expected = by_work(used, by_mask(used, regions, 16), regions)
    np.testing.assert_array_equal(sorted_order(table, True, rows), expected)


@pytest.mark.parametrize(("size", "count"), [(1.499, 1), (1.5, 2), (3.3, 3)])
@pytest.mark.parametrize("offsets", [8, 27])
def test_rows_that_read_in_order_stay_in_their_regions(region, offsets, size, count):
    rows = int(size * region)
    table = table_of(offsets, rows + 50)
    used, regions = table[:, :rows], np.minimum(np.arange(rows) // region, count - 1)
    bits = 8 * tiles.sorting_passes(offsets, rows + 50, True) - (count - 1).bit_length()
    expected = by_work(used, by_mask(used, regions, bits), regions)
    np.testing.assert_array_equal(sorted_order(table, True, rows), expected)


@pytest.mark.parametrize(("in_regions", "shuffled"), [(True, True), (False, False)])
def test_other_large_tables_are_sorted_whole(region, in_regions, shuffled):
    table = table_of(27, rows := 2 * region + 77, shuffled)
    expected = by_mask(table, np.zeros(rows, int), 8 * tiles.sorting_passes(27, rows, in_regions))
    np.testing.assert_array_equal(sorted_order(table, in_regions, rows), expected)
