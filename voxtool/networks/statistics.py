"""How the counts of a network's layers are spread over a dataset's frames."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from voxtool.core.warnings import VoxtoolWarning
from voxtool.networks.config import Config


@dataclass(frozen=True)
class Failure:
    """A file that could not be counted."""

    file: str
    error: str


@dataclass
class Tally:
    """What some files gave. Tallies of any split of a dataset merge to the same statistics."""

    counts: dict[str, np.ndarray] = field(default_factory=dict)
    """For each file, what `counting.count_alone` returns."""
    failures: list[Failure] = field(default_factory=list)
    warnings: list[VoxtoolWarning] = field(default_factory=list)
    dims: int = 0
    """The most spatial axes, for a network that suits any number."""


@dataclass(frozen=True)
class Spread:
    """One count over all frames. The median and p99 are nearest ranks: values that some frame has."""

    min: int
    median: int
    p99: int
    max: int
    total: int
    max_file: str
    max_frame: int
    """The first frame that has the maximum, numbered within `max_file`."""


@dataclass(frozen=True)
class LayerStatistics:
    """A layer's output voxels, pairs, and multiply-accumulates if its channels are known."""

    name: str
    mode: str
    voxels: Spread
    pairs: Spread
    macs: Spread | None


@dataclass(frozen=True)
class Statistics:
    """A network over a dataset."""

    network: str
    files: int
    frames: int
    dims: int
    failures: tuple[Failure, ...]
    input: Spread
    layers: tuple[LayerStatistics, ...]
    macs: Spread | None
    """The sum over the layers, if all of them give their channels."""


def merge(tallies: Iterable[Tally]) -> Tally:
    """One tally, with the files in the order of their names."""
    tallies = list(tallies)
    counts = {file: counts for tally in tallies for file, counts in tally.counts.items()}
    failures = sorted(
        (failure for tally in tallies for failure in tally.failures), key=lambda item: item.file
    )
    return Tally(
        {file: counts[file] for file in sorted(counts)},
        failures,
        dims=max((tally.dims for tally in tallies), default=0),
    )


def summarize(config: Config, tally: Tally) -> Statistics:
    """The statistics of a tally with at least one frame."""
    files, counts = list(tally.counts), np.concatenate(list(tally.counts.values()))
    starts = np.cumsum([0, *map(len, tally.counts.values())])

    def spread(values: np.ndarray) -> Spread:
        ordered, frame = sorted(values.tolist()), int(values.argmax())
        file = int(np.searchsorted(starts, frame, "right")) - 1
        median, p99 = (ordered[-(-len(ordered) * percent // 100) - 1] for percent in (50, 99))
        return Spread(
            ordered[0], median, p99, ordered[-1], sum(ordered), files[file], frame - int(starts[file])
        )

    layers, known = [], []
    for layer in config.chain.layers:
        voxels, pairs = counts[:, 1 + layer.step].T
        macs = None
        if layer.macs_per_pair is not None:
            known.append(pairs.astype(object) * layer.macs_per_pair)  # Python's integers cannot overflow.
            macs = spread(known[-1])
        mode = config.chain.steps[layer.step].mode
        layers.append(LayerStatistics(layer.name, mode, spread(voxels), spread(pairs), macs))
    return Statistics(
        network=config.name,
        files=len(files),
        frames=len(counts),
        dims=config.dims or tally.dims,
        failures=tuple(tally.failures),
        input=spread(counts[:, 0, 0]),
        layers=tuple(layers),
        macs=spread(np.sum(known, axis=0)) if len(known) == len(layers) else None,
    )
