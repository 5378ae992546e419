"""The rules that choose a grouped layer's tiles, for cards that are not here."""

import re
from itertools import product

import pytest

from tests.helpers.convolutions import CARDS, TOLERANCES
from tests.helpers.optional import OnFirstUse, installed
from voxtool.ops.conv.tiles import CHUNK, ITEM_BYTES

rules = OnFirstUse("voxtool.ops.conv.cuda.grouped.rules")
pytestmark = installed("cupy")

WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 15, 16, 17, 24, 32, 64, 100)
SPLITS = list(product((2, 3, 5, 8, 12, 67, 128), WIDTHS, WIDTHS))


@pytest.mark.parametrize("precision", TOLERANCES)
def test_units_cover_each_channel_once_and_stay_within_the_padded_row(precision):
    per_chunk = CHUNK // ITEM_BYTES[precision]
    for split in map(rules.Split._make, SPLITS):
        found = rules.forward_tile(CARDS[0], precision, split), rules.gradient_tile(precision, split)
        for units in (tile.units for tile in found if hasattr(tile, "units")):
            assert units.parts * units.part_outputs == split.outputs
            assert 1 in (units.parts, units.groups)
            groups = -(-split.groups // units.groups) * units.groups
            for width in split[1:]:
                assert groups * width <= -(-split.groups * width // per_chunk) * per_chunk, (split, units)


def unwritten_registers(ptx):
    written, read = set(), set()
    for statement in re.split(r"[;\n]", ptx):
        if parts := re.match(r"\s*\{?\s*(?:@!?%?\w+\s+)?[a-z][\w.:]*\s+(\{.*?\}|[^,]*)(.*)", statement):
            first, others = (re.findall(r"%(?:rd|rs|r|fd|f|p)\d+", text) for text in parts.groups())
            (read if parts[1].startswith("[") else written).update(first)
            read.update(others)
    assert len(read) > 20
    return read - written


@pytest.mark.parametrize(
    ("precision", "split"),
    [("float16", (128, 1, 1)), ("float32", (4, 8, 8)), ("bfloat16", (8, 3, 5))],
    ids=str,
)
def test_no_kernel_reads_a_register_that_it_never_writes(request, precision, split):
    """NVRTC 13.0 has made such code from forward.cuh, which only a GPU would show otherwise."""
    if request.config.getoption("--emulate-gpu"):
        pytest.skip("needs the real NVRTC")
    from voxtool.backends.cuda.compiler import compile_kernels

    (card,) = (each._replace(target="compute_90") for each in CARDS if each.architecture == 90)
    found = (
        rules.forward_tile(card, precision, rules.Split(*split)),
        rules.gradient_tile(precision, rules.Split(*split)),
    )
    for binary in compile_kernels([rules.tile_spec(card, precision, tile) for tile in found if tile], 90):
        assert not unwritten_registers(binary.image.decode())
