"""`freeze`, `graphed`, `record` and `save_model` for models of this interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch

from voxtool.core.errors import DataError, LimitError, OptionError
from voxtool.core.geometry import PerAxis, Shape, per_axis
from voxtool.core.limits import format_shape
from voxtool.core.untraced import untraced
from voxtool.minkowski.adapting import Adapter, restored
from voxtool.minkowski.tensor import SparseTensor
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.freezing import Frozen, check_freezable, freeze
from voxtool.torch.freezing.rules import RefusalError
from voxtool.torch.graphing import graphed
from voxtool.torch.graphing.wrapper import Wrapper
from voxtool.torch.interfaces import INTERFACES
from voxtool.torch.sparse.functions import is_traced
from voxtool.torch.state import ModelState

Traceable = Callable[[SparseConvTensor], Any]


_OWN_WORDS = {
    "pruning": "MinkowskiPruning",
    "sparse_add": "A union of different cells",
    "corners": "Interpolation",
    "instance_norm": "MinkowskiInstanceNorm",
    "sum_frames": "MinkowskiGlobalSumPooling",
    "SparseGlobalAvgPool": "MinkowskiGlobalAvgPooling",
    "SparseGlobalMaxPool": "MinkowskiGlobalMaxPooling",
    "gets indices that the model has made or changed itself": (
        "gets cells that the model has made itself, or that grow outwards, as with expand_coordinates or a "
        "generative layer of odd size"
    ),
}


@contextmanager
def _in_own_words() -> Iterator[None]:
    """Tracing words its refusals for spconv's interface."""
    try:
        yield
    except RefusalError as error:
        cause = error.cause
        for theirs, ours in _OWN_WORDS.items():
            cause = cause.replace(theirs, ours)
        raise RefusalError(cause, error.remedy, error.place) from error.__cause__


class FrozenOnAnyCells:
    """What `freeze` returns. A frame too wide for the graph's grid runs step by step on a larger one."""

    def __init__(self, model: Any, example: SparseTensor, headroom: float) -> None:
        adapter = Adapter.around(model, example)
        usual = freeze(adapter, adapter.placement.input_of(example), headroom=headroom)
        widest = adapter.placement.widest()
        with torch.inference_mode(False), torch.no_grad():
            other = Frozen(Adapter(model, widest), widest.input_of(example), None)
        self._ways, self.capacities = ((adapter.placement, usual), (widest, other)), usual.capacities

    @property
    def ungraphed_calls(self) -> int:
        """The calls so far that ran step by step, as all do on the CPU."""
        return sum(frozen.ungraphed_calls for _, frozen in self._ways)

    @torch.compiler.disable
    def __call__(self, x: SparseTensor) -> Any:
        """What the model gave for `x` when it was frozen, with no gradients."""
        for placement, frozen in self._ways:
            if not placement.suits(x):
                raise DataError(
                    f"The input has the {x.coordinate_map_key!r}, on multiples of {list(x._map.grid.unit)}, "
                    f"but the example had {placement.name}, on multiples of {list(placement.grid.unit)}.",
                    "Freeze the model again, with an example that was made as this input was.",
                )
            if (origin := placement.origin_for(x)) is not None:
                return restored(frozen(placement.input_of(x, origin)), x, origin)
        place = ", about the example's middle" if placement.reads_coordinates else ""
        raise LimitError(
            f"A frozen model takes frames within {format_shape(placement.grid.extents[1:])} cells{place}.",
            "Remove the outliers, or run the model itself.",
        )

    def __deepcopy__(self, memo: Any) -> "FrozenOnAnyCells":
        return copy(self)


class GraphedOnAnyCells(Wrapper):
    """What `graphed` returns. Call it in place of the model, which is its `module`."""

    def __init__(self, model: Any, example: SparseTensor, headroom: float) -> None:
        super().__init__()
        adapter, kind = Adapter.around(model, example), example.device.type
        self.module, self._placement, self._unplaced_calls = model, adapter.placement, 0
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # In a tuple, so that the parameters are not listed twice.
        self._graphed = (graphed(adapter, self._placement.input_of(example), headroom=headroom),)
        modules = ModelState(model).modules
        self.training = any(each.training for each in modules)
        self._show(modules)

    @property
    def capacities(self) -> list[int]:
        """The most rows that the latest graphs take: in the input, then after each layer that makes cells."""
        return self._graphed[0].capacities

    @property
    def ungraphed_calls(self) -> int:
        """The calls so far that ran step by step, as all do on the CPU."""
        return self._graphed[0].ungraphed_calls + self._unplaced_calls

    @untraced
    def forward(self, x: SparseTensor) -> Any:
        """What the model gives."""
        placement, origin = self._placement, None
        if (
            placement.suits(x)
            and not is_traced()
            and all(each.root == x._map.root for each in x._manager.maps.values())
        ):
            origin = placement.origin_for(x)
            if origin is None and not placement.reads_coordinates and placement.grow_around(x):
                origin = placement.origin_for(x)
        if origin is None:
            self._unplaced_calls += 1
            with torch.autocast(*self._autocast):
                return self.module(x)
        placement.grid = placement.grid._replace(origin=origin)
        return restored(self._graphed[0](placement.input_of(x)), x, origin)


class _Interface:
    """See `voxtool.torch.interfaces.Interface`."""

    def freeze(self, model: Any, example: SparseTensor, headroom: float) -> Any:
        with _in_own_words():
            return FrozenOnAnyCells(model, example, headroom)

    def graphed(self, model: Any, example: SparseTensor, headroom: float) -> Any:
        with _in_own_words():
            return GraphedOnAnyCells(model, example, headroom)

    def on_grid(self, model: Any, example: SparseTensor) -> tuple[Traceable, SparseConvTensor]:
        adapter = Adapter.around(model, example)
        return adapter.with_sparse_outputs, adapter.placement.input_of(example)

    def for_saving(
        self, model: Any, example: SparseTensor, shape: PerAxis | None
    ) -> tuple[Traceable, SparseConvTensor, Shape]:
        adapter = Adapter.around(model, example)
        placement, grid = adapter.placement, adapter.placement.grid
        check_freezable(model, placement.input_of(example))
        if max(grid.unit) > 1:
            raise OptionError(
                f"The example's tensor_stride is {example.tensor_stride}, but a saved model's input has 1.",
                "Save the model from its first layer on.",
            )
        if placement.reads_coordinates:
            raise OptionError(
                "The model cannot be saved, because it reads coordinates, through C or dense().",
                "Save the part of the model before it.",
            )
        if shape is not None:
            sizes = per_axis("shape", shape, example.D, 1)
            placement.grid = grid._replace(extents=(grid.extents[0], *sizes))
            if (origin := placement.origin_for(example)) is None:
                raise OptionError(
                    f"The example does not fit the grid {format_shape(sizes)}.",
                    "Give a larger range or shape.",
                )
            placement.grid = placement.grid._replace(origin=origin)
        return adapter.with_sparse_outputs, placement.input_of(example), placement.period


def register() -> None:
    """Let `voxtool.torch` take this interface's models."""
    INTERFACES[SparseTensor] = _Interface()
