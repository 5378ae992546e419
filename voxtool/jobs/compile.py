"""Writing a saved model as C."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from voxtool.codegen.cards import check_architecture
from voxtool.codegen.source import check_name, files
from voxtool.core.errors import DataError, FileError
from voxtool.models import read_model
from voxtool.networks.fixed import why_not_points
from voxtool.networks.fixed.capacity import checked_rows, load_capacity
from voxtool.networks.model import Model
from voxtool.networks.model.saved import SavedModel
from voxtool.remote.paths import makedirs
from voxtool.store.safe import check_target, replacing, writing_errors


class Written(NamedTuple):
    """What a `CompileJob` made."""

    files: list[str]
    architectures: Sequence[int]
    cuda: int
    """The oldest major version that the driver may have."""
    gpu_bytes: int
    """Of one instance's buffers."""
    arrays: list[dict[str, Any]]


@dataclass(frozen=True)
class CompileJob:
    """The fields are the flags of `voxtool compile`."""

    model: str
    folder: Path
    architectures: Sequence[int]
    points: int
    capacity: int | str
    name: str = "model"
    classes: bool = False
    force: bool = False

    def run(self) -> Written:
        """No file is written unless all of them may be."""
        check_name(self.name)
        checked_rows("points", self.points)
        for architecture in self.architectures:
            check_architecture(architecture)
        saved = read_model(self.model)
        model, chain = self._model(saved), saved.config.chain
        rooms = load_capacity(self.capacity, chain).rooms(chain, input_rows=self.points)
        import_module("voxtool.backends.cuda")  # Without CuPy, this names the extra.
        from voxtool.codegen.planning import cuda_major, plan_program

        cuda = cuda_major(self.architectures)
        programs = [plan_program(saved, model, each, self.points, rooms) for each in self.architectures]
        self._write(texts := files(self.name, programs, self.points, saved.stored.channels, cuda))
        gpu_bytes = max(sum(buffer.nbytes for buffer in each.lasting) for each in programs)
        arrays = [{"name": a.name, "dtype": a.dtype, "shape": list(a.shape)} for a in programs[0].outputs]
        return Written(list(texts), self.architectures, cuda, gpu_bytes, arrays)

    def _model(self, saved: SavedModel) -> Model:
        """The model for one frame of float32 points."""
        if why_not_points(saved.config):
            raise DataError(
                "The C takes points, which needs a voxel_size and a range, "
                "and neither cylindrical, xyz nor the majority.",
                "Save the model again with such options.",
                self.model,
            )
        if saved.stored.input_dtype != "float32" or saved.stored.channels < 3:
            taken = f"{saved.stored.channels} features of {saved.stored.input_dtype}"
            raise DataError(
                f"The C takes float32 points, whose columns are the features, but the model takes {taken}.",
                "Save a model of up to 32 bits, whose features begin with x, y and z.",
                self.model,
            )
        return saved.model((1, *(saved.config.shape or ())), self.classes)

    def _write(self, texts: dict[str, list[bytes]]) -> None:
        with writing_errors(self.folder):
            makedirs(self.folder)
        for name, pieces in texts.items():
            self._check(self.folder / name, pieces)
        for name, pieces in texts.items():
            with replacing(self.folder / name) as out:
                out.check_room(sum(map(len, pieces)))
                for piece in pieces:
                    out.write(piece)

    def _check(self, path: Path, pieces: list[bytes]) -> None:
        """A file that differs may be the user's own, or have their changes."""
        if check_target(path) and not self.force:
            with writing_errors(path), path.open("rb") as file:
                if any(file.read(len(piece)) != piece for piece in pieces) or file.read(1):
                    remedy = "Choose another folder, or pass --force."
                    raise FileError("It exists, and has other contents.", remedy, path)
