"""What the user, or a network's configuration, says about an input."""

from dataclasses import dataclass

from voxtool.core.errors import OptionError
from voxtool.core.geometry import Shape
from voxtool.core.limits import MAX_DIMS


@dataclass(frozen=True)
class ReadOptions:
    """The input flags that every command shares."""

    columns: tuple[str, ...] = ()
    """Names, or numbers from 0."""
    batch_column: str | None = None
    by_column: bool = False
    features: str | None = None
    """`/path` in the input, or `FILE[::/path]`. The empty string means none."""
    width: int | None = None
    dims: int | None = None
    shape: Shape | None = None

    def __post_init__(self) -> None:
        if self.width is not None and not 1 <= self.width < 2**16:
            raise OptionError(
                f"--width is the number of values in a row, so it cannot be {self.width}.\n"
                "Give 1 to 65,535; x, y, z and an intensity are 4."
            )
        if self.dims is not None and not 1 <= self.dims <= MAX_DIMS:
            raise OptionError(
                f"--dims must be 1 to {MAX_DIMS}, not {self.dims}.\nCount the axes without the batch."
            )
        if len(set(self.columns)) < len(self.columns) or "" in self.columns:
            raise OptionError(
                f"--columns {','.join(self.columns)} has an empty or repeated name.\n"
                "Name each column once, as in x,y,z."
            )


@dataclass(frozen=True)
class PresetGrid:
    """The grid that a network expects. Voxel size and origin are in x, y, z order."""

    dims: int | None = None
    shape: Shape | None = None
    voxel_size: tuple[float, ...] | None = None
    origin: tuple[float, ...] | None = None
    axes: str | None = None


NO_OPTIONS = ReadOptions()
