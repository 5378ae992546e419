"""How many voxels each level of a network has room for: reading that, and deriving it from a dataset."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, gcd, isfinite, prod
from typing import Any, NamedTuple, TypeAlias

from voxtool.core.arguments import whole_number
from voxtool.core.errors import LimitError, OptionError
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import MAX_ROWS
from voxtool.networks.chain import Chain, Step, walk
from voxtool.networks.config import Config
from voxtool.networks.statistics import Statistics
from voxtool.networks.toml import TomlTable, located, parse_toml, read_text, shown, suggestion
from voxtool.ops.rulebook.padded import INPUT, padded_arrays

CapacityLike: TypeAlias = int | Mapping[str, int] | str | os.PathLike[str]
HEADER = "# voxtool capacity:"
_EXAMPLE = "`voxtool stats --write-capacity` writes such a file."


class Room(NamedTuple):
    """A buffer's rows, and how to speak of them."""

    capacity: int
    place: str
    rows: str = "voxels"
    layer: str = INPUT
    """The name under which the capacity was given."""

    def overflow(self, needed: int) -> LimitError:
        """The error for more rows than fit."""
        name = "points" if self.rows == "input rows" else "capacity"
        return LimitError(
            f"There are {needed:,} {self.rows}, but room for only {self.capacity:,}.",
            lambda option: f"Raise {option(name)} to at least {needed} here. Later layers may need more too.",
            self.place,
        )


@dataclass(frozen=True)
class Capacity:
    """The most voxels by layer name, `input` included. Layers that share their voxels need only one entry."""

    voxels: Mapping[str, int]
    per_frame: bool = False
    """Whether a batch has room for so many times its number of frames."""

    def rooms(self, chain: Chain, frames: int = 1, input_rows: int | None = None) -> dict[int, Room]:
        """By level. Of a level's several entries the least holds. The input's default is `input_rows`."""
        first = f"the input of {chain.steps[0].place}"
        rooms: dict[int, Room] = {}
        for name, level in _levels(chain).items():
            if name in self.voxels:
                capacity = min(self.voxels[name] * (max(frames, 1) if self.per_frame else 1), MAX_ROWS)
                if level not in rooms or capacity < rooms[level].capacity:
                    rooms[level] = Room(capacity, first if name == INPUT else f"layer {name!r}", layer=name)
        if input_rows is not None:
            rooms.setdefault(0, Room(input_rows, first))
        for name, level in _levels(chain).items():
            if level not in rooms:
                raise OptionError(f"No capacity is given for {name!r}.", "Give one for each layer.")
        return rooms


def _levels(chain: Chain) -> dict[str, int]:
    return {INPUT: 0} | {layer.name: chain.steps[layer.step].target for layer in chain.layers}


def checked_rows(name: str, value: Any) -> int:
    """A number of rows to make room for."""
    if (rows := whole_number(name, value, 1)) > MAX_ROWS:
        raise OptionError(f"{name} exceeds the limit of {MAX_ROWS:,} (2**31 - 1).", "Give a smaller number.")
    return rows


def _by_name(given: Mapping[Any, Any], chain: Chain) -> dict[str, int]:
    names = list(_levels(chain))
    for name in given:
        if name not in names:
            raise OptionError(f"The network has no layer {shown(name)}.", suggestion(str(name), names))
    return {name: checked_rows(f"The capacity of {name!r}", given[name]) for name in names if name in given}


def load_capacity(given: CapacityLike, chain: Chain) -> Capacity:
    """From one number, one for each layer name, or the path of a capacity file."""
    if isinstance(given, Mapping):
        return Capacity(_by_name(given, chain))
    if not isinstance(given, str | os.PathLike):
        return Capacity(dict.fromkeys(_levels(chain), checked_rows("capacity", given)))
    text = read_text(path := os.fspath(given), f"Give a number, or a capacity file. {_EXAMPLE}")
    with located(path):
        top = TomlTable(parse_toml(text, _EXAMPLE), ("per_frame", "capacity")).values
        if not isinstance(top.get("capacity"), dict) or not isinstance(top.get("per_frame", False), bool):
            raise OptionError(
                "It needs a table [capacity], and any per_frame must be true or false.", _EXAMPLE
            )
        return Capacity(_by_name(top["capacity"], chain), top.get("per_frame", False))


def capacity_text(capacity: Capacity, found: Statistics, headroom: float) -> str:
    """The capacity file for a dataset."""
    import tomli_w

    failed = f"; {len(found.failures):,} files could not be counted" if found.failures else ""
    header = f"{HEADER} {headroom:g} times the most voxels in any of {found.frames:,} frames{failed}\n\n"
    return header + tomli_w.dumps({"per_frame": capacity.per_frame, "capacity": dict(capacity.voxels)})


def check_headroom(headroom: float) -> None:
    """Refuse a factor that would not hold the dataset itself."""
    if not (isfinite(headroom) and headroom >= 1):
        raise OptionError(
            lambda option: f"{option('headroom')} is {headroom:g}.", "Give a factor of 1 or more."
        )


def fitted_capacity(found: Statistics, headroom: float) -> Capacity:
    """Room for `headroom` times the largest frame at each layer."""
    most = {INPUT: found.input.max} | {layer.name: layer.voxels.max for layer in found.layers}
    scaled = {name: ceil(voxels * Fraction(repr(headroom))) for name, voxels in most.items()}
    return Capacity({name: min(max(voxels, 1), MAX_ROWS) for name, voxels in scaled.items()}, per_frame=True)


@dataclass(frozen=True)
class LayerBuffers:
    """One layer's buffers for one frame."""

    name: str
    capacity: int
    bytes: int
    """Of its arrays in the table layout; 0 where it shares those of an earlier layer."""
    worst_case: int
    """The most voxels that any input within its own capacity can give."""


def _most_reached(geometry: Geometry) -> int:
    """The most outputs of one input."""
    if geometry.mode == "transposed":
        return geometry.volume
    if geometry.mode == "parent":
        return 1
    axes = zip(geometry.kernel, geometry.stride, geometry.dilation, strict=True)
    return prod(-(-kernel // (stride // gcd(stride, dilation))) for kernel, stride, dilation in axes)


def layer_buffers(config: Config, capacity: Capacity, dims: int) -> list[LayerBuffers]:
    """The input's buffers, then each layer's."""
    rooms, steps = capacity.rooms(config.chain), config.chain.steps_for(dims)

    def reach(step: Step, source: tuple[int, Shape | None]) -> tuple[None, tuple[int, Shape | None]]:
        """From the most voxels of one level, and its grid if that is known, to those of the next."""
        if step.mode == "submanifold":
            return None, source
        shape, reached = (
            source[1] and step.geometry.output_shape(source[1]),
            source[0] * _most_reached(step.geometry),
        )
        return None, (min(reached, prod(shape)) if shape else reached, shape)

    first = rooms[0].capacity, config.shape and config.shape * (dims // len(config.shape))
    worst = {level: most for level, (most, _) in walk(steps, first, reach)[1].items()}
    nbytes = {}
    for number, step in enumerate(steps):
        sizes = step.geometry.volume, rooms[step.source].capacity, rooms[step.target].capacity, 1 + dims
        shared = {"inverse": ["pair_fwd", "pair_bwd", "out_indices"], "submanifold": ["out_indices"]}
        others = ["coords", *shared.get(step.mode, ["out_indices"] * step.geometry.onto)]
        arrays = padded_arrays("table", *sizes)
        nbytes[number] = sum(array.nbytes for name, array in arrays.items() if name not in others)
    found = [LayerBuffers(INPUT, worst[0], 4 * (1 + dims) * worst[0], worst[0])]
    for layer in config.chain.layers:
        level = steps[layer.step].target
        found.append(LayerBuffers(layer.name, rooms[level].capacity, nbytes.pop(layer.step, 0), worst[level]))
    return found
