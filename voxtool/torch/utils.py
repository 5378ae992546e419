"""spconv's voxelizer."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.core.arguments import whole_number
from voxtool.core.errors import DataError, OptionError
from voxtool.core.limits import MAX_DIMS, check_grid
from voxtool.core.untraced import untraced
from voxtool.ops.voxelize.first_seen import first_seen_voxels, most_voxels
from voxtool.ops.voxelize.lattice import Lattice
from voxtool.torch.engines import engine_for


class PointToVoxel:
    """Groups points of 1 to 4 axes into voxels, with the same result on every device and run.

    Voxels come in the order of their first points, and keep their first points, as on spconv's CPU.
    `vsize`, `coors_range`, `grid_size` and the cells have the axes last first: z, y, x.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = "cpu",
    ) -> None:
        size, corners = np.array(vsize_xyz, np.float32), np.array(coors_range_xyz, np.float32)
        self.ndim, self.device = size.size, torch.device(device)
        if not 1 <= self.ndim <= MAX_DIMS or corners.shape != (2 * self.ndim,) or not (size > 0).all():
            raise OptionError(
                f"vsize_xyz is {size.tolist()}, and coors_range_xyz is {corners.tolist()}.",
                f"Give 1 to {MAX_DIMS} sizes above zero, and a range of the low bounds, then the high.",
            )
        size, (low, high) = size[::-1], corners.reshape(2, -1)[:, ::-1]
        cells = np.floor(((high - low) / size).astype(np.float64) + 0.5)
        if not (np.isfinite(cells) & (cells >= 1)).all():
            raise OptionError(
                f"coors_range_xyz {corners.tolist()} holds no voxel.", "Give the low corner first."
            )
        self.vsize, self.coors_range = size.tolist(), [*low.tolist(), *high.tolist()]
        self.grid_size = [int(count) for count in cells]
        check_grid(tuple(self.grid_size))
        self.grid_stride = [prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]
        self.num_point_features = whole_number("num_point_features", num_point_features, self.ndim)
        self.max_num_voxels = whole_number("max_num_voxels", max_num_voxels, 1)
        self.max_num_points_per_voxel = whole_number("max_num_points_per_voxel", max_num_points_per_voxel, 1)

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        """The first three results of `generate_voxel_with_id`."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @untraced
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """From points `[N, C]`: float32 voxels `[M, T, C]`, int32 cells `[M, D]` and counts `[M]`, and ids.

        The ids, int64 `[N]`, are each point's voxel, or -1. A voxel's unused places are zero whatever
        `clear_voxels` is, or with `empty_mean` the mean of its points.
        """
        self._check(pc)
        precise = pc.dtype is torch.float64
        pc = (pc.detach() if pc.requires_grad else pc).resolve_neg().contiguous()
        values = pc.float()
        lattice = _lattice(precise, *self.coors_range[: self.ndim], *self.vsize, *self.grid_size)
        limits = self.max_num_voxels, self.max_num_points_per_voxel
        engine: Any = engine_for(pc)
        if engine.has_frame_kernels:
            most = most_voxels(pc.shape, *limits)
            found = engine.first_seen_voxels(values, pc if precise else values, lattice, most, limits[1])
        else:
            found = map(
                torch.from_numpy, first_seen_voxels(values, lattice, *limits, pc if precise else None)
            )
        voxels, cells, counts, voxel_of_point = found
        if empty_mean:
            used = torch.arange(voxels.shape[1], device=pc.device) < counts[:, None]
            voxels = voxels.where(used[..., None], (voxels.sum(1) / counts[:, None])[:, None])
        return voxels, cells, counts, voxel_of_point

    def _check(self, pc: Tensor) -> None:
        wanted = (self.num_point_features,), True, self.device.type
        if (pc.shape[1:], pc.is_floating_point(), pc.device.type) != wanted:
            raise DataError(
                f"The points are {pc.dtype} of the shape {list(pc.shape)}, on {pc.device}.",
                f"Give floats [N, num_point_features={self.num_point_features}] on {self.device}.",
            )


@lru_cache(maxsize=64)
def _lattice(precise: bool, *numbers: Any) -> Lattice:
    """From the low corner, the voxel's size and the grid, end to end."""
    dims = len(numbers) // 3
    low, size, shape = numbers[:dims], numbers[dims:-dims], numbers[-dims:]
    precision = "float64" if precise else "float32"
    return Lattice(precision, tuple(reversed(range(dims))), low, size, (0.0,) * dims, shape)


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's row of `[M, ...]`, or `invalid_value` where its voxel is -1."""
    outside = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, outside])[pc_voxel_id.to(outside.device)]
