"""MinkowskiEngine's enumerations, and its settings for the whole process."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from voxtool.core.errors import OptionError

Member = TypeVar("Member", bound=Enum)


class _Numbered(Enum):
    """Projects index these by `int(member)`, as MinkowskiEngine's compiled enumerations allow."""

    def __int__(self) -> int:
        return self.value

    __index__ = __int__


class RegionType(_Numbered):
    """The shape of a kernel. `CUSTOM` is refused, as it is by MinkowskiEngine 0.5."""

    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


class SparseTensorQuantizationMode(Enum):
    """How the rows of one cell are merged. `RANDOM_SUBSAMPLE` takes the first."""

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class SparseTensorOperationMode(Enum):
    """Whether a tensor that is given no manager makes its own."""

    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class PoolingMode(_Numbered):
    """A reduction. The last word chooses among MinkowskiEngine's kernels, and changes no result."""

    LOCAL_SUM_POOLING = 0
    LOCAL_AVG_POOLING = 1
    LOCAL_MAX_POOLING = 2
    GLOBAL_SUM_POOLING_DEFAULT = 3
    GLOBAL_AVG_POOLING_DEFAULT = 4
    GLOBAL_MAX_POOLING_DEFAULT = 5
    GLOBAL_SUM_POOLING_KERNEL = 6
    GLOBAL_AVG_POOLING_KERNEL = 7
    GLOBAL_MAX_POOLING_KERNEL = 8
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 9
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 10
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 11


class MinkowskiAlgorithm(_Numbered):
    """A choice among MinkowskiEngine's kernels. No result depends on it."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class ConvolutionMode(_Numbered):
    """A choice among MinkowskiEngine's kernels. No result depends on it."""

    DEFAULT = 0
    DIRECT_GEMM = 1
    COPY_GEMM = 2


class CoordinateMapType(_Numbered):
    """Where MinkowskiEngine keeps cells. Here they are always beside their features."""

    CPU = 0
    CUDA = 1


class GPUMemoryAllocatorType(_Numbered):
    """Where memory comes from. Here it is always torch's, so `CUDA` is refused."""

    PYTORCH = 0
    CUDA = 1


def member(name: str, value: Any, kind: type[Member]) -> Member:
    """`value`, which must be a member of `kind`."""
    if not isinstance(value, kind):
        raise OptionError(f"{name} is {value!r}.", f"Give a member of {kind.__name__}.")
    return value


def check_hints(allocator_type: Any, minkowski_algorithm: Any) -> None:
    """The two arguments with which tensors and managers tune MinkowskiEngine."""
    if allocator_type not in (None, GPUMemoryAllocatorType.PYTORCH):
        raise OptionError(
            f"allocator_type={allocator_type} is not supported.", "Leave it out: all memory is torch's."
        )
    if minkowski_algorithm is not None:
        member("minkowski_algorithm", minkowski_algorithm, MinkowskiAlgorithm)


@dataclass
class _Sharing:
    mode: SparseTensorOperationMode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    manager: Any = None


_sharing = _Sharing()


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Choose whether new tensors share the global manager."""
    _sharing.mode = member("operation_mode", operation_mode, SparseTensorOperationMode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    """What `set_sparse_tensor_operation_mode` chose."""
    return _sharing.mode


def global_coordinate_manager() -> Any:
    """The shared manager, or None."""
    return _sharing.manager


def set_global_coordinate_manager(coordinate_manager: Any) -> None:
    """Make this the shared manager."""
    _sharing.manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    """Let go of the shared manager, which holds every cell and kernel map that it has seen."""
    _sharing.manager = None
