"""Which kernel and tile a grouped layer gets. These are rules, never timings, so results repeat."""

from math import gcd
from typing import NamedTuple

from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.runtime import blocks_for
from voxtool.ops.conv import tiles
from voxtool.ops.conv.cuda.plans import WeightsView
from voxtool.ops.conv.tiles import CHUNK, ELEMENTS, ITEM_BYTES, Card

FOLDER = "ops/conv/cuda/grouped"


class Split(NamedTuple):
    """A layer's groups, and the channels of each."""

    groups: int
    inputs: int
    outputs: int

    def opposite(self) -> "Split":
        """That of the input gradient."""
        return Split(self.groups, self.outputs, self.inputs)

    def stride_in(self, weights: WeightsView, transposed: bool = False) -> int:
        """The elements from one group's weights to the next one's."""
        return self.inputs * weights.in_stride if transposed else self.outputs * weights.out_stride


class Units(NamedTuple):
    """The constants of units.cuh."""

    groups: int
    group_inputs: int
    part_outputs: int
    parts: int
    lanes: int

    @property
    def weights(self) -> int:
        """Those of one unit at one offset."""
        return self.groups * self.group_inputs * self.part_outputs

    def sections(self, split: Split) -> int:
        """Into how many the units of a row are cut."""
        return blocks_for(blocks_for(split.groups, self.groups) * self.parts, self.lanes)


class Listed(NamedTuple):
    """The constants of listed.cu."""

    units: Units
    batch: int
    resident: int
    warps: int = 4

    def panel_values(self, per_chunk: int) -> int:
        """The packed weights of one section at one offset."""
        return self.units.lanes * blocks_for(self.units.weights, per_chunk) * per_chunk


class Cached(NamedTuple):
    """The constants of cached.cu."""

    groups: int
    group_inputs: int
    group_outputs: int
    split: int
    slots: int
    resident: int
    warps: int = 4

    def panel_values(self, per_chunk: int) -> int:
        """The packed weights of one section at one offset. diagonal.cuh describes them."""
        groups, inputs, outputs = self[:3]
        blocks = sum(
            blocks_for(min(blocks_for(first + 8, outputs), groups) * inputs, per_chunk)
            - first // outputs * inputs // per_chunk
            for first in range(0, groups * outputs, 8)
        )
        return blocks_for(blocks, 4) * 32 * per_chunk


class ListedGradient(NamedTuple):
    """The constants of listed_gradient.cu."""

    units: Units
    entries: int
    batch: int
    resident: int
    span: int = 3
    warps: int = 9


Tile = Listed | Cached | ListedGradient
_FILES = {Listed: "listed", Cached: "cached", ListedGradient: "listed_gradient"}


def helper_spec(card: Card, precision: str, file: str, name: str = "") -> KernelSpec:
    """A kernel that needs only its type."""
    defines = f"#define Element {ELEMENTS[precision]}"
    return KernelSpec(f"{FOLDER}/{file}.cu", name or file, defines, target=card.target)


def tile_spec(card: Card, precision: str, tile: Tile) -> KernelSpec:
    """The kernel that works in this tile."""
    spec, constants = helper_spec(card, precision, _FILES[type(tile)]), tile._asdict()
    if units := constants.pop("units", None):
        constants |= units._asdict()
    defines = "".join(f"\n#define {name.upper()} {value}" for name, value in constants.items())
    return spec._replace(defines=spec.defines + defines)


def units_of(precision: str, split: Split, weights: int, lanes: int) -> Units:
    """Units of at most a chunk of channels, in or out, and so many weights, unless one output needs more."""
    per_chunk = CHUNK // ITEM_BYTES[precision]
    most = max(min(per_chunk, weights // split.inputs), 1)
    part = max(size for size in range(1, most + 1) if split.outputs % size == 0)

    def fits(groups: int) -> bool:
        widths = groups * split.inputs, groups * part
        # A row's last unit may lack groups only if it ends within the row's padding.
        is_inside = split.groups % groups == 0 or all(per_chunk % width == 0 for width in widths)
        return (
            part == split.outputs and max(widths) <= per_chunk and widths[0] * part <= weights and is_inside
        )

    groups, parts = next(filter(fits, (8, 4, 2)), 1), split.outputs // part
    count = blocks_for(split.groups, groups) * parts
    while 3 * blocks_for(count, lanes) * lanes > 4 * count:  # Over a quarter would be idle.
        lanes //= 2
    return Units(groups, split.inputs, part, parts, lanes)


def _cached_tile(precision: str, split: Split) -> Cached | None:
    """Sections of about eight chunks, if these groups make any of whole chunks that fit the registers."""
    per_chunk, is_split = CHUNK // ITEM_BYTES[precision], precision == "float32"
    least = per_chunk // gcd(per_chunk, split.inputs)
    steps = blocks_for(split.groups, least)
    sections = blocks_for(steps, max(8 * per_chunk // max(split[1:]) // least, 1))
    groups = least * blocks_for(steps, sections)
    slots, resident = 48, 4
    if groups * max(split[1:]) <= 4 * per_chunk:  # Keeping groups apart within a block takes more registers.
        slots, resident = 64, 6 if min(split[1:]) >= 8 or groups * max(split[1:]) <= 16 else 5
    tile = Cached(groups, *split[1:], int(is_split), slots, resident)
    fits = groups * split.inputs <= 8 * per_chunk and groups * split.outputs <= 64
    return tile if fits and tile.panel_values(per_chunk) <= (4 if is_split else 8) * 32 * per_chunk else None


def forward_tile(card: Card, precision: str, split: Split) -> Listed | Cached | None:
    """The tile of a forward pass. None means a dense layer for each group."""
    item_bytes = ITEM_BYTES[precision]
    has_tensor_cores = tiles.gradient_tile(card, precision, 16, 16).method != "SCALAR"
    is_narrow = split.inputs * split.outputs <= {"float32": 16, "tf32": 4}.get(precision, 1)
    if has_tensor_cores and not is_narrow and (tile := _cached_tile(precision, split)):
        return tile
    if split.inputs >= 16:
        return None
    units = units_of(precision, split, 32, 16)
    chunks = blocks_for(units.weights * item_bytes, CHUNK)
    return Listed(units, 4 if chunks <= 2 else 2, 6 if chunks <= 4 else 4 if chunks <= 8 else 2)


def gradient_tile(precision: str, split: Split) -> ListedGradient | None:
    """The tile of a weight gradient. None means dense layers, on bundles of `gradient_bundle` groups."""
    item_bytes = ITEM_BYTES[precision]
    if split.inputs * split.outputs > {2: 2, 4: 16, 8: 4}[item_bytes]:
        return None
    units = units_of(precision, split, 16 if item_bytes == 4 else 8, 32)
    if item_bytes == 4 and units.weights <= 8:
        return ListedGradient(units, min(32 // units.lanes, 4), 2, 3)
    return ListedGradient(units, 4 if units.lanes <= 8 else 2, 4 if split.inputs <= 4 else 1, 2)


def gradient_bundle(precision: str, split: Split) -> int:
    """The groups whose weight gradient one dense layer makes, along with unused products between them."""
    fitting = max((128 if ITEM_BYTES[precision] == 2 else 32) // max(split[1:]), 1)
    if fitting >= split.groups:
        return split.groups
    aligned = CHUNK // gcd(CHUNK, gcd(*split[1:]) * ITEM_BYTES[precision])
    return fitting // aligned * aligned or fitting
