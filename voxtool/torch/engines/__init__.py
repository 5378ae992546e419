"""What computes on each device."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from voxtool.core.errors import DeviceError
from voxtool.core.extras import require
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.pool import Reduction
from voxtool.ops.rulebook import Level
from voxtool.torch.engines.cpu import CpuEngine
from voxtool.torch.engines.table import Built, Table


class Engine(Protocol):
    """Features are contiguous `[rows, C]`, and weights contiguous `[Cout, *kernel, Cin / groups]`.

    Both may hold any floats. Their shapes tell a convolution's groups. Without groups, a weight
    `[Cout, K, Cin]` may have any strides.
    """

    normalizes: bool
    """Whether the engine has BatchNorm kernels."""
    has_frame_kernels: bool
    """Whether it has the functions of `engines.cuda.frames` as methods."""

    def all_inside(self, coords: Tensor, extents: Shape) -> bool:
        """Whether every one of these contiguous int32 rows lies in the grid."""

    def bound_rows(self, coords: Tensor) -> tuple[list[int], list[int], bool]:
        """Of some contiguous int32 rows: each column's bounds, and whether it is known that none repeats."""

    def level(self, coords: Tensor, extents: Shape) -> Level:
        """The level of int32 rows. Bad rows raise `DataError`, here or in its first `build`."""

    def adopt(self, previous: Any, *tensors: Tensor) -> None:
        """Make tensors that the engine `previous` has used safe for this one."""

    def is_capturing(self) -> bool:
        """Whether the work goes into a caller's CUDA graph, so that nothing may wait for it."""

    def build(self, level: Level, geometry: Geometry, onto: Level | None = None) -> Built | None:
        """A layer's tables, or None if cells repeat. The levels have rows, and the output a valid grid."""

    def convolve(self, x: Tensor, weight: Tensor, table: Table, bias: Tensor | None = None) -> Tensor:
        """`[rows of the table, Cout]`, in the type of `x`."""

    def input_gradient(
        self, dy: Tensor, weight: Tensor, table: Table, mirrored: bool, groups: int = 1
    ) -> Tensor:
        """`convolve` with the weights transposed. `mirrored` reverses their offsets too."""

    def weight_gradient(self, x: Tensor, dy: Tensor, weight: Tensor, table: Table) -> Tensor:
        """In the shape and type of `weight`, from the forward table."""

    def bias_gradient(self, dy: Tensor) -> Tensor:
        """Each channel's sum, in float32 or float64."""

    def pool(self, x: Tensor, table: Table, reduction: Reduction) -> Tensor:
        """The reduction of the rows that each row reads."""

    def mean_gradient(self, dy: Tensor, forward: Table, backward: Table) -> Tensor:
        """The rows that make up a mean share its gradient evenly."""

    def maximum_gradient(self, x: Tensor, y: Tensor, dy: Tensor, table: Table) -> Tensor:
        """From the backward table. Each input that equals a maximum gets that maximum's gradient."""

    def first_maximum_gradient(self, x: Tensor, dy: Tensor, forward: Table, backward: Table) -> Tensor:
        """Only the input of the first offset that attains a maximum gets its gradient."""

    # These run the functions of `ops.cells`, `ops.points` and `ops.frames`, on tensors that have values.

    def find_rows(self, level: Level, cells: Tensor) -> Tensor: ...

    def corners(self, level: Level, positions: Tensor) -> tuple[Tensor, Tensor]: ...

    def gather_rows(self, features: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor: ...

    def scatter_rows(
        self, values: Tensor, rows: Tensor, count: int, weights: Tensor | None, reduce: str
    ) -> Tensor: ...

    def frame_rows(self, coords: Tensor, frames: int) -> Any: ...

    def reduce_frames(self, features: Tensor, rows: Any, reduce: str) -> Tensor: ...

    def broadcast(self, features: Tensor, rows: Any, per_frame: Tensor, operation: str) -> Tensor: ...

    def normalize_frames(
        self, features: Tensor, rows: Any, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]: ...

    def normalize_frames_gradients(
        self, features: Tensor, rows: Any, weight: Tensor, moments: Tensor, dy: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]: ...


class LiveLayer(Protocol):
    """What an engine asks of a convolution module, to compile its kernels ahead."""

    in_channels: int
    out_channels: int
    groups: int
    training: bool

    @property
    def conv1x1(self) -> bool: ...

    @property
    def inverse(self) -> bool: ...

    def geometry(self) -> Geometry | None: ...

    def count_offsets(self) -> int: ...

    def parameters(self) -> Iterator[Tensor]: ...


_CPU: Engine = CpuEngine()
live_layers: WeakSet[LiveLayer] = WeakSet()
"""Every convolution that exists. The first to run on a GPU has the kernels of all compiled side by side."""


def engine_for(tensor: Tensor) -> Engine:
    """The engine of a tensor's device. On a GPU, it is that of torch's current stream."""
    if tensor.is_cuda:
        return _cuda().current_engine(tensor.get_device(), live_layers)
    if not tensor.is_cpu:
        raise DeviceError(
            f"voxtool.torch has no kernels for {tensor.device}.",
            "Move the model and its input to cuda or cpu.",
        )
    return _CPU


@cache
def _cuda() -> Any:
    require("cupy", f"cuda{str(torch.version.cuda).partition('.')[0]}", "voxtool.torch on a GPU")
    return import_module("voxtool.torch.engines.cuda")
