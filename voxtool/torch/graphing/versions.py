"""Noticing that a weight has changed in place between a forward pass and its backward pass.

A backward pass reads the weights as they are then, and may repeat the forward pass with them.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_version = attrgetter("_version")


class Version(NamedTuple):
    """Autograd's counts of the changes to the parameters and to the buffers, and the buffers' bytes."""

    of_parameters: list[int]
    of_buffers: list[int]
    contents: Any


class Versions:
    """A buffer's bytes are compared too, since `DistributedDataParallel` rewrites them in every call."""

    def __init__(self, weights: Iterable[Tensor], device: torch.device) -> None:
        self._parameters, self._buffers = list[Tensor](), list[Tensor]()
        for each in weights:
            if each.device == device and each.numel() and not each.is_inference():
                is_buffer = not isinstance(each, nn.Parameter) and each.is_contiguous()
                (self._buffers if is_buffer else self._parameters).append(each)
        self._bytes = [
            each.detach().as_strided([each.numel()], [1]).view(torch.uint8) for each in self._buffers
        ]
        self._latest = Version([], [], None)

    def now(self) -> Version:
        """It copies the buffers only if they have changed."""
        of_buffers = list(map(_version, self._buffers))
        contents = self._latest.contents if of_buffers == self._latest.of_buffers else torch.cat(self._bytes)
        self._latest = Version(list(map(_version, self._parameters)), of_buffers, contents)
        return self._latest

    def check(self, earlier: Version) -> None:
        """Raise as autograd would, unless the weights are as they were."""
        now = self.now()
        same_buffers = now.contents is earlier.contents or torch.equal(now.contents, earlier.contents)
        if now.of_parameters != earlier.of_parameters or not same_buffers:
            raise RuntimeError(
                "A parameter or buffer of the graphed model has been modified by an inplace operation since "
                "this forward pass, so its gradients cannot be computed."
            )
