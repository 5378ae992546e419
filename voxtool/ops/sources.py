"""Coordinates that come as more than an array: our own results, and other libraries' sparse tensors."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from voxtool.core.errors import DataError
from voxtool.core.results import OF_INPUT, VOXEL_ATTRS, Prepared, Result, Voxels

KEPT = (*OF_INPUT, "batch_ids", "frame_values")
"""The fields that a rulebook or a network takes over from its voxels."""
_OF_JOB = ("source", "source_checksum", "options")


def without_job(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of something made from a result, which a rerun must not take for that result."""
    return {name: value for name, value in attrs.items() if name not in _OF_JOB}


def _own(result: Any) -> Prepared:
    if getattr(result, "coords", None) is None:
        raise DataError(f"A {type(result).__name__} has no coordinates.", "Give voxels, or an array of rows.")
    result = result.trimmed() if hasattr(result, "trimmed") else result
    fields = {name: getattr(result, name, None) for name in (*KEPT, "shape", "spatial_shape", "batch_size")}
    attrs = without_job(result.attrs)
    attrs.pop("inverse_of", None)
    if isinstance(result, Voxels):
        attrs |= {name: getattr(result, name) for name in VOXEL_ATTRS}
    if "inverse" in vars(result):
        fields["input_inverse"] = result.inverse
    return Prepared(coords=result.coords, attrs=attrs, **fields)


def _reading(reading: Any) -> Prepared:
    if reading.is_points:
        raise DataError(f"{reading.source} was read as points.", "Make voxels of them with voxtool.voxelize.")
    names = ("coords", "features", "labels", "core", "spatial_shape", "batch_size", "batch_ids")
    # These stay out of a reading's `attrs`, which count in its checksum.
    notes = {
        name: value for name in ("halo", "ignore_label") if (value := getattr(reading, name)) is not None
    }
    return Prepared(
        **{name: getattr(reading, name) for name in names},
        attrs=notes | reading.attrs,
        frame_values=reading.frame_values or None,
    )


@cache
def _is_sparse(layout: Any) -> bool:
    return "sparse" in str(layout)


def _torch(tensor: Any) -> Prepared | None:
    if not _is_sparse(tensor.layout):
        return None
    tensor = tensor.detach() if tensor.is_sparse else tensor.detach().to_sparse_coo()
    shape = tuple(tensor.shape[: tensor.sparse_dim()])
    return Prepared(coords=tensor._indices().T, features=tensor._values(), shape=shape)


def _paddle(tensor: Any) -> Prepared | None:
    if not tensor.is_sparse():
        return None
    tensor = tensor.to_sparse_coo(len(tensor.shape)) if tensor.is_sparse_csr() else tensor
    indices = tensor.indices()
    return Prepared(coords=indices.T, features=tensor.values(), shape=tuple(tensor.shape[: indices.shape[0]]))


def _scipy(array: Any) -> Prepared:
    """CuPy's sparse matrices have SciPy's interface."""
    array = array.tocoo()
    return Prepared(
        coords=np.stack(getattr(array, "coords", None) or (array.row, array.col), axis=1),
        features=array.data,
        shape=tuple(map(int, array.shape)),
    )


def _spconv(tensor: Any) -> Prepared:
    grid = {"spatial_shape": tuple(map(int, tensor.spatial_shape)), "batch_size": int(tensor.batch_size)}
    return Prepared(coords=tensor.indices, features=tensor.features, **grid)  # type: ignore[arg-type]


@cache
def _reader(kind: type) -> Callable[[Any], Prepared | None] | None:
    """By the type's methods, so that none of these libraries need be imported."""
    if issubclass(kind, Result):
        return _own
    marks = {
        "is_points": _reading,
        "sparse_dim": _torch,
        "is_sparse_coo": _paddle,
        "tocoo": _scipy,
        "replace_feature": _spconv,
    }
    if kind.__module__.startswith("paddle"):  # It mimics more of torch with every release.
        del marks["sparse_dim"]
    return next((read for mark, read in marks.items() if hasattr(kind, mark)), None)


def unpack(value: Any) -> Prepared | None:
    """The rows, features and grid of a result, a `Reading` or a sparse tensor; None for anything else."""
    read = _reader(type(value))  # type: ignore[arg-type]
    return read and read(value)


def has_inferred_grid(value: Any, unpacked: Prepared | None) -> bool:
    """Whether the grid of `value` follows from its rows, or from those that they were made from."""
    if (source := getattr(value, "grid_source", None)) not in (None, "attribute"):
        return bool(source == "inferred")
    return unpacked is None or unpacked.attrs.get("fitted") == "grid"


def noting_grid(attrs: Mapping[str, Any], inferred: bool) -> dict[str, Any]:
    """A result's `attrs`, with `fitted` saying whether a later layer may enlarge its grid."""
    noted = dict(attrs)
    if "origin" not in noted:
        noted.pop("fitted", None)
        return noted | {"fitted": "grid"} if inferred else noted
    if (
        "fitted" in noted
    ):  # Beside an origin it also says that this followed the points, so it is never added.
        noted["fitted"] = "grid" if inferred else "origin"
    return noted


def categorical_columns(value: Any) -> tuple[int, ...]:
    """The features of a `Reading` that hold classes, instance numbers or flags. Arrays name none."""
    return getattr(value, "categorical", ())
