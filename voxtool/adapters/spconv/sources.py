"""Where a layer's rulebook comes from: built on the spot, or found among stored ones."""

import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from voxtool.adapters.spconv.tensors import Pairs, Tensor, as_pairs, as_tensor
from voxtool.backends.arrays import to_host
from voxtool.core.errors import DataError
from voxtool.core.geometry import PER_AXIS, SWITCHES, Geometry, Shape
from voxtool.core.limits import format_shape
from voxtool.core.results import Array
from voxtool.ops.rulebook import Level, Network, Rulebook, build
from voxtool.ops.rulebook.layouts import Sizes, layout_named, pair_lists
from voxtool.ops.rulebook.padded import unpadded
from voxtool.store.results import load


class Request(NamedTuple):
    """What a layer asks for."""

    indices: Tensor
    coords: Array
    """`indices`, from `operands`."""
    batch_size: int
    shape: Shape
    geometry: Geometry


class _Output(NamedTuple):
    indices: Tensor
    copy: Tensor
    """What `indices` held. torch does not count an edit through NumPy, `.data` or an extension."""
    level: Level


class Live:
    """Builds each rulebook on the device of the layer's input."""

    def __init__(self) -> None:
        # The next layers start from the newest output, and reuse its index unless the model has edited it.
        self._newest: _Output | None = None

    def pairs(self, request: Request, layout: str, backward: bool) -> Pairs | None:
        """The layer's rulebook, or None if it has no outputs."""
        indices, newest = request.indices, self._newest
        if (
            newest is not None
            and newest.indices is indices
            and newest.level.extents == (request.batch_size, *request.shape)
            and torch.equal(newest.copy, indices)
        ):
            level = newest.level
        else:
            level = Level.of(request.coords, request.shape, request.batch_size)
        book, output = build(level, request.geometry, layout, keep_index=True)
        pairs = as_pairs(book, indices, backward)
        if pairs is not None and output is not level:
            self._newest = _Output(pairs.out_indices, pairs.out_indices.clone(), output)
        return pairs


class Replay:
    """Serves stored rulebooks, each only to a layer with its geometry, its grid and its very rows."""

    def __init__(self, stored: str | os.PathLike[str] | Network | Rulebook) -> None:
        in_memory = isinstance(stored, Network | Rulebook)
        self._name = "The replayed result" if in_memory else os.fspath(stored)  # type: ignore[arg-type]
        result = stored.map_arrays(to_host) if isinstance(stored, Network | Rulebook) else load(stored)
        result = unpadded(result)
        if not isinstance(result, Network | Rulebook):
            raise DataError(
                f"{self._name} holds a {result.kind} result, not rulebooks.",
                "Replay the output of `voxtool network` or `voxtool rulebook`.",
            )
        books = result.layers if isinstance(result, Network) else {"rulebook": result}
        # spconv turns a forward layer's rulebook round by itself.
        self._books = {name: book for name, book in books.items() if book.mode != "inverse"}
        self._coords: dict[tuple[str, object], Tensor] = {}
        self._served: dict[tuple[str, object, str, bool], Pairs | None] = {}

    def pairs(self, request: Request, layout: str, backward: bool) -> Pairs | None:
        """The layer's rulebook, or None if it has no outputs."""
        indices, name = request.indices, self._find(request)
        key = (name, indices.device, layout, backward)
        if key not in self._served:
            self._served[key] = as_pairs(_in_layout(self._books[name], layout), indices, backward)
        if (pairs := self._served[key]) is None:
            return None
        subm = request.geometry.mode == "submanifold"  # Else a copy, since the model may change it.
        return pairs._replace(out_indices=indices if subm else pairs.out_indices.clone())

    def _find(self, request: Request) -> str:
        indices, geometry = request.indices, request.geometry
        alike = {name: book for name, book in self._books.items() if book.geometry == geometry}
        if not alike:
            stored = "; ".join(dict.fromkeys(_describe(book.geometry) for book in self._books.values()))
            raise self._refusal(request, f"its geometries are: {stored}", "Store this model's network")
        on_grid = {name: book for name, book in alike.items() if book.spatial_shape == request.shape}
        if not on_grid:
            grids = ", ".join(dict.fromkeys(format_shape(book.spatial_shape) for book in alike.values()))
            raise self._refusal(request, f"that geometry's grids are: {grids}", "Store it on this grid")
        for name, book in on_grid.items():
            if (name, indices.device) not in self._coords:
                self._coords[name, indices.device] = as_tensor(book.coords, indices.device)
            if torch.equal(self._coords[name, indices.device], indices):
                return name
        cause = f"{name!r} was built for {book.num_inputs:,} voxels that differ, or are in another order"
        raise self._refusal(request, cause, "Give the model the stored coords and features, in their order")

    def _refusal(self, request: Request, cause: str, remedy: str) -> DataError:
        return DataError(
            f"{self._name} has no rulebook for a layer ({_describe(request.geometry)}) of "
            f"{len(request.indices):,} voxels on the grid {format_shape(request.shape)}: {cause}.",
            f"{remedy}, or leave out replay.",
        )


def _describe(geometry: Geometry) -> str:
    keys = PER_AXIS if geometry.mode == "transposed" else PER_AXIS[:-1]
    switches = (key for key in SWITCHES if getattr(geometry, key))
    return ", ".join([geometry.mode, *switches, *(f"{key} {list(getattr(geometry, key))}" for key in keys)])


def _in_layout(book: Rulebook, layout: str) -> Rulebook:
    if book.layout == layout:
        return book
    rows, offsets = pair_lists(book)
    pairs = [(part[0], part[1]) for part in np.split(rows, offsets[1:-1], axis=1)]
    arrays = layout_named(layout).arrange(pairs, book.num_inputs, book.out_coords, wide=False)
    stale: dict[str, Array] = dict.fromkeys(layout_named(book.layout).own_arrays(Sizes()))
    return replace(book, layout=layout, **stale | arrays)
