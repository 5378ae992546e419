"""The `nonzero` command's job, which streams: only one slab of the volume is in memory at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from voxtool.backends.arrays import to_host
from voxtool.backends.device import Call, Device
from voxtool.core.errors import DataError
from voxtool.core.failures import blaming
from voxtool.core.geometry import Shape
from voxtool.core.results import Array, Nonzero
from voxtool.inputs import ReadOptions, open_volume
from voxtool.inputs.address import Address
from voxtool.jobs.job import Job, Loaded, Outcome, provenance
from voxtool.ops.nonzero import nonzero
from voxtool.store.identity import Identity

_SLAB_CELLS = 1 << 22
_SLAB_RESULT_BYTES = 128 << 20
"""The most that one slab's coordinates may take, should every cell be set."""


@dataclass(frozen=True)
class Header:
    """A volume that has not been read yet."""

    address: Address
    shape: Shape
    dtype: np.dtype[Any]


@dataclass(frozen=True, kw_only=True)
class NonzeroJob(Job[Header]):
    """The nonzero cells of a dense array."""

    kind: ClassVar[str] = "nonzero"
    values: bool = False
    count: int | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)

    @property
    def checks_as_it_computes(self) -> bool:
        return self.count is not None

    def read(self, address: Address) -> Loaded[Header]:
        with open_volume(address, self.reading) as volume:
            # `count` only checks the result, so it is no part of the identity.
            identity = self._identify(volume.source, "", {"values": self.values})
            header = Header(volume.address, tuple(volume.shape), volume.dtype)
            return Loaded(header, identity, volume.description, (volume.address,))

    def identity(self, loaded: Loaded[Header]) -> Identity:
        with open_volume(loaded.data.address, self.reading) as volume:
            return replace(loaded.identity, source_checksum=volume.checksum())

    def compute_through(self, loaded: Loaded[Header], call: Call) -> Outcome:
        header, attrs = loaded.data, provenance(loaded.identity)
        summary = {"grid": list(header.shape), "voxels_out": 0}
        no_rows = Nonzero(
            coords=np.empty((0, len(header.shape)), np.int64),
            features=np.empty(0, header.dtype) if self.values else None,
            shape=header.shape,
            attrs=attrs,
        )
        return Outcome(no_rows, summary, inputs=loaded.inputs, rows=self._slabs(header, call, attrs, summary))

    def _slabs(
        self, header: Header, call: Call, attrs: dict[str, Any], summary: dict[str, Any]
    ) -> Iterator[dict[str, Array]]:
        """Each slab's rows. After the last, `attrs` has the checksum and `summary` the count."""
        most = min(_SLAB_CELLS, _SLAB_RESULT_BYTES // (8 * max(len(header.shape), 1)))
        with blaming(header.address.file), open_volume(header.address, self.reading) as volume:
            if (tuple(volume.shape), volume.dtype) != (header.shape, header.dtype):
                raise DataError("It changed while it was being read.", "Run the command again.")
            for origin, cells in volume.slabs(most):
                rows = call(_nonzero_slab, cells, tuple(origin), self.values)
                summary["voxels_out"] += len(rows["coords"])
                yield rows
            attrs["source_checksum"] = volume.checksum()
            if self.count not in (None, found := summary["voxels_out"]):
                raise DataError(
                    f"It has {found:,} nonzero cells, not the {self.count:,} of --count.",
                    "Correct --count, or leave it out.",
                )


def _nonzero_slab(cells: np.ndarray, origin: Shape, values: bool, device: Device) -> dict[str, Array]:
    with device.current():
        found = nonzero(device.put(cells), values=values).map_arrays(to_host)
    for axis, first in enumerate(origin):
        if first:
            found.coords[:, axis] += first
    return {"coords": found.coords, "features": found.features} if values else {"coords": found.coords}
