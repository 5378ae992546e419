"""A whole model as one CUDA graph: traced, folded, and then captured on buffers of a fixed capacity."""

from collections.abc import Callable
from importlib import import_module
from math import ceil, isfinite
from typing import Any

import torch
from torch import Tensor, nn

from voxtool.core.errors import DataError, OptionError
from voxtool.torch.core import SparseConvTensor, check_row_counts, rows_of
from voxtool.torch.engines import engine_for
from voxtool.torch.engines.cpu import CpuEngine
from voxtool.torch.freezing.folding import fold
from voxtool.torch.freezing.generalizing import general_program
from voxtool.torch.freezing.interpreter import interpret
from voxtool.torch.freezing.program import Sparse, Values, map_leaves


class Frozen:
    """What `freeze` returns. Call it with a `SparseConvTensor` like the example, of any number of rows."""

    capacities: list[int]
    """The most rows that the graph takes: in the input, then after each strided or transposed layer."""
    ungraphed_calls = 0
    """The calls so far that ran step by step, as all do on the CPU."""

    def __init__(self, model: Callable[[SparseConvTensor], Any], example: SparseConvTensor, headroom: float):
        program, row_counts, self._any_batch_size = general_program(model, example)
        self._program, self._kind, self._batch_size = fold(program), _kind_of(example), example.batch_size
        capacities = {level: ceil(count * headroom) for level, count in row_counts.items()}
        self.capacities, self._graph = list(capacities.values()), None
        if not isinstance(engine_for(example.features), CpuEngine):
            graph = import_module("voxtool.torch.freezing.graph").Graph
            with torch.autocast(example.features.device.type, enabled=False):
                self._graph = graph(self._program, example, row_counts, capacities)

    @torch.compiler.disable
    def __call__(self, x: SparseConvTensor) -> Any:
        """What the model gave for `x` when it was frozen, with no gradients and no cached rulebooks."""
        if (kind := _kind_of(x)) != self._kind or not (
            self._any_batch_size or x.batch_size == self._batch_size
        ):
            raise DataError(
                f"The input has {_describe(kind, x.batch_size)}, "
                f"but the model was frozen for {_describe(self._kind, self._batch_size)}.",
                "Freeze it again, with an example like this input.",
            )
        values = self._graph.run(x) if self._graph and x.batch_size == self._batch_size else None
        if values is None:
            self.ungraphed_calls += 1
            values = interpret(self._program, x)
        return _filled(self._program.outputs, values)


def _kind_of(x: SparseConvTensor) -> tuple[Any, ...]:
    if not isinstance(x, SparseConvTensor):
        raise DataError(f"The input is a {type(x).__name__}.", "Give voxtool.torch's SparseConvTensor.")
    features = x.features
    return [*x.spatial_shape], features.shape[1:], features.dtype, features.device


def _describe(kind: tuple[Any, ...], batch_size: int) -> str:
    shape, channels, dtype, device = kind
    return f"rows of {list(channels)} {dtype} on {device}, batch size {batch_size} and the grid {shape}"


def _filled(outputs: Any, values: Values) -> Any:
    def leaf(part: Any) -> Any:
        return part.clone() if isinstance(part, Tensor) else values.resolve(part)

    def filled(part: Any) -> Any:
        return SparseConvTensor(*map_leaves(leaf, part)) if isinstance(part, Sparse) else leaf(part)

    return map_leaves(filled, outputs, whole=Sparse)


def freeze(
    model: Callable[[SparseConvTensor], Any], example: SparseConvTensor, *, headroom: float = 1.5
) -> Frozen:
    """A model in evaluation mode as one CUDA graph, with its BatchNorms, residuals and ReLUs fused.

    Args:
        model: Takes a `SparseConvTensor`, and returns sparse or dense tensors, in tuples, lists or dicts.
            Its weights are copied, so later changes to them need a new `freeze`.
        example: A typical input. It fixes the grid, the channels, the type and the device.
        headroom: Each level's capacity, in times the example's rows there. Larger frames, other batch sizes
            and repeated cells get the right answer too, but step by step.
    """
    if not (isinstance(headroom, int | float) and isfinite(headroom) and headroom >= 1):
        raise OptionError(f"headroom is {headroom!r}.", "Give a number from 1 up.")
    if isinstance(model, nn.Module) and model.training:
        raise OptionError("The model is in training mode.", "Call eval() on it first.")
    if _kind_of(example) and not len(example.features):
        raise DataError("The example has no voxels.", "Give an example that is like the frames to come.")
    check_row_counts(example.features, rows_of(example))
    with torch.inference_mode(False), torch.no_grad():
        return Frozen(model, example, headroom)
