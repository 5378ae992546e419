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
from voxtool.torch.sparse import frames, operators, per_frame, rows as row_operators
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
    """The map of a layer that finds new outputs, and its sorted output cells."""
    if engine is not None:
        return cells.strided(geometry, engine)
    shape = [geometry.output_size(axis, size) for axis, size in enumerate(cells.extents[1:])]
    for size in shape:
        if not assume(size >= 1):
            geometry.output_shape(cells.extents[1:])  # It raises the error.
    extents = cells.extents[0], *shape
    coords, opposite, table, counter, first_rows = operators.strided_map(
        cells.coords, cells.extents, *operators.settings_of(geometry)
    )
    found = KernelMap(Table(table, counter), Table(opposite, counter), first_rows)
    return found, Cells(coords, extents, (*cells.path, geometry))


def onto(cells: Cells, target: Cells, geometry: Geometry, engine: Engine | None) -> KernelMap:
    """The map of a layer whose outputs are given. No cell repeats on either side."""
    if engine is not None:
        return cells.onto(target, geometry, engine)
    opposite, table, counter, first_rows = operators.onto_map(
        cells.coords, cells.extents, target.coords, target.extents, *operators.settings_of(geometry)
    )
    return KernelMap(Table(table, counter), Table(opposite, counter), first_rows)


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
    """`[outputs, C]`: a reduction of the rows that each output reads."""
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


def _for_operator(cells: Cells, *tensors: Tensor) -> tuple[Tensor, Shape]:
    if forward_ad._current_level >= 0:
        refuse_tangents(*tensors)
    return (cells.coords, cells.extents) if is_traced() else operators.arguments_for(cells)


def reduce_frames(features: Tensor, cells: Cells, reduction: str) -> Tensor:
    """`[B, C]`: each frame's `sum`, `mean` or `max`."""
    if reduction == "sum":
        return per_frame.sum_frames(features, *_for_operator(cells, features))
    return pool_frames(features, cells, reduction == "mean")


def broadcast(features: Tensor, values: Tensor, cells: Cells, operation: str) -> Tensor:
    """Each row, with its frame's row of `values` `[B, C]`. `operation` is `add` or `multiply`."""
    dtype, arguments = (
        torch.promote_types(features.dtype, values.dtype),
        _for_operator(cells, features, values),
    )
    return per_frame.broadcast(features.to(dtype), values.to(dtype), *arguments, operation)


def normalize_frames(features: Tensor, cells: Cells, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Instance norm, with the biased variance. `weight` and `bias` are `[C]`."""
    dtype, arguments = (
        torch.promote_types(features.dtype, torch.float32),
        _for_operator(cells, features, weight, bias),
    )
    return per_frame.instance_norm(features, *arguments, weight.to(dtype), bias.to(dtype), epsilon)[0]


def find_rows(cells: Cells, wanted: Tensor) -> Tensor:
    """See `rows.find_rows`."""
    return row_operators.find_rows(*_for_operator(cells), wanted)


def corners(cells: Cells, positions: Tensor) -> tuple[Tensor, Tensor]:
    """See `rows.corners`."""
    return row_operators.corners(*_for_operator(cells), positions)


def gather_rows(features: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """See `rows.gather_rows`."""
    if forward_ad._current_level >= 0:
        refuse_tangents(features)
    return row_operators.gather_rows(features, rows, weights)


def scatter_rows(values: Tensor, rows: Tensor, count: int, weights: Tensor | None, reduce: str) -> Tensor:
    """See `rows.scatter_rows`."""
    if forward_ad._current_level >= 0:
        refuse_tangents(values)
    return row_operators.scatter_rows(values, rows, count, weights, reduce)


def union(features: list[Tensor], parts: list[Cells]) -> tuple[Tensor, Tensor]:
    """The sums and the coordinates of the parts' sorted distinct cells."""
    if is_traced():
        return operators.union(features, [each.coords for each in parts], parts[0].extents)[:2]
    return _union(parts, *features)


def check_rows(features: Tensor, cells: Cells, engine: Engine | None) -> None:
    """Refuse features that are not one per row. An operator checks that for itself, as it runs."""
    if engine is not None and features.shape[0] != (rows := cells.coords.shape[0]):
        check_row_counts(features, rows)
