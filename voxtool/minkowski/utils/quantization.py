"""From points to distinct cells, as a dataset does before it makes a batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.core.limits import MAX_CELLS, check_grid
from voxtool.minkowski.grids import whole_cells
from voxtool.minkowski.utils.arrays import as_tensor
from voxtool.torch.sparse.repeats import Repeats

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def _check_matrix(array: Any) -> None:
    if not isinstance(array, Tensor | np.ndarray) or array.ndim != 2 or not array.shape[1]:
        raise DataError("The coordinates are not a matrix.", "Give an array or a tensor [N, D].")


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The uint64 FNV-1 hash of each row, with a value in place of a byte."""
    _check_matrix(arr)
    hashes = np.full(len(arr), _FNV_BASIS)
    for column in arr.T:
        hashes = hashes * _FNV_PRIME ^ column.astype(np.int64).view(np.uint64)
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The uint64 row-major number of each row within the rows' bounding box."""
    _check_matrix(arr)
    cells = (arr - arr.min(0)).astype(np.int64)
    check_grid(sizes := (cells.max(0) + 1).tolist(), "bounding box")
    return np.ravel_multi_index(tuple(cells.T), sizes).astype(np.uint64)


def _first_seen(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Each distinct row's first place, in ascending order, and each row's number among those."""
    keys, count = cells.new_zeros(len(cells), dtype=torch.int64), 1
    for column in cells.long().T if len(cells) else ():
        low, high = map(int, column.aminmax())
        if count * (high - low + 1) > MAX_CELLS:  # Numbering the keys so far makes room for this column.
            keys, count = Repeats(keys).group_of, len(cells)
        keys, count = keys * (high - low + 1) + (column - low), count * (high - low + 1)
    return Repeats(keys).first_seen()


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """Each cell's first row, and each row's cell. Neither depends on the tensor stride."""
    _check_matrix(coordinates)
    return _first_seen(whole_cells(coordinates))


def _scaled(coordinates: Any, size: Any) -> Any:
    """The division is in the arrays' own library and type, so that its rounding is the caller's."""
    sizes = np.asarray(size.cpu() if isinstance(size, Tensor) else size)
    if sizes.shape not in ((), coordinates.shape[1:]) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise OptionError(f"quantization_size is {size}.", "Give a positive number, or one for each column.")
    if not sizes.ndim:
        return coordinates if size == 1 else coordinates / (size if np.isscalar(size) else sizes.item())
    if isinstance(coordinates, Tensor):
        return coordinates / torch.as_tensor(sizes, dtype=torch.float32, device=coordinates.device)
    return coordinates / sizes


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """The distinct cells `floor(coordinates / quantization_size)`, in first-seen order.

    Returns:
        The int32 cells, then whichever of these apply: their first points' features, their labels, their
        first points' rows, and each point's cell. A cell whose points' labels differ gets `ignore_label`. As
        in MinkowskiEngine, the cells and rows are tensors unless NumPy coordinates come with labels.
    """
    _check_matrix(coordinates)
    if any(each is not None and len(each) != len(coordinates) for each in (features, labels)):
        raise DataError(
            "The features or labels differ in length from the coordinates.", "Give one for each point."
        )
    if return_maps_only and labels is not None:
        raise OptionError("return_maps_only does not go with labels.", "Leave one of them out.")
    scaled = coordinates if quantization_size is None else _scaled(coordinates, quantization_size)
    cells = whole_cells(as_tensor(scaled).to(device))
    first, inverse = _first_seen(cells)
    if return_maps_only:
        return (first, inverse) if return_inverse else first
    shared = (
        [] if labels is None else [_shared_labels(as_tensor(labels).to(device), first, inverse, ignore_label)]
    )
    results: list[Any] = [cells[first], *shared, *[first] * return_index, *[inverse] * return_inverse]
    if labels is not None and isinstance(coordinates, np.ndarray):
        results = [each.cpu().numpy() for each in results]
    if features is not None:
        rows = first.to(features.device) if isinstance(features, Tensor) else first.cpu().numpy()
        results.insert(1, features[rows])
    return results[0] if len(results) == 1 else tuple(results)


def _shared_labels(labels: Tensor, first: Tensor, inverse: Tensor, ignore_label: int) -> Tensor:
    if labels.numel() != len(inverse):
        raise DataError(f"The labels have the shape {list(labels.shape)}.", "Give one for each point.")
    labels = labels.flatten()
    labels = labels if labels.is_floating_point() else labels.long()
    shared = labels[first]
    return shared.index_fill_(0, inverse[labels != shared[inverse]], ignore_label)
