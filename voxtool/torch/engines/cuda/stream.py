"""A stream of torch's, with torch's allocator, and torch's types as the kernels name them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.backends.cuda.streams import Stream
from voxtool.core.geometry import Shape
from voxtool.ops.conv.cuda import plans

FOLDER = "torch/engines/cuda"
PRECISIONS = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}
TYPES = {dtype: plans.TYPES[name] for dtype, name in PRECISIONS.items()}
_INTEGERS = {
    np.dtype(np.int32): torch.int32,
    np.dtype(np.uint32): torch.int32,
    np.dtype(np.int64): torch.int64,
}


def precision_of(dtype: torch.dtype) -> str:
    """The key of `plans.TYPES` to multiply in. TF32 follows torch's switch for matrix products."""
    if dtype is not torch.float32:
        return PRECISIONS[dtype]
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading the old switch fails once the new one has been set.
    tf32 = matmul.fp32_precision == "tf32" if _HAS_NEW_SWITCH else matmul.allow_tf32
    return "tf32" if tf32 else "float32"


_HAS_NEW_SWITCH = hasattr(torch.backends.cuda.matmul, "fp32_precision")


class TorchStream(Stream):
    """It must be torch's current stream on `device` whenever it is used."""

    def __init__(self, device: torch.device, handle: int) -> None:
        super().__init__(device.index or 0, handle)
        self.device, self.card = device, plans.card_of(self.gpu)
        self._torch_stream: Any = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._brief_bytes = 0

    def scratch(self, nbytes: int) -> tuple[int, Any]:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return memory.data_ptr(), memory

    def reserve(self, shape: Shape, dtype: np.dtype) -> tuple[int, Any]:
        array = torch.empty(shape, dtype=_INTEGERS[dtype], device=self.device)
        return array.data_ptr(), array

    def array(self, shape: Shape, dtype: np.dtype, owner: Any) -> Tensor:
        return owner

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def to_host(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def brief(self, nbytes: int) -> int:
        """Memory for launches that follow at once: the next call gives it out again. It only ever grows."""
        if nbytes > self._brief_bytes:
            self._brief, self._brief_bytes = self.scratch(nbytes), nbytes
        return self._brief[0]

    def adopt(self, previous: Any, *tensors: Tensor) -> None:
        """Wait for the stream `previous`, and keep its tensors from reuse while this one reads them."""
        if previous is not None and previous.handle != self.handle:
            self._torch_stream.wait_stream(previous._torch_stream)
            for tensor in tensors:
                tensor.record_stream(self._torch_stream)
