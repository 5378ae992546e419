"""`FILE::/*/points`: a frame in each dataset or group that a pattern matches."""

import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from voxtool.core.errors import DataError, LimitError
from voxtool.core.limits import check_rows, format_shape
from voxtool.core.progress import report
from voxtool.host.memory import check_host_memory
from voxtool.inputs.address import Address
from voxtool.inputs.formats import find_entry
from voxtool.inputs.interpret.coordinates import Coordinates, Purpose
from voxtool.inputs.interpret.frame_values import own_value_names, own_values
from voxtool.inputs.interpret.reading import Reading
from voxtool.inputs.names import natural_order
from voxtool.inputs.options import ReadOptions, advice
from voxtool.inputs.tree import Entry, counted, listing
from voxtool.ops.voxelize.per_frame import joined_values

_TRIED = 8
"""The largest of this many first frames shows what they all are."""
_PROVENANCE = ("source", "source_checksum")


def is_pattern(root: Entry, path: str) -> bool:
    """Whether `path` has a star that is not part of a name in the file."""
    return "*" in path and not root.has(path)


def _matches(root: Entry, pattern: str) -> np.ndarray:
    paths = [""]
    for part in pattern.split("/")[1:]:
        if "*" in part:
            groups = ((path, root.find(path)) for path in paths)
            wanted = part.replace("[", "[[]")
            paths = [
                f"{at}/{n}" for at, group in groups if group for n in group.links() if fnmatchcase(n, wanted)
            ]
        else:
            paths = [path for at in paths if root.has(path := f"{at}/{part}")]
    if not paths:
        raise DataError(
            f"Nothing in it matches {pattern}; it holds {listing(root.walk())}.", "Name one of those."
        )
    paths.sort()  # `007` and `7` have one order on every run
    paths.sort(key=natural_order)
    return np.array(paths, "T")


def _likeness(frame: Reading) -> dict[str, Any]:
    """What frames must share to be one batch."""
    features = None if frame.features is None else format_shape(frame.features.shape[1:]) or 1
    return {
        "contents": "points" if frame.is_points else "voxels",
        "columns": frame.feature_names or frame.coords.shape[1],
        "features": features,
        "grid": "of no stated size" if frame.grid_source in ("inferred", None) else frame.spatial_shape,
        **{name: frame.attrs.get(name) for name in ("origin", "voxel_size", "axes", "shift")},
    }


def _joined(arrays: list[Any]) -> Any:
    return None if any(array is None for array in arrays) else np.concatenate(arrays)


def _check_memory(nbytes: int, frames: int) -> None:
    try:
        check_host_memory(nbytes, f"Holding {frames:,} frames at once")
    except LimitError as error:
        remedy = advice("Take some with {frames}, or go through them with `voxtool batch` or voxtool.frames.")
        raise error.with_remedy(remedy) from None


def joined_frames(read_frame: Callable[[int], Reading], wanted: range) -> Reading:
    """The `wanted` frames as one batch, which is still to be signed."""
    frames = []
    for number in wanted:
        frames.append(read_frame(number))
        if len(frames) == _TRIED:  # Refuse a long recording now, and not once memory is full.
            size = sum(frame.coords.nbytes for frame in frames) // _TRIED * len(wanted)
            _check_memory(size, len(wanted))
        if len(wanted) > 1:
            report("Reading", len(frames), len(wanted))
    first, lengths = frames[0], [len(frame.coords) for frame in frames]
    check_rows(sum(lengths))
    _check_memory(sum(frame.coords.nbytes for frame in frames), len(frames))
    coords = _joined([frame.coords for frame in frames])
    batch = np.repeat(np.arange(len(frames), dtype="i4"), lengths)
    if not first.is_points:
        coords[:, 0] = batch
    return replace(
        first,
        coords=coords,
        batch=batch if first.is_points else None,
        precision=first.precision and max(frame.precision or "" for frame in frames),
        features=_joined([frame.features for frame in frames]),
        labels=_joined([frame.labels for frame in frames]),
        core=_joined([frame.core for frame in frames]),
        spatial_shape=first.spatial_shape
        and tuple(np.max([f.spatial_shape or () for f in frames], 0).tolist()),
        batch_size=len(frames),
        first_frame=wanted.start,
        frame_values=joined_values(frames),
        attrs={name: value for name, value in first.attrs.items() if name not in _PROVENANCE},
        inputs=tuple(address for frame in frames for address in frame.inputs),
    )


class Series:
    """The frames that `pattern` matches, in natural order of their names."""

    def __init__(self, root: Entry, pattern: str, options: ReadOptions, purpose: Purpose) -> None:
        self._root, self._pattern, self._options, self._purpose = root, pattern, options, purpose
        self._paths = root.remember(pattern, lambda: _matches(root, pattern))
        self._stars = [at for at, part in enumerate(pattern.split("/")) if "*" in part]
        self.frame_count = len(self._paths)

    def _names(self, path: str) -> list[str]:
        """What stands in `path` for each of the pattern's parts with a star."""
        return [path.split("/")[at] for at in self._stars]

    def _open(self, path: str, options: ReadOptions, purpose: Purpose) -> tuple[Coordinates, Entry | None]:
        """A frame, and the group that is its own. A star in a source's path stands for the frame's name."""

        def own(source: str | None) -> str | None:
            def fill(single: re.Match[str]) -> str:
                names = iter(self._names(path))
                return re.sub(r"[^/:]*\*[^/]*", lambda part: next(names, part[0]), single[0])

            return source and re.sub("[^,]+", fill, source)

        if "*" in f"{options.features}{options.labels}":
            options = replace(options, features=own(options.features), labels=own(options.labels))
        frame = Coordinates(find_entry(self._root, path), options, purpose)
        entry = frame.plan.entry
        group = entry if entry.is_group else entry.parent
        return frame, group if group and group.path.count("/") >= self._stars[-1] and group.parent else None

    @cached_property
    def _model(self) -> tuple[ReadOptions, Purpose, list[str], str, dict[str, Any]]:
        """How to read every frame, since a small or empty one may not show it; and what they are like."""
        options, purpose = self._options, self._purpose
        tried = (self._open(path, options, purpose) for path in self._paths[:_TRIED])
        frame, group = max(tried, key=lambda found: found[0].plan.stored[0] * found[0].plan.width)
        frame.plan.check_orientation()
        model = frame.read()
        options = replace(options, by_column=frame.plan.by_column)
        names = own_value_names(frame.plan, group, len(model.coords))
        return (
            options,
            replace(purpose, as_points=model.is_points, floats_are_points=False),
            names,
            frame.plan.entry.path,
            _likeness(model),
        )

    def _read_frame(self, path: str) -> Reading:
        options, purpose, names, model_path, model = self._model
        coordinates, group = self._open(path, options, purpose)
        frame = coordinates.read()
        if (frame.batch_size or 1) > 1:
            cause = (
                f"{path} holds {frame.batch_size:,} frames, but each match of {self._pattern} must be one."
            )
            raise DataError(cause, "Name one dataset at a time.")
        for name, value in _likeness(frame).items():
            if value != model[name]:
                cause = (
                    f"Its frames differ in their {name}: {model[name]} in {model_path}, {value} in {path}."
                )
                remedy = "Narrow the pattern, or give one grid with {dims} and {shape}."
                raise DataError(cause, advice(remedy if name == "grid" else "Narrow the pattern."))
        return replace(frame, frame_values=own_values(coordinates.plan.entry, group, names))

    def read(self, wanted: range | None = None) -> Reading:
        """The `wanted` frames, or all, as one batch."""
        wanted = range(self.frame_count) if wanted is None else wanted
        paths = self._paths[wanted.start : wanted.stop].tolist()
        result = joined_frames(lambda number: self._read_frame(self._paths[number]), wanted)
        result = replace(result, batch_ids=np.strings.encode(["/".join(self._names(path)) for path in paths]))
        notes = [counted(len(result.coords), "point" if result.is_points else "voxel")]
        notes += [counted(len(paths), "frame") + f" from {paths[0]}", result.grid_note()]
        notes += [f"{option} such as {found}" for option, found in result.found.items()]
        source = str(Address(Path(self._root.file.name), self._pattern))
        description = f"{self._pattern}: {', '.join(filter(None, notes))}"
        return result.signed(source, len(paths), result.spatial_shape, description=description)
