"""Noticing, on every call, that a model is no longer what was traced."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from operator import attrgetter, getitem, is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voxtool.torch.graphing.named import NamedValues

_WITHOUT_EFFECT = vars(nn.Module()).keys() - {
    *("_modules", "_parameters", "_buffers"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
}
"""Containers of torch's that change nothing in a pass."""
_requires_grad = attrgetter("requires_grad")


class Attributes:
    """The modules' attributes, the values that their code names, the plain data in both, and some tensors.

    The checks run in C, since a large model has thousands of attributes.
    """

    def __init__(
        self, model: Any, modules: Sequence[nn.Module], tensors: Sequence[Tensor], device: torch.device
    ) -> None:
        self.model, self.modules, self.tensors, self._named = model, modules, tensors, NamedValues(model)
        own = (value for each in modules for name, value in vars(each).items() if name not in _WITHOUT_EFFECT)
        data = _plain_data([*own, *self._named.values])
        self._arrays = [each for each in data if isinstance(each, np.ndarray)]
        self._bytes = list(map(np.ndarray.tobytes, self._arrays))
        owned = [each for each in data if isinstance(each, dict | list | set)]
        self._empty = [each for each in owned if not each]
        self._containers = [*map(vars, modules), *filter(None, owned)]
        self._copies = list(map(_copy, self._containers))
        # A tensor may take the place of an equal one, so tensors are compared by identity.
        places: list[tuple[Any, Any, Any]] = [
            (container, key, item)
            for container in self._containers
            for key, item in (container.items() if isinstance(container, dict) else enumerate(container))
            if isinstance(item, Tensor) and not isinstance(container, set)
        ]
        self._holders, self._keys, self._held = ([place[part] for place in places] for part in range(3))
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
        return (
            all(map(is_, map(getitem, self._holders, self._keys), self._held))
            and self._named.are_same()
            and list(map(_requires_grad, self.tensors)) == self._learning
            and list(map(np.ndarray.tobytes, self._arrays)) == self._bytes
            and all(each.item() == value for each, value in self._numbers)
        )


def _copy(container: Any) -> Any:
    return next(kind(container) for kind in (dict, list, set) if isinstance(container, kind))


def _plain_data(values: Iterable[Any]) -> list[Any]:
    """The containers and arrays among and within some values. A settings object counts as its dict."""
    found: dict[int, Any] = {}
    waiting = list(values)
    while waiting:
        each = waiting.pop()
        if id(each) in found or isinstance(each, nn.Module | type):
            continue
        if isinstance(each, dict | list | set | tuple):
            found[id(each)] = each
            waiting += each.values() if isinstance(each, dict) else each
        elif isinstance(each, np.ndarray):
            found[id(each)] = each
        elif _holds_settings(each):
            waiting.append(getattr(each, "__dict__", None))
    return list(found.values())


def _holds_settings(value: Any) -> bool:
    """voxtool's own dataclasses cache what they have worked out, which changes no result."""
    is_own = type(value).__module__.startswith("voxtool.")
    return isinstance(value, Namespace | SimpleNamespace) or (is_dataclass(value) and not is_own)
