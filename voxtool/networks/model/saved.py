"""A model file's contents, checked, as a model for any batch size and grid."""

from dataclasses import replace
from typing import Any

from voxtool.core.errors import OptionError, VoxtoolError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_EXTENT, MAX_ROWS
from voxtool.core.results import StoredModel
from voxtool.networks.chain import Step, walk
from voxtool.networks.config import parse_config
from voxtool.networks.fixed import why_not_points
from voxtool.networks.model import FLOATS, AcrossChannels, Convolution, Model, Value
from voxtool.networks.model.decoding import damaged, decode, lines, require, whole_numbers
from voxtool.ops.voxelize.options import VoxelOptions


class SavedModel:
    """Making it checks every operation, and raises `FileError` at the first that is wrong."""

    def __init__(self, stored: StoredModel, name: str) -> None:
        self.stored, self.output_names = stored, stored.output_names
        text = "\n".join(lines(stored.network, "network"))
        try:
            self.config = config = parse_config(text, name)
            """The grid, the voxel settings and the layers."""
            require(config.dims, "It has no dims")
            self.steps = config.chain.steps_for(dims := config.dims or 0)
            grid = config.shape or self.open_grid((1,) * dims)
            self.grids(grid)
        except VoxtoolError as error:
            raise damaged(error.cause.removesuffix(".")).at(f"network {error.place}".strip()) from None
        levels = sorted({0, *(step.target for step in self.steps)})
        rows = whole_numbers(stored.usual_rows, 1, MAX_ROWS, "usual_rows")
        require(len(rows) == len(levels), "usual_rows must have one number for each level")
        self.usual_rows = dict(zip(levels, rows, strict=True))
        """Every plan chooses its kernels by these, so that no result depends on a capacity."""
        self.period = (
            None if stored.period is None else tuple(whole_numbers(stored.period, 1, MAX_EXTENT, "period"))
        )
        """Of a model whose cells have no grid: see signed.py."""
        require(
            self.period is None or (len(self.period) == dims and not config.shape),
            "period needs an open grid",
        )
        self.some_extents = 1, *grid
        """A batch size and grid that suit the model."""
        outputs, names = self.model(self.some_extents).outputs, stored.output_names
        named = isinstance(names, tuple) and all(isinstance(n, str) and is_output_name(n) for n in names)
        require(named and 0 < len(outputs) == len(names) == len(set(names)), "Each output needs its own name")

    def model(self, extents: Shape, classes: bool = False) -> Model:
        """The model on a batch size and grid. With `classes`, rows of scores become int32 labels.

        A label is -1 where the scores have overflowed or are NaN, also if the model ends in its own argmax.
        """
        model = decode(self.stored, self.config, extents)
        operations, outputs = list(model.operations), []
        for at, each in enumerate(operations):
            if (
                isinstance(each, AcrossChannels)
                and each.function == "argmax"
                and each.result in model.outputs
            ):
                operations[at] = each._replace(function="class")
        if not classes:
            return replace(model, operations=operations)
        for value in model.outputs:
            is_row = value.level is not None and value.dtype in FLOATS and len(value.shape) == 1
            if is_row and value.channels > 1:  # The largest of one score would always be class 0.
                labels = Value(len(operations) + 1, "int32", 4, value.level, ())
                operations.append(AcrossChannels(labels, value, "class"))
                value = labels
            outputs.append(value)
        if all(value.dtype in FLOATS for value in outputs):
            raise OptionError(
                f"{self.config.name} gives no row of several scores for each voxel, so it has no classes.",
                lambda option: f"Leave out {option('classes', True)}.",
            )
        return replace(model, operations=operations, outputs=outputs)

    def fixed_voxel_options(self) -> VoxelOptions:
        """The options for a `PointsPlan`. Raises `DataError` if fixed buffers cannot voxelize."""
        if error := why_not_points(self.config):
            raise error
        assert self.config.voxel_options
        return self.config.voxel_options

    def products_per_voxel(self) -> float:
        """About how many multiplications each input voxel costs, if the voxels lie on surfaces."""
        total = 0.0
        for each in self.model(self.some_extents).operations:
            if isinstance(each, Convolution):
                offsets, inputs, outputs = each.weight.shape
                total += self.usual_rows[each.result.level or 0] * offsets ** (2 / 3) * inputs * outputs
        return total / self.usual_rows[0]

    def describe(self) -> dict[str, Any]:
        """What the model takes and gives, and its network, ready for JSON."""
        model, outputs = self.model(self.some_extents), {}
        for name, value in zip(self.output_names, model.outputs, strict=True):
            shape = value.shape[value.level is None :]
            rows = "frames" if value.level is None else "voxels" if value.level else "input voxels"
            outputs[name] = f"[{', '.join([rows, *map(str, shape)])}] {value.dtype}"
        parameters = sum(each.size for each in self.stored.weights.values())
        facts = {"operations": len(model.operations), "parameters": parameters, "outputs": outputs}
        return facts | {"network": self.config.describe()}

    def grids(self, shape: Shape) -> dict[int, Shape]:
        """Each level's grid, from the input's."""
        return walk(self.steps, shape, lambda step, grid: (None, step.geometry.output_shape(grid)))[1]

    def open_grid(self, span: Shape) -> Shape:
        """A grid for voxels within `span`, whose far edges cut nothing off. Any larger gives the same."""
        grid = list(self.config.grid_around(span := tuple(max(cells, 1) for cells in span)))
        for axis, cells in enumerate(span):
            while not self._cuts_nothing(axis, cells, grid[axis]):
                grid[axis] += max(grid[axis] - cells, 1)
        return tuple(grid)

    def _cuts_nothing(self, axis: int, span: int, size: int) -> bool:
        def follow(step: Step, level: tuple[int, int]) -> tuple[None, tuple[int, int]]:
            geometry = step.geometry
            if geometry.mode == "submanifold":
                return None, level
            return None, (geometry.furthest_output(axis, level[0]), geometry.output_size(axis, level[1]))

        levels = walk(self.steps, (span - 1, size), follow)[1]
        return all(max(last, 0) < cells for last, cells in levels.values())


def is_output_name(name: str) -> bool:
    """Whether `name` can be a part of an address."""
    return name.isprintable() and name not in ("", ".", "..") and "/" not in name and "::" not in name
