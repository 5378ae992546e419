"""The `triu-indices` command's job, which computes each range of pairs as it is written."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from voxtool.backends.device import Device
from voxtool.core.results import Array, TriuIndices
from voxtool.inputs.address import Address
from voxtool.jobs.job import Job, Loaded, Outcome
from voxtool.ops.triu_indices import Triangle, triu_indices
from voxtool.store.blocks import LazyArray, Slices
from voxtool.store.checksums import checksum


@dataclass(frozen=True, kw_only=True)
class TriuJob(Job[dict[str, Any]]):
    """The indices of an upper triangle. It has no input: what it reads is its own options, resolved."""

    kind: ClassVar[str] = "triu-indices"
    rows: int
    cols: int
    offset: int = 0
    start: int = 0
    stop: int | None = None
    dtype: str = "int64"

    def read(self, address: Address | None = None) -> Loaded[dict[str, Any]]:
        start, stop = self._triangle().select(self.start, self.stop)
        span = {"rows": self.rows, "cols": self.cols, "offset": self.offset, "start": start, "stop": stop}
        identity = self._identify(self.kind, checksum(), {**span, "dtype": self.dtype})
        return Loaded(span, identity, "", ())

    def _triangle(self) -> Triangle:
        return Triangle.create(self.rows, self.cols, self.offset)

    def _compute(self, span: dict[str, Any], device: Device) -> Outcome:
        pairs, dtype = span["stop"] - span["start"], self._triangle().index_dtype(self.dtype)
        indices = LazyArray((2, pairs), dtype, partial(self._part, span["start"], device))
        return Outcome(
            TriuIndices(indices=indices, attrs=span), {"grid": [self.rows, self.cols], "pairs": pairs}
        )

    def _part(self, first: int, device: Device, index: Slices) -> Array:
        rows, pairs = index
        start, stop = first + pairs.start, first + pairs.stop
        part = triu_indices(
            self.rows, self.cols, self.offset, start=start, stop=stop, dtype=self.dtype, device=device
        )
        return part.indices[rows]
