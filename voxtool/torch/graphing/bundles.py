"""Many weights as one tensor, as far as autograd is concerned.

Tying each of a model's hundreds of weights to every pass would take the host longer than the GPU needs for
a small frame. So a pass is tied to a few bundles, whose own ties to the weights last from step to step.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from voxtool.core.untraced import untraced

_ALIGNMENT = 16
"""Optimizers are quickest on gradients that start at a multiple of so many bytes."""


class _Layout:
    """Where each weight's gradient lies in the bundle's."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        step = _ALIGNMENT // weights[0].itemsize
        *self._starts, self.size = accumulate(
            (-(-each.numel() // step) * step for each in weights), initial=0
        )
        self._shapes = [tuple(each.shape) for each in weights]
        self._strides = [torch.empty(shape, device="meta").stride() for shape in self._shapes]

    def parts(self, flat: Tensor) -> list[Tensor]:
        """Of a new contiguous array."""
        # Unless they are to be differentiated, autograd need not know that they are views.
        with nullcontext() if flat.requires_grad else torch._C._AutoDispatchBelowADInplaceOrView():
            return list(map(flat.as_strided, self._shapes, self._strides, self._starts))


class _Tie(Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, *weights: Tensor) -> Tensor:
        ctx.layout, ctx.count = layout, len(weights)
        ctx.set_materialize_grads(False)
        return weights[0].new_empty_strided((layout.size,), (0,))

    @staticmethod
    @untraced
    def backward(ctx: Any, flat: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *([None] * ctx.count if flat is None else ctx.layout.parts(flat))


class Bundle:
    """Weights of one type. A plan writes their `gradients`, which are parts of `gradient`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights, self._layout = weights, _Layout(weights)
        self.gradient = weights[0].new_zeros(self._layout.size)
        self.gradients = self._layout.parts(self.gradient)

    def tie(self) -> Tensor:
        """A tensor with no values. Autograd hands its gradient out to the weights, on the current stream."""
        return _Tie.apply(self._layout, *self._weights)
