"""How far a model's outputs reach into its input."""

from functools import reduce

from voxtool.core.errors import OptionError
from voxtool.core.geometry import Shape
from voxtool.networks.model import Convolution, Model, Pooling, Value, reads, writes
from voxtool.networks.reach import Reach, halo_for, level_reaches


def halo_of_model(model: Model) -> Shape:
    """The cells that a tile needs around it. Refuses a model whose result depends on the whole scene."""
    return tuple(_halo_along(model, axis) for axis in range(len(model.extents) - 1))


def _halo_along(model: Model, axis: int) -> int:
    levels = level_reaches(model.steps, axis)

    def of_level(value: Value) -> Reach:
        if value.level is None:
            raise OptionError(
                "The model gathers all of a frame's rows into a dense tensor, so it cannot run on tiles.",
                "Save the part of it that gives a row for each voxel, or leave out --tile.",
            )
        return levels[value.level]

    values: dict[Value, Reach] = {}
    for operation in model.operations:
        sources = [values.get(each) or of_level(each) for each in reads(operation)]
        if isinstance(operation, Convolution | Pooling) and operation.step is not None:
            sources[0] = sources[0].through(model.steps[operation.step], axis)
        for result in writes(operation):
            values[result] = reduce(Reach.joined, sources, of_level(result))
    return halo_for((values.get(each) or of_level(each), of_level(each)) for each in model.outputs)
