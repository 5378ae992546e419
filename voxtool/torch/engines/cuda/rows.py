"""The operations on points and frames, as methods of the CUDA engine."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from voxtool.ops.points import cuda as points
from voxtool.ops.rulebook import Level
from voxtool.torch.engines.cuda.stream import TorchStream
from voxtool.torch.engines.precision import PRECISIONS


def typed(operation: Callable[..., Any]) -> Any:
    """A method for an operation that takes the name of its first array's type after that array."""

    def method(stream: TorchStream, values: Tensor, *others: Any) -> Any:
        return operation(stream, values, PRECISIONS[values.dtype], *others)

    return method


def corners(stream: TorchStream, level: Level, positions: Tensor) -> tuple[Tensor, Tensor]:
    """See `ops.points`."""
    return points.corners(stream, level, positions, PRECISIONS[positions.dtype])
