"""spconv's voxelizer."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.core.arguments import whole_number
from voxtool.core.errors import DataError, OptionError
from voxtool.core.limits import MAX_DIMS, check_grid
from voxtool.torch.rulebooks.repeats import RowsByKey, flatten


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

    @torch.compiler.disable
    @torch.no_grad()
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """From points `[N, C]`: voxels `[M, T, C]`, int32 cells `[M, D]` and counts `[M]`, and int64 `[N]`.

        The last is each point's voxel, or -1. A voxel's unused places are zero whatever `clear_voxels` is,
        or with `empty_mean` the mean of its points.
        """
        self._check(pc)
        inside, cells = self._cells(pc)
        groups = RowsByKey(flatten(cells, tuple(self.grid_size)))
        is_first = torch.zeros_like(inside, dtype=torch.bool).index_fill_(0, groups.first, True)
        first = is_first.nonzero()[: self.max_num_voxels, 0]
        kept, most = groups.group_of[first], self.max_num_points_per_voxel
        voxel_of_group = torch.full_like(groups.first, -1)
        voxel_of_group[kept] = torch.arange(len(kept), device=pc.device)
        voxel, counts = voxel_of_group[groups.group_of], groups.sizes[kept].clamp_(max=most)

        rank = torch.empty_like(inside).index_copy_(
            0, groups.order, torch.arange(len(inside), device=pc.device)
        )
        place = rank - groups.starts[groups.group_of]
        taken = ((voxel >= 0) & (place < most)).nonzero()[:, 0]
        voxels = pc.new_zeros(len(kept), most, pc.shape[1])
        voxels.flatten(0, 1).index_copy_(
            0, place.add_(voxel, alpha=most)[taken], pc.index_select(0, inside[taken])
        )
        if empty_mean:
            used = torch.arange(most, device=pc.device) < counts[:, None]
            voxels = voxels.where(used[..., None], (voxels.sum(1) / counts[:, None]).to(pc.dtype)[:, None])
        voxel_of_point = inside.new_full((len(pc),), -1).index_copy_(0, inside, voxel)
        return voxels, cells.index_select(0, first), counts.int(), voxel_of_point

    def _cells(self, pc: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the points that are in range, and their cells."""
        bounds = (self.coors_range[: self.ndim], self.vsize, self.grid_size)
        dtype = torch.promote_types(pc.dtype, torch.float32)
        low, size, grid = torch.tensor(bounds, dtype=dtype, device=pc.device)[..., None]
        by_axis = torch.stack(pc[:, : self.ndim].unbind(1)[::-1]).to(dtype).sub_(low).div_(size).floor_()
        inside = (torch.minimum(by_axis, grid - 1 - by_axis).amin(0) >= 0).nonzero()[:, 0]  # NaN is not.
        return inside, by_axis.int().T.contiguous().index_select(0, inside)

    def _check(self, pc: Tensor) -> None:
        wanted = (self.num_point_features,), True, self.device.type
        if (pc.shape[1:], pc.is_floating_point(), pc.device.type) != wanted:
            raise DataError(
                f"The points are {pc.dtype} of the shape {list(pc.shape)}, on {pc.device}.",
                f"Give floats [N, num_point_features={self.num_point_features}] on {self.device}.",
            )


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's row of `[M, ...]`, or `invalid_value` where its voxel is -1."""
    outside = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, outside])[pc_voxel_id.to(outside.device)]
