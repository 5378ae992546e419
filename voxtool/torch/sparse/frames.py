"""Operations on the rows of whole frames, which need no kernel map. They take real tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxtool.ops.coalesce import coalesce
from voxtool.torch.engines import engine_for
from voxtool.torch.sparse.cells import Cells, check_row_counts


def _checked(features: Tensor, cells: Cells) -> Tensor:
    check_row_counts(features, cells.coords.shape[0])
    cells.check(engine_for(features))
    return cells.coords


def dense(features: Tensor, cells: Cells, channels_first: bool) -> Tensor:
    """Contiguous `[B, C, *shape]` or `[B, *shape, C]`, zero elsewhere. A cell takes its first row."""
    coords, channels = _checked(features, cells), features.shape[1:]
    if cells.repeats:
        coords, features = coords[cells.repeats.first], features[cells.repeats.first]
    if not channels_first:
        return features.new_zeros((*cells.extents, *channels)).index_put_(coords.unbind(1), features)
    batch, *axes = coords.unbind(1)
    result = features.new_zeros((cells.batch_size, *channels, *cells.shape))
    result[batch, ..., *axes] = features  # type: ignore[index]
    return result


def dense_gradient(dy: Tensor, cells: Cells, channels_first: bool) -> Tensor:
    """The gradient of `dense`."""
    cells.check(engine_for(dy))
    batch, *axes = cells.coords.unbind(1)
    rows = (dy[batch, ..., *axes] if channels_first else dy[batch, *axes]).contiguous()
    if cells.repeats:
        rows[cells.repeats.is_repeat] = 0
    return rows


def pool_frames(features: Tensor, cells: Cells, mean: bool) -> Tensor:
    """`[B, C]`: each frame's mean or maximum. A frame with no rows gives zeros."""
    frame_of = _checked(features, cells)[:, 0]
    sizes = frame_of.bincount(minlength=cells.batch_size).tolist()
    frames = features[frame_of.argsort(stable=True)].split(sizes)
    reduce = torch.mean if mean else torch.amax
    return torch.stack([reduce(rows, 0) if len(rows) else rows.sum(0, dtype=rows.dtype) for rows in frames])


def union(features: Sequence[Tensor], parts: Sequence[Cells]) -> tuple[Tensor, Tensor, Tensor]:
    """The sums and the coordinates of the parts' sorted distinct cells, and each row's cell."""
    coords = torch.cat([_checked(*each) for each in zip(features, parts, strict=True)])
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
