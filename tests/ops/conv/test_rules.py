"""The rules that choose tiles, for cards that are not here."""

from itertools import product

import pytest

from tests.helpers.convolutions import CARDS, CHANNELS, TOLERANCES, tiles_of
from tests.helpers.optional import installed
from voxtool.ops.conv import tiles


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm_{card.architecture}")
def test_every_tile_fits_in_shared_memory(card):
    for rule, precision in product((tiles.forward_tiles, tiles.gradient_tile), TOLERANCES):
        for _, tile in tiles_of(rule, card, precision):
            assert tile.shared_bytes(tiles.ITEM_BYTES[precision]) <= card.shared_bytes, (precision, tile)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: f"sm_{card.architecture}")
def test_a_layers_tiles_ascend_and_can_overlap_their_copies(card):
    for precision, *channels in product(TOLERANCES, CHANNELS, (*CHANNELS, 512, 32_768)):
        found = tiles.forward_tiles(card, precision, *channels)
        assert [*found] == sorted({0, *found})
        assert all(
            isinstance(tile, tiles.Direct | tiles.Stationary) or tile.stages >= 2 for tile in found.values()
        )


def test_only_27_offsets_of_weights_are_held_in_shared_memory():
    (card,) = (card for card in CARDS if card.architecture == 90)
    kinds = [
        [*map(type, tiles.forward_tiles(card, "float16", 32, 32, offsets).values())] for offsets in (27, 28)
    ]
    assert kinds == [[tiles.Direct, tiles.Stationary], [tiles.Direct]]


@pytest.mark.parametrize("architecture", [75, 80, 86, 90, 120])
@pytest.mark.parametrize(
    ("precision", "channels"), [("bfloat16", (5, 128)), ("tf32", (96, 16)), ("float32", (8, 128))]
)
@installed("cupy")
def test_a_layer_compiles(request, architecture, precision, channels):
    if request.config.getoption("--emulate-gpu"):
        pytest.skip("needs the real NVRTC")
    from voxtool.backends.cuda.compiler import compile_kernels
    from voxtool.ops.conv.cuda.plans import layer_specs

    (card,) = (card for card in CARDS if card.architecture == architecture)
    for binary in compile_kernels(layer_specs(card, precision, 27, *channels, True), architecture):
        assert binary.image.startswith(b"\x7fELF")
