"""The operator that stands for a BatchNorm in a trace, whatever torch would run on the device.

It changes no running statistics. In training it gives the batch's, which are blended in once the frame is
known to have fitted.
"""

import torch
from torch import Tensor


def normalized(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result and, unless a `mean` and a `variance` are given, the batch's, of the type `dtype`."""
    batch = [torch.zeros(x.shape[1], dtype=dtype, device=x.device) for _ in range(2)]
    if training := mean is None:
        mean, variance = batch
    result = torch.batch_norm(
        x, weight, bias, mean, variance, training, 1.0, eps, torch.backends.cudnn.enabled
    )
    return result, batch[0], batch[1]


normalize_batch = torch.library.custom_op("voxtool::normalize_batch", normalized, mutates_args=())


@normalize_batch.register_fake
def _(x: Tensor, *others: torch.dtype) -> tuple[Tensor, ...]:
    return torch.empty_like(x), *(x.new_empty(x.shape[1], dtype=others[-1]) for _ in range(2))
