"""`infer --classes` into a copy of a LAS or LAZ file."""

import io
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Call
from voxtool.core.errors import DataError, FileError, OptionError
from voxtool.core.failures import blaming
from voxtool.core.geometry import Tiling
from voxtool.core.results import Inferred
from voxtool.inputs import Reading
from voxtool.inputs.address import Address
from voxtool.inputs.formats import gzipped
from voxtool.inputs.formats.files import read_head
from voxtool.jobs.infer import InferJob, outputs_of
from voxtool.jobs.infer_in_tiles import TiledInferJob
from voxtool.jobs.job import Loaded, Outcome
from voxtool.jobs.las_copy import TO_HDF5, check_compressible, copy_with_classes, largest_class
from voxtool.jobs.scenes.classes import PointClasses
from voxtool.jobs.scenes.stitching import own_rows
from voxtool.networks.reach import Reach
from voxtool.remote.paths import local_copy
from voxtool.store.identity import Overwrite
from voxtool.store.safe import check_target, replacing, writing_errors

_WHY = [
    ("not_finite", "withheld"),
    ("out_of_range", "outside the model's range"),
    ("over_cap", "in voxels past the model's max_voxels"),
]


def for_output(job: InferJob, output: Address, tiling: Tiling | None, unclassified: int | None) -> InferJob:
    """The job that writes an output of this name, a tile at a time if there is a `tiling`."""
    same: dict[str, Any] = {item.name: getattr(job, item.name) for item in fields(job) if item.init}
    if output.file.suffix.lower() not in (".las", ".laz"):
        if unclassified is not None:
            raise OptionError(
                "--unclassified is for a LAS or LAZ output.",
                "Leave it out. In HDF5, a point in no voxel has -1 in `inverse`.",
            )
        return TiledInferJob(**same, tiling=tiling, output=output.file) if tiling else job
    if not job.classes or output.path != "/":
        raise OptionError(
            "A LAS or LAZ output holds only each point's class.", "Add --classes, or end the name in .h5."
        )
    if job.read_options.frames or job.read_options.batch_column:
        raise OptionError("A LAS or LAZ output is a copy of the whole input, as one frame.", TO_HDF5)
    same["unclassified"] = unclassified
    return (
        _TiledClassifyingJob(**same, tiling=tiling, output=output.file) if tiling else _ClassifyingJob(**same)
    )


@dataclass(frozen=True, kw_only=True)
class _ClassifyingJob(InferJob):
    unclassified: int | None = None
    """The class of points that are in no voxel, or `KEEP_CLASS`. With None, such points are refused."""

    def check_output(self, output: Address, loaded: Loaded[Reading], overwrite: Overwrite) -> None:
        with _opened(loaded.inputs[0].file) as stream:
            if stream.read(4) != b"LASF":
                raise DataError(
                    "Only a LAS or LAZ input can be copied with its classes.", TO_HDF5, loaded.name
                )
            if (self.unclassified or 0) > (most := largest_class(stream)):
                raise DataError(
                    f"Its points hold classes up to {most}, but --unclassified is {self.unclassified}.",
                    "Give a smaller class.",
                    loaded.name,
                )
            if _is_laz(output.file):
                with blaming(loaded.name):
                    check_compressible(stream)
        _check_replaceable(output.file, (*loaded.inputs, *self.option_files), overwrite)

    def _check_all_classified(self, dropped: Mapping[str, int], name: str) -> None:
        """The model's numbers need not be the input's, and any number that we chose might be one of them."""
        if self.unclassified is None and (
            found := [f"{dropped[key]:,} {why}" for key, why in _WHY if dropped.get(key)]
        ):
            raise DataError(
                f"Some points are in no voxel, so the model gives them no class: {', '.join(found)}.",
                "Give them one with --unclassified CLASS, or keep their old ones with --unclassified keep."
                + " --keep-withheld classifies withheld points too." * bool(dropped["not_finite"]),
                name,
            )

    def _in_scene(self, result: Any, reading: Reading) -> Any:
        """The points that a range has left out need no place in the result."""
        return result

    def _classes_in(self, result: Inferred) -> Inferred:
        results = outputs_of(result).values()
        usable = [each for each in results if each.labels is not None and each.inverse is not None]
        if len(usable) != 1:
            raise DataError(
                f"A LAS file takes one class for each point, but {self.network.name} gives {len(usable)}.",
                TO_HDF5,
            )
        return usable[0]

    def compute_through(self, loaded: Loaded[Reading], call: Call) -> Outcome:
        outcome, excerpt = super().compute_through(loaded, call), loaded.data.excerpt
        assert isinstance(outcome.result, Inferred)
        result = self._classes_in(outcome.result.map_arrays(to_host))
        rows = excerpt.rows if excerpt else np.arange(len(loaded.data.coords), dtype=np.int32)
        classes = PointClasses(excerpt.total if excerpt else len(rows), io.BytesIO(), self.unclassified)
        classes.add(rows, result.to_points(result.labels, -1))
        dropped = {name: outcome.summary["dropped"][name] for name in ("not_finite", "out_of_range")}
        self._check_all_classified(
            dropped | {"over_cap": classes.missing - sum(dropped.values())}, loaded.name
        )
        return _ClassifiedCopy(
            result, outcome.summary, (*outcome.inputs, *self.option_files), classes=classes
        )


@dataclass(frozen=True, kw_only=True)
class _TiledClassifyingJob(_ClassifyingJob, TiledInferJob):
    def compute_through(self, loaded: Loaded[Any], call: Call) -> Outcome:
        summary, voxels = dict[str, Any](), 0
        self._check_all_classified(loaded.data.dropped, loaded.name)
        with writing_errors(self.output), ExitStack() as if_it_fails:
            store = if_it_fails.enter_context(self.open_scratch())
            classes = PointClasses(loaded.data.total, store, self.unclassified)
            with closing(self.tiles(loaded.data, call, summary)) as tiles:
                for tile, found in tiles:
                    assert tile.excerpt
                    result = self._classes_in(found)
                    assert result.labels is not None
                    own = own_rows(result, tile, [Reach()] * 3)
                    classes.add(tile.excerpt.rows, result.to_points(np.where(own, result.labels, -1), -1))
                    voxels += int(np.count_nonzero(own))
            store.flush()
            if_it_fails.pop_all()
        summary |= {"voxels_in": voxels, "results": {"": f"labels [{voxels}] int32"}}
        return _ClassifiedCopy(result, summary, (*loaded.inputs, *self.option_files), classes=classes)


@dataclass(frozen=True)
class _ClassifiedCopy(Outcome):
    classes: PointClasses = field(kw_only=True)

    def write(self, output: Address | Path, **options: Any) -> int:
        source, target = self.inputs[0].file, Address.parse(output).file
        with closing(self.classes) as classes, replacing(target) as out, _opened(source) as stream:
            _check_replaceable(target, self.inputs, options["overwrite"])
            out.replaces_any = options["overwrite"] == "always"
            with writing_errors(target), open(out.descriptor, "wb", closefd=False) as written:
                copy_with_classes(stream, written, classes, _is_laz(target))
            size = os.fstat(out.descriptor).st_size
        return size


def _is_laz(output: Path) -> bool:
    return output.suffix.lower() == ".laz"


def _opened(path: Path) -> IO[bytes]:
    with blaming(path):
        is_packed = read_head(path).startswith(gzipped.SIGNATURE)
        return gzipped.open_unpacked(local_copy(path)) if is_packed else path.open("rb")


def _check_replaceable(target: Path, inputs: tuple[Address, ...], overwrite: Overwrite) -> None:
    """A LAS file does not say which job wrote it."""
    if (status := check_target(target)) is None:
        return
    for each in inputs:
        with suppress(OSError):
            if os.path.samestat(status, each.file.stat()):
                raise FileError(f"{target} would replace the input.", "Choose another output.")
    if overwrite != "always":
        raise FileError(f"{target} exists.", "Choose another output, or replace it with --force.")
