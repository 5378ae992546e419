"""A rulebook as the torch tensors that spconv's kernels read."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from voxtool.backends.arrays import on_gpu
from voxtool.core.results import Array, Rulebook

Tensor: TypeAlias = Any


class Pairs(NamedTuple):
    """Contiguous int32 tensors on the layer's device."""

    out_indices: Tensor
    counter: Tensor
    forward: Tensor
    """The `spconv` layout's `pair`, or the `table` layout's `pair_fwd`."""
    mask: Tensor = None
    backward: Tensor = None
    backward_mask: Tensor = None


def as_tensor(array: Array, device: Any) -> Tensor:
    """A C-contiguous array of 32-bit integers as a tensor, which shares its memory and keeps it alive."""
    if array.dtype != np.int32:
        array = array.view(np.int32)
    if on_gpu(array):  # It was made on torch's current stream, so there is nothing to wait for.
        return torch.from_dlpack(array.__dlpack__(stream=-1))
    return torch.from_numpy(np.require(array, requirements=("C", "W"))).to(device)


def as_pairs(book: Rulebook, indices: Tensor, backward: bool) -> Pairs | None:
    """The tensors of a rulebook of `indices` in the `spconv` or `table` layout; None if it has no outputs."""
    if not book.num_outputs:
        return None
    device, subm = indices.device, book.mode == "submanifold"
    # Only a tensor made outside inference mode counts its changes in place, which `Live` watches for.
    with torch.inference_mode(False):
        outputs = indices if subm else as_tensor(book.out_indices, device)
    counter = as_tensor(book.counter, device)
    if book.layout == "spconv":
        return Pairs(outputs, counter, as_tensor(book.pair, device))
    table, mask = as_tensor(book.pair_fwd, device), as_tensor(book.mask, device)
    if not backward:
        return Pairs(outputs, counter, table, mask)
    if subm:  # Ours is a reversed view, which torch cannot share; spconv mirrors the mask itself.
        return Pairs(outputs, counter, table, mask, table.flip(0))
    back_mask = as_tensor(book.inverse().mask, device)
    return Pairs(outputs, counter, table, mask, as_tensor(book.pair_bwd, device), back_mask)
