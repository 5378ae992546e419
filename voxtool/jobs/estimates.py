"""How many seconds an open GPU would save on a job, with the copies to and from it taken off.

A job's work is counted in four kinds of step, each with a rate that `python -m benchmarks auto` checks. Jobs
are told apart by their `kind`, so that no command has to import the others.
"""

from math import prod, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from voxtool.core.geometry import Geometry

if TYPE_CHECKING:
    from voxtool.networks.config import Config

_SORTED = 90e-9
"""Sorting one point, row or pair."""
_LOOKUP = 14e-9
"""Looking for one neighbour among sorted rows."""
_VALUE = 1.1e-9
"""Reading one cell of a volume, or one channel of a pair."""
_PRODUCT = 0.015e-9
"""One multiplication of a convolution."""

_ROW_BYTES, _VOXELS_PER_POINT = 16, 0.5
_SORTS_OF_UNSORTED_ROWS = 4
"""The CPU also has to put the pairs of such rows back in order."""
_COUNTING_SHARE = 0.5
"""Counting pairs takes the CPU this share of the time to list them."""


def gpu_saving(job: Any, data: Any) -> float:
    """The saving on `data`, which `job` has read."""
    match job.kind:
        case "nonzero":
            return prod(data.shape) * _VALUE
        case "conv":
            channels = data.weights.shape[-2:]
            return data.rulebook.num_pairs * (sum(channels) * _VALUE + prod(channels) * _PRODUCT)
        case "voxelize" | "coalesce":
            return len(data.coords) * _SORTED
        case "infer" if hasattr(data, "tiles"):
            return _on_voxels(job, data.counts.total() * _VOXELS_PER_POINT, len(data.halo))
        case "rulebook" | "network" | "infer":
            rows, columns = data.coords.shape
            if data.is_points:
                return rows * _SORTED + _on_voxels(job, rows * _VOXELS_PER_POINT, 3)
            is_sorted = job.intake.merge or _looks_sorted(data.coords)
            return _on_voxels(job, rows, columns - 1) + (
                0 if is_sorted else rows * _SORTS_OF_UNSORTED_ROWS * _SORTED
            )
    return 0.0


def likely_gpu_saving(job: Any, nbytes: int) -> float:
    """`gpu_saving`, guessed from the size of a file that has not been read."""
    match job.kind:
        case "voxelize" | "coalesce":
            return nbytes / _ROW_BYTES * _SORTED
        case "rulebook" | "network" | "infer":
            return _on_voxels(job, nbytes / _ROW_BYTES, None)
    return 0.0


def likely_counting_saving(network: "Config", nbytes: int) -> float:
    """`likely_gpu_saving` for `stats`."""
    return _COUNTING_SHARE * _of_network(network, nbytes / _ROW_BYTES, None)


def _on_voxels(job: Any, voxels: float, dims: int | None) -> float:
    """The saving on a rulebook, a network or a model. The voxels' axes are unknown until they are read."""
    merging = job.intake.merge * voxels * _SORTED
    if job.kind == "infer":
        return merging + _of_network(job.network, voxels, dims) + voxels * job.products * _PRODUCT
    if job.kind == "network":
        return merging + _of_network(job.network, voxels, dims)
    return merging + _of_layer(job.geometry(dims or job.stated_dims or 3), voxels)[0]


def _of_network(network: "Config", voxels: float, dims: int | None) -> float:
    levels, total = {0: voxels}, 0.0
    for step in network.chain.steps_for(network.dims or dims or 3):
        if step.inverse_of is None:
            saving, outputs = _of_layer(step.geometry, levels[step.source])
            levels.setdefault(step.target, outputs)
            total += saving
    return total


def _of_layer(geometry: Geometry, voxels: float) -> tuple[float, float]:
    """The saving on one rulebook, and about how many voxels it leads to if the input is a surface."""
    if geometry.mode == "submanifold":
        return voxels * geometry.volume * _LOOKUP, voxels
    stride = prod(geometry.stride)
    if geometry.mode == "transposed":
        return voxels * geometry.volume * _SORTED, voxels * max(stride, sqrt(geometry.volume))
    pairs = geometry.volume / stride
    return voxels * pairs * _SORTED, voxels * 0.6 * sqrt(pairs) / max(geometry.stride)


def _looks_sorted(rows: np.ndarray) -> bool:
    sample = rows[:: len(rows) // 64 + 1].tolist()
    return bool(sample == sorted(sample))
