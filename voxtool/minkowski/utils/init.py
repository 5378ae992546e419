"""Drawing weights."""

from typing import Any

from torch import Tensor, nn

from voxtool.core.errors import DataError


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """torch's function, for `[K, Cin, Cout]`. As in MinkowskiEngine, a matrix counts as `[Cout, Cin]`."""
    if tensor.dim() not in (2, 3):
        raise DataError(f"The kernel has the shape {list(tensor.shape)}.", "Give [K, Cin, Cout] or a matrix.")
    like_torchs = tensor if tensor.dim() == 2 else tensor.permute(2, 1, 0)
    fan = nn.init._calculate_correct_fan(like_torchs, mode)
    return nn.init.normal_(tensor, 0, nn.init.calculate_gain(nonlinearity, a) / fan**0.5)
