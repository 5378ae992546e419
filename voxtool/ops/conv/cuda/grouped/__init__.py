"""The launches of a layer with groups, on raw addresses. As in plans.py, none allocates or waits."""

from functools import cached_property

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.backends.cuda.streams import Stream
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.grouped import forward, gradient as weight_gradients, rules
from voxtool.ops.conv.cuda.grouped.rules import Split as Split, helper_spec, tile_spec
from voxtool.ops.conv.cuda.plans import NO_VECTOR, RowsView, TableView, WeightsView
from voxtool.ops.conv.tiles import Card


def layer_specs(card: Card, precision: str, split: Split, gradients: bool) -> list[KernelSpec]:
    """Every kernel that a layer may need, whatever its rows."""
    specs = [plans.helper_spec(card, precision, "pad")]
    if tile := rules.forward_tile(card, precision, split):
        specs += tile_spec(card, precision, tile), helper_spec(card, precision, "pack", "pack_groups")
    else:
        specs += plans.layer_specs(card, precision, split.inputs, split.outputs, False)
    if not gradients:
        return specs
    specs += *layer_specs(card, precision, split.opposite(), False), helper_spec(card, precision, "collect")
    if summing := rules.gradient_tile(precision, split):
        return [*specs, tile_spec(card, precision, summing)]
    for size in set(weight_gradients.bundle_sizes(split, rules.gradient_bundle(precision, split))):
        specs += plans.layer_specs(card, precision, size * split.inputs, size * split.outputs, True)
    return specs


class GroupedPlans:
    """What `LayerPlans` is to a dense layer. `layers.layer_plans` explains the arguments."""

    def __init__(self, card: Card, precision: str, offsets: int, split: Split, transposed: bool) -> None:
        self._layer = layer = card, precision, offsets, split
        runtime.kernels(layer_specs(card, precision, split, False))
        tile = rules.forward_tile(card, precision, split)
        self._forward = (
            forward.AllGroups(*layer, transposed, tile) if tile else forward.GroupByGroup(*layer, transposed)
        )
        self.sort_from = self._forward.sort_from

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
        terms = bias, scale, residual, relu
        self._forward.launch(
            forward.Pass(stream, table, features, weights, output, *terms, usual_outputs, input_count)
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
        self._gradient.launch(
            weight_gradients.Pass(stream, table, counter, features, gradient, result, input_count)
        )

    @cached_property
    def _gradient(self) -> weight_gradients.AllUnits | weight_gradients.BundleByBundle:
        """This is compiled on first use, together with the input gradient."""
        card, precision, _, split = self._layer
        runtime.kernels(layer_specs(card, precision, split, True))
        if tile := rules.gradient_tile(precision, split):
            return weight_gradients.AllUnits(*self._layer, tile)
        return weight_gradients.BundleByBundle(*self._layer, rules.gradient_bundle(precision, split))
