"""The coordinate manager, which owns the cells and kernel maps of tensors that belong together."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor

from voxtool.core.errors import DataError, OptionError
from voxtool.core.geometry import PerAxis, Shape, per_axis
from voxtool.core.untraced import untraced
from voxtool.minkowski import maps, options
from voxtool.minkowski.grids import (
    TRACED_FRAMES,
    Bounds,
    Grid,
    bounds_of,
    check_coordinates,
    checked_bounds,
    covering,
    floored,
    row_of,
)
from voxtool.minkowski.kernels import Kernel, KernelGenerator, check_dimension
from voxtool.minkowski.maps import CoordinateMap, Link, Name
from voxtool.minkowski.options import RegionType
from voxtool.torch.engines import Engine
from voxtool.torch.sparse import functions, rows as row_operators

Merging = tuple[Tensor, Tensor]
"""int64: each cell's first row, in first-seen order, and each row's cell."""


def _look_at(coordinates: Tensor, engine: Engine) -> tuple[Bounds, bool]:
    """Their bounds, and whether it is known that none repeats."""
    if not coordinates.shape[0]:
        return bounds_of(coordinates), True
    lows, highs, are_distinct = engine.bound_rows(coordinates.contiguous())
    return checked_bounds(lows, highs), are_distinct


class CoordinateMapKey:
    """Names a set of cells within a manager: by its tensor stride and a word, or not yet."""

    def __init__(self, tensor_stride: Sequence[int] | int, string_id: str = "") -> None:
        self.name: Name | None = None
        if isinstance(tensor_stride, int):  # The number of columns.
            self._columns = tensor_stride
        else:
            self.set_key(tensor_stride, string_id)

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        """From a stride and a word, or from what `get_key` gives."""
        stride, word = tensor_stride if string_id is None else (tensor_stride, string_id)
        self.name, self._columns = (tuple([int(each) for each in stride]), word), len(stride) + 1

    def get_key(self) -> tuple[list[int], str]:
        """The tensor stride and the word."""
        if self.name is None:
            raise DataError("The CoordinateMapKey is not set.", "Use the key of a tensor or of a manager.")
        return list(self.name[0]), self.name[1]

    def get_tensor_stride(self) -> list[int]:
        """The distance between neighbouring cells on each axis."""
        return self.get_key()[0]

    def get_coordinate_size(self) -> int:
        """The number of columns, the batch included."""
        return self._columns

    def is_key_set(self) -> bool:
        """Whether it names anything."""
        return self.name is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self.name is not None and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        stride, word = self.name or ((), "")
        return f"coordinate map key:{list(stride)}{f':{word}' if word else ''}"


class CoordinateManager:
    """Holds every set of cells and every kernel map of its tensors, for as long as one of them lives.

    `num_threads`, `coordinate_map_type` and `minkowski_algorithm` tune MinkowskiEngine's hash tables, and
    change no result.
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
    ) -> None:
        options.check_hints(allocator_type, minkowski_algorithm)
        if coordinate_map_type is not None:
            options.member("coordinate_map_type", coordinate_map_type, options.CoordinateMapType)
        self.D, self.minkowski_algorithm = check_dimension(D, "D"), minkowski_algorithm
        self.maps: dict[Name, CoordinateMap] = {}
        self.fields: dict[Name, Tensor] = {}
        self.gave_coordinates = False
        """Whether anything has asked where a map's cells are, and not only how they lie to each other."""
        self._promised: list[tuple[CoordinateMap, Name]] = []
        self._inserted: list[Tensor] = []
        """The batch column of all rows that came from outside."""
        self._origin: tuple[int, CoordinateMap] | None = None
        self._links: dict[tuple[Any, ...], Link] = {}
        self._routes: dict[tuple[Any, ...], tuple[CoordinateMap, Link]] = {}

    # Sets of cells.

    def new_name(self, stride: Shape, word: str = "", always_numbered: bool = False) -> Name:
        """A name that no map has."""
        self.keep_promises()
        name, number = (stride, word), len(self.maps) + len(self.fields)
        while always_numbered or name in self.maps or name in self.fields:
            name, number, always_numbered = (stride, f"{word}-{number}"), number + 1, False
        return name

    def add(self, new: CoordinateMap) -> CoordinateMap:
        """Keep a map."""
        self.maps[new.name] = new
        return new

    def promise(self, source: CoordinateMap, name: Name) -> None:
        """Note parents that a traced model has passed through. They are made only if anything asks."""
        self._promised.append((source, name))

    def keep_promises(self) -> None:
        """Make those, before looking a name up."""
        if self._promised:
            promised, self._promised = self._promised, []
            for source, name in promised:
                self._add_parents(source, name)

    def _add_parents(self, source: CoordinateMap, name: Name) -> None:
        if name not in self.maps:
            ones, engine = (1,) * self.D, functions.direct_engine(source.cells.coords)
            self.add(maps.parents(source, name, Kernel(ones, ones, ones), engine)[0])

    def adopt(self, new: CoordinateMap) -> CoordinateMap:
        """Keep a map that comes from outside, and so may have new frames."""
        self._inserted.append(new.cells.coords)
        return self.add(new)

    def find(self, key: Any) -> CoordinateMap:
        """The map of a key, or the first one with a tensor stride."""
        if not isinstance(key, CoordinateMapKey) or key.name not in self.maps:
            self.keep_promises()
        if isinstance(key, CoordinateMapKey):
            found = None if key.name is None else self.maps.get(key.name)
        else:
            stride = per_axis("tensor_stride", key, self.D, 0)
            found = next((each for each in self.maps.values() if each.stride == stride), None)
        if found is None:
            raise DataError(
                f"The coordinate manager has no cells for {key!r}.", "Use a key from this manager."
            )
        return found

    def insert(
        self, coordinates: Tensor, stride: Shape, word: str = ""
    ) -> tuple[CoordinateMap, Merging | None]:
        """A new map of the distinct cells, in first-seen order. There is no `Merging` if none repeats."""
        check_coordinates(coordinates, self.D)
        coordinates, bounds, merging = floored(coordinates), None, None
        if (engine := functions.direct_engine(coordinates)) is None:
            grid = Grid.widest(self.D)
            rows, reach = grid.rows(coordinates), -grid.origin[0]
            cause = (
                f"In compiled code, coordinates run from {-reach:,} to {reach - 1:,}, "
                f"and batch numbers from 0 to {TRACED_FRAMES - 1:,}."
            )
            merging = row_operators.first_seen(rows, grid.extents, cause, "Make the tensor outside it.")
        else:
            if engine.is_capturing():
                raise OptionError(
                    "Making a tensor of coordinates waits for the GPU, so a CUDA graph cannot capture it.",
                    "Use voxtool.torch.freeze.",
                )
            (bounds, are_distinct), unit = (
                _look_at(coordinates, engine),
                tuple([max(each, 1) for each in stride]),
            )
            if max(unit) > 1 and coordinates.remainder(row_of(1, unit, coordinates)).any():
                unit = (1,) * self.D
            grid = Grid.around(bounds, unit)
            cells = grid.cells(rows := grid.rows(coordinates))
            if not are_distinct:
                cells.check(engine)
            merging = cells.repeats.first_seen() if cells.repeats else None
        if merging is not None:
            cells = grid.cells(rows[merging[0]])
        return self.adopt(CoordinateMap(self.new_name(stride, word), grid, cells, bounds)), merging

    def coordinates_of(self, found: CoordinateMap) -> Tensor:
        """int32 `[N, 1 + D]`, in a new tensor."""
        self.gave_coordinates = True
        return found.grid.coordinates(found.rows())

    def pruned(self, source: CoordinateMap, kept: Tensor) -> CoordinateMap:
        """A new map of some of the rows."""
        cells = source.grid.cells(source.rows().index_select(0, kept))
        return self.add(CoordinateMap(self.new_name(source.stride, "pruned", True), source.grid, cells))

    def union(self, parts: list[CoordinateMap], features: list[Tensor]) -> tuple[CoordinateMap, Tensor]:
        """A new map of the parts' sorted cells, and the sums of their features."""
        unit = tuple([gcd(*each) for each in zip(*[part.grid.unit for part in parts], strict=True)])
        stride = tuple([min(each) for each in zip(*[part.stride for part in parts], strict=True)])
        unit = tuple([gcd(u, s) for u, s in zip(unit, stride, strict=True)])
        grid = covering([part.grid for part in parts], unit, unit)
        sums, rows = functions.union(features, [part.on(grid) for part in parts])
        return self.add(CoordinateMap(self.new_name(stride, "merge", True), grid, grid.cells(rows))), sums

    def origin_cells(self) -> CoordinateMap:
        """One cell, at `(b, 0, .., 0)`, for each frame that this manager has seen."""
        if not self._inserted:
            raise DataError("The coordinate manager has no cells.", "Make a tensor with it first.")
        if self._origin is None or self._origin[0] != len(self._inserted):
            frames = torch.cat([each[:, 0] for each in self._inserted]).unique()
            rows, zeros = torch.nn.functional.pad(frames[:, None], (0, self.D)), (0,) * self.D
            if self._origin and not functions.is_traced() and torch.equal(rows, self._origin[1].rows()):
                found = self._origin[1]
            else:
                count = TRACED_FRAMES if functions.is_traced() else int(frames[-1]) + 1 if len(frames) else 1
                count = max([count, *[each.grid.extents[0] for each in self.maps.values()]])
                grid = Grid(zeros, (1,) * self.D, (count, *(1,) * self.D))
                found = self.add(CoordinateMap(self.new_name(zeros, "origin"), grid, grid.cells(rows)))
            self._origin = len(self._inserted), found
        return self._origin[1]

    def rows_in(self, found: CoordinateMap, coordinates: Tensor) -> Tensor:
        """int32: the row of the cell in which each of these int32 coordinates lies, or -1."""
        if found.is_off_stride:
            coordinates = coordinates - coordinates.remainder(row_of(1, found.stride, coordinates))
        elif 0 in found.stride and max(found.grid.extents[1:]) == 1:  # A frame's one cell holds all of it.
            coordinates = coordinates * row_of(1, (0,) * self.D, coordinates)
        return functions.find_rows(found.cells, found.grid.rows(coordinates))

    def corners(self, found: CoordinateMap, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`[2^D, Q]`: the rows around each position, or -1, and their float64 weights."""
        check_coordinates(positions, self.D)
        if 0 in found.stride:
            raise OptionError("Interpolation needs a tensor stride above 0.", "Give the tensor one.")
        cells, grid, kept = found.cells, found.grid, None
        if found.is_off_stride:  # Only the multiples of the stride are corners.
            coordinates = grid.coordinates(found.rows())
            is_corner = (coordinates.remainder(row_of(1, found.stride, coordinates)) == 0).all(1)
            kept = row_operators.pruning(is_corner, is_corner.shape[0])
            grid = covering([grid], found.stride, found.stride)
            cells = grid.cells(grid.rows(coordinates[kept]))
        places = positions.detach().to(cells.coords.device, torch.float64)
        places = places / row_of(1, grid.unit, places) - row_of(0, grid.origin, places)
        rows, weights = functions.corners(cells, places)
        return rows if kept is None else torch.nn.functional.pad(kept.int(), (0, 1), value=-1)[rows], weights

    # Layers.

    def route(
        self, source: CoordinateMap, kernel: Kernel, transposed: bool, expand: bool, engine: Engine | None
    ) -> tuple[CoordinateMap, Link]:
        """A layer's output cells, and its link to them."""
        key = source.name, kernel, transposed, engine is None
        if not expand and (found := self._routes.get(key)) is not None:
            return found
        self.keep_promises()
        stride, link = self.stride_after(source, kernel, transposed), None
        if transposed and (expand or (stride, "") not in self.maps):
            target, link = maps.generated(source, self.new_name(stride), kernel, engine)
            target.is_stand_in = not expand
        elif transposed:
            target = self.maps[stride, ""]
        elif expand:
            target = maps.expanded(source, self.new_name(stride), kernel, engine)
        elif (name := (stride, source.name[1])) in self.maps:
            target = self.maps[name]
        else:
            target, link = maps.parents(source, name, kernel, engine)
        self.add(target)
        if link is None:
            link = self.link(source, target, kernel, transposed, engine)
        else:
            self._links[source.name, target.name, kernel, transposed, engine is None] = link
        if not expand:
            self._routes[key] = target, link
        return target, link

    def pooling_kernel(
        self,
        kernel: Kernel,
        ends: tuple[CoordinateMap, CoordinateMap] | None = None,
        transposed: bool = False,
    ) -> Kernel:
        """The kernel with which a pooling layer of these settings reads this manager's cells.

        `ends` are its input's and its output's cells, if the caller chose both.
        """
        if ends is not None:
            fine, coarse = ends[::-1] if transposed else ends
            kernel = kernel.between(fine.stride, coarse.stride)
        return kernel.for_pooling(any(each.is_off_stride for each in self.maps.values()))

    def stride_after(self, source: CoordinateMap, kernel: Kernel, transposed: bool) -> Shape:
        """The tensor stride of a layer's output."""
        axes = list(zip(source.stride, kernel.stride, strict=True))
        if not transposed:
            return tuple([ours * step for ours, step in axes])
        if any(ours % step for ours, step in axes):
            raise OptionError(
                f"The tensor stride {list(source.stride)} is no multiple of the transposed layer's stride "
                f"{list(kernel.stride)}.",
                "Give the input a larger tensor_stride, with coordinates to match.",
            )
        return tuple([ours // step for ours, step in axes])

    def link(
        self,
        source: CoordinateMap,
        target: CoordinateMap,
        kernel: Kernel,
        transposed: bool,
        engine: Engine | None,
    ) -> Link:
        """The link of a layer between two maps."""
        key = source.name, target.name, kernel, transposed, engine is None
        if key not in self._links:
            if not transposed:
                link = maps.link_between(source, target, kernel, source.spacing(kernel), engine)
            elif maps.is_submanifold(source, target, kernel):
                link = maps.submanifold_link(source, kernel, source.spacing(kernel), engine, True)
            else:
                link = self.link(target, source, kernel, False, engine).inverted()
            self._links[key] = link
        return self._links[key]

    # MinkowskiEngine's own methods.

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, Merging]:
        """A key for new cells, each cell's first row, and each row's cell."""
        new, merging = self.insert(
            coordinates, per_axis("tensor_stride", tensor_stride, self.D, 0), string_id
        )
        if merging is None:
            every_row = torch.arange(len(coordinates), device=coordinates.device)
            merging = every_row, every_row.clone()
        return CoordinateMapKey(*new.name), merging

    def insert_field(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> CoordinateMapKey:
        """A key for the positions of a `TensorField`."""
        check_coordinates(coordinates, self.D)
        name = self.new_name(per_axis("tensor_stride", tensor_stride, self.D, 1), f"{string_id}field")
        kind = torch.promote_types(coordinates.dtype, torch.float32)
        cells = floored(coordinates)
        if not functions.is_traced():
            lows, highs = bounds_of(cells)
            if not coordinates.is_floating_point() and max(-min(lows), *highs) > 2**24:
                kind = torch.float64  # float32 would round them.
        self.fields[name] = coordinates.detach().to(kind, copy=True)
        self._inserted.append(cells)
        return CoordinateMapKey(*name)

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: PerAxis, string_id: str = ""
    ) -> CoordinateMapKey:
        """The key of the cells' parents."""
        source, ones = self.find(coordinate_map_key), (1,) * self.D
        kernel = Kernel(ones, per_axis("stride", stride, self.D, 1), ones)
        name = self.stride_after(source, kernel, False), string_id or source.name[1]
        self.keep_promises()
        self._add_parents(source, name)
        return CoordinateMapKey(*name)

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each offset that has pairs, int32 `[2, pairs]`: input rows, then ascending output rows."""
        source, target = self.find(in_key), self.find(out_key)
        settings = kernel_size, stride, dilation, is_transpose, region_type, region_offset
        kernel = KernelGenerator(*settings, dimension=self.D).kernel
        kernel = self.pooling_kernel(kernel, (source, target), is_transpose) if is_pool else kernel
        link = self.link(source, target, kernel, is_transpose, functions.direct_engine(source.cells.coords))
        table = link.kernel_map.forward().sources
        table = table if link.in_order else table[list(kernel.positions(link.mirrored))]
        offsets, outputs = (table >= 0).nonzero().unbind(1)
        pairs = torch.stack([table[offsets, outputs], outputs.int()])
        is_one_list = is_pool and kernel.size == kernel.stride
        sizes = [pairs.shape[1]] if is_one_list else offsets.bincount().tolist()
        return (
            {k: each.contiguous() for k, each in enumerate(pairs.split(sizes, 1)) if each.numel()}
            if sizes
            else {}
        )

    get_kernel_map = kernel_map

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """int64: each row whose parent is among the other cells, and that parent's row."""
        rows = self.rows_in(self.find(stride_key), self.get_coordinates(in_key))
        present = (rows >= 0).nonzero()[:, 0]
        return present, rows[present].long()

    def union_map(self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey) -> list[Tensor]:
        """Set `out_key` to the union. For each key, int64 `[2, N]`: its rows, and theirs in the union."""
        parts = [self.find(key) for key in in_keys]
        whole = self.union(parts, [part.rows().new_zeros(len(part.rows()), 1).float() for part in parts])[0]
        out_key.set_key(whole.name)
        found = (
            functions.find_rows(whole.cells, whole.grid.rows(self.coordinates_of(each))) for each in parts
        )
        return [torch.stack([torch.arange(len(rows), device=rows.device), rows.long()]) for rows in found]

    def interpolation_map_weight(
        self, key: CoordinateMapKey, samples: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each corner that exists: its row, its sample's row and its weight."""
        rows, weights = self.corners(self.find(key), samples)
        corner, sample = (rows >= 0).nonzero().unbind(1)
        kind = torch.promote_types(samples.dtype, torch.float32)
        return rows[corner, sample], sample.int(), weights[corner, sample].to(kind)

    def origin(self) -> CoordinateMapKey:
        """The key of what global pooling gives."""
        return CoordinateMapKey(*self.origin_cells().name)

    origin_field = origin

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The batch numbers that the manager has seen, and each frame's ascending rows."""
        return self.origin_cells().rows()[:, 0].long(), self.rows_by_frame(self.find(key).rows())

    def origin_field_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The same for a field."""
        return self.origin_cells().rows()[:, 0].long(), self.rows_by_frame(self.positions_of(key))

    @untraced
    def rows_by_frame(self, rows: Tensor) -> list[Tensor]:
        """For each batch number up to the last that the manager has seen, the int64 rows that have it."""
        frames, seen = rows[:, 0].long(), self.origin_cells().rows()
        sizes = frames.bincount(minlength=int(seen[-1, 0]) + 1 if len(seen) else 0).tolist()
        return list(frames.argsort(stable=True).split(sizes)) if sizes else []

    def number_of_unique_batch_indices(self) -> int:
        """How many frames the manager has seen."""
        return self.origin_cells().cells.coords.shape[0]

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        """The number of cells."""
        return self.find(coordinate_map_key).cells.coords.shape[0]

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> Tensor:
        """int32 `[N, 1 + D]`."""
        return self.coordinates_of(self.find(coords_key_or_tensor_strides))

    def positions_of(self, key: CoordinateMapKey) -> Tensor:
        """A field's positions, which may not be changed."""
        if not isinstance(key, CoordinateMapKey) or key.name is None or key.name not in self.fields:
            raise DataError(
                f"The coordinate manager has no field for {key!r}.", "Use a key from this manager."
            )
        return self.fields[key.name]

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        """A field's positions."""
        return self.positions_of(key).clone()

    def __repr__(self) -> str:
        sizes = (
            f"{list(name[0])}:{name[1]} has {len(each.cells.coords)}" for name, each in self.maps.items()
        )
        return f"CoordinateManager({', '.join(sizes)})"


def manager_for(
    given: Any, coordinates: Tensor | None, allocator_type: Any, algorithm: Any
) -> CoordinateManager:
    """The manager of a new tensor: the one given, the shared one, or its own."""
    options.check_hints(allocator_type, algorithm)
    if given is not None:
        if not isinstance(given, CoordinateManager):
            raise DataError(f"coordinate_manager is a {type(given).__name__}.", "Give a CoordinateManager.")
        return given
    if coordinates is None:
        raise DataError("The tensor has no cells.", "Give coordinates, or a key and its coordinate_manager.")
    check_coordinates(coordinates)
    shares = (
        options.sparse_tensor_operation_mode() is options.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER
    )
    manager = options.global_coordinate_manager() if shares else None
    if manager is None:
        manager = CoordinateManager(coordinates.shape[1] - 1, minkowski_algorithm=algorithm)
        if shares:
            options.set_global_coordinate_manager(manager)
    return manager
