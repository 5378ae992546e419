"""A model's whole way from points to outputs as one schedule, which needs nothing from the host."""

from collections.abc import Mapping

from voxtool.backends.cuda import runtime
from voxtool.backends.cuda.occupancy import Count
from voxtool.backends.cuda.streams import Stream
from voxtool.core.limits import MAX_ROWS
from voxtool.core.results import Array
from voxtool.networks.model import Model
from voxtool.networks.model.cuda import Plan
from voxtool.ops.voxelize.cuda_fixed import FixedVoxelizer, voxelizer_specs
from voxtool.ops.voxelize.options import VoxelOptions


class PointsPlan(Plan):
    """A `Plan` that starts from points. A call is only filling the inputs, and `schedule.run`.

    The inputs are `points`, `point_count` and, for several frames, `point_batch`. The outputs are in
    `arrays`, and a level's coordinates and count in `chain.levels`. Any overflow sets the first int32 of
    `buffers.status`, and the fault in the row of `point_rows` or of the level, which is then left empty.

    Args:
        stream, model, capacities, usual_rows: As for a `Plan`.
        options: From `SavedModel.fixed_voxel_options`.
        most_points: The capacity of `points`.
    """

    _MORE_SLOTS = 1 + FixedVoxelizer.SLOTS

    def __init__(
        self,
        stream: Stream,
        model: Model,
        capacities: Mapping[int, int],
        usual_rows: Mapping[int, int],
        options: VoxelOptions,
        most_points: int,
    ) -> None:
        self._model, self._options, self._most_points = model, options, most_points
        super().__init__(stream, model, capacities, usual_rows)

    def _schedule_input(self) -> None:
        buffers, first, rows = self.buffers, self.chain.input, self._most_points
        frames, (main, side) = self._model.extents[0], self.schedule.lanes
        runtime.kernels(voxelizer_specs(self._options))
        self.point_rows = buffers.bounded(rows)
        self.points: Array = buffers.array((rows, self._model.features.channels), "float32", 0)[1]
        """float32 `[most_points, C]`, with x, y and z first."""
        count, self.point_count = buffers.array((1,), "int32", 0)
        """How many of the points to use."""
        self.point_batch: Array | None = buffers.array((rows,), "int32", 0)[1] if frames > 1 else None
        """Each point's frame."""
        self.voxelizer = voxelizer = FixedVoxelizer(
            buffers, self._options, frames, self.point_rows, first.rows, first.buffer.address
        )
        """Its `per_point` has each point's voxel."""
        # No length limits the count, so that too many points are an overflow like any other.
        voxelizer.enqueue_voxels(main, self.points, self.point_batch, rows, MAX_ROWS, Count(count))
        self.schedule.follow(side, main)
        self.chain.enqueue_check(side)
        voxelizer.enqueue_features(main, self.points, self.features)
