"""What convolution and pooling layers share: finding or building their rulebook."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from voxtool.core.errors import DataError, OptionError, VoxtoolError
from voxtool.core.geometry import Geometry, PerAxis, per_axis
from voxtool.torch.core import SparseConvTensor, known_cells, with_cells
from voxtool.torch.engines import Engine
from voxtool.torch.indice_data import IndiceData, LayerRulebook, adopted, geometry_of
from voxtool.torch.indices import Indices
from voxtool.torch.sparse import functions
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.maps import KernelMap

_MOST_VOXELS = "max_num_voxels_during_training"


class SparseModule(nn.Module):
    """A module that `SparseSequential` gives the sparse tensor itself, and not only its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""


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

    def _load_weight_different_layout(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """The hook, by this name, that a layer which spconv pickled runs before it loads a state dict."""
        if _MOST_VOXELS in self._buffers:
            _allow_missing_count(state, prefix)

    def describe(self) -> str:
        """The layer, as an error names it."""
        key = "" if self.indice_key is None else f" (indice_key {self.indice_key!r})"
        return f"{self._sparse_unique_name or self.name or type(self).__name__}{key}"

    def _kernel_map(
        self, x: SparseConvTensor, features: Tensor, engine: Engine | None
    ) -> tuple[Tensor, KernelMap, Indices, dict[Any, IndiceData]]:
        """The features to use, the layer's map, and the output's indices and `indice_dict`."""
        try:
            key, cached = self.indice_key, x.indice_dict
            data = cached.get(key)
            if data is not None and not isinstance(data, LayerRulebook):
                data = adopted(data, x.batch_size, features.device)
            if self.inverse:
                data = self._partner(data)
                features, _ = _on_cached_rows(x, features, data.target, engine)
                return features, data.kernel_map.inverted(), data.source.unedited(), cached
            geometry = geometry_of(self)
            if data is not None:
                if data.geometry is not geometry or not self.subm:
                    self._check_shared(data, geometry)
                features, indices = _on_cached_rows(x, features, data.source, engine)
                return features, data.kernel_map, indices, cached
            source = with_cells(x, engine)
            cells = source.cells
            assert cells is not None
            functions.check_rows(features, cells, engine)
            self._check_axes(cells)
            if self.subm:
                found, target = functions.submanifold(cells, geometry, engine), source
            else:
                found, outputs = functions.strided(cells, geometry, engine)
                target = Indices(None, outputs)
                functions.expect_rows(outputs.coords, self.training)
                self._count_voxels(outputs)
        except VoxtoolError as error:
            raise error.at(self.describe()) from None
        if key is not None:
            cached = {**cached, key: LayerRulebook(geometry, source, found, target, self.algo)}
        return features, found, target, cached

    def _check_axes(self, cells: Cells) -> None:
        if len(cells.extents) != self.ndim + 1:
            raise DataError(
                f"The input has {len(cells.shape)} spatial axes, not {self.ndim}.",
                "Use the layer with that many.",
            )

    def _count_voxels(self, outputs: Cells) -> None:
        if self.record_voxel_count:
            getattr(self, _MOST_VOXELS).clamp_(min=outputs.coords.shape[0])

    def _partner(self, data: LayerRulebook | None) -> LayerRulebook:
        if data is None or data.geometry.mode == "submanifold":
            raise OptionError(
                "No earlier strided, transposed or pooling layer has this key.",
                "Give an inverse layer the indice_key of the layer that it undoes.",
            )
        if tuple(self.kernel_size) != data.geometry.kernel:
            raise OptionError(
                f"The kernel is {self.kernel_size}, but the layer that it undoes has {data.ksize}.",
                "Give both the same kernel_size.",
            )
        return data

    def _check_shared(self, data: LayerRulebook, geometry: Geometry) -> None:
        ours, theirs = geometry, data.geometry
        if not self.subm or (ours.mode, ours.kernel, ours.dilation) != (
            theirs.mode,
            theirs.kernel,
            theirs.dilation,
        ):
            raise OptionError(
                f"The key already names a {theirs.mode} rulebook with the kernel {data.ksize} and the "
                f"dilation {data.dilation}.",
                "Share a key only among submanifold layers with one kernel and dilation.",
            )

    def extra_repr(self) -> str:
        settings = ("kernel_size", "stride", "padding", "dilation", "indice_key")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in settings)


def _on_cached_rows(
    x: SparseConvTensor, features: Tensor, start: Indices, engine: Engine | None
) -> tuple[Tensor, Indices]:
    """The features and indices of `x`, once it is certain that it has the rows where a cached map starts."""
    cells, indices = start.cells, x._indices
    assert cells is not None
    if known_cells(x) is not cells:
        cause = "The cached rulebook was built for other voxels."
        remedy = "Use a new indice_key wherever the voxels, their order, their grid or their device change."
        if (x.batch_size, *x.spatial_shape) != cells.extents or features.device != cells.coords.device:
            raise DataError(cause, remedy)
        features = functions.on_same_rows(
            features, indices.rows(), Indices(None, cells).rows(), cause, remedy
        )
        indices = indices.holding(cells)
    functions.check_rows(features, cells, engine)
    return features, indices


def _allow_missing_count(state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.setdefault(prefix + _MOST_VOXELS, torch.zeros(1, dtype=torch.int32))
