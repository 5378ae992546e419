import numpy as np
import pytest

from voxtool.backends.device import choose_device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("offsets", "rows", "kept", "sort"),
    [
        (1, 1, 0xFFFFFFFF, True),
        (8, 513, 0xFFFFFFFF, True),
        (27, 3000, 0xFFFFFFFF, True),
        (27, 700, 0x7FFC000, True),
        (27, 700, 0xFFFFFFFF, False),
        (32, 33, 0xFFFFFFFF, True),
        (33, 1025, 0xFFFFFFFF, True),
        (125, 600, 0xFFFFFFFF, True),
        pytest.param(27, 1_000_003, 0xFFFFFFFF, True, marks=pytest.mark.real_gpu),
    ],
)
def test_masks_are_sorted_stably(offsets, rows, kept, sort):
    from voxtool.adapters.spconv.cuda_masks import sorted_masks

    table = np.random.default_rng(0).integers(-1, 1, (offsets, rows), np.int32)
    on_device = choose_device("cuda").put(table)
    masks, order = sorted_masks(on_device.data.ptr, offsets, rows, kept, sort)
    present = np.pad(table.T >= 0, ((0, 0), (0, -offsets % 32)))
    words = np.packbits(present, 1, "little").copy().view(np.uint32) & np.uint32(kept)
    expected = np.lexsort(words.T) if sort else np.arange(rows)
    np.testing.assert_array_equal(order.get(), expected)
    np.testing.assert_array_equal(masks.get().view(np.uint32), words[expected])
