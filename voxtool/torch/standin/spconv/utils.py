"""`spconv.utils`: the voxelizers that take and give `cumm.tensorview` tensors."""

from collections.abc import Sequence
from contextlib import nullcontext as nullcontext
from typing import Any, NoReturn

import torch
from cumm import tensorview

from voxtool.core.errors import OptionError, VoxtoolError
from voxtool.torch.utils import PointToVoxel


class _Point2Voxel:
    """`PointToVoxel` for `tensorview` tensors. Results are on the host."""

    dims: int
    device = "cpu"

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self.dims:
            raise OptionError(
                f"vsize_xyz has {len(vsize_xyz)} values, but {type(self).__name__} has {self.dims} axes.",
                "Give one size per axis.",
            )
        limits = num_point_features, max_num_voxels, max_num_points_per_voxel
        self._voxelizer = PointToVoxel(vsize_xyz, coors_range_xyz, *limits, torch.device(self.device))
        self.grid_size = self._voxelizer.grid_size

    def _run(self, points: Any, empty_mean: bool) -> tuple[Any, ...]:
        array = points.numpy() if hasattr(points, "numpy") else points
        results = self._voxelizer(torch.as_tensor(array, device=self.device), empty_mean=empty_mean)
        return tuple(tensorview.from_numpy(result.cpu().numpy()) for result in results)


class _OnCpu(_Point2Voxel):
    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Any, ...]:
        """Voxels `[M, T, C]`, cells `[M, D]` and counts `[M]`, from points `[N, C]`."""
        return self._run(points, False)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[Any, ...]:
        """As `point_to_voxel`, with each voxel's mean in its unused places."""
        return self._run(points, True)


class _OnGpu(_Point2Voxel):
    device = "cuda"

    def point_to_voxel_hash(
        self, points: Any, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Any, ...]:
        """Voxels `[M, T, C]`, cells `[M, D]` and counts `[M]`, from points `[N, C]`."""
        return self._run(points, empty_mean)


class Point2VoxelCPU1d(_OnCpu):
    dims = 1


class Point2VoxelCPU2d(_OnCpu):
    dims = 2


class Point2VoxelCPU3d(_OnCpu):
    dims = 3


class Point2VoxelCPU4d(_OnCpu):
    dims = 4


class Point2VoxelGPU1d(_OnGpu):
    dims = 1


class Point2VoxelGPU2d(_OnGpu):
    dims = 2


class Point2VoxelGPU3d(_OnGpu):
    dims = 3


class Point2VoxelGPU4d(_OnGpu):
    dims = 4


def _box_function(*arguments: Any, **keywords: Any) -> NoReturn:
    """Projects import these beside the voxelizers and seldom call them, so only a call fails."""
    raise VoxtoolError(
        "spconv's box IoU and suppression functions are not supported by voxtool, which stands in for it.",
        "Use your detection framework's own, such as OpenPCDet's iou3d_nms or mmcv.ops.",
    )


rbbox_iou = rbbox_intersection = rbbox_iou_loss = _box_function
non_max_suppression_cpu = rotate_non_max_suppression_cpu = _box_function
