"""One trace of a model, with the graphs that run it."""

from collections.abc import Iterable
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from voxtool.core.errors import VoxtoolError
from voxtool.core.geometry import Shape
from voxtool.core.limits import check_grid
from voxtool.networks.chain import level_extents
from voxtool.networks.model import Pooling, Value
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.engines import engine_for
from voxtool.torch.engines.cpu import CpuEngine
from voxtool.torch.freezing.lowering import Lowering
from voxtool.torch.freezing.translating import operator_of
from voxtool.torch.graphing.attributes import Attributes
from voxtool.torch.graphing.room import Growth, Needs, Room
from voxtool.torch.graphing.tracing import Model, checked_trace, is_random
from voxtool.torch.graphing.translating import describe
from voxtool.torch.sparse.cells import Cells

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Variant:
    """The model in one mode, for one kind of features. Making it traces, in the caller's autocast.

    Args:
        model, modules: What to trace, and every module in it.
        x, expected: A frame, and the model's own result for it.
        headroom: As for `graphed`.
        others: The model's other variants, whose frames this one will have room for.
    """

    def __init__(
        self,
        model: Model,
        modules: list[nn.Module],
        x: SparseConvTensor,
        expected: Any,
        headroom: float,
        others: Iterable["Variant"],
    ) -> None:
        self.trace, self._updates = checked_trace(model, x, expected)
        self._lowering = lowering = self.trace.lowering
        count = len(lowering.outputs) - len(self._updates.blends)
        self._outputs, self._statistics = lowering.outputs[:count], lowering.outputs[count:]
        self._values = [*dict.fromkeys(each for each in self._outputs if isinstance(each, Value))]
        tensors = {lowering.features: x.features} | lowering.weights
        leaves = [value for value, each in tensors.items() if each.requires_grad and torch.is_grad_enabled()]
        self.training = describe(lowering, leaves, self._statistics)
        self._attributes = Attributes(
            model, modules, [*lowering.weights.values(), *self._updates.targets()], x.features.device
        )

        self._only_extents = self.trace.batch_size and (x.batch_size, *x.spatial_shape)
        self._input_extents = lru_cache(maxsize=1)(partial(_input_extents, lowering))
        self._sizes: tuple[Shape, list[Any]] = ((), [])
        """The latest extents, and the outputs with the numbers that their sizes then have."""
        arguments = (operator_of(call).arguments for call in lowering.calls)
        self._least_rows = (
            2 if any("variance" in each and each["variance"] is None for each in arguments) else 1
        )
        alike = (each._growth.most_rows for each in others if each._lowering.steps == lowering.steps)
        self._growth: Growth = Growth(headroom, next(alike, {}))
        self.room: Room | None = None
        self._passes: Any = None
        self._went_another_way = False
        self._newer: tuple[Attributes, Any, int] | None = None
        """What the latest calls have had in place of the trace's attributes and extents, and how many."""

    def run(self, x: SparseConvTensor) -> list[Any] | None:
        """The flat outputs. None, with nothing changed, if the graph cannot take the frame."""
        features, indices, extents = x.features, x._indices.rows(), (x.batch_size, *x.spatial_shape)
        passes, self._went_another_way = self._passes, False
        if (
            passes is None
            or not self._least_rows <= features.shape[0] <= passes.room.capacities[0]
            or (self._only_extents or extents) != extents
            or (grid := self._input_extents(extents)) is None
            or not passes.room.has_grid_for(grid)
            or not self._attributes.have_same_memory()
        ):
            return None
        with passes.turn(features):
            passes.start(features, indices.to(features.device), grid)
            same = self._attributes.are_same()  # The GPU is busy meanwhile, and its pass changes nothing.
            if (counts := passes.counts()) is None or not same or min(counts.values()) < self._least_rows:
                return None
            if self.trace.conditions and self.trace.unmet(counts, *extents):
                self._went_another_way = True
                return None
            arrays, number_of = (
                passes.finish(features, self._values, counts),
                partial(self._number_of, counts, extents),
            )
            self._updates.make_other_changes(number_of)
        self._newer = None
        if self._sizes[0] != extents:
            self._sizes = extents, [*map(number_of, self._outputs)]
        return [arrays[each] if isinstance(each, Value) else each for each in self._sizes[1]]

    def _number_of(self, counts: dict[int, int], extents: Shape, size: Any) -> Any:
        if (kind := _NUMBERS.get(type(size))) is None:
            return size
        return kind(size.node.expr.xreplace(self._lowering.sizes(counts, *extents)))

    def suits(self, x: SparseConvTensor) -> bool:
        """Whether the trace is right for the frame that `run` has just left."""
        extents, attributes = (x.batch_size, *x.spatial_shape), self._attributes
        same = attributes.have_same_memory() and attributes.are_same()
        return same and not self._went_another_way and (self._only_extents or extents) == extents

    def note_unsuited(self, x: SparseConvTensor) -> int:
        """After a frame that the trace does not suit: how many calls in a row one new trace would have."""
        extents = self._only_extents and (x.batch_size, *x.spatial_shape)
        attributes, earlier, calls = self._newer or (None, None, 0)
        if not (
            attributes and earlier == extents and attributes.have_same_memory() and attributes.are_same()
        ):
            traced = self._attributes
            attributes, calls = Attributes(traced.model, traced.modules, traced.tensors, x.features.device), 0
        self._newer = attributes, extents, calls + 1
        return calls + 1

    def make_room(self, x: SparseConvTensor, call: int) -> bool:
        """Make new graphs that hold this frame, if it is time for that. `call` is the number of the call."""
        needs = self._needs(x)
        if not needs or not (room := self._growth.room_for(needs, self.room, call)):
            return False
        if not _takes_grid(self._lowering, room.extents):  # With its headroom, it has too many cells.
            room = room._replace(extents=needs.extents)
        self.room = room
        if not isinstance(engine_for(x.features), CpuEngine):
            self.room = self._passes = None  # The old buffers go first.
            weights, make = self._lowering.weights, import_module("voxtool.torch.graphing.passes").Passes
            updating = self._statistics, self._updates.fixed_launches
            self._passes = make(x.features, self.training, weights, room, is_random(self.trace), *updating)
            self.room = room
        return True

    def _needs(self, x: SparseConvTensor) -> Needs | None:
        """None for a frame that no graph takes. If anything is wrong with it, the model itself says so."""
        if (extents := self._input_extents((x.batch_size, *x.spatial_shape))) is None:
            return None
        try:
            rows, cells = (
                self._lowering.row_counts(x),
                Cells.copy_of(x._indices.rows(), extents, x.features.device),
            )
            cells.check(engine_for(x.features))
        except VoxtoolError:
            return None
        repeats, steps = rows[0] - len(cells.repeats.first) if cells.repeats else 0, self._lowering.steps
        pools = (each for each in self.training.model.operations if isinstance(each, Pooling))
        if min(rows.values()) < self._least_rows or (
            repeats and any(not steps[each.step].target for each in pools)
        ):
            return None
        return Needs(rows | {0: rows[0] + repeats}, extents, repeats > 0)


def _input_extents(lowering: Lowering, extents: Shape) -> Shape | None:
    """The batch size and grid of the input level, or None if a layer cannot take those."""
    return found if _takes_grid(lowering, found := lowering.extents(*extents)) else None


def _takes_grid(lowering: Lowering, extents: Shape) -> bool:
    try:
        check_grid(extents, "grid (batch first)")
        level_extents(lowering.steps, extents)
    except VoxtoolError:
        return False
    return True
