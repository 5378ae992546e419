"""Noticing, on every call, that a model is no longer what was traced."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_

import torch
from torch import Tensor, nn

_TENSORS = ("_parameters", "_buffers")
_WITHOUT_EFFECT = vars(nn.Module()).keys() - {
    *("_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
}
"""Containers of torch's that change nothing in a pass, or that are watched in another way."""
_requires_grad = attrgetter("requires_grad")


class Attributes:
    """The modules' attributes, the items of their lists and dicts, and where some tensors lie.

    The checks run in C, since a large model has thousands of attributes.
    """

    def __init__(self, modules: Sequence[nn.Module], tensors: Sequence[Tensor], device: torch.device) -> None:
        self.modules, self.tensors = modules, tensors
        owned = [
            value
            for each in modules
            for name, value in vars(each).items()
            if isinstance(value, dict | list) and name not in _WITHOUT_EFFECT
        ]
        self._empty = [each for each in owned if not each]
        self._containers = [*map(vars, modules), *filter(None, owned)]
        self._copies = [dict(each) if isinstance(each, dict) else list(each) for each in self._containers]
        self._holders = [held for each in modules for name in _TENSORS if (held := vars(each)[name])]
        self._held = [each for holder in self._holders for each in holder.values()]
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._learning = list(map(_requires_grad, tensors))
        # A graph on a GPU keeps the values of any numbers that lie on the host.
        self._numbers = [
            (each, each.item()) for each in tensors if device.type != "cpu" and each.is_cpu and not each.dim()
        ]

    def have_same_memory(self) -> bool:
        """Whether it is safe to launch kernels on the tensors' old addresses."""
        return list(map(Tensor.data_ptr, self.tensors)) == self._addresses

    def are_same(self) -> bool:
        """Whether everything but the memory is as it was."""
        try:
            if any(self._empty) or self._containers != self._copies:
                return False
        except (RuntimeError, ValueError):  # An array has been replaced, and cannot be compared.
            return False
        if any(each.item() != value for each, value in self._numbers):
            return False
        held = chain.from_iterable([holder.values() for holder in self._holders])
        return all(map(is_, held, self._held)) and list(map(_requires_grad, self.tensors)) == self._learning
