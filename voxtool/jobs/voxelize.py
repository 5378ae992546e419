"""The `voxelize` command's job, and the same step for the commands that accept points."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from voxtool.backends.device import Device
from voxtool.core.errors import worded
from voxtool.core.geometry import Shape
from voxtool.core.results import DROPS
from voxtool.core.warnings import warn
from voxtool.inputs import Reading, ReadOptions
from voxtool.jobs.coordinates import majority, voxel_options_for
from voxtool.jobs.job import Loaded, Outcome
from voxtool.jobs.scenes.job import SceneJob
from voxtool.ops.voxelize import VoxelOptions, voxelize_with


@dataclass(frozen=True)
class VoxelFlags:
    """`voxelize`'s options as they were typed. None leaves one to the network's file, or to its default."""

    voxel_size: tuple[float, ...] | None = None
    range: tuple[float, ...] | None = None
    reduce: str | None = None
    max_points: int | None = None
    max_voxels: int | None = None
    axes: str | None = None
    precision: str | None = None
    ignore_label: int | None = None
    padded: bool = False
    clamp: bool = False
    cylindrical: bool = False
    xyz: str | None = None

    def given(self) -> dict[str, Any]:
        """The options that were given, as keywords of `voxelize`."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    def checked(self) -> dict[str, Any]:
        """Every option, checked and in full: one voxel size and three equal ones come out the same."""
        return VoxelOptions.create(**self.given()).describe()


@dataclass(frozen=True, kw_only=True)
class VoxelizeJob(SceneJob):
    """Points to voxels."""

    kind: ClassVar[str] = "voxelize"
    voxels: VoxelFlags
    reading: ReadOptions = field(default_factory=ReadOptions)

    def __post_init__(self) -> None:
        self.voxels.checked()

    @property
    def read_options(self) -> ReadOptions:
        return self.reading

    @property
    def deflates_on_gpu(self) -> bool:
        return True

    @property
    def purpose(self) -> dict[str, Any]:
        return {"as_points": True}

    @property
    def voxel_settings(self) -> Mapping[str, Any]:
        return self.voxels.given()

    def halo(self, dims: int) -> Shape:
        return (0,) * dims

    def of_frames(self, frames: tuple[int, int]) -> Self:
        return replace(self, reading=replace(self.reading, frames=frames))

    def identified(self, reading: Reading) -> Loaded[Reading]:
        return self._loaded(
            reading, self.reading, self.voxels.checked() | majority(reading, self.voxels.reduce)
        )

    def _compute(self, data: Reading, device: Device) -> Outcome:
        return voxelize_reading(data, device, self.voxels.given())


def voxelize_reading(
    reading: Reading, device: Device, settings: Mapping[str, Any], with_features: bool = True
) -> Outcome:
    """Voxelize points that were read, with `voxelize`'s keywords in `settings`."""
    options, excerpt = voxel_options_for(reading, settings), reading.excerpt
    voxels = voxelize_with(
        device.put(reading.coords),
        options if with_features else replace(options, padded=False, ignore_label=None, max_points=None),
        batch=None if reading.batch is None else device.put(reading.batch),
        batch_size=reading.batch_size,
        shape=reading.spatial_shape,
        features=with_features,
        labels=device.put(reading.labels) if with_features and reading.labels is not None else None,
        categorical=reading.categorical,
        bounds=excerpt.point_bounds if excerpt else None,
    )
    unread = excerpt.dropped if excerpt else {}
    dropped = {name: getattr(voxels, name) + unread.get(name, 0) for name in DROPS}
    points = len(reading.coords) + sum(unread.values())
    summary = {
        "points": points,
        "dropped": dropped,
        "grid": list(voxels.spatial_shape or ()),
        "frames": voxels.batch_size,
        "voxels_out": len(voxels.coords),
    }
    if points and not len(voxels.coords):
        order = "radius, angle, z" if options.cylindrical else "x, y, z"
        advice = worded(lambda option: f"Check {option('range')}, which is in {order} order.")
        warn("Every point was dropped, so the result is empty.", advice if dropped["out_of_range"] else "")
    attrs = {**reading.attrs, **voxels.attrs}
    if names := attrs.pop("feature_names", [])[options.first_feature :]:
        attrs["feature_names"] = names
    result = replace(
        voxels,
        attrs=attrs,
        batch_ids=reading.batch_ids,
        frame_values=reading.frame_values or None,
        **dropped,
    )
    return Outcome(result, summary)
