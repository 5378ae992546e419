"""The `coalesce` command's job."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from voxtool.backends.device import Device
from voxtool.core.dtypes import parse_dtype
from voxtool.inputs import Reading, ReadOptions, read_rows
from voxtool.inputs.address import Address
from voxtool.jobs.coordinates import CoordinatesJob, majority
from voxtool.jobs.job import Loaded, Outcome
from voxtool.ops.cells import voxels_in
from voxtool.ops.coalesce import coalesce_with, with_labels_and_core
from voxtool.ops.sources import has_inferred_grid, noting_grid


@dataclass(frozen=True, kw_only=True)
class CoalesceJob(CoordinatesJob):
    """Rows sorted, and equal ones merged."""

    kind: ClassVar[str] = "coalesce"
    reduce: str | None = None
    dtype: str | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)

    def __post_init__(self) -> None:
        if self.dtype is not None:
            parse_dtype(self.dtype)

    @property
    def read_options(self) -> ReadOptions:
        return self.reading

    def read(self, address: Address) -> Loaded[Reading]:
        rows = read_rows(address, self.reading)
        options = {"reduce": self.reduce or "sum", "dtype": self.dtype, **majority(rows, self.reduce)}
        return self._loaded(rows, self.reading, options)

    def _compute(self, rows: Reading, device: Device) -> Outcome:
        features = None if rows.features is None else device.put(rows.features)
        dtype = None if self.dtype is None else parse_dtype(self.dtype)
        result = coalesce_with(
            device.put(rows.coords), features, rows.shape, self.reduce, dtype, rows.categorical
        )
        source = voxels_in(rows)
        labels = None if rows.labels is None else device.put(rows.labels)
        result = with_labels_and_core(result, replace(source, labels=labels))
        summary = {
            "grid": list(result.shape or ()),
            "voxels_in": len(rows.coords),
            "voxels_out": len(result.coords),
        }
        if rows.spatial_shape is not None:
            result = replace(result, shape=None, spatial_shape=rows.spatial_shape, batch_size=rows.batch_size)
            summary |= {"grid": list(rows.spatial_shape), "frames": rows.batch_size}
        attrs = noting_grid({**rows.attrs, **result.attrs}, has_inferred_grid(rows, source))
        return Outcome(
            replace(result, attrs=attrs, batch_ids=rows.batch_ids, frame_values=rows.frame_values or None),
            summary,
        )
