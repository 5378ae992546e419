"""The invariants of what a result knows of its points and frames. They share no code with the operations."""

from typing import Any

import numpy as np

from voxtool.core.invariants import check_array, demand, demand_none
from voxtool.core.results import VOXEL_ATTRS, Array, FromPoints, Voxels

_STEP = 1 << 14
"""Padded voxels looked at together."""


def check_points(result: FromPoints, coords: Array, inverse: Array | None, frames: int) -> None:
    """Check a tile, padded voxels and per-point arrays, after `coords` and `inverse` have passed."""
    facts = dict(result.attrs)
    if isinstance(result, Voxels):
        facts |= {name: getattr(result, name) for name in VOXEL_ATTRS}
    _check_tile(result, coords, inverse)
    if facts.get("clamp"):
        demand(facts.get("out_of_range", 0) <= 0, "points are out of range, although they were clamped")
    if result.point_voxels is result.point_batch is result.voxel_points is None:
        return
    demand(inverse is not None, "it has arrays of points, but no inverse")
    assert inverse is not None
    voxels, counts = inverse, np.bincount(inverse[inverse >= 0], minlength=len(coords))
    if result.point_voxels is not None:
        check_array("point_voxels", voxels := result.point_voxels, "int32", len(inverse))
        demand_none((voxels < -1) | (voxels >= len(coords)), "point_voxels[{}] is not a row of coords")
        full = np.append(counts >= facts.get("max_points", 1), False)
        demand_none(
            (voxels != inverse) & ((inverse >= 0) | ~full[voxels]), "point_voxels[{}] disagrees with inverse"
        )
    if result.point_batch is not None:
        check_array("point_batch", batch := result.point_batch, "int32", len(inverse))
        wrong = (
            (batch < 0) | (batch >= frames) | ((voxels >= 0) & (batch != np.append(coords[:, 0], 0)[voxels]))
        )
        demand_none(wrong, "point_batch[{}] is not the frame of that point's voxel")
    if result.voxel_points is not None:
        _check_padded(result.voxel_points, coords, counts, facts)


def _check_tile(result: FromPoints, coords: Array, inverse: Array | None) -> None:
    if (rows := result.source_rows) is not None:
        check_array("source_rows", rows, "int32", len(coords if inverse is None else inverse))
        demand_none(rows < 0, "source_rows[{}] is negative")
    if (
        not {"tile", "tile_index", "halo", "options"} <= result.attrs.keys()
    ):  # Else it is no batch's own tile.
        return
    demand(result.core is not None and rows is not None, "it is a tile, but lacks core or source_rows")
    assert rows is not None
    demand_none(np.diff(rows) <= 0, "source_rows[{}] is repeated or out of order", 1)
    size, halo, index = (np.array(result.attrs[name]) for name in ("tile", "halo", "tile_index"))
    demand(
        halo.shape == index.shape == (coords.shape[1] - 1,), "halo or tile_index lacks a value for an axis"
    )
    within = coords[:, 1:] - index * size
    demand_none(
        ((within < -halo) | (within >= size + halo)).any(axis=1), "row {} of coords is beyond the halo"
    )
    is_own = ((within >= 0) & (within < size)).all(axis=1)
    wrong = result.core & ~is_own if result.attrs.get("of_tile") else result.core != is_own
    demand_none(wrong, "core[{}] does not say whether that voxel is in the tile")


def _check_padded(padded: Array, coords: Array, counts: Array, facts: dict[str, Any]) -> None:
    check_array("voxel_points", padded, padded.dtype.name, len(coords), facts.get("max_points"), None)
    demand(padded.shape[2] >= 3 and counts.max(initial=0) <= padded.shape[1], "voxel_points is too small")
    for first in range(0, len(coords), _STEP):
        step = slice(first, first + _STEP)
        used = np.arange(padded.shape[1]) < counts[step, None]
        demand_none(
            ((padded[step] != 0).any(axis=2) & ~used).any(axis=1),
            "voxel_points[{}] is not padded with zeros",
            first,
        )
        if (
            padded.dtype != np.uint16 and {"origin", "voxel_size", "axes"} <= facts.keys()
        ):  # Not bfloat16's bits.
            astray = _outside_their_cells(padded[step, :, :3].astype(np.float64), coords[step], facts) & used
            demand_none(astray.any(axis=1), "voxel_points[{}] has a point of another cell", first)


def _outside_their_cells(points: Array, coords: Array, facts: dict[str, Any]) -> Array:
    """For `[M, T, 3]` points, with room for the rounding of float32."""
    order = slice(None, None, -1 if facts["axes"] == "zyx" else 1)
    cells = (coords[:, 1:] + np.array(facts.get("shift", 0)))[:, None, order]
    low, size = np.array(facts["origin"]), np.array(facts["voxel_size"])
    if facts.get("cylindrical"):
        x, y, z = np.moveaxis(points, 2, 0)
        points = np.stack([np.hypot(x, y), np.arctan2(y, x), z], axis=2)
    with np.errstate(all="ignore"):
        places, slack = (points - low) / size, 1e-6 * (1 + (abs(points) + abs(low)) / size)
        if facts.get("clamp") and "range" in facts:
            across = (np.array(facts["range"][3:]) - low) / size
            slack = np.where(
                (cells == 0) & (places < 0) | (cells + 1.51 > across) & (places > cells), np.inf, slack
            )
        return ~(abs(places - cells - 0.5) <= 0.5 + slack).all(axis=2)
