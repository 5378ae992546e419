"""The weight gradient of a grouped layer."""

from typing import NamedTuple

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.runtime import blocks_for
from voxtool.backends.cuda.streams import Stream
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.grouped.rules import ListedGradient, Split, helper_spec, tile_spec
from voxtool.ops.conv.cuda.grouped.slices import from_channel, from_element
from voxtool.ops.conv.cuda.plans import PaddingPlan, RowsView, TableView, WeightsView
from voxtool.ops.conv.tiles import ITEM_BYTES, Card

_LONGEST_SUM = 1 << 13
"""The most rows that one lane adds up. Rounding errors grow with that."""


class Pass(NamedTuple):
    """The arguments of `LayerPlans.weight_gradient`."""

    stream: Stream
    table: TableView
    counter: int
    features: RowsView
    gradient: RowsView
    result: WeightsView
    input_count: int = 0


class _Collector:
    """Launches collect.cu on shares of `[offsets, bundle * split.inputs, out_channels]`."""

    def __init__(self, card: Card, precision: str, offsets: int, split: Split, bundle: int) -> None:
        (self._kernel,) = runtime.kernels([helper_spec(card, precision, "collect")])
        outputs, inputs = split.groups * split.outputs, bundle * split.inputs
        self.share_bytes = offsets * inputs * outputs * max(ITEM_BYTES[precision], 4)
        self._strides = (
            plans.TYPES["float64" if precision == "float64" else "float32"],
            inputs * outputs,
            outputs,
            1,
        )
        self._blocks = offsets * split.inputs * blocks_for(outputs, 32)
        self._collection = self._kernel.arguments.given(
            offsets=offsets,
            group_inputs=split.inputs,
            group_outputs=split.outputs,
            bundle_groups=bundle,
            out_channels=outputs,
        )

    def share_at(self, address: int) -> WeightsView:
        return WeightsView(address, *self._strides)

    def enqueue(self, on: int, partial: int, shares: int, result: WeightsView) -> None:
        arguments = self._collection(
            partial=partial,
            shares=shares,
            result=result.address,
            result_type=result.type,
            order=result.order,
            offset_stride=result.offset_stride,
            in_stride=result.in_stride,
            out_stride=result.out_stride,
        )
        self._kernel.launch(self._blocks, 32 * min(blocks_for(shares, 8), 32), on, arguments)


def bundle_sizes(split: Split, bundle: int) -> list[int]:
    """The groups of each bundle."""
    return [min(bundle, split.groups - first) for first in range(0, split.groups, bundle)]


class BundleByBundle:
    """A dense weight gradient for each bundle of groups. Its gathers cost more than the unused products.

    Each sum has only its own two channels in it, so no NaN can cross between groups.
    """

    def __init__(self, card: Card, precision: str, offsets: int, split: Split, bundle: int) -> None:
        self._inputs, self._outputs = bundle * split.inputs, bundle * split.outputs
        self._dense = [
            plans.layer_plans(card, precision, offsets, size * split.inputs, size * split.outputs)
            for size in bundle_sizes(split, bundle)
        ]
        self._collector = _Collector(card, precision, offsets, split, bundle) if bundle > 1 else None

    def launch(self, whole: Pass) -> None:
        """Write all of the result."""
        stream, sums = whole.stream, whole.result
        if self._collector:
            address, _owner = stream.scratch(self._collector.share_bytes)
            sums = self._collector.share_at(address)
        for number, dense in enumerate(self._dense):
            part = whole._replace(
                features=from_channel(whole.features, number * self._inputs),
                gradient=from_channel(whole.gradient, number * self._outputs),
                result=from_element(sums, number * self._outputs * sums.out_stride),
            )
            dense.weight_gradient(*part)
        if self._collector:
            self._collector.enqueue(stream.handle, sums.address, 1, whole.result)


class AllUnits:
    """The narrowest groups, in one launch of listed_gradient.cu."""

    def __init__(self, card: Card, precision: str, offsets: int, split: Split, tile: ListedGradient) -> None:
        (self._kernel,) = runtime.kernels([tile_spec(card, precision, tile)])
        self._collector = _Collector(card, precision, offsets, split, 1)
        self._paddings = [PaddingPlan(card, precision, split.groups * width) for width in split[1:]]
        sections, self._threads = tile.units.sections(split), 32 * tile.warps
        self._blocks = sections * blocks_for(offsets, tile.warps * tile.span)
        resident = min(card.multiprocessors * tile.resident, self._kernel.resident_blocks(self._threads))
        self._wave, self._share_rows = max(resident // self._blocks, 1), _LONGEST_SUM * 32 // tile.units.lanes
        self._tile_rows = 32 * tile.entries
        self._summing = self._kernel.arguments.given(
            offsets=offsets, out_channels=split.groups * split.outputs, sections=sections
        )

    def launch(self, whole: Pass) -> None:
        """Write all of the result."""
        stream, table, (of_inputs, of_outputs) = whole.stream, whole.table, self._paddings
        features, in_pitch, _features = of_inputs.usable(
            stream, whole.features, table.inputs, whole.input_count
        )
        gradient, out_pitch, _gradient = of_outputs.usable(
            stream, whole.gradient, table.outputs, table.row_count
        )
        waves = blocks_for(table.outputs, self._wave * self._share_rows)
        shares = max(min(waves * self._wave, blocks_for(table.outputs, self._tile_rows)), 1)
        partial, _partial = stream.scratch(shares * self._collector.share_bytes)
        arguments = self._summing(
            features=features,
            feature_pitch=in_pitch,
            gradient=gradient,
            gradient_pitch=out_pitch,
            table=table.address,
            table_stride=table.stride,
            inputs=table.inputs,
            outputs=table.outputs,
            row_count=table.row_count,
            partial=partial,
            shares=shares,
        )
        self._kernel.launch(shares * self._blocks, self._threads, stream.handle, arguments)
        self._collector.enqueue(stream.handle, partial, shares, whole.result)
