"""The convolution's launches, on raw addresses. None allocates or waits, so a CUDA graph can capture them.

A plan holds what does not depend on the data. The caller supplies memory of the sizes that it gives.
"""

from bisect import bisect_right
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.runtime import blocks_for
from voxtool.backends.cuda.streams import Stream
from voxtool.core.dtypes import DTYPE_NAMES
from voxtool.ops.conv import tiles
from voxtool.ops.conv.tiles import (
    CHUNK,
    ITEM_BYTES,
    Card,
    Direct,
    Forward,
    Paired,
    Persistent,
    Specialized,
    Staged,
    Stationary,
    row_bytes,
)

FOLDER = "ops/conv/cuda/kernels"
_KERNEL_OF = {
    Direct: "direct",
    Staged: "staged",
    Specialized: "specialized",
    Stationary: "stationary",
    Paired: "weight_gradient",
}
_HEADER_BYTES = 2048
SORT = KernelSpec(f"{FOLDER}/sort.cu", "sort_table", f"#define REGION {tiles.REGION_ROWS}")
TYPES = {name: DTYPE_NAMES.index(name) for name in ("float16", "bfloat16", "float32", "float64")}
"""The values of `Dtype` in numbers.cuh."""
TYPES["tf32"] = TYPES["float32"]


class TableView(NamedTuple):
    """int32 `[offsets, outputs]`: each output row's input row. A number that is no input row means none."""

    address: int
    stride: int
    """Entries from one offset to the next. It may be negative."""
    inputs: int
    outputs: int
    order: int = 0
    """Where `sort_table` put the output row of each column."""
    row_count: int = 0
    """Where an int32 on the GPU says how many of `outputs` exist."""


class RowsView(NamedTuple):
    """`[rows, channels]` of one of the `TYPES`. Strides count elements."""

    address: int
    type: int
    row_stride: int
    channel_stride: int = 1


class WeightsView(NamedTuple):
    """`[offsets, in_channels, out_channels]` of one of the `TYPES`. Strides count elements."""

    address: int
    type: int
    offset_stride: int
    in_stride: int
    out_stride: int
    order: int = 0
    """Where int32 `[offsets]` has each offset's place along the first axis, unless they are in order."""

    def transposed(self) -> "WeightsView":
        """The weights of the input gradient."""
        return self._replace(in_stride=self.out_stride, out_stride=self.in_stride)


NO_VECTOR = (0, 0)
"""In place of the address and type of a bias or a scale."""


@cache
def card_of(gpu: int) -> Card:
    """The GPU of this number."""
    return Card(
        gpu, runtime.architecture(gpu), runtime.shared_memory_limit(gpu), runtime.multiprocessors(gpu)
    )


def helper_spec(card: Card, precision: str, name: str) -> KernelSpec:
    """`pack`, `pad` or `add_shares`."""
    defines = f"#define Element {tiles.ELEMENTS[precision]}"
    return KernelSpec(f"{FOLDER}/{name}.cu", name, defines, target=card.target)


def tile_spec(card: Card, precision: str, tile: Forward | Paired) -> KernelSpec:
    """The kernel that works in this tile."""
    spec = helper_spec(card, precision, _KERNEL_OF[type(tile)])
    defines = "".join(f"\n#define {name.upper()} {value}" for name, value in tile._asdict().items())
    return spec._replace(
        defines=spec.defines + defines,
        target="sm_90a" if isinstance(tile, Persistent) or "GROUP" in tile else card.target,
        shared=tile.shared_bytes(ITEM_BYTES[precision]),
    )


def layer_specs(
    card: Card, precision: str, offsets: int, in_channels: int, out_channels: int, gradients: bool
) -> list[KernelSpec]:
    """Every kernel that a layer may need, whatever its rows."""
    found: list[Any] = [*tiles.forward_tiles(card, precision, in_channels, out_channels, offsets).values()]
    helpers = ["pack", "pad"]
    if gradients:
        found += tiles.forward_tiles(card, precision, out_channels, in_channels, offsets).values()
        found.append(tiles.gradient_tile(card, precision, in_channels, out_channels))
        helpers.append("add_shares")
    specs = [tile_spec(card, precision, tile) for tile in found]
    return [*specs, *(helper_spec(card, precision, name) for name in helpers), SORT]


class PaddingPlan:
    """Makes rows as the other plans take them: in the precision, aligned and padded to `CHUNK` bytes."""

    def __init__(self, card: Card, precision: str, channels: int) -> None:
        self.row_bytes = row_bytes(precision, channels)
        self._item_bytes = ITEM_BYTES[precision]
        self._type, self._fills_row = TYPES[precision], self.row_bytes == channels * self._item_bytes
        (self._kernel,) = runtime.kernels([helper_spec(card, precision, "pad")])
        self._pack = self._kernel.arguments.given(channels=channels)

    def enqueue(self, on: int, rows: RowsView, count: int, padded: int, row_count: int = 0) -> None:
        """Write `count * row_bytes` bytes at `padded`."""
        if count:
            arguments = self._pack(
                rows=rows.address,
                rows_type=rows.type,
                row_stride=rows.row_stride,
                channel_stride=rows.channel_stride,
                count=count,
                row_count=row_count,
                padded=padded,
            )
            self._kernel.launch(blocks_for(count * self.row_bytes, 256 * CHUNK), 256, on, arguments)

    def usable(self, stream: Stream, rows: RowsView, count: int, row_count: int = 0) -> tuple[int, int, Any]:
        """The address and pitch of `rows` themselves or of a padded copy, and the owner of any new memory."""
        address, kind, row_stride, channel_stride = rows
        pitch, alike = row_stride * self._item_bytes, kind == self._type and channel_stride == 1
        if alike and self._fills_row and not (address | pitch) % CHUNK and 0 < pitch < 2**31:
            return address, pitch, None
        address, owner = stream.scratch(count * self.row_bytes)
        self.enqueue(stream.handle, rows, count, address, row_count)
        return address, self.row_bytes, owner


class ForwardPlan:
    """A forward pass or an input gradient: `pack` the weights, then `enqueue` while they stay the same."""

    def __init__(
        self,
        card: Card,
        precision: str,
        offsets: int,
        in_channels: int,
        out_channels: int,
        tile: Forward,
    ) -> None:
        self._kernel, self._packer = runtime.kernels(
            [tile_spec(card, precision, tile), helper_spec(card, precision, "pack")]
        )
        size = row_bytes(precision, in_channels)
        lines, self._sections = blocks_for(size, tile.line_bytes), blocks_for(out_channels, tile.columns)
        self._rows, self._threads = tile.rows, 32 * tile.warps
        self._most_blocks = (
            self._kernel.resident_blocks(self._threads) if isinstance(tile, Persistent) else 2**31
        )
        panels, panel_bytes = offsets * lines, tile.columns * tile.line_bytes
        self.packed_bytes = self._sections * (_HEADER_BYTES + panels * (panel_bytes << tile.split))
        section_blocks = panels * blocks_for(panel_bytes, 128 * CHUNK) + 1
        self._packing_blocks = self._sections * section_blocks
        self._packing = self._packer.arguments.given(
            offsets=offsets,
            in_channels=in_channels,
            out_channels=out_channels,
            lines=lines,
            line_bytes=tile.line_bytes,
            columns=tile.columns,
            section_blocks=section_blocks,
            fragments=isinstance(tile, Direct),
            tf32=precision == "tf32" and "SCALAR" not in tile,
            split=bool(tile.split),
        )
        self._remembered = lru_cache(256)(self._packing_arguments)  # A layer's addresses seldom change.
        self._convolution = self._kernel.arguments.given(
            offsets=offsets, row_bytes=size, out_channels=out_channels, sections=0, stripe=0, terms=0
        )

    def pack(
        self,
        on: int,
        weights: WeightsView,
        packed: int,
        bias: tuple[int, int] = NO_VECTOR,
        scale: tuple[int, int] = NO_VECTOR,
    ) -> None:
        """Write `packed_bytes`. `bias` and `scale` are the address and type of `[out_channels]`."""
        self._packer.launch(self._packing_blocks, 128, on, self._remembered(weights, packed, bias, scale))

    def _packing_arguments(
        self, weights: WeightsView, packed: int, bias: tuple[int, int], scale: tuple[int, int]
    ) -> bytes:
        return self._packing(
            weights=weights.address,
            weights_type=weights.type,
            order=weights.order,
            offset_stride=weights.offset_stride,
            in_stride=weights.in_stride,
            out_stride=weights.out_stride,
            bias=bias[0],
            bias_type=bias[1],
            scale=scale[0],
            scale_type=scale[1],
            packed=packed,
        )

    def enqueue(
        self,
        on: int,
        table: TableView,
        features: int,
        feature_pitch: int,
        packed: int,
        output: int,
        output_pitch: int,
        residual: int = 0,
        residual_pitch: int = 0,
        relu: bool = False,
    ) -> None:
        """Store `sum * scale + bias + residual`, then ReLU, in the precision's type.

        `features` and its pitch in bytes are as `PaddingPlan` gives them. The other pitches count elements.
        """
        if table.outputs:
            arguments = self._convolution(
                table=table.address,
                table_stride=table.stride,
                inputs=table.inputs,
                outputs=table.outputs,
                order=table.order,
                row_count=table.row_count,
                features=features,
                feature_pitch=feature_pitch,
                packed=packed,
                output=output,
                output_pitch=output_pitch,
                residual=residual,
                residual_pitch=residual_pitch,
                relu=relu,
            )
            blocks, most = -(-table.outputs // self._rows) * self._sections, self._most_blocks
            self._kernel.launch(blocks if blocks < most else most, self._threads, on, arguments)


class GradientPlan:
    """A weight gradient: blocks sum shares of the pairs, and a second launch adds those up."""

    def __init__(
        self, card: Card, precision: str, offsets: int, in_channels: int, out_channels: int, tile: Paired
    ) -> None:
        self._kernel, self._adder = runtime.kernels(
            [tile_spec(card, precision, tile), helper_spec(card, precision, "add_shares")]
        )
        across, down = blocks_for(in_channels, tile.inputs), blocks_for(out_channels, tile.outputs)
        self._tiles, self._threads = across * down, 32 * tile.warps
        resident = min(card.multiprocessors * tile.resident, self._kernel.resident_blocks(self._threads))
        self._rule = precision, tile, max(resident // self._tiles, 1), offsets
        self._scanning = tiles.scanning_cost(precision, tile)
        values = self._tiles * tile.inputs * tile.outputs
        self._share_bytes = values * max(ITEM_BYTES[precision], 4)
        self._list_bytes, self._adding_blocks = (
            blocks_for(8 * offsets, 256) * 256,
            blocks_for(offsets * values, 512),
        )
        self._summing = self._kernel.arguments.given(
            offsets=offsets,
            in_bytes=row_bytes(precision, in_channels),
            out_bytes=row_bytes(precision, out_channels),
        )
        self._adding = self._adder.arguments.given(
            offsets=offsets,
            in_channels=in_channels,
            out_channels=out_channels,
            padded_inputs=across * tile.inputs,
            padded_outputs=down * tile.outputs,
        )

    def scratch_bytes(self, outputs: int) -> int:
        """The memory that `enqueue` needs for a table of so many output rows."""
        return self._list_bytes + tiles.share_count(*self._rule, outputs) * self._share_bytes

    def enqueue(
        self,
        on: int,
        table: TableView,
        counter: int,
        features: int,
        feature_pitch: int,
        gradient: int,
        gradient_pitch: int,
        scratch: int,
        result: WeightsView,
    ) -> None:
        """Write all of `result`. `table` is the forward pass's, unsorted. Rows are from `PaddingPlan`.

        `counter`, int32 `[offsets]`, has each offset's pairs. It only spreads the work: any values are safe.
        """
        shares, partial = tiles.share_count(*self._rule, table.outputs), scratch + self._list_bytes
        arguments = self._summing(
            table=table.address,
            table_stride=table.stride,
            inputs=table.inputs,
            outputs=table.outputs,
            row_count=table.row_count,
            counter=counter,
            features=features,
            feature_pitch=feature_pitch,
            gradient=gradient,
            gradient_pitch=gradient_pitch,
            shares=scratch,
            partial=partial,
            share_count=shares,
            scanning=int(table.outputs * self._scanning),
        )
        self._kernel.launch(shares * self._tiles, self._threads, on, arguments)
        arguments = self._adding(
            shares=scratch,
            partial=partial,
            result=result.address,
            result_type=result.type,
            order=result.order,
            offset_stride=result.offset_stride,
            in_stride=result.in_stride,
            out_stride=result.out_stride,
        )
        self._adder.launch(self._adding_blocks, 128, on, arguments)


class LayerPlans:
    """A layer's plans. The precision is a key of `TYPES`, and both channel counts are at least 1."""

    def __init__(self, card: Card, precision: str, offsets: int, in_channels: int, out_channels: int) -> None:
        self._layer = layer = card, precision, offsets, in_channels, out_channels
        runtime.kernels(layer_specs(*layer, False))
        found = tiles.forward_tiles(card, precision, in_channels, out_channels, offsets)
        self._least_rows, self._forward = [*found], [ForwardPlan(*layer, tile) for tile in found.values()]
        self.padding = PaddingPlan(card, precision, in_channels)
        self.sorting = tiles.sorting(*layer)

    def convolve(
        self,
        stream: Stream,
        table: TableView,
        features: RowsView,
        weights: WeightsView,
        output: tuple[int, int],
        bias: tuple[int, int] = NO_VECTOR,
        scale: tuple[int, int] = NO_VECTOR,
        residual: tuple[int, int] = (0, 0),
        relu: bool = False,
        usual_outputs: int = 0,
        input_count: int = 0,
    ) -> None:
        """Launch a whole forward pass: pack the weights, pad the features if they need it, and multiply.

        `output` and `residual` are an address and a pitch in elements. On buffers of a fixed capacity,
        `usual_outputs` chooses the tile, which is right for any number, and `input_count` is the address of
        the number of input rows.
        """
        plan = self._forward[bisect_right(self._least_rows, usual_outputs or table.outputs) - 1]
        packed, _packed = stream.packing_scratch(plan.packed_bytes)
        plan.pack(stream.packing_handle, weights, packed, bias, scale)
        address, pitch, _padded = self.padding.usable(stream, features, table.inputs, input_count)
        plan.enqueue(stream.handle, table, address, pitch, packed, *output, *residual, relu)

    def weight_gradient(
        self,
        stream: Stream,
        table: TableView,
        counter: int,
        features: RowsView,
        gradient: RowsView,
        result: WeightsView,
        input_count: int = 0,
    ) -> None:
        """Launch a whole weight gradient, which writes all of `result`.

        `table` is the forward pass's, unsorted, and `counter` is as in `GradientPlan.enqueue`. Only rows that
        are part of a pair are read into a sum. `input_count` is as in `convolve`.
        """
        plan, padding = self._gradient
        inputs, in_pitch, _inputs = self.padding.usable(stream, features, table.inputs, input_count)
        outputs, out_pitch, _outputs = padding.usable(stream, gradient, table.outputs, table.row_count)
        scratch, _scratch = stream.scratch(plan.scratch_bytes(table.outputs))
        plan.enqueue(stream.handle, table, counter, inputs, in_pitch, outputs, out_pitch, scratch, result)

    @cached_property
    def _gradient(self) -> tuple[GradientPlan, PaddingPlan]:
        """These are compiled on first use, together with the input gradient."""
        card, precision, _, in_channels, out_channels = self._layer
        runtime.kernels(layer_specs(*self._layer, True))
        tile = tiles.gradient_tile(card, precision, in_channels, out_channels)
        return GradientPlan(*self._layer, tile), PaddingPlan(card, precision, out_channels)


layer_plans = lru_cache(maxsize=1024)(LayerPlans)
"""The input gradient is the forward pass with the channel counts swapped, on the opposite table."""


def sort_bytes(offsets: int, rows: int) -> tuple[int, int]:
    """The memory that `sort_table` needs: for its result, and for scratch."""
    return 4 * (offsets + 1) * blocks_for(rows, 32) * 32, 4 * (4 * rows + 256 * tiles.MOST_SORTING_BLOCKS)


def sort_table(
    stream: Stream, table: TableView, offsets: int, in_regions: bool, result: int, scratch: int
) -> TableView:
    """A copy of `table` (at most 32 offsets) on which a forward pass gives the same bits, sooner."""
    (kernel,), rows = runtime.kernels([SORT]), table.outputs
    stride = blocks_for(rows, 32) * 32
    order = result + 4 * offsets * stride
    arguments = kernel.pack(
        table=table.address,
        table_stride=table.stride,
        row_count=table.row_count,
        sorted=result,
        sorted_stride=stride,
        order=order,
        state=stream.grid_state,
        scratch=scratch,
        offsets=offsets,
        rows=rows,
        passes=tiles.sorting_passes(offsets, rows, in_regions),
        in_regions=in_regions,
    )
    blocks = min(blocks_for(rows, 1024) or 1, tiles.MOST_SORTING_BLOCKS, kernel.cooperative_blocks(1024))
    kernel.launch(blocks, 1024, stream.handle, arguments, True)
    return table._replace(address=result, stride=stride, order=order)
