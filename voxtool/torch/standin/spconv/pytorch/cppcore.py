"""`spconv.pytorch.cppcore`: torch's tensors as the arguments of `spconv.utils`' voxelizers."""

from collections.abc import Iterator, Sequence

import torch
from cumm import tensorview

from voxtool.core.errors import OptionError


def torch_tensor_to_tv(
    ten: torch.Tensor,
    dtype: int | None = None,
    shape: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> tensorview.Tensor:
    """A tensor that shares the memory of a CPU tensor, or holds a copy of a CUDA one."""
    if dtype is not None:
        raise OptionError("torch_tensor_to_tv takes no dtype under voxtool.", "Pass ten.view(dtype).")
    if stride is not None:
        ten = ten.as_strided(ten.shape if shape is None else shape, stride)
    elif shape is not None:
        ten = ten.view(shape)
    return tensorview.from_numpy(ten.detach().cpu().numpy())


def torch_tensors_to_tv(*tens: torch.Tensor) -> Iterator[tensorview.Tensor]:
    """`torch_tensor_to_tv` of each."""
    return map(torch_tensor_to_tv, tens)


def get_current_stream() -> int:
    """The handle of torch's current stream."""
    return torch.cuda.current_stream().cuda_stream


def get_arch() -> tuple[int, int]:
    """The current GPU's compute capability."""
    return torch.cuda.get_device_capability()
