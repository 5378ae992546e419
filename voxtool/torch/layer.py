"""What convolution and pooling layers share: finding or building their rulebook."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from voxtool.core.errors import DataError, OptionError, VoxtoolError
from voxtool.core.geometry import Geometry, PerAxis, per_axis
from voxtool.torch.core import SparseConvTensor, check_row_counts, known_rows, rows_of
from voxtool.torch.engines import Engine
from voxtool.torch.rulebooks.books import Book, spconv_geometry
from voxtool.torch.rulebooks.routes import Route
from voxtool.torch.rulebooks.rows import GridRows

_MOST_VOXELS = "max_num_voxels_during_training"


class SparseModule(nn.Module):
    """A module that `SparseSequential` gives the sparse tensor itself, and not only its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""


def geometry_of(layer: Any) -> Geometry:
    """The geometry of one of spconv's layers or of ours, from its attributes as they are now."""
    transposed = getattr(layer, "transposed", False)
    return spconv_geometry(
        tuple(layer.kernel_size),
        tuple(layer.stride),
        tuple(layer.padding),
        tuple(layer.dilation),
        tuple(layer.output_padding) if transposed else (),
        layer.subm,
        transposed,
    )


class KernelLayer(SparseModule):
    """A layer that slides a kernel over the grid."""

    inverse = transposed = False
    geometry = geometry_of

    def __init__(
        self,
        ndim: int,
        settings: Sequence[PerAxis],
        subm: bool,
        indice_key: str | None,
        algo: Any,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        names = ("kernel_size", "stride", "padding", "dilation")
        self.kernel_size, self.stride, self.padding, self.dilation = (
            list(per_axis(name, value, ndim, int(name != "padding")))
            for name, value in zip(names, settings, strict=True)
        )
        self.ndim, self.subm, self.indice_key, self.algo = ndim, subm, indice_key, algo
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm and not self.inverse:
            self.register_buffer(_MOST_VOXELS, torch.zeros(1, dtype=torch.int32))
            self._register_load_state_dict_pre_hook(_allow_missing_count)

    def get_max_num_voxels(self) -> torch.Tensor | None:
        """With `record_voxel_count`, int32 `[1]`: the most output rows so far."""
        return getattr(self, _MOST_VOXELS, None)

    def describe(self) -> str:
        """The layer, as an error names it."""
        key = "" if self.indice_key is None else f" (indice_key {self.indice_key!r})"
        return f"{self._sparse_unique_name or self.name or type(self).__name__}{key}"

    def _route(self, x: SparseConvTensor, engine: Engine) -> tuple[Route, GridRows, dict[Any, Book]]:
        """How features move, the output's rows, and the output's `indice_dict`."""
        try:
            key, books = self.indice_key, x.indice_dict
            book = books.get(key)
            if self.inverse:
                book = self._partner(book)
                _check_same_rows(x, book.target)
                return book.inverse, book.source.pristine(), books
            geometry = geometry_of(self)
            if book is not None:
                if book.geometry is not geometry or not self.subm:
                    self._check_shared(book, geometry)
                return book.route, _check_same_rows(x, book.source), books
            source = rows_of(x)
            check_row_counts(x._features, source)
            if len(source.shape) != self.ndim:
                raise DataError(
                    f"The input has {len(source.shape)} spatial axes, not {self.ndim}.",
                    "Use the layer with that many.",
                )
            if self.subm:
                route, target = source.submanifold(geometry, engine), source
            else:
                route, target = source.strided(geometry, engine)
                if self.record_voxel_count:
                    getattr(self, _MOST_VOXELS).clamp_(min=target.count)
        except VoxtoolError as error:
            raise error.at(self.describe()) from None
        return route, target, books if key is None else {**books, key: Book(geometry, source, route, target)}

    def _partner(self, book: Book | None) -> Book:
        if book is None or book.geometry.mode == "submanifold":
            raise OptionError(
                "No earlier strided, transposed or pooling layer has this key.",
                "Give an inverse layer the indice_key of the layer that it undoes.",
            )
        if tuple(self.kernel_size) != book.geometry.kernel:
            raise OptionError(
                f"The kernel is {self.kernel_size}, but the layer that it undoes has {book.ksize}.",
                "Give both the same kernel_size.",
            )
        return book

    def _check_shared(self, book: Book, geometry: Geometry) -> None:
        if not self.subm or book.geometry != geometry:
            raise OptionError(
                f"The key already names a {book.geometry.mode} rulebook with the kernel {book.ksize} and the "
                f"dilation {book.dilation}.",
                "Share a key only among submanifold layers with one kernel and dilation.",
            )

    def extra_repr(self) -> str:
        settings = ("kernel_size", "stride", "padding", "dilation", "indice_key")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in settings)


def _check_same_rows(x: SparseConvTensor, rows: GridRows) -> GridRows:
    """`rows`, which a cached rulebook starts from, once it is certain that `x` has them."""
    if known_rows(x) is not rows:
        same_grid = (x.batch_size, *x.spatial_shape) == rows.extents
        if not (same_grid and x._features.device == rows.coords.device and rows.same_as(x.indices)):
            raise DataError(
                f"The cached rulebook was built for other voxels: {rows.count:,} on the grid {rows.shape}, "
                f"where the input has {len(x.indices):,} on {list(x.spatial_shape)}.",
                "Use a new indice_key wherever the voxels, their order, their grid or their device change.",
            )
        rows = rows.pristine()
    check_row_counts(x._features, rows)
    return rows


def _allow_missing_count(state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.setdefault(prefix + _MOST_VOXELS, torch.zeros(1, dtype=torch.int32))
