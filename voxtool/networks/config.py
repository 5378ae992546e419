"""The network TOML: a voxel grid and layers, from a preset or a user's file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from typing import Any

import numpy as np

from voxtool.backends.reductions import REDUCTIONS
from voxtool.core.enlarging import LayerBetween, enlarged
from voxtool.core.errors import FileError, OptionError
from voxtool.core.geometry import PerAxis, Shape, per_axis
from voxtool.core.limits import MAX_DIMS, check_grid, format_shape
from voxtool.core.urls import without_credentials
from voxtool.networks.chain import Chain
from voxtool.networks.layer_tables import parse_chain
from voxtool.networks.toml import SEE_EXAMPLE, TomlTable, located, parse_toml, read_text, shown, suggestion
from voxtool.ops.voxelize import VoxelOptions
from voxtool.ops.voxelize.options import XYZ

_VOXEL_KEYS = ("voxel_size", "range", "reduce", "max_points", "max_voxels", "axes", "precision", "xyz")
_SWITCHES = ("padded", "clamp", "cylindrical")
_GRID_KEYS = ("shape", "extra_cells", "dims", *_VOXEL_KEYS, *_SWITCHES)


@dataclass(frozen=True)
class Config:
    """A checked network description."""

    name: str
    chain: Chain
    voxels: Mapping[str, Any]
    """The keywords of `VoxelOptions.create` that are set."""
    dims: int | None
    given_shape: Shape | None
    extra_cells: Shape | None
    """Added to the grid of the range, or without one, to the cells that the voxels span."""

    @cached_property
    def voxel_options(self) -> VoxelOptions | None:
        """How points become voxels; None without a voxel size."""
        return VoxelOptions.create(**self.voxels) if "voxel_size" in self.voxels else None

    @cached_property
    def shape(self) -> Shape | None:
        """The grid, unless it depends on the data."""
        options = self.voxel_options
        if self.given_shape:
            return per_axis("shape", self.given_shape, self.dims, 1) if self.dims else self.given_shape
        return self._padded(options.in_axes(options.xyz_shape)) if options and options.xyz_shape else None

    @property
    def origin(self) -> tuple[float, ...] | None:
        """The range's low corner, in x, y, z order."""
        options = self.voxel_options
        return options.range[:3] if options and options.range else None

    @property
    def axes(self) -> str | None:
        """The order of the voxels' columns, if the network states or implies one."""
        return self.voxel_options.axes if self.voxel_options else self.voxels.get("axes")

    @property
    def follows_voxels(self) -> bool:
        """Whether the grid is the `grid_around` the voxels, whatever grid their file records."""
        return self.shape is None and self.extra_cells is not None

    def grid_around(self, span: Shape) -> Shape:
        """The grid for voxels that span so many cells: with the extra cells, enlarged to lose no voxel."""
        steps = self.chain.steps_for(len(span))
        layers = (LayerBetween(s.source, s.target, s.geometry) for s in steps if s.inverse_of is None)
        return enlarged(span, tuple(layers), self._padded(span))

    def _padded(self, span: Shape) -> Shape:
        extra = per_axis("extra_cells", self.extra_cells or 0, len(span), 0)
        return tuple(cells + more for cells, more in zip(span, extra, strict=True))

    def override(self, shape: PerAxis | None = None, **voxels: Any) -> "Config":
        """This network with another grid or other voxel settings. None leaves a setting as it is."""
        given = {key: value for key, value in voxels.items() if value is not None}
        if shape is None and not given:
            return self
        changed = replace(self, voxels={**self.voxels, **given})
        if shape is not None:
            dims = self.dims or int(np.size(np.array(shape, object))) or 1
            sizes = per_axis("shape", shape, dims, 1)
            changed = replace(changed, given_shape=sizes, dims=self.dims or (dims if dims > 1 else None))
        return changed._checked()

    def _checked(self) -> "Config":
        if "voxel_size" not in self.voxels:
            if "range" in self.voxels:
                raise OptionError("range needs a voxel_size.", "Add one, or give the grid as shape.")
            VoxelOptions.create(1, **self.voxels)
        elif self.dims not in (None, 3):
            raise OptionError(
                f"voxel_size makes voxels with 3 axes, but the network has {self.dims}.",
                "Leave it out, and give voxels as the input.",
            )
        checked = replace(self, dims=3) if self.voxel_options else self
        check_grid(checked.shape or ())
        return checked

    def describe(self) -> dict[str, Any]:
        """Everything that affects the rulebooks, ready for JSON."""
        layers = []
        for layer in self.chain.layers:
            step = self.chain.steps[layer.step]
            geometry = {**step.settings, "mode": step.mode}
            layers.append({"name": layer.name, "from": step.source, "to": step.target, **geometry})
        voxels = self.voxel_options.describe() if self.voxel_options else dict(self.voxels)
        grid = {"dims": self.dims, "shape": self.shape, "extra_cells": self.extra_cells}
        return {**grid, **voxels, "layers": layers}


def parse_config(text: str, name: str) -> Config:
    """Check a network TOML. Mistakes raise `OptionError`, which names the layer and the key."""
    top = TomlTable(parse_toml(text, SEE_EXAMPLE), ("grid", "layers"))
    with located("[grid]"):
        grid = TomlTable(top.values.get("grid", {}), _GRID_KEYS)
        shape, extra, voxels = grid.integers("shape"), grid.integers("extra_cells"), _voxel_settings(grid)
        dims = _grid_dims(grid, [shape, extra])
        if shape and extra:
            raise OptionError("shape is the whole grid, so extra_cells has nothing to add to.", "Keep one.")
        shape = shape and per_axis("shape", shape, dims or 1, 1)
        extra = extra and per_axis("extra_cells", extra, dims or 1, 0)
    chain = parse_chain(top.values.get("layers"), dims)
    with located("[grid]"):
        config = Config(name, chain, voxels, chain.dims, shape, extra)._checked()
        _check_range_fits(config)
    return config


def _voxel_settings(grid: TomlTable) -> dict[str, Any]:
    settings = {
        "voxel_size": grid.numbers("voxel_size"),
        "range": grid.numbers("range"),
        "reduce": grid.text("reduce", REDUCTIONS),
        "max_points": grid.count("max_points"),
        "max_voxels": grid.count("max_voxels"),
        "axes": grid.text("axes", ("zyx", "xyz")),
        "precision": grid.text("precision", ("float32", "float64")),
        "xyz": grid.text("xyz", XYZ),
        **{key: grid.switch(key) for key in _SWITCHES},
    }
    if size := grid.numbers("voxel_size"):
        with located("voxel_size"):
            VoxelOptions.create(size)
        with located("range"):
            VoxelOptions.create(size, grid.numbers("range"))
    return {key: value for key, value in settings.items() if value is not None}


def _grid_dims(grid: TomlTable, lists: Sequence[Shape | None]) -> int | None:
    if (dims := grid.count("dims")) and dims > MAX_DIMS:
        raise grid.wrong("dims", f"1 to {MAX_DIMS}")
    listed = (min(len(values), MAX_DIMS) for values in lists if values and len(values) > 1)
    return dims or (3 if "voxel_size" in grid.values else next(listed, None))


def _check_range_fits(config: Config) -> None:
    options = config.voxel_options
    if options and options.xyz_shape and config.shape:
        needed = options.in_axes(options.xyz_shape)
        if any(size < cells for size, cells in zip(config.shape, needed, strict=True)):
            raise OptionError(
                f"shape is {format_shape(config.shape)}, but the range needs {format_shape(needed)} "
                f"(in {options.axes} order).",
                "Enlarge the shape, or leave it out.",
            )


@cache
def _presets() -> dict[str, str]:
    """`MODEL-DATASET.toml` is a preset. Layers that several datasets share are in `MODEL.toml`."""
    paths = sorted((files("voxtool.networks") / "presets").iterdir(), key=lambda path: path.name)
    texts = {path.name.removesuffix(".toml"): path.read_text(encoding="utf-8") for path in paths}
    models = {name: name.partition("-")[0] for name in texts if "-" in name}
    return {name: "\n".join(texts[n] for n in (name, model) if n in texts) for name, model in models.items()}


def preset_names() -> tuple[str, ...]:
    """The presets, in alphabetical order."""
    return tuple(_presets())


def preset_text(name: str) -> str:
    """A preset's TOML."""
    if not isinstance(name, str) or name not in _presets():
        raise OptionError(f"There is no preset {shown(name)}.", suggestion(str(name), preset_names()))
    return _presets()[name]


def preset_summary(name: str) -> str:
    """What a preset is, in one line."""
    return preset_text(name).partition("\n")[0].lstrip("# ")


_parsed = lru_cache(maxsize=32)(parse_config)


def load_config(preset: str | None = None, config: str | os.PathLike[str] | None = None) -> Config:
    """A preset by its name, or a TOML file or a saved model by its path."""
    if preset is not None and config is None:
        return _parsed(preset_text(preset), preset)
    if preset is not None or config is None:
        raise OptionError(
            "Give either a preset or a config file.", f"The presets are {', '.join(preset_names())}."
        )
    if not isinstance(config, str | os.PathLike):
        raise OptionError(
            f"config takes the path of a TOML file, not {shown(config)}.", "Give a str or a Path."
        )
    path = without_credentials(os.fspath(config))
    if path in _presets() and not os.path.lexists(path):
        raise FileError(
            "There is no such file.", lambda option: f"It is a preset: use {option('preset', path)}.", path
        )
    from voxtool.networks.model_network import network_of_model  # It imports h5py, which presets do without.

    text, period = network_of_model(path) or (
        read_text(path, "Name a network TOML file, or a saved model."),
        None,
    )
    with located(path):
        found = _parsed(text, os.path.basename(path))
        return found.override(period=period) if found.voxel_options else found
