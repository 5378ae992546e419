"""`spconv.pytorch.identity`."""

from typing import Any

from torch import nn


class Identity(nn.Module):
    """Returns its input."""

    def forward(self, input: Any) -> Any:
        return input

    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size
