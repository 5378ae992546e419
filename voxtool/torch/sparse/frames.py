"""Operations on the rows of whole frames, which need no kernel map. They take real tensors."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.core.limits import MAX_DIMS
from voxtool.ops.coalesce import coalesce
from voxtool.torch.engines import engine_for
from voxtool.torch.sparse.cells import Cells, check_row_counts

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_floats(features: Tensor) -> None:
    """Refuse features that no layer computes in."""
    if features.dtype not in FLOATS:
        raise DataError(f"The features are {features.dtype}.", "Convert them to a float type.")


def kernels_for(features: Tensor) -> Any:
    """The engine, if it has kernels of its own for these features. Else None: torch's operations serve."""
    engine = engine_for(features)
    suits = engine.has_frame_kernels and features.dtype in FLOATS and features.numel()
    return engine if suits and not torch._C._are_functorch_transforms_active() else None


def kernels_for_gradient(dy: Tensor) -> Any:
    """As `kernels_for`, but None for a gradient that has no plain memory, or is to be differentiated."""
    if dy._is_zerotensor() or dy.is_neg() or (dy.requires_grad and torch.is_grad_enabled()):
        return None
    return kernels_for(dy)


def _inside(features: Tensor, cells: Cells) -> Tensor:
    check_row_counts(features, cells.coords.shape[0])
    cells.check_inside(engine_for(features))
    return cells.coords


def dense(features: Tensor, cells: Cells, channels_first: bool) -> Tensor:
    """Contiguous `[B, C, *shape]` or `[B, *shape, C]`, zero elsewhere. A cell takes its first row."""
    if engine := kernels_for(features):
        return dense_by_kernels(features, cells, channels_first, engine)[0]
    check_row_counts(features, cells.coords.shape[0])
    cells.check(engine_for(features))
    coords, channels = cells.coords, features.shape[1:]
    if cells.repeats:
        coords, features = coords[cells.repeats.first], features[cells.repeats.first]
    if not channels_first:
        return features.new_zeros((*cells.extents, *channels)).index_put_(coords.unbind(1), features)
    batch, *axes = coords.unbind(1)
    result = features.new_zeros((cells.batch_size, *channels, *cells.shape))
    result[batch, ..., *axes] = features
    return result


def dense_by_kernels(
    features: Tensor, cells: Cells, channels_first: bool, engine: Any
) -> tuple[Tensor, Tensor]:
    """`dense`, and the cells' first rows, which its gradient needs."""
    check_row_counts(features, cells.coords.shape[0])
    first_rows = cells.first_rows(engine)
    return engine.dense(
        features.resolve_neg().contiguous(), first_rows, cells.extents, channels_first
    ), first_rows


def dense_gradient(
    dy: Tensor, cells: Cells, channels_first: bool, first_rows: Tensor | None = None
) -> Tensor:
    """The gradient of `dense`."""
    if dy.dim() == len(cells.extents) + 1 and (engine := kernels_for_gradient(dy)):
        first_rows = cells.first_rows(engine) if first_rows is None else first_rows
        return engine.dense_rows(
            dy.movedim(1, -1) if channels_first else dy, cells.coords, cells.extents, first_rows
        )
    cells.check(engine_for(dy))
    batch, *axes = cells.coords.unbind(1)
    rows = (dy[batch, ..., *axes] if channels_first else dy[batch, *axes]).contiguous()
    if cells.repeats:
        rows[cells.repeats.is_repeat] = 0
    return rows


def pool_frames(features: Tensor, cells: Cells, mean: bool) -> Tensor:
    """`[B, C]`: each frame's mean or maximum. A frame with no rows gives zeros."""
    if features.dim() == 2 and kernels_for(features):
        return pool_frames_by_kernels(features.resolve_neg().contiguous(), cells, mean)[0]
    frame_of = _inside(features, cells)[:, 0]
    sizes = frame_of.bincount(minlength=cells.batch_size).tolist()
    frames = features[frame_of.argsort(stable=True)].split(sizes)
    pool = torch.mean if mean else torch.amax
    return torch.stack([pool(rows, 0) if len(rows) else rows.sum(0, dtype=rows.dtype) for rows in frames])


def pool_frames_by_kernels(features: Tensor, cells: Cells, mean: bool) -> tuple[Tensor, Tensor | None]:
    """`pool_frames` of contiguous features, and the rows' order by frame, which its gradient needs."""
    return kernels_for(features).pool_frames(features, _inside(features, cells), cells.batch_size, mean)


def pool_frames_gradient(features: Tensor, coords: Tensor, maxima: Tensor | None, dy: Tensor) -> Tensor:
    """The rows that make up a mean, or that tie for a maximum, share its gradient evenly.

    It is in torch's own operations, so the tensors may be symbolic, and it has a gradient itself.
    """
    frame_of = coords[:, 0]
    takes_part = (
        torch.ones_like(features, dtype=torch.bool) if maxima is None else features == maxima[frame_of]
    )
    sharers = torch.zeros_like(dy, dtype=torch.int32).index_add(0, frame_of, takes_part.int())
    shares = dy.to(torch.promote_types(dy.dtype, torch.float32)) / sharers.clamp(min=1)
    return shares.to(dy.dtype)[frame_of].where(takes_part, 0)


def union(features: Sequence[Tensor], parts: Sequence[Cells]) -> tuple[Tensor, Tensor, Tensor]:
    """The sums and the coordinates of the parts' sorted distinct cells, and each row's cell."""
    dtype = reduce(torch.promote_types, [each.dtype for each in features])
    features = [each.to(dtype).resolve_neg().contiguous() for each in features]
    if (engine := kernels_for(max(features, key=Tensor.numel))) and not engine.is_capturing():
        for each, part in zip(features, parts, strict=True):
            check_row_counts(each, part.coords.shape[0])
        if len({each.shape[1:] for each in features}) == 1 and len(parts[0].extents) <= MAX_DIMS + 1:
            found = engine.union(features, [part.readable() for part in parts], parts[0].extents)
            if found is not None:
                return found
    coords = torch.cat([_inside(*each) for each in zip(features, parts, strict=True)])
    values = torch.cat(list(features))
    rows = values.flatten(1)
    if rows.dtype == torch.bfloat16:  # NumPy and CuPy need an extra for it.
        rows = rows.float()
    merged = coalesce(coords, rows, shape=parts[0].extents)
    sums, cells, cell_of = (
        torch.from_dlpack(each).to(copy=coords.is_cuda)  # On a GPU, from CuPy's memory to torch's.
        for each in (merged.features, merged.coords, merged.inverse)
    )
    # Autograd would refuse a change in place to a view.
    return sums.to(values.dtype).view(len(cells), *values.shape[1:]).detach(), cells, cell_of
