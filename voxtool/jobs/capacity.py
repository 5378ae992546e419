"""Writing the capacity file of `stats`."""

from dataclasses import dataclass
from pathlib import Path

from voxtool.core.errors import FileError
from voxtool.networks.config import Config
from voxtool.networks.fixed.capacity import (
    HEADER,
    LayerBuffers,
    capacity_text,
    check_headroom,
    fitted_capacity,
    layer_buffers,
)
from voxtool.networks.statistics import Statistics
from voxtool.store.safe import check_target, replacing, writing_errors


@dataclass(frozen=True)
class CapacityWriter:
    """Making it refuses what would fail whatever the counts, since counting may take long."""

    path: Path
    headroom: float
    force: bool

    def __post_init__(self) -> None:
        check_headroom(self.headroom)
        self._check(HEADER.encode(), whole=False)

    def _check(self, text: bytes, whole: bool) -> None:
        """An existing file may stay only if it has this text, or starts with it."""
        if check_target(self.path) and not self.force:
            with writing_errors(self.path), self.path.open("rb") as file:
                if file.read(len(text) + whole) != text:
                    cause = "It has other capacities." if whole else "It exists, and is not a capacity file."
                    raise FileError(cause, "Choose another name, or pass --force.", self.path)

    def write(self, config: Config, found: Statistics) -> list[LayerBuffers]:
        """Returns what the capacities mean for the input and for each layer."""
        capacity = fitted_capacity(found, self.headroom)
        layers, text = (
            layer_buffers(config, capacity, found.dims),
            capacity_text(capacity, found, self.headroom).encode(),
        )
        with replacing(self.path) as out:
            self._check(text, whole=True)
            out.write(text)
        return layers
