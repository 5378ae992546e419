"""The launches of a layer with groups, on raw addresses. None allocates or waits, as in plans.py."""

from voxtool.backends.cuda.compiler import KernelSpec
from voxtool.ops.conv.cuda import plans
from voxtool.ops.conv.cuda.grouped.rules import Split as Split
from voxtool.ops.conv.cuda.grouped.slices import Slices
from voxtool.ops.conv.tiles import Card


def layer_specs(card: Card, precision: str, split: Split, gradients: bool) -> list[KernelSpec]:
    """Every kernel that a layer may need, whatever its rows."""
    return plans.layer_specs(card, precision, split.inputs, split.outputs, gradients)


GroupedPlans = Slices
