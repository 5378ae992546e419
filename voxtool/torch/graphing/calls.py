"""The gradients of the operators that stay torch's own, on buffers that have unused rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from voxtool.networks.model import Call, Value
from voxtool.networks.training import count_of
from voxtool.torch.freezing import rules
from voxtool.torch.freezing.lowering import Operator
from voxtool.torch.freezing.translating import operator_of
from voxtool.torch.graphing.normalizing import normalized

_WITHOUT_GRADIENTS = {"detach", *rules.FILLS_LIKE, *rules.RANDOM}
_KEEP_ZEROS = {
    *("_to_copy", "add", "cat", "permute", "relu", "reshape", "select", "slice", "squeeze", "t", "transpose"),
    "unsqueeze",
}
"""Common operators whose gradient of zeros is zeros, whatever their sources hold."""


class Autograd:
    """A `Library` that asks torch's autograd."""

    def passes_gradients(self, call: Call) -> bool:
        return rules.name_of(operator_of(call).target) not in _WITHOUT_GRADIENTS

    def reverse(
        self, call: Call, given: dict[Value, Value], wanted: dict[Value, Value], gate: Value | None
    ) -> Call:
        level = call.results[0].level
        sums_rows = level is not None and any(each.level is None for each in wanted)
        count = [count_of(level)] if level is not None and sums_rows else []
        function = _Reversed(call, [*given], [*wanted], sums_rows)
        result = Call(tuple(wanted.values()), (*call.sources, *given.values(), *count), function)
        if gate is None or rules.name_of(operator_of(call).target) in _KEEP_ZEROS:
            return result
        return Call(result.results, (*result.sources, gate), partial(_gated, function))


def _gated(function: Any, rows: Mapping[int, int], arrays: Sequence[Tensor], out: Sequence[Any]) -> Any:
    *arrays, gate = arrays
    return [each.where(gate, 0) for each in function(rows, arrays, out)]


class _Reversed:
    """The function of a call that takes another's sources, its results' gradients and maybe its rows' count.

    It keeps nothing from the forward pass, and repeats as much of that as the gradients need.
    """

    def __init__(self, call: Call, given: list[Value], wanted: list[Value], sums_rows: bool) -> None:
        self._call, self._given, self._wanted, self._sums_rows = call, given, wanted, sums_rows
        self._operator = operator_of(call)
        self._traced: Any = None
        if rules.name_of(self._operator.target) == "normalize_batch":
            self._operator = Operator(normalized, self._operator.arguments)

    def __call__(self, rows: Mapping[int, int], arrays: Sequence[Tensor], out: Sequence[Any]) -> list[Tensor]:
        # The tracer would take an array that is there twice for one input.
        arrays = [each.detach() for each in (self._masked(arrays) if self._sums_rows else arrays)]
        if self._traced is None:
            self._traced = traced = make_fx(lambda *inputs: self._gradients(rows, inputs))(*arrays)
            traced.graph.eliminate_dead_code()
            traced.recompile()
        return self._traced(*arrays)

    def _masked(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        """A weight's gradient sums all of a buffer's rows, so the unused ones must add exact zeros.

        Their gradient becomes zero. Their values become those of the first row, since zeros might give 0 / 0.
        """
        *arrays, count = arrays
        used, sources = torch.arange(len(arrays[-1]), device=count.device) < count, self._call.sources
        masked = []
        for number, (value, array) in enumerate(zip((*sources, *self._given), arrays, strict=True)):
            if value.level is not None:
                mask = used.view(-1, *[1] * len(value.shape))
                array = array.where(mask, array[:1] if number < len(sources) else 0)
            masked.append(array)
        return masked

    def _gradients(self, rows: Mapping[int, int], arrays: Sequence[Tensor]) -> list[Tensor]:
        call, count = self._call, len(self._call.sources)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            sources = {
                value: array.detach().requires_grad_(value in self._wanted)
                for value, array in zip(call.sources, arrays[:count], strict=True)
            }
            results = dict(zip(call.results, self._operator(rows, [*sources.values()], [None]), strict=True))
            pairs = [
                (results[value], array) for value, array in zip(self._given, arrays[count:], strict=True)
            ]
            pairs, leaves = (
                [pair for pair in pairs if pair[0].requires_grad],
                [sources[each] for each in self._wanted],
            )
            if not pairs:
                return [torch.zeros_like(each) for each in leaves]
            outputs, gradients = zip(*pairs, strict=True)
            return [*torch.autograd.grad(outputs, leaves, gradients, materialize_grads=True)]
