"""Which kernel and tile a grouped layer gets. These are rules, never timings, so results repeat."""

from typing import NamedTuple

from voxtool.ops.conv.cuda.plans import WeightsView


class Split(NamedTuple):
    """A layer's groups, and the channels of each."""

    groups: int
    inputs: int
    outputs: int

    def stride_in(self, weights: WeightsView, transposed: bool = False) -> int:
        """The elements from one group's weights to the next one's."""
        return self.inputs * weights.in_stride if transposed else self.outputs * weights.out_stride
