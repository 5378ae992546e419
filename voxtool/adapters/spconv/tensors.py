"""A rulebook as the torch tensors that spconv's kernels read."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from voxtool.backends.arrays import on_gpu
from voxtool.core.results import Array
from voxtool.ops.rulebook import Rulebook

Tensor: TypeAlias = Any


class Pairs(NamedTuple):
    """Contiguous int32 tensors on the layer's device."""

    out_indices: Tensor
    counter: Tensor
    forward: Tensor
    """The `spconv` layout's `pair`, or the `table` layout's `pair_fwd`."""
    backward: Tensor = None


def as_tensor(array: Array, device: Any) -> Tensor:
    """A C-contiguous array as a tensor, which shares its memory and keeps it alive."""
    if on_gpu(array):  # It was made on torch's current stream, so there is nothing to wait for.
        return torch.from_dlpack(array.__dlpack__(stream=-1))
    return torch.from_numpy(np.require(array, requirements=("C", "W"))).to(device)


def as_pairs(book: Rulebook, indices: Tensor, backward: bool) -> Pairs | None:
    """The tensors of a rulebook of `indices` in the `spconv` or `table` layout; None if it has no outputs."""
    if not book.num_outputs:
        return None
    device, subm = indices.device, book.mode == "submanifold"
    outputs = indices if subm else _watchable(book.out_indices, device)
    forward = as_tensor(book.pair_fwd if book.pair is None else book.pair, device)
    reverse = None
    if backward:  # A submanifold pair_bwd is a reversed view, which torch cannot share.
        reverse = forward.flip(0) if subm else as_tensor(book.pair_bwd, device)
    return Pairs(outputs, as_tensor(book.counter, device), forward, reverse)


def _watchable(array: Array, device: Any) -> Tensor:
    """A tensor that counts its changes in place, which one made in inference mode does not."""
    if not torch.is_inference_mode_enabled():
        return as_tensor(array, device)
    with torch.inference_mode(False):
        return as_tensor(array, device)
