"""Wide groups, as dense layers on slices of the channels."""

from voxtool.backends.cuda.streams import Stream
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.grouped.rules import Split
from voxtool.ops.conv.cuda.plans import NO_VECTOR, TYPES, RowsView, TableView, WeightsView
from voxtool.ops.conv.tiles import ITEM_BYTES, Card

_BYTES_OF_TYPE = {TYPES[name]: size for name, size in ITEM_BYTES.items()}


def _from_channel(rows: RowsView, channel: int) -> RowsView:
    return rows._replace(address=rows.address + channel * rows.channel_stride * _BYTES_OF_TYPE[rows.type])


def _from_element(weights: WeightsView, element: int) -> WeightsView:
    return weights._replace(address=weights.address + element * _BYTES_OF_TYPE[weights.type])


def _rest(vector: tuple[int, int], channel: int) -> tuple[int, int]:
    address, kind = vector
    return (address + channel * _BYTES_OF_TYPE[kind], kind) if address else NO_VECTOR


class Slices:
    """The calls of `LayerPlans`, made once for each group."""

    def __init__(
        self, card: Card, precision: str, offsets: int, split: Split, transposed: bool = False
    ) -> None:
        self._dense = plans.layer_plans(card, precision, offsets, split.inputs, split.outputs)
        self._split, self._transposed, self._item_bytes = split, transposed, ITEM_BYTES[precision]
        self.sort_from = self._dense.sort_from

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
        """See `LayerPlans.convolve`."""
        split = self._split
        for group in range(split.groups):
            first = group * split.outputs
            self._dense.convolve(
                stream,
                table,
                _from_channel(features, group * split.inputs),
                _from_element(weights, group * split.stride_in(weights, self._transposed)),
                (output[0] + first * self._item_bytes, output[1]),
                _rest(bias, first),
                _rest(scale, first),
                (residual[0] and residual[0] + first * self._item_bytes, residual[1]),
                relu,
                usual_outputs,
                input_count,
            )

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
        """See `LayerPlans.weight_gradient`."""
        split = self._split
        for group in range(split.groups):
            rows = (
                _from_channel(features, group * split.inputs),
                _from_channel(gradient, group * split.outputs),
            )
            own = _from_element(result, group * split.stride_in(result))
            self._dense.weight_gradient(stream, table, counter, *rows, own, input_count)
