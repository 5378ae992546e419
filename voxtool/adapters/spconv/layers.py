"""Wrappers for spconv's layers. Its kernels get distinct cells only, and torch's operations do the rest."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from spconv.pytorch.conv import SparseConvolutionBase
from spconv.pytorch.pool import SparseAvgPool, SparseMaxPool
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from voxtool.adapters.spconv.patching import Patch
from voxtool.core.errors import OptionError
from voxtool.torch.engines import engine_for
from voxtool.torch.recording import Recorder
from voxtool.torch.sparse.cells import Cells
from voxtool.torch.sparse.repeats import Repeats


def _version(indices: Tensor) -> int:
    return 0 if indices.is_inference() else indices._version


class Layers:
    """Gives repeated cells the rule of `voxtool.torch`, and tells a recorder of each layer."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._distinct: tuple[Tensor | None, int] = None, 0
        """The newest `indices` that has no repeats, and its version. Most layers get just that."""
        self._repeated: Any = WeakIdKeyDictionary()
        """For `indices` that have some: a copy, and their `Repeats`."""

    def patches(self) -> Iterator[Patch]:
        """The methods to replace."""
        methods = ((SparseConvolutionBase, "_conv_forward", 1), (SparseMaxPool, "forward", 0))
        for owner, name, position in (*methods, (SparseAvgPool, "forward", 0)):
            yield owner, name, self._wrapping(getattr(owner, name), position)

    def _wrapping(self, method: Callable[..., Any], position: int) -> Callable[..., Any]:
        """`position` is that of the sparse tensor among the method's arguments."""

        @torch.compiler.disable
        @wraps(method)
        def wrapper(layer: Any, *args: Any, **keywords: Any) -> Any:
            x = args[position] if len(args) > position else keywords.pop("input")

            def run(x: Any) -> Any:
                return method(layer, *args[:position], x, *args[position + 1 :], **keywords)

            output = run(x) if getattr(layer, "conv1x1", False) else self._apply(layer, x, run)
            if self._recorder:
                self._recorder.saw(layer, x, output)
            return output

        return wrapper

    def _repeats_in(self, x: Any) -> Repeats | None:
        indices = x.indices
        if _version(indices) == self._distinct[1] and indices is self._distinct[0]:
            return None
        copy, repeats = self._repeated.get(indices, (None, None))
        if repeats is None or not torch.equal(copy, indices):
            rows = Cells.copy_of(indices, (int(x.batch_size), *map(int, x.spatial_shape)), indices.device)
            rows.check(engine_for(indices))
            if repeats := rows.repeats:
                self._repeated[indices] = rows.coords, repeats
        return repeats

    def _apply(self, layer: Any, x: Any, run: Callable[[Any], Any]) -> Any:
        if getattr(layer, "inverse", False):
            output = run(x)
            partner = getattr(x.find_indice_pair(layer.indice_key), "repeated_input", None)
            if partner is not None:
                return _spread(output, *partner)
        elif (repeats := self._repeats_in(x)) is None:
            output = run(x)
        else:
            cells = x.replace_feature(x.features[repeats.first])
            cells.indices = x.indices[repeats.first]
            output = run(cells)
            if layer.subm:
                return _with_own_centres(layer, x, _spread(output, repeats, x.indices), repeats)
            if layer.indice_key is not None:
                output.indice_dict[layer.indice_key].repeated_input = repeats, x.indices
        self._distinct = output.indices, _version(output.indices)
        return output


def _spread(cells: Any, repeats: Repeats, indices: Tensor) -> Any:
    """Every row, with its cell's features."""
    output = cells.replace_feature(cells.features[repeats.group_of])
    output.indices = indices
    return output


def _with_own_centres(layer: Any, x: Any, output: Any, repeats: Repeats) -> Any:
    if not isinstance(layer, SparseConvolutionBase) or layer.act_type.value:
        raise OptionError(
            "Submanifold layers with act_type, and submanifold pooling, do not take repeated cells.",
            "Merge the cells first.",
        )
    matrices = layer.weight.flatten(1, -2)
    change = (x.features - x.features[repeats.first_of]) @ matrices[:, matrices.shape[1] // 2].T
    return output.replace_feature(output.features + change.to(output.features.dtype))
