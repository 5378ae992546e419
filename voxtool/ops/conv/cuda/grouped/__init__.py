"""The launches of a layer with groups, on raw addresses. As in plans.py, none allocates or waits."""

from functools import cached_property
from typing import Any

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.grouped import forward, gradient, rules
from voxtool.ops.conv.cuda.grouped.rules import Split as Split, helper_spec, tile_spec
from voxtool.ops.conv.tiles import Card


def layer_specs(card: Card, precision: str, offsets: int, split: Split, gradients: bool) -> list[KernelSpec]:
    """Every kernel that a layer may need, whatever its rows."""
    specs = [plans.helper_spec(card, precision, "pad")]
    if tile := rules.forward_tile(card, precision, split):
        specs += tile_spec(card, precision, tile), helper_spec(card, precision, "pack", "pack_groups")
    else:
        specs += plans.layer_specs(card, precision, offsets, split.inputs, split.outputs, False)
    if not gradients:
        return specs
    specs += (
        *layer_specs(card, precision, offsets, split.opposite(), False),
        helper_spec(card, precision, "collect"),
    )
    if summing := rules.gradient_tile(precision, split):
        return [*specs, tile_spec(card, precision, summing)]
    for size in set(gradient.bundle_sizes(split, rules.gradient_bundle(precision, split))):
        specs += plans.layer_specs(card, precision, offsets, size * split.inputs, size * split.outputs, True)
    return specs


class GroupedPlans:
    """What `LayerPlans` is to a dense layer. `layers.layer_plans` explains the arguments."""

    def __init__(self, card: Card, precision: str, offsets: int, split: Split, transposed: bool) -> None:
        self._layer = layer = card, precision, offsets, split
        runtime.kernels(layer_specs(*layer, False))
        tile = rules.forward_tile(card, precision, split)
        self._forward = (
            forward.AllGroups(*layer, transposed, tile) if tile else forward.GroupByGroup(*layer, transposed)
        )
        self.sorting = self._forward.sorting

    def convolve(self, *arguments: Any, **options: Any) -> None:
        """See `LayerPlans.convolve`."""
        self._forward.launch(forward.Pass(*arguments, **options))

    def weight_gradient(self, *arguments: Any, **options: Any) -> None:
        """See `LayerPlans.weight_gradient`."""
        self._gradient.launch(gradient.Pass(*arguments, **options))

    @cached_property
    def _gradient(self) -> gradient.AllUnits | gradient.BundleByBundle:
        """This is compiled on first use, together with the input gradient."""
        _, precision, _, split = self._layer
        runtime.kernels(layer_specs(*self._layer, True))
        if tile := rules.gradient_tile(precision, split):
            return gradient.AllUnits(*self._layer, tile)
        return gradient.BundleByBundle(*self._layer, rules.gradient_bundle(precision, split))
