"""A model's forward and backward passes as CUDA graphs: what `freezing` does, with gradients."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from voxtool.core.untraced import untraced
from voxtool.core.warnings import warn
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.engines import engine_for
from voxtool.torch.engines.cpu import CpuEngine
from voxtool.torch.freezing import (
    TF32_SWITCHES,
    check_example,
    check_headroom,
    check_input,
    check_levels,
    rules,
)
from voxtool.torch.graphing.pacing import Pacing
from voxtool.torch.graphing.tracing import Model, check_modules, own_result
from voxtool.torch.graphing.variant import Variant
from voxtool.torch.graphing.wrapper import Wrapper
from voxtool.torch.indices import check_indices
from voxtool.torch.interfaces import interface_of
from voxtool.torch.layer import SparseModule
from voxtool.torch.sparse.cells import check_row_counts
from voxtool.torch.sparse.functions import is_traced
from voxtool.torch.state import ModelState

_MOST_VARIANTS = 4
_WARN_AFTER = 50
"""The calls in a row that may run step by step on a GPU before the user is told."""
_is_training = attrgetter("training")


class Graphed(Wrapper, SparseModule):
    """What `graphed` returns. Call it in place of the model, which is its `module`."""

    ungraphed_calls = 0
    """The calls so far that ran step by step, as all do on the CPU."""
    capacities: list[int]
    """The most rows that the latest graphs take: in the input, then after each layer that makes cells."""
    _variants: dict[Any, Variant]
    """By key, with the one that was used last at the end."""
    _pacings: defaultdict[Any, Pacing]
    _watched: list[nn.Module]

    def __init__(self, model: Model, example: SparseConvTensor, headroom: float) -> None:
        super().__init__()
        self.module, self._headroom, self._calls, self._left_out = model, headroom, 0, 0
        self._autocasts = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        }
        vars(self).update(_fresh_state())
        self._find_modules()
        self.training = any(map(_is_training, self._watched))
        with torch.set_grad_enabled(torch.is_grad_enabled() or self.training):
            variant = self._traced(example)
            check_levels(variant.trace.lowering.row_counts(example))
            self._variants[self._key(example)] = variant
            self._make_room(variant, example)

    def _find_modules(self) -> None:
        before, self._watched = self._watched, ModelState(self.module).modules
        if before != self._watched:  # The keys have each module's mode.
            self._variants.clear()
        self._show(self._watched)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has weights of its own, and makes its graphs when it is called."""
        return super().__getstate__() | _fresh_state()

    @untraced
    def forward(self, x: SparseConvTensor) -> Any:
        """What the model gives. A sparse result that comes from the graph has no cached rulebooks."""
        if is_traced():
            return self._step_by_step(x)
        check_input(x)
        self._calls += 1
        if self._may_replay(x):
            variant = self._variants.get(key := self._key(x))
            if variant and variant is not next(reversed(self._variants.values())):
                self._variants[key] = self._variants.pop(key)
            flat = variant.run(x) if variant else None
            if flat is None:
                del variant  # Its buffers may have to make way.
                variant = self._adapted(key, x)
                flat = variant.run(x) if variant else None
            if variant and flat is not None:
                self._left_out = 0
                return variant.trace.rebuild(iter(flat))
            self._left_out += 1
            if self._left_out == _WARN_AFTER and not self._pacings[key].is_waiting(self._calls):
                warn(
                    f"The last {_WARN_AFTER} calls of a graphed model ran step by step.",
                    "Keep the model's attributes the same from call to call, and the grid of any dense().",
                )
        self.ungraphed_calls += 1
        return self._step_by_step(x)

    def _step_by_step(self, x: SparseConvTensor) -> Any:
        kind = x.features.device.type
        with torch.autocast(kind, *self._autocasts[kind]):
            return self.module(x)

    def _may_replay(self, x: SparseConvTensor) -> bool:
        features, indices = x.features, x._indices.rows()
        check_indices(indices, x.spatial_shape)
        check_row_counts(features, indices.shape[0])
        engine = engine_for(features)
        transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
        return bool(features.shape[0]) and not (
            isinstance(engine, CpuEngine) or transformed or engine.is_capturing()
        )

    def _key(self, x: SparseConvTensor) -> tuple[Any, ...]:
        """What changes back and forth, and so keeps a trace for each of its values."""
        features, has_gradients = x.features, torch.is_grad_enabled()
        kind = features.shape[1:], features.dtype, features.device, len(x.spatial_shape)
        precisions = (each.fp32_precision for each in TF32_SWITCHES)
        modes = map(_is_training, self._watched)
        return *kind, has_gradients, has_gradients and features.requires_grad, *precisions, *modes

    def _adapted(self, key: Any, x: SparseConvTensor) -> Variant | None:
        """After a frame that no graph took: a variant with new graphs for it, if it is time for those."""
        if key in self._variants and not self._variants[key].suits(x):
            if not self._pacings[key].gives_up(self._variants[key].note_unsuited(x), self._calls):
                return None
            del self._variants[key]
        if key not in self._variants:
            if self._pacings[key].is_waiting(self._calls):
                return None
            self._find_modules()
            key = self._key(x)
            try:
                self._variants[key] = self._traced(x)
            except rules.RefusalError as error:
                self._pacings[key].note_refusal(self._calls)
                warn(f"{error.cause} It runs step by step.", error.remedy)
                return None
            if len(self._variants) > _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
        return self._variants[key] if self._make_room(self._variants[key], x) else None

    @contextmanager
    def _building(self, x: SparseConvTensor) -> Iterator[None]:
        """Autocast's cache would hide a weight's cast from a trace, or keep a symbolic one."""
        kind, has_gradients = x.features.device.type, torch.is_grad_enabled()
        words = rules.WORDS.set(("graph", "graphed"))
        try:
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(has_gradients),
                torch.autocast(kind, *self._autocasts[kind], cache_enabled=False),
            ):
                yield
        finally:
            rules.WORDS.reset(words)

    def _traced(self, x: SparseConvTensor) -> Variant:
        with self._building(x):
            check_modules(self._watched)
            expected = own_result(self.module, x, self._watched)
            return Variant(self.module, self._watched, x, expected, self._headroom, self._variants.values())

    def _make_room(self, variant: Variant, x: SparseConvTensor) -> bool:
        with self._building(x), torch.no_grad():
            is_new = variant.make_room(x, self._calls)
        self.capacities = [*variant.room.capacities.values()] if variant.room else []
        return is_new


def _fresh_state() -> dict[str, Any]:
    return {"_variants": {}, "_pacings": defaultdict(Pacing), "_watched": []}


def graphed(model: Model, example: SparseConvTensor, *, headroom: float = 1.5) -> Graphed:
    """A model whose forward and backward passes are CUDA graphs, rulebooks included.

    The result shares the model's parameters and buffers. For any frame on any grid, it gives the model's
    outputs, gradients and running statistics, to rounding. It keeps to the autocast that is active now.

    Args:
        model: Takes a `SparseConvTensor`, and returns sparse or dense tensors, in tuples, lists or dicts.
        example: A typical input.
        headroom: Each level's capacity, in times the example's rows there. A larger frame runs step by step,
            and the capacity grows if that keeps happening.
    """
    check_headroom(headroom)
    if interface := interface_of(example):
        return interface.graphed(model, example, headroom)
    check_example(example)
    return Graphed(model, example, headroom)
