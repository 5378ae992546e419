"""A stream of torch's, with torch's allocator, and torch's types as the kernels name them."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.backends.cuda.streams import Stream
from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.ops.conv.cuda import plans
from voxtool.torch.engines.precision import PRECISIONS

TYPES = {dtype: plans.TYPES[name] for dtype, name in PRECISIONS.items()}
_MOST_BYTES = 1 << 40
"""No tensor lies further into its storage, so a larger address has memory behind it."""
_TORCH_TYPES = {
    np.dtype(np.int32): torch.int32,
    np.dtype(np.uint32): torch.int32,
    np.dtype(np.int64): torch.int64,
    np.dtype(np.float32): torch.float32,
}


class TorchStream(Stream):
    """It must be torch's current stream on `device` whenever it is used."""

    shares_gpu = True

    def __init__(self, device: torch.device, handle: int) -> None:
        super().__init__(device.index or 0, handle)
        self.device, self.card = device, plans.card_of(self.gpu)
        self._torch_stream: Any = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._device_number = self.gpu if device.type == "cuda" else -1
        self._reused: dict[str, tuple[int, tuple[int, Any]]] = {}

    def scratch(self, nbytes: int) -> tuple[int, Any]:
        memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return memory.data_ptr(), memory

    def reserve(self, shape: Shape, dtype: np.dtype) -> tuple[int, Any]:
        array = torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=self.device)
        return array.data_ptr(), array

    def empty(self, shape: Shape, dtype: np.dtype) -> tuple[int, Tensor]:
        return self.reserve(shape, dtype)

    def floats(self, shape: Shape, dtype: str) -> tuple[int, Tensor]:
        array = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        return array.data_ptr(), array

    def array(self, shape: Shape, dtype: np.dtype, owner: Any) -> Tensor:
        return owner

    def typed(self, owner: Tensor, shape: Shape, dtype: str) -> Tensor:
        kind = getattr(torch, dtype)
        return owner[: prod(shape) * kind.itemsize].view(kind).view(shape)

    def address(self, array: Tensor) -> int:
        """Every tensor from outside passes through here, so that no kernel gets an address with no memory."""
        address = array.data_ptr()
        if array.get_device() != self._device_number:
            raise DataError(
                f"A tensor is on {array.device}, but the layer runs on {self.device}.",
                "Move the whole model and its input to one device.",
            )
        if (
            address < _MOST_BYTES
            and address == array.storage_offset() * array.element_size()
            and array.numel()
        ):
            raise DataError(
                f"A tensor of the shape {list(array.shape)} has no memory: it is sharded, or was freed.",
                "Under FSDP, run a layer only in the forward pass of the module that gathers its weights.",
            )
        return address

    def to_host(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a CUDA graph on this stream. The default stream cannot be."""
        return self.handle != 0 and torch.cuda.is_current_stream_capturing()

    def reused_scratch(self, purpose: str, nbytes: int) -> tuple[int, Any]:
        """As `scratch`, for launches that follow at once: the next call with this purpose may get it again.

        A graph keeps its addresses and may be replayed on any stream, so it gets memory from its own pool.
        """
        if self.handle and self.is_capturing():
            return self.scratch(nbytes)
        size, memory = self._reused.get(purpose, (-1, (0, None)))
        if nbytes > size:
            memory = self.scratch(nbytes)
            self._reused[purpose] = nbytes, memory
        return memory

    def packing_scratch(self, nbytes: int) -> tuple[int, Any]:
        return self.reused_scratch("weights", nbytes)

    def adopt(self, previous: Any, *tensors: Tensor) -> None:
        """Wait for the stream `previous`, and keep its tensors from reuse while this one reads them."""
        # A capture may have no ties to other streams. torch waits for them all before it begins one.
        if previous is not None and previous.handle != self.handle and not self.is_capturing():
            self._torch_stream.wait_stream(previous._torch_stream)
            for tensor in tensors:
                tensor.record_stream(self._torch_stream)
