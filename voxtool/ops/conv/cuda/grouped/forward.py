"""The forward pass of a grouped layer, which is also its input gradient."""

from typing import NamedTuple

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.runtime import blocks_for
from voxtool.backends.cuda.streams import Stream
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.grouped.rules import Cached, Listed, Split, helper_spec, tile_spec
from voxtool.ops.conv.cuda.grouped.slices import from_channel, from_element, vector_from
from voxtool.ops.conv.cuda.plans import NO_VECTOR, PaddingPlan, RowsView, TableView, WeightsView
from voxtool.ops.conv.tiles import CHUNK, ITEM_BYTES, Card, Sorting

_STRIPE_ROWS = 1 << 16
"""About as many as a GPU works on at once. Their table stays in the L2 cache until the next section."""


class Pass(NamedTuple):
    """The arguments of `LayerPlans.convolve`."""

    stream: Stream
    table: TableView
    features: RowsView
    weights: WeightsView
    output: tuple[int, int]
    bias: tuple[int, int] = NO_VECTOR
    scale: tuple[int, int] = NO_VECTOR
    residual: tuple[int, int] = (0, 0)
    relu: bool = False
    usual_outputs: int = 0
    input_count: int = 0


class GroupByGroup:
    """Wide groups, each as a dense layer on its own channels."""

    def __init__(self, card: Card, precision: str, offsets: int, split: Split, transposed: bool) -> None:
        self._dense = plans.layer_plans(card, precision, offsets, split.inputs, split.outputs)
        self._split, self._transposed, self._item_bytes = split, transposed, ITEM_BYTES[precision]
        self.sorting = self._dense.sorting

    def launch(self, whole: Pass) -> None:
        """Enqueue every group."""
        split, (output, output_pitch), (residual, residual_pitch) = self._split, whole.output, whole.residual
        for group in range(split.groups):
            first = group * split.outputs
            part = whole._replace(
                features=from_channel(whole.features, group * split.inputs),
                weights=from_element(whole.weights, group * split.stride_in(whole.weights, self._transposed)),
                output=(output + first * self._item_bytes, output_pitch),
                bias=vector_from(whole.bias, first),
                scale=vector_from(whole.scale, first),
                residual=(residual and residual + first * self._item_bytes, residual_pitch),
            )
            self._dense.convolve(*part)


class AllGroups:
    """Narrow groups, in one launch of listed.cu or cached.cu after that of pack.cu."""

    sorting = Sorting()
    """These kernels rely on neighbouring rows to share their inputs, which a sorted table's rows do not."""

    def __init__(
        self, card: Card, precision: str, offsets: int, split: Split, transposed: bool, tile: Listed | Cached
    ) -> None:
        self._kernel, self._packer = runtime.kernels(
            [tile_spec(card, precision, tile), helper_spec(card, precision, "pack", "pack_groups")]
        )
        self._split, self._transposed, self._threads = split, transposed, 32 * tile.warps
        self._padding = PaddingPlan(card, precision, split.groups * split.inputs)
        out_channels, item_bytes = split.groups * split.outputs, ITEM_BYTES[precision]
        if isinstance(tile, Listed):
            members, member_outputs = tile.units.lanes, tile.units.groups * tile.units.part_outputs
        else:
            members, member_outputs = 1, tile.groups * split.outputs
        self._rows, self._sections = 32 * tile.warps, blocks_for(out_channels, members * member_outputs)
        panel_values = tile.panel_values(CHUNK // item_bytes)
        self._values = self._sections * offsets * panel_values
        self._weight_bytes = self._values * item_bytes
        self._packed_bytes = self._weight_bytes + 2 * out_channels * max(item_bytes, 4)
        self._stripe = _STRIPE_ROWS // self._rows if self._weight_bytes > 128 << 10 else 1
        self._packing = self._packer.arguments.given(
            values=self._values,
            offsets=offsets,
            out_channels=out_channels,
            group_inputs=split.inputs,
            group_outputs=split.outputs,
            panel_values=panel_values,
            members=members,
            member_outputs=member_outputs,
            tf32=precision == "tf32" and isinstance(tile, Cached),
            diagonal=isinstance(tile, Cached),
        )
        self._convolution = self._kernel.arguments.given(
            offsets=offsets,
            row_bytes=self._padding.row_bytes,
            out_channels=out_channels,
            sections=self._sections,
        )

    def launch(self, whole: Pass) -> None:
        """Pack the weights, pad the features if they need it, and multiply."""
        stream, table, weights = whole.stream, whole.table, whole.weights
        packed, _packed = stream.packing_scratch(self._packed_bytes)
        arguments = self._packing(
            weights=weights.address,
            weights_type=weights.type,
            order=weights.order,
            offset_stride=weights.offset_stride,
            group_stride=self._split.stride_in(weights, self._transposed),
            in_stride=weights.in_stride,
            out_stride=weights.out_stride,
            bias=whole.bias[0],
            bias_type=whole.bias[1],
            scale=whole.scale[0],
            scale_type=whole.scale[1],
            packed=packed,
            terms=packed + self._weight_bytes,
        )
        self._packer.for_each(self._values, stream.packing_handle, arguments)
        if not (blocks := blocks_for(table.outputs, self._rows)):
            return
        features, pitch, _padded = self._padding.usable(
            stream, whole.features, table.inputs, whole.input_count
        )
        stripes = blocks_for(blocks, self._stripe)
        stripe = blocks_for(blocks, stripes)
        arguments = self._convolution(
            features=features,
            feature_pitch=pitch,
            packed=packed,
            terms=packed + self._weight_bytes,
            table=table.address,
            table_stride=table.stride,
            inputs=table.inputs,
            outputs=table.outputs,
            order=table.order,
            row_count=table.row_count,
            output=whole.output[0],
            output_pitch=whole.output[1],
            residual=whole.residual[0],
            residual_pitch=whole.residual[1],
            relu=whole.relu,
            stripe=stripe,
        )
        self._kernel.launch(stripes * stripe * self._sections, self._threads, stream.handle, arguments)
