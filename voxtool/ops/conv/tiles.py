"""Which kernel and tile a layer gets. These are rules, never timings, so results repeat. Needs no GPU."""

from typing import NamedTuple

ELEMENTS = {"float16": "Half", "bfloat16": "BFloat", "tf32": "float", "float32": "float", "float64": "double"}
"""Each precision's type in elements.cuh."""
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "tf32": 4, "float32": 4, "float64": 8}
CHUNK = 16
"""The kernels take rows that are aligned and padded to this many bytes."""

MOST_SORTING_BLOCKS = 256
"""Every block reads every block's counts, so more would only slow each other down."""

REGION_ROWS = 1 << 17
"""A sorted table may keep rows within regions of so many, so that their features stay in the L2 cache."""

WINDOW = 27
"""The kernels hold so many offsets of a table at a time."""

_ALIGNING = 1024
_SPLITTING = (80, 90, 100, 103)
"""The architectures whose TF32 rate is several times their float32 rate, as split.cuh needs."""


class Card(NamedTuple):
    """What the rules need to know of a GPU."""

    gpu: int
    architecture: int
    shared_bytes: int
    """The most shared memory that a block may have."""
    multiprocessors: int
    target: str = ""
    """What to compile for, if not the card itself."""


class Direct(NamedTuple):
    """The constants of direct.cu."""

    line_bytes: int
    lines: int
    columns: int
    batch: int
    warps: int = 4
    resident: int = 1
    split: int = 0

    @property
    def rows(self) -> int:
        """The output rows of a block."""
        return 32 * self.warps

    def shared_bytes(self, item_bytes: int) -> int:
        """A block's shared memory."""
        return 0


class Staged(NamedTuple):
    """The constants of staged.cu."""

    method: str
    line_bytes: int
    columns: int
    warps: int
    pieces: int
    stages: int
    resident: int = 1
    split: int = 0

    @property
    def rows(self) -> int:
        """The output rows of a block."""
        return 16 * self.pieces * self.warps

    def shared_bytes(self, item_bytes: int) -> int:
        """A block's shared memory."""
        ring = self.stages * (self.rows + (self.columns << self.split)) * self.line_bytes
        return _ALIGNING + ring + 4 * (32 + WINDOW * self.rows)


class Specialized(NamedTuple):
    """The constants of specialized.cu."""

    line_bytes: int
    columns: int
    groups: int
    pieces: int
    producers: int
    stages: int
    resident: int = 1
    split: int = 0
    depth: int = 1
    lag: int = 0

    @property
    def rows(self) -> int:
        """The output rows of a tile."""
        return 64 * self.pieces * self.groups

    @property
    def warps(self) -> int:
        """The warps of a block."""
        return 4 * self.groups + self.producers

    @property
    def stage_bytes(self) -> int:
        """The size of one stage of the ring."""
        return (self.rows + (self.columns << self.split)) * self.line_bytes * self.depth

    def shared_bytes(self, item_bytes: int) -> int:
        """A block's shared memory."""
        control = 512 + 4 * WINDOW * self.rows + 8 * self.columns * self.groups
        return _ALIGNING + self.stages * self.stage_bytes + control


class Stationary(NamedTuple):
    """The constants of stationary.cu."""

    line_bytes: int
    lines: int
    columns: int
    groups: int
    pieces: int
    flight: int
    split: int = 0

    @property
    def rows(self) -> int:
        """The output rows of a tile."""
        return 64 * self.pieces

    @property
    def warps(self) -> int:
        """The warps of a block."""
        return 4 * self.groups

    def shared_bytes(self, item_bytes: int) -> int:
        """A block's shared memory."""
        of_offset = self.lines * self.columns * self.line_bytes + 4 * self.groups * self.rows
        return _ALIGNING + WINDOW * of_offset + 1024


Persistent = Specialized | Stationary
"""The tiles of sm_90's kernels, whose blocks take one tile after another."""
Forward = Direct | Staged | Persistent


class Paired(NamedTuple):
    """The constants of weight_gradient.cu."""

    method: str
    outputs: int
    inputs: int
    out_warps: int
    in_warps: int
    pair_warps: int
    pairs: int
    stages: int
    per_thread: int
    lag: int = 0
    resident: int = 1
    split: int = 0

    @property
    def warps(self) -> int:
        """The warps of a block."""
        return self.out_warps * self.in_warps * self.pair_warps

    def shared_bytes(self, item_bytes: int) -> int:
        """A block's shared memory."""
        ring = self.stages * self.pairs * (self.outputs + self.inputs) * item_bytes
        panel = 256 * self.inputs if self.split and self.method == "GROUP" else 0
        return _ALIGNING + panel + ring + 4 * (32 + 4 * 32 * self.warps * self.per_thread)


def row_bytes(precision: str, channels: int) -> int:
    """The size of a row as the kernels take it."""
    return -(-channels * ITEM_BYTES[precision] // CHUNK) * CHUNK


def _method(card: Card, precision: str) -> str:
    if precision == "float32":
        on_tensor_cores = card.architecture in _SPLITTING
    else:
        on_tensor_cores = precision == "float16" or (precision != "float64" and card.architecture >= 80)
    return "SCALAR" if not on_tensor_cores else "GROUP" if card.architecture == 90 else "WARP"


def _best_width(channels: int, widths: tuple[int, ...], overhead: int) -> int:
    """The width that covers `channels` at the least cost, where a tile costs `overhead` channels more."""
    return min(widths, key=lambda width: -(-channels // width) * (width + overhead))


def forward_tiles(
    card: Card, precision: str, in_channels: int, out_channels: int, offsets: int = WINDOW
) -> dict[int, Forward]:
    """A layer's tiles, each under the least number of output rows that it is for, in ascending order."""
    method, size = _method(card, precision), row_bytes(precision, in_channels)
    if method == "SCALAR":
        columns = _best_width(out_channels, (16, 32) if precision == "float64" else (16, 32, 64), 16)
        if size % 128 == 0 and card.shared_bytes > 64 << 10:
            return {0: Staged(method, 128, columns, warps=4, pieces=2, stages=2, resident=3)}
        return {0: Staged(method, 32 if size <= 32 else 64, columns, warps=4, pieces=2, stages=3)}
    split = int(precision == "float32")
    direct, stationary = _direct_tile(method, split, size, out_channels), None
    if method == "GROUP" and ITEM_BYTES[precision] == 2 and offsets <= WINDOW:
        stationary = _stationary_tile(size, out_channels)
    if direct and stationary:
        # Both give the same bits. On few rows, the second is no quicker, and its blocks leave no room for the
        # rulebooks that a graph builds beside it.
        return {0: direct, 6 * _filling(card, stationary, out_channels): stationary}
    if narrow := direct or stationary:
        return {0: narrow}
    line = 128 if -size % 128 < 64 or size > 512 else 64
    if method == "GROUP":
        return _specialized_tiles(card, split, line, -(-size // line), out_channels)
    if split:
        columns = _best_width(out_channels, (16, 32, 48, 64), 16)
        resident = 2 if columns > 32 else 3
        return {0: Staged(method, line, columns, 4, 2, 2 if line == 128 else 3, resident, split)}
    return _warp_tiles(card, line, out_channels)


def _stationary_tile(size: int, out_channels: int) -> Stationary | None:
    """The tile of a layer whose weights fit in shared memory. With 16 channels, direct.cu is quicker."""
    lines, columns = -(-size // 64), -(-out_channels // 32) * 32
    if size <= 32 or out_channels <= 16 or lines * columns > 64:
        return None
    if lines * columns == 32:
        return Stationary(64, lines, columns, groups=4, pieces=2, flight=3)
    return Stationary(64, lines, columns, groups=5, pieces=1, flight=4 - lines)


def _direct_tile(method: str, split: int, size: int, out_channels: int) -> Direct | None:
    """The tile of a layer that is narrow enough for direct.cu, with rows of `size` bytes."""
    line = 64 if size > 32 else size
    lines, columns = -(-size // line), _best_width(out_channels, (16, 32) if split else (16, 32, 64), 16)
    if method == "GROUP" and line == 64 and lines * out_channels > 32:
        return None
    if split:
        batch, resident = 1 if line == 64 else 3, 8 if lines * columns == 16 else 6
        narrow = lines == 1 or lines * columns <= 32
        return Direct(line, lines, columns, batch, 2, resident, split) if narrow else None
    if lines == 1:
        warps, resident = (4, 3) if columns == 64 else (8, 3) if columns == 16 and line < 64 else (2, 8)
        return Direct(line, lines, columns, batch=3, warps=warps, resident=resident)
    if lines * out_channels <= 64 and lines <= 4 and columns <= 32:
        return Direct(line, lines, columns, batch=1, warps=4, resident=4)
    return None


def _warp_tiles(card: Card, line: int, out_channels: int) -> dict[int, Forward]:
    columns = _best_width(out_channels, (32, 64, 96, 128), 32)
    few = Staged("WARP", 64, columns, warps=4, pieces=1, stages=3, resident=3)
    many = few._replace(pieces=2, resident=3 if columns <= 64 else 2)
    if line == 128 and columns <= 64 and card.shared_bytes > 128 << 10:
        many = many._replace(line_bytes=128, stages=2)
    return {0: few, _filling(card, many, out_channels): many}


def _specialized_tiles(
    card: Card, split: int, line: int, lines: int, out_channels: int
) -> dict[int, Forward]:
    """Small tiles spread few rows over the card. Each serves until the card cannot take all at once."""

    def tile(columns: int, groups: int, pieces: int = 1, resident: int = 1) -> Specialized:
        found = Specialized(line, columns, groups, pieces, 2 if resident > 2 else 4, 0, resident, split)
        room = (card.shared_bytes + 1024) // resident - 1024 - found.shared_bytes(0)
        # Every stage costs a few hundred cycles of waiting, so they are as deep as leaves room for three.
        # Two groups gain more from the fourth, which lets their products lag.
        depth = 3 if lines == 3 else 2 - lines % 2
        least_stages = 4 if groups == 2 and not split else 3
        found = found._replace(depth=depth if least_stages * depth * found.stage_bytes <= room else 1)
        stages = min(room // found.stage_bytes, 6)
        return found._replace(stages=stages, lag=int(stages > 3 and not split))

    columns = _best_width(out_channels, (32, 64, 96, 128), 32)
    if split and columns == 32:
        return {0: tile(columns, 1, resident=3)}
    found = [tile(64, 1)] if columns == 128 else []
    found.append(tile(columns, 1))
    if columns > 64 or split:
        found.append(tile(columns, 2))
    else:
        found += [tile(columns, 1, resident=3)] if lines == 1 else []
        found.append(tile(columns, 1, pieces=2, resident=2))
    if out_channels % 256 == 0 and line == 128 and not split:
        found.append(tile(256, 2))
    limits = (each.resident * _filling(card, each, out_channels) for each in found)
    chosen: dict[int, Forward] = dict(zip([0, *limits], found, strict=False))
    if found[-1].columns == line == 128 and not split:
        # This loads the weights half as often, which pays once each block has many tiles.
        tall = tile(128, 2, pieces=2)
        chosen[6 * _filling(card, tall, out_channels)] = tall
    return chosen


def _filling(card: Card, tile: Forward, out_channels: int) -> int:
    """The fewest rows that make more tiles than there are multiprocessors."""
    return card.multiprocessors // -(-out_channels // tile.columns) * tile.rows + 1


def gradient_tile(card: Card, precision: str, in_channels: int, out_channels: int) -> Paired:
    """The tile of a layer's weight gradient."""
    method, item_bytes = _method(card, precision), ITEM_BYTES[precision]
    if precision == "float32" and method != "SCALAR":
        return _split_gradient_tile(method, in_channels, out_channels)
    if method == "GROUP" and item_bytes == 2 and out_channels > 32 and in_channels > 16:
        outputs, inputs = (
            _best_width(out_channels, (64, 128), 32),
            _best_width(in_channels, (32, 64, 96, 128), 32),
        )
        tile = Paired(
            method, outputs, inputs, outputs // 16, 1, 1, pairs=64, stages=3, per_thread=256 // outputs
        )
        if outputs == 128 and in_channels % 256 == 0:
            return tile._replace(inputs=256, stages=4, lag=1)
        return tile._replace(resident=3 if outputs + inputs <= 128 else 2)

    method = "WARP" if method == "GROUP" else method
    if method == "WARP" and item_bytes == 2 and min(in_channels, out_channels) > 64:
        outputs, inputs = (_best_width(channels, (96, 128), 32) for channels in (out_channels, in_channels))
        stages = 4 if card.shared_bytes > 128 << 10 else 3
        return Paired(method, outputs, inputs, 2, 2, 1, pairs=32, stages=stages, per_thread=4, resident=2)
    outputs, inputs = (_best_width(channels, (16, 32, 64), 16) for channels in (out_channels, in_channels))
    out_warps, in_warps = -(-outputs // 32), -(-inputs // 32)
    if outputs == inputs == 16:
        return Paired(method, 16, 16, 1, 1, 4, pairs=512 // item_bytes, stages=2, per_thread=8, resident=4)
    if out_warps * in_warps == 1:
        return Paired(
            method, outputs, inputs, 1, 1, 2, pairs=128 // item_bytes, stages=3, per_thread=8, resident=6
        )
    pair_warps = 4 // (out_warps * in_warps)
    return Paired(
        method, outputs, inputs, out_warps, in_warps, pair_warps, 128 // item_bytes, 3, 4, resident=3
    )


def _split_gradient_tile(method: str, in_channels: int, out_channels: int) -> Paired:
    widths = (64, 96) if min(in_channels, out_channels) > 48 else (16, 32, 64)
    outputs, inputs = (_best_width(channels, widths, 16) for channels in (out_channels, in_channels))
    if method == "GROUP" and widths == (64, 96) and not outputs == inputs == 96:
        outputs = _best_width(out_channels, (64, 128), 32)
        inputs = 96 if 64 < in_channels <= 96 else 64
        if outputs == 128 and in_channels % 128 == 0:
            inputs = 128
        stages, resident = (4, 1) if outputs + inputs > 192 else (3, 2 if outputs + inputs > 128 else 3)
        return Paired(
            method, outputs, inputs, outputs // 16, 1, 1, 32, stages, 256 // outputs, 0, resident, 1
        )
    # A warp splits every value that it loads, so it takes as wide a part as its registers hold.
    if 96 in (outputs, inputs):
        return Paired("WARP", outputs, inputs, 2, 2, 1, pairs=16, stages=4, per_thread=4, resident=2, split=1)
    if outputs == inputs == 16:
        return Paired("WARP", 16, 16, 1, 1, 2, pairs=64, stages=3, per_thread=8, resident=6, split=1)
    out_warps, resident = -(-outputs // 32), 2 if 64 in (outputs, inputs) else 3
    return Paired("WARP", outputs, inputs, out_warps, 1, 4 // out_warps, 64, 3, 4, resident=resident, split=1)


def share_count(precision: str, tile: Paired, wave: int, offsets: int, rows: int) -> int:
    """Into how many shares the weight gradient cuts the pairs, where `wave` shares fill the GPU."""
    entries = rows * offsets
    # Rounding errors grow with the length of a sum, and tensor cores always round towards zero.
    length_bits = 15 if precision == "float32" and not tile.split else 17
    least = offsets + entries // (tile.pair_warps << length_bits)
    if least > wave:
        return -(-least // wave) * wave
    return max(least, min(wave, entries // 1400))


def scanning_cost(precision: str, tile: Paired) -> float:
    """What the weight gradient spends on reading one entry of the table, where a pair costs 1."""
    return min(40 / ((tile.inputs + tile.outputs) * ITEM_BYTES[precision]), 0.75)


class Sorting(NamedTuple):
    """When and how a layer's table is sorted."""

    least_rows: int = 2**31
    """From so many output rows it pays, if a few layers share the table."""
    in_regions: bool = False
    """Features then stay in the L2 cache, but tiles skip fewer offsets. It suits layers bound by memory."""


def sorting(card: Card, precision: str, offsets: int, in_channels: int, out_channels: int) -> Sorting:
    """The rule for a layer's forward pass."""
    tile = forward_tiles(card, precision, in_channels, out_channels, offsets)[0]
    slowness = {"GROUP": 1, "WARP": 2, "SCALAR": 6}[_method(card, precision)] * ITEM_BYTES[precision] // 2
    work = (slowness << tile.split) * in_channels * out_channels
    is_specialized = isinstance(tile, Specialized)
    if isinstance(tile, Direct | Stationary) or not 1 < offsets <= 32 or (is_specialized and work < 4096):
        return Sorting()
    return Sorting(max(16_000, 300_000_000 // work), is_specialized and not tile.split)


def sorting_passes(offsets: int, rows: int, in_regions: bool) -> int:
    """The bytes of a key to sort by. For few rows, or a region, 16 bits of a mask will do."""
    last_region = max((rows + REGION_ROWS // 2) // REGION_ROWS - 1, 0) if in_regions else 0
    mask_bits = min(offsets, 16 if rows < 100_000 or last_region else 24)
    return -(-(last_region.bit_length() + mask_bits) // 8)
