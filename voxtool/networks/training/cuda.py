"""A model's forward and backward passes as two schedules, on buffers of a fixed capacity."""

from collections.abc import Mapping

from voxtool.backends.cuda.occupancy import Buffers
from voxtool.backends.cuda.schedule import Schedule
from voxtool.backends.cuda.streams import Stream
from voxtool.core.results import Array
from voxtool.networks.chain import Step
from voxtool.networks.fixed.chain import FixedChain
from voxtool.networks.model import Model, Value
from voxtool.networks.model.cuda import Plan
from voxtool.networks.training.ordering import RowOrder
from voxtool.networks.training.remaking import with_remade_rows
from voxtool.networks.training.writer import TrainingWriter


class TrainingPlan(Plan):
    """A `Plan` for any grid within the model's extents, which keeps the input's rows in its own `order`.

    The forward pass is a `Plan`'s call, after `chain.set_extents` whenever the grid changes. It changes
    nothing outside the plan. For the backward pass, take what is wanted of the outputs, fill their gradients,
    and run `backward`. That overwrites what the forward pass left.

    Args:
        stream, capacities, usual_rows: As for a `Plan`.
        model: From `differentiate`.
        given: The caller's arrays: those of the weights, and any in which it wants gradients. Those that a
            kernel uses must be contiguous.
        takes_repeats: Whether the input's rows may share cells.
    """

    def __init__(
        self,
        stream: Stream,
        model: Model,
        capacities: Mapping[int, int],
        usual_rows: Mapping[int, int],
        given: Mapping[Value, Array],
        takes_repeats: bool,
    ) -> None:
        def tables_for(step: Step) -> tuple[str, ...]:
            has_opposite = not step.geometry.mirrored and (step.inverted or bool(model.outputs))
            return ("pair_fwd", "pair_bwd") if has_opposite else ("pair_fwd",)

        self.buffers = Buffers(stream, len(capacities) + RowOrder.SLOTS)
        self.chain = FixedChain(
            self.buffers, model.steps, model.extents, capacities, tables_for, changing_grid=True
        )
        self.chain.set_extents(stream.handle, model.extents)
        self.order = RowOrder(self.buffers, self.chain.input, takes_repeats)
        self.schedule = Schedule([stream.side(urgent=True), stream.side(urgent=True), stream.side()])
        model = with_remade_rows(model, usual_rows)
        writer = TrainingWriter(model, self.buffers, self.chain, self.schedule, usual_rows, self.order, given)
        self.features = writer.features
        self._schedule_input()
        writer.write()
        self.backward = self.schedule.split(writer.forward_entries)
        self.arrays = writer.at_turn | writer.arrays
        """The forward pass's outputs, their gradients and the leaves', with all the rows of their buffers."""
        self._memory, self._orders = writer.blocks(), writer.orders
        stream.wait()

    def _schedule_input(self) -> None:
        main, side, *_ = self.schedule.lanes
        self.schedule.follow(side, main)
        self.chain.enqueue_check(side)

    def begin(self, on: int, rows: bytes, count: int) -> None:
        """Check and order so many int32 `StridedRows` of coordinates."""
        self.chain.host_status.fill(-1)
        self.order.enqueue(on, rows, count)

    def counts(self, stream: Stream) -> dict[int, int] | None:
        """Each level's rows, as soon as they are known. None if they do not fit or are bad."""
        counts = super().counts(stream)
        return counts and counts | {0: int(self.chain.host_status[self.order.rows.slot, 0])}
