"""What both devices' fixed networks share: the sizes of their buffers, and the result that shows them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxtool.backends.arrays import on_gpu, to_host
from voxtool.core.errors import DataError, VoxtoolError
from voxtool.core.geometry import PER_AXIS, SWITCHES, Shape
from voxtool.core.padding import Fault, Occupancy
from voxtool.core.results import Array
from voxtool.networks.chain import level_extents
from voxtool.networks.config import Config
from voxtool.networks.fixed.capacity import Room
from voxtool.ops.rulebook import Network
from voxtool.ops.rulebook.checks import explain_fault
from voxtool.ops.rulebook.padded import PaddedArray, PaddedNetwork, PaddedRulebook, padded_arrays

INPUT_SLOT, FIRST_LEVEL_SLOT = 1, 2
"""Rows of a status array: the caller's rows, and then the levels in order. Row 0 has the overflow flag."""


class FixedPlan:
    """A network on the grid `extents`, batch size first, with a `Room` for each level."""

    def __init__(self, config: Config, extents: Shape, rooms: Mapping[int, Room], layout: str) -> None:
        self.config, self.layout, self.rooms = config, layout, dict(sorted(rooms.items()))
        self.steps = config.chain.steps_for(len(extents) - 1)
        self.extents = level_extents(self.steps, extents)
        self.arrays: list[dict[str, PaddedArray]] = []
        """Those of each step."""
        for step in self.steps:
            sizes = rooms[step.source].capacity, rooms[step.target].capacity
            try:
                self.arrays.append(padded_arrays(layout, step.geometry.volume, *sizes, len(extents)))
            except VoxtoolError as error:
                raise error.at(step.place) from None
        self.slots = {level: slot for slot, level in enumerate(self.rooms, FIRST_LEVEL_SLOT)}

    def network_fields(self, arrays: Sequence[Mapping[str, Array]], status: Array) -> dict[str, Any]:
        """The fields of a `PaddedNetwork` whose steps have these arrays. Its counts are views of `status`."""
        counts = {level: status[slot, 0, ...] for level, slot in self.slots.items()}
        books = [
            PaddedRulebook(
                **{name: getattr(step.geometry, name) for name in (*PER_AXIS, *SWITCHES)},
                mode=step.mode,
                **own,
                attrs={} if step.inverse_of is None else {"inverse_of": step.geometry.mode},
                layout=self.layout,
                spatial_shape=self.extents[step.source][1:],
                out_shape=self.extents[step.target][1:],
                batch_size=self.extents[0][0],
                input_count=counts[step.source],
                output_count=counts[step.target],
            )
            for step, own in zip(self.steps, arrays, strict=True)
        ]
        return {
            "coords": books[0].coords,
            "spatial_shape": self.extents[0][1:],
            "batch_size": self.extents[0][0],
            "layers": {layer.name: books[layer.step] for layer in self.config.chain.layers},
            "input_count": counts[0],
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class FixedResult(PaddedNetwork):
    """The buffers of a fixed network, which its next call overwrites.

    `overflow` is an int32 scalar, 1 if the input did not fit or had bad rows, else 0. Then the level at fault
    has a count of 0, as have those built on it.
    """

    overflow: Array
    _status: Array
    _rooms: Sequence[Room]
    """For the rows of `_status` from `INPUT_SLOT` on."""
    _fetch: Callable[[], np.ndarray] | None = None
    """Waits for the GPU, and gives `_status`."""

    def check(self) -> None:
        """Wait for the device. Raise `LimitError` if a buffer was too small, or `DataError` for bad input."""
        status = self._fetch() if self._fetch and on_gpu(self._status) else self._status
        if not status[0, 0]:
            return
        for slot, room in enumerate(self._rooms, INPUT_SLOT):
            _, _, needed, fault = Occupancy(*status[slot].tolist())
            if fault == Fault.TOO_MANY:
                raise room.overflow(needed)
            if fault == Fault.BAD_COUNT:
                raise bad_count()
            if fault == Fault.BAD_ROWS and slot == INPUT_SLOT:
                raise DataError(
                    f"A point's batch number is outside 0 to {(self.batch_size or 0) - 1}.",
                    "Number the frames from 0, and give a batch_size that covers them.",
                )
            if fault == Fault.BAD_ROWS:
                self._explain_rows(needed, room)

    def trimmed(self) -> Network:
        network, points = super().trimmed(), int(to_host(self._status[INPUT_SLOT, 0, ...]))
        arrays = {name: getattr(self, name) for name in ("input_inverse", "point_voxels")}
        return replace(
            network, **{name: array[:points].copy() for name, array in arrays.items() if array is not None}
        )

    def _explain_rows(self, rows: int, room: Room) -> None:
        try:
            explain_fault(to_host(self.coords)[:rows], (self.batch_size or 0, *(self.spatial_shape or ())))
        except DataError as error:
            raise error.with_remedy("Give distinct voxels inside the network's grid.").at(
                room.place
            ) from None


def bad_count() -> DataError:
    """The error for a count that the input cannot have."""
    return DataError("count is negative, or more than the input's rows.", "Give the number of rows in use.")


def result_fields(
    plan: FixedPlan, input_rows: int, arrays: Sequence[Mapping[str, Array]], status: Array
) -> dict[str, Any]:
    """The fields of a `FixedResult`, but for those that only points have."""
    rooms = Room(input_rows, "", "input rows"), *plan.rooms.values()
    return plan.network_fields(arrays, status) | {
        "overflow": status[0, 0, ...],
        "_status": status,
        "_rooms": rooms,
    }


def point_fields(config: Config) -> dict[str, Any]:
    """The `attrs` of a result from points."""
    options = config.voxel_options
    assert options
    return {"origin": config.origin, "voxel_size": options.voxel_size, "axes": options.axes}
