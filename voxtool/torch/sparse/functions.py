"""What a front end calls. With an engine, a function runs it directly; with None, it calls an operator.

An operator costs several times as much Python as a direct call, and whole models are bound by the host.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import guard_or_true

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import Geometry, Shape
from voxtool.ops.pool import Reduction
from voxtool.torch.engines import Engine, engine_for
from voxtool.torch.engines.table import Table
from voxtool.torch.sparse import frames, operators
from voxtool.torch.sparse.autograd import Convolve, Dense, Pool, PoolFrames, Union, quick_apply
from voxtool.torch.sparse.cells import Cells, check_row_counts
from voxtool.torch.sparse.maps import KernelMap

_convolve, _dense, _pool, _pool_frames, _union = map(quick_apply, (Convolve, Dense, Pool, PoolFrames, Union))


def is_traced() -> bool:
    """Whether torch is compiling, exporting or watching this thread's operators."""
    return is_compiling() or bool(_len_torch_dispatch_stack() or get_eval_frame_callback())


def direct_engine(features: Tensor) -> Engine | None:
    """The engine to give the other functions."""
    if forward_ad._current_level >= 0:
        refuse_tangents(features)
    return None if is_traced() else engine_for(features)


def refuse_tangents(*tensors: Tensor | None) -> None:
    """The kernels know nothing of forward-mode tangents, which would vanish."""
    if any(each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise OptionError(
            "voxtool.torch has no forward-mode differentiation.", "Use backward() or torch.autograd.grad."
        )


def cells_of(indices: Tensor, extents: Shape, device: torch.device, engine: Engine | None) -> Cells:
    """The cells that a model's `indices` hold now."""
    if engine is None:
        return Cells(operators.cells(indices.to(device), extents), extents)
    if torch.jit.is_tracing():
        raise OptionError(
            "torch.jit.trace cannot see sparse layers, so it would keep this input's rulebooks.",
            "Use torch.export or voxtool.torch.freeze.",
        )
    return Cells.copy_of(indices, extents, device)


def on_same_rows(features: Tensor, rows: Tensor, expected: Tensor, cause: str, remedy: str) -> Tensor:
    """The features of `rows`, once it is certain that those equal `expected`. It waits for the GPU."""
    if is_traced():
        return operators.on_same_rows(features, rows, expected, cause, remedy)
    if not torch.equal(rows.to(expected.device), expected):
        raise DataError(cause, remedy)
    return features


def submanifold(cells: Cells, geometry: Geometry, engine: Engine | None) -> KernelMap:
    """The map of a submanifold layer."""
    if engine is not None:
        return cells.submanifold(geometry, engine)
    if (key := (geometry.kernel, geometry.dilation)) not in cells.submanifolds:
        table, counter, first_rows = operators.submanifold_map(cells.coords, cells.extents, *key)
        cells.submanifolds[key] = KernelMap(Table(table, counter), None, first_rows)
    return cells.submanifolds[key]


def strided(cells: Cells, geometry: Geometry, engine: Engine | None) -> tuple[KernelMap, Cells]:
    """The map of a regular or transposed layer, and its sorted output cells."""
    if engine is not None:
        return cells.strided(geometry, engine)
    shape = [geometry.output_size(axis, size) for axis, size in enumerate(cells.extents[1:])]
    for size in shape:
        if not assume(size >= 1):
            geometry.output_shape(cells.extents[1:])  # It raises the error.
    extents = cells.extents[0], *shape
    axes = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, geometry.output_padding
    coords, opposite, table, counter, first_rows = operators.strided_map(
        cells.coords, cells.extents, geometry.mode, *axes
    )
    found = KernelMap(Table(table, counter), Table(opposite, counter), first_rows)
    return found, Cells(coords, extents, (*cells.path, geometry))


def assume(condition: Any) -> bool:
    """Whether a condition on sizes holds. One that depends on the data is checked on each run."""
    if guard_or_true(condition):
        torch._check(condition)
        return True
    return False


def expect_rows(coords: Tensor, training: bool) -> None:
    """Promise the compiler that a level has enough rows for BatchNorm, which asks."""
    if is_compiling():
        assume(coords.shape[0] >= (2 if training else 1))


def _arguments(key: object, found: KernelMap) -> tuple[object, ...]:
    name, opposite = (
        None if key is None else str(key),
        None if found.opposite is None else found.opposite.sources,
    )
    return name, found.table.sources, opposite, found.table.counter, found.first_rows, found.inverse


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, found: KernelMap, engine: Engine | None, key: object
) -> Tensor:
    """`[outputs, Cout]`, from contiguous `[inputs, Cin]` and `[Cout, *kernel, Cin]`. `key` is a name."""
    if engine is None:
        return operators.convolve(x, weight, bias, *_arguments(key, found))
    if torch.is_grad_enabled():
        return _convolve(x, weight, bias, found, engine)
    return engine.convolve(x, weight, found.forward(), bias)


def pool(x: Tensor, reduction: Reduction, found: KernelMap, engine: Engine | None, key: object) -> Tensor:
    """`[outputs, C]`: the mean or the maximum of the rows that each output reads."""
    if engine is None:
        return operators.pool(x, reduction, *_arguments(key, found))
    return _pool(x.contiguous(), found, reduction, engine)


def _needs_node(features: Tensor) -> bool:
    """Whether autograd must follow work that it cannot see, because an engine's kernels do it."""
    return features.requires_grad and torch.is_grad_enabled() and frames.kernels_for(features) is not None


def dense(features: Tensor, cells: Cells, channels_first: bool) -> Tensor:
    """See `frames.dense`."""
    if is_traced():
        return operators.dense(features, cells.coords, cells.extents, channels_first)
    return (_dense if _needs_node(features) else frames.dense)(features, cells, channels_first)


def pool_frames(features: Tensor, cells: Cells, mean: bool) -> Tensor:
    """See `frames.pool_frames`."""
    if is_traced():
        return operators.pool_frames(features, cells.coords, cells.extents, mean)
    if features.dim() == 2 and _needs_node(features):
        return _pool_frames(features.resolve_neg().contiguous(), cells, mean)
    return frames.pool_frames(features, cells, mean)


def union(features: list[Tensor], parts: list[Cells]) -> tuple[Tensor, Tensor]:
    """The sums and the coordinates of the parts' sorted distinct cells."""
    if is_traced():
        return operators.union(features, [each.coords for each in parts], parts[0].extents)[:2]
    return _union(parts, *features)


def check_rows(features: Tensor, cells: Cells, engine: Engine | None) -> None:
    """Refuse features that are not one per row. An operator checks that for itself, as it runs."""
    if engine is not None:
        check_row_counts(features, cells.coords.shape[0])
