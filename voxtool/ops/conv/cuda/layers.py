"""The plans of a layer with any groups. Every caller gets its plans here."""

from functools import lru_cache

from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.ops.conv.cuda import grouped, plans
from voxtool.ops.conv.tiles import Card

Plans = plans.LayerPlans | grouped.GroupedPlans
"""Both have `convolve`, `weight_gradient` and `sorting`."""


@lru_cache(maxsize=1024)
def layer_plans(
    card: Card,
    precision: str,
    offsets: int,
    in_channels: int,
    out_channels: int,
    groups: int = 1,
    transposed: bool = False,
) -> Plans:
    """The plans from rows of `in_channels` to rows of `out_channels`, with weights `[K, Cin / groups, Cout]`.

    An input gradient is a forward pass on the opposite table, with the channel counts swapped. Its plans are
    `transposed`: they take the layer's `WeightsView.transposed()`, in which the groups follow the other axis.
    """
    if groups == 1:
        return plans.layer_plans(card, precision, offsets, in_channels, out_channels)
    split = grouped.Split(groups, in_channels // groups, out_channels // groups)
    return grouped.GroupedPlans(card, precision, offsets, split, transposed)


def layer_specs(
    card: Card,
    precision: str,
    offsets: int,
    in_channels: int,
    out_channels: int,
    groups: int = 1,
    gradients: bool = False,
) -> list[KernelSpec]:
    """What to compile ahead for a layer, whatever its rows."""
    if groups == 1:
        return plans.layer_specs(card, precision, offsets, in_channels, out_channels, gradients)
    split = grouped.Split(groups, in_channels // groups, out_channels // groups)
    return grouped.layer_specs(card, precision, offsets, split, gradients)
