"""Layers on whole frames: global pooling, broadcasts and instance norm."""

from typing import Any

import torch
from torch import Tensor, nn

from voxtool.core.errors import OptionError
from voxtool.minkowski.grids import Grid, floored
from voxtool.minkowski.layer import MinkowskiModuleBase
from voxtool.minkowski.options import PoolingMode, member
from voxtool.minkowski.rows import Rows, check_tensor
from voxtool.minkowski.tensor import SparseTensor, on_cells
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.frames import check_floats

_REDUCTIONS = {"SUM": "sum", "AVG": "mean", "MAX": "max"}


def _cells_by_frame(x: Rows) -> Cells:
    """Cells of which only the batch numbers matter."""
    check_floats(x._F)
    if isinstance(x, SparseTensor):
        return x._map.cells
    grid = Grid((0,), (1,), (x._manager.origin_cells().grid.extents[0], 1))
    return grid.cells(nn.functional.pad(floored(x.frame_rows()[:, :1]), (0, 1)))


def _resized(per_frame: Tensor, frames: int) -> Tensor:
    """The first rows, followed by zeros if there are too few."""
    return (
        per_frame
        if per_frame.shape[0] == frames
        else nn.functional.pad(per_frame, (0, 0, 0, frames - per_frame.shape[0]))
    )


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """One row for each frame, at `(b, 0, .., 0)`. The default is the mean. An empty frame gets zeros."""

    _default = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self._default if mode is None else member("mode", mode, PoolingMode)
        scope, reduction, *_ = self.pooling_mode.name.split("_")
        if scope != "GLOBAL":
            raise OptionError(f"mode is {mode}.", "Give one of the GLOBAL modes.")
        self._reduction = _REDUCTIONS[reduction]

    def forward(self, input: Rows, coordinates: Any = None) -> SparseTensor:
        check_tensor(input, Rows, self)
        if coordinates is not None:
            raise OptionError("coordinates is not supported.", "Leave it out.", self._get_name())
        pooled = functions.reduce_frames(input._F, _cells_by_frame(input), self._reduction)
        origin = input._manager.origin_cells()
        pooled = _resized(pooled, origin.grid.extents[0]).index_select(0, origin.rows()[:, 0].long())
        return on_cells(pooled, origin, input._manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """Each frame's mean."""


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """Each frame's sum."""

    _default = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """Each frame's maximum. Rows that tie share its gradient."""

    _default = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Each row gets its frame's row of `input_glob`."""

    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        check_tensor(input, SparseTensor, self)
        check_tensor(input_glob, SparseTensor, self)
        input.check_manager(input_glob)
        origin, cells, features, values = input_glob._map, _cells_by_frame(input), input._F, input_glob._F
        frames, count = origin.rows()[:, 0].long(), max(origin.grid.extents[0], cells.extents[0])
        if origin is not input._manager.origin_cells():
            found = frames.new_zeros(count).index_add(0, frames, torch.ones_like(frames))
            found = found.index_select(0, input.frame_rows()[:, 0])
            cause = f"{self._get_name()}: input_glob does not have one row for each frame of the input."
            remedy = "Give it a global pooling's result."
            features = functions.on_same_rows(features, found, torch.ones_like(found), cause, remedy)
        per_frame = values.new_zeros(count, values.shape[1]).index_copy(0, frames, values)
        return input.with_features(self._spread(features, _resized(per_frame, cells.extents[0]), cells))

    def _spread(self, features: Tensor, per_frame: Tensor, cells: Cells) -> Tensor:
        zeros = per_frame.new_zeros(features.shape[0], per_frame.shape[1])
        return functions.broadcast(zeros, per_frame, cells, "add")


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    """Each row is followed by its frame's row of `input_glob`."""

    def _spread(self, features: Tensor, per_frame: Tensor, cells: Cells) -> Tensor:
        return torch.cat([features, super()._spread(features, per_frame, cells)], 1)


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    """Each row plus its frame's row of `input_glob`."""

    def _spread(self, features: Tensor, per_frame: Tensor, cells: Cells) -> Tensor:
        return functions.broadcast(features, per_frame, cells, "add")


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    """Each row times its frame's row of `input_glob`."""

    def _spread(self, features: Tensor, per_frame: Tensor, cells: Cells) -> Tensor:
        return functions.broadcast(features, per_frame, cells, "multiply")


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalizes each frame's channels, with the biased variance. `weight` and `bias` are `[1, C]`."""

    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Rows) -> Rows:
        check_tensor(input, Rows, self)
        weight, bias = self.weight.view(-1), self.bias.view(-1)
        return input.with_features(
            functions.normalize_frames(input._F, _cells_by_frame(input), weight, bias, self.eps)
        )

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    """The same with a larger epsilon."""

    eps = 1e-6
