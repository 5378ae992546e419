"""Finding the layers that a model runs, to write them as a network file."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from voxtool.core.errors import DataError, FileError
from voxtool.core.geometry import Geometry
from voxtool.networks.recording import Recording
from voxtool.ops.rulebook import Level
from voxtool.remote.paths import as_path
from voxtool.store.safe import check_target, replacing
from voxtool.torch.core import SparseConvTensor
from voxtool.torch.indice_data import geometry_of
from voxtool.torch.interfaces import interface_of
from voxtool.torch.layer import KernelLayer
from voxtool.torch.sparse import operators
from voxtool.torch.state import ModelState


def record(
    model: Callable[[Any], Any],
    example: Any,
    path: str | os.PathLike[str] = "network.toml",
    *,
    force: bool = False,
) -> Path:
    """Run `model(example)`, and write its layers as the network file that `stats` and `network` read.

    The model runs in evaluation mode, and is left as it was. An existing file is replaced only with `force`.
    """
    recorder = Recorder(path, force)
    if interface := interface_of(example):
        model, example = interface.on_grid(model, example)
    with ModelState(model) as state, torch.no_grad(), _Operators(recorder):
        for module in state.modules:
            module.training = False
            if isinstance(module, KernelLayer):
                module.record_voxel_count = False
        model(pytree.tree_map_only(SparseConvTensor, _without_submanifolds, example, _is_sparse))
    recorder.write()
    return as_path(path)


def _is_sparse(value: Any) -> bool:
    return isinstance(value, SparseConvTensor)


def _without_submanifolds(x: SparseConvTensor) -> SparseConvTensor:
    """A layer is seen only if it builds its rulebook, so `x` must bring none that it could share."""
    new = x.shadow_copy()
    new.indices = x.indices
    new.indice_dict = {key: data for key, data in x.indice_dict.items() if not data.is_subm}
    return new


class Recorder:
    """Tells which level each layer starts from, by the rows that it is given."""

    def __init__(self, path: str | os.PathLike[str], force: bool) -> None:
        self._path, self._force = path, force
        self._check_path()
        self._recording = Recording()
        self._levels: dict[int, Level] = {}
        self._levels_by_rows: Any = WeakIdKeyDictionary()
        """Two levels may have equal voxels in the example, and not in other frames."""
        self._names_by_rulebook: Any = WeakIdKeyDictionary()
        """Two branches may use one key."""
        self._first: Any = None
        self._finished = False

    def _check_path(self) -> None:
        if check_target(self._path) and not self._force:
            raise FileError(f"{os.fspath(self._path)} exists.", "Choose another name, or pass force=True.")

    def saw(self, layer: Any, before: Any, after: Any) -> None:
        """Note a run of one of spconv's layers. The recording ends when its first layer runs again."""
        self._finished |= layer is self._first
        if self._finished or getattr(layer, "conv1x1", False):  # That is a matrix product, with no rulebook.
            return
        self._first = self._first or layer
        key, channels = (
            layer.indice_key,
            [int(getattr(layer, f"{side}_channels", 0)) for side in ("in", "out")],
        )
        rulebook, shape = after.find_indice_pair(key), before.spatial_shape
        if getattr(layer, "inverse", False):
            self.inverse(key, rulebook, channels, after.indices)
        else:
            self.forward(key, rulebook, channels, geometry_of(layer), before.indices, shape, after.indices)

    def forward(
        self,
        key: Any,
        rulebook: Any,
        channels: list[int],
        geometry: Geometry,
        rows: Tensor,
        shape: Sequence[int],
        out_rows: Tensor,
        onto_shape: Sequence[int] | None = None,
    ) -> None:
        """Note a layer that is no inverse. `rulebook` is any object that its inverse will have too.

        `onto_shape` is the grid of outputs that were given.
        """
        if min(geometry.output_padding) < 0:
            raise DataError(
                f"spconv crops the output of a dilated transposed layer (indice_key {key!r}), "
                "which a network TOML cannot describe.",
                "Run this model without record.",
            )
        grid = tuple(map(int, shape))
        self._keep(0, rows, grid)
        onto = None if onto_shape is None else self._level_of(key, out_rows, tuple(map(int, onto_shape)))
        name = self._recording.forward(key, self._level_of(key, rows, grid), geometry, channels, onto)
        if rulebook is not None:
            self._names_by_rulebook[rulebook] = name
        if onto is None:
            self._keep(self._recording.level, out_rows, geometry.output_shape(grid))
        self._levels_by_rows[out_rows] = self._recording.level

    def inverse(self, key: Any, rulebook: Any, channels: list[int], out_rows: Tensor | None = None) -> None:
        """Note an inverse layer."""
        if rulebook not in self._names_by_rulebook:
            raise _ran_before(key)
        self._recording.inverse(self._names_by_rulebook[rulebook], channels)
        if out_rows is not None:
            self._levels_by_rows[out_rows] = self._recording.level

    def copied(self, original: Tensor, copy: Tensor) -> None:
        """Note that a copy of some rows is on the level of the original."""
        if original in self._levels_by_rows:
            self._levels_by_rows[copy] = self._levels_by_rows[original]
        else:
            self._levels_by_rows[copy] = self._levels_by_rows[original] = 0

    def _keep(self, number: int, rows: Tensor, shape: tuple[int, ...]) -> None:
        if number not in self._levels:  # The rows are copied, because a model may change its own in place.
            self._levels[number] = Level(rows.clone(), (0, *shape), None)

    def _level_of(self, key: Any, rows: Tensor, shape: tuple[int, ...]) -> int:
        for number in (self._levels_by_rows.get(rows), self._recording.level, *reversed(self._levels)):
            level = self._levels.get(number)
            if level and level.shape == shape and torch.equal(level.coords, rows):
                self._levels_by_rows[rows] = number
                return number
        raise DataError(
            f"The voxels entering a layer (indice_key {key!r}) are neither the model's input nor an earlier "
            "layer's output, so a network TOML cannot describe them.",
            "Record only the part of the model before it changes the voxels itself.",
        )

    def write(self) -> None:
        """Write what was seen."""
        if not self._levels:
            raise DataError(
                "No sparse layer ran, so there is nothing to record.", "Run a model that has sparse layers."
            )
        with replacing(self._path) as out:
            self._check_path()
            out.write(self._recording.text(self._levels[0].shape).encode())


def _ran_before(key: Any) -> DataError:
    return DataError(
        f"A layer (indice_key {key!r}) uses the rulebook of one that ran before the recording.",
        "Record both layers.",
    )


class _Operators(TorchDispatchMode):
    """Tells a recorder of voxtool's operators."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._maps: Any = WeakIdKeyDictionary()
        """By its table, each kernel map's geometry, input rows, grid and output rows."""
        self._unused: list[Tensor] = []
        """The tables of the maps that no layer has used forwards yet."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        match operator.name():
            case "voxtool::cells":
                self._recorder.copied(args[0], result)
            case "aten::clone" if result.dtype == torch.int32:
                self._recorder.copied(args[0], result)
            case "voxtool::submanifold_map":
                self._maps[result[0]] = (
                    operators.submanifold_geometry(*args[2:]),
                    args[0],
                    args[1][1:],
                    args[0],
                )
            case "voxtool::strided_map":
                self._maps[result[2]] = operators.strided_geometry(*args[2:]), args[0], args[1][1:], result[0]
                self._unused.append(result[2])
            case "voxtool::onto_map":
                geometry = operators.strided_geometry(*args[4:])
                self._maps[result[1]] = geometry, args[0], args[1][1:], args[2], args[3][1:]
                self._unused.append(result[1])
            case "voxtool::pruning":
                raise DataError(
                    "Pruning keeps voxels by their features, which a network TOML cannot describe.",
                    "Record only the part of the model before it.",
                )
            case "voxtool::convolve" | "voxtool::pool" as name:
                key, table, *_, inverse = args[-6:]
                # Pooling multiplies nothing, and an output of a convolution only its own group's inputs.
                channels = [args[1].shape[-1], result.shape[1]] if name == "voxtool::convolve" else [0, 0]
                if table not in self._maps:
                    raise _ran_before(key)
                self._note_unused(None if inverse else table)
                if inverse:
                    self._recorder.inverse(key, table, channels)
                else:
                    self._recorder.forward(key, table, channels, *self._maps[table])
        return result

    def _note_unused(self, used: Tensor | None) -> None:
        """Maps that only find a layer's cells, or that it only undoes, become layers with no channels."""
        tables, self._unused = self._unused, []
        for table in tables:
            if table is not used:
                self._recorder.forward(None, table, [0, 0], *self._maps[table])
