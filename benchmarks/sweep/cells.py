"""The functions on cells, points and whole frames, beside what torch's own operations can do.

torch finds cells by sorting their keys and searching them. Its sums into rows use atomics on a GPU, so unlike
voxtool's they differ from run to run. It is given int64 indices, and checks none of them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import voxtool
from benchmarks.sweep.cases import Case, Work, same, surface, tensor
from voxtool.backends.device import Device

CHANNELS, TARGET = 32, 2
_close = partial(same, tolerance=1e-4)


class _Scene:
    """Shuffled voxels in two frames, with float32 features."""

    def __init__(self, rows: int, device: Device) -> None:
        cells, frames, shape = surface(rows)
        self.coords, self.extents = tensor(cells, device), (frames, *shape)
        self.grid: dict[str, Any] = {"shape": shape, "batch_size": frames}
        self.features = self.random(len(cells))
        # Keys are those of a grid with a rim, so that a neighbour's never wraps.
        sizes = torch.tensor([size + 4 for size in shape] + [1])
        self.strides = sizes.flip(0).cumprod(0).flip(0).to(self.coords.device)

    def random(self, rows: int, columns: int = CHANNELS) -> Tensor:
        return torch.randn(rows, columns, device=self.coords.device)

    def keys(self, cells: Tensor) -> Tensor:
        return (cells * self.strides).sum(-1)

    def moves(self, taps: Any) -> Tensor:
        """`[K, 1]`: how far a key moves."""
        return self.keys(torch.tensor([(0, *each) for each in taps], device=self.coords.device))[:, None]

    def find(self, wanted: Tensor) -> Tensor:
        """The rows of keys, or -1."""
        keys, order = self.keys(self.coords).sort()
        places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        return order[places].where(keys[places] == wanted, -1)

    def positions(self) -> Tensor:
        """Two points within a cell of each voxel."""
        places = self.coords.repeat(2, 1).float()
        places[:, 1:] += self.random(len(places), 3).clamp(-0.9, 0.9)
        return places


def _rulebook(kind: str, scene: _Scene) -> Work:
    """The peer makes only the forward table."""
    box = list(product((-1, 0, 1), repeat=3))
    moves = scene.moves([each for each in box if kind != "cross" or sum(map(abs, each)) <= 1])
    halves, cells = torch.tensor([1, 2, 2, 2], device=moves.device), scene.coords[::2].contiguous()
    options: dict[str, Any] = {
        "parents": {"stride": 2, "parents": True},
        "cross": {"subm": True, "cross": True},
        "onto": {"subm": True, "onto": cells},
    }[kind]

    def theirs() -> Tensor:
        if kind == "parents":
            return scene.find(scene.keys(scene.coords // halves * halves).unique() + moves)
        return scene.find(scene.keys(cells if kind == "onto" else scene.coords) + moves)

    return Work(
        lambda: voxtool.rulebook(scene.coords, **scene.grid, kernel=3, layout="table", **options),
        {"torch": theirs},
        lambda book, table: same(book.pair_fwd, table),
    )


def _lookup(scene: _Scene) -> Work:
    cells = scene.positions().round().int()
    ours = partial(voxtool.lookup, scene.coords, cells, **scene.grid)
    return Work(ours, {"torch": lambda: scene.find(scene.keys(cells))}, same)


def _union(scene: _Scene) -> Work:
    third = len(scene.coords) // 3
    parts = [(scene.coords[rows], scene.features[rows]) for rows in (slice(2 * third), slice(third, None))]
    one, other = (
        torch.sparse_coo_tensor(rows.T.long(), values, (*scene.extents, CHANNELS), check_invariants=False)
        for rows, values in parts
    )
    return Work(
        lambda: voxtool.union(*parts, shape=scene.extents),
        {"torch": lambda: (one + other).coalesce()},
        lambda ours, theirs: same(ours.coords, theirs.indices().T) and _close(ours.features, theirs.values()),
    )


def _prune(scene: _Scene) -> Work:
    keep = scene.features[:, 0] > 0

    def theirs() -> tuple[Tensor, Tensor]:
        rows = keep.nonzero()[:, 0]
        return scene.coords.index_select(0, rows), scene.features.index_select(0, rows)

    ours = partial(voxtool.prune, scene.coords, keep, scene.features)
    return Work(ours, {"torch": theirs}, lambda found, kept: same(found.features, kept[1]))


def _interpolate(gradient: bool, scene: _Scene) -> Work:
    positions, corners = scene.positions(), list(product((0, 1), repeat=3))
    moves, dy = scene.moves(corners), scene.random(len(positions))
    is_high = torch.tensor(corners, dtype=torch.bool, device=moves.device)[:, None]

    def theirs() -> Tensor:
        part = positions[:, 1:] - (low := positions.floor())[:, 1:]
        rows = scene.find(scene.keys(low.long()) + moves)
        weights, rows = part.where(is_high, 1 - part).prod(2) * (rows >= 0), rows.clamp(min=0)
        if not gradient:
            return F.embedding_bag(rows.T, scene.features, per_sample_weights=weights.T, mode="sum")
        result = torch.zeros_like(scene.features)
        for own, weight in zip(rows, weights, strict=True):
            result.index_add_(0, own, dy * weight[:, None])
        return result

    function, values = (
        (voxtool.interpolate_gradient, dy) if gradient else (voxtool.interpolate, scene.features)
    )
    return Work(lambda: function(scene.coords, positions, values, **scene.grid), {"torch": theirs}, _close)


def _corners(scene: _Scene) -> Work:
    return Work(partial(voxtool.corners, scene.coords, scene.positions(), **scene.grid))


def _between(name: str, scene: _Scene) -> Work:
    """There are four points to a voxel."""
    values, count = scene.features, len(scene.features) // 4
    wide = torch.randint(count, (len(values),), device=values.device)
    rows, features = wide.int(), values[:count]
    if name == "to_points":
        return Work(
            lambda: voxtool.to_points(features, rows), {"torch": lambda: features.index_select(0, wide)}, same
        )

    ones = values.new_ones(len(values))

    def shares(totals: Tensor) -> Tensor:
        return totals / values.new_zeros(count).index_add_(0, wide, ones).clamp_(min=1)[:, None]

    def theirs() -> Tensor:
        return shares(torch.zeros_like(features).index_add_(0, wide, values))

    if name == "to_voxels_gradient":
        ours = partial(voxtool.to_voxels_gradient, values, rows, features, reduce="mean")
        return Work(ours, {"torch": lambda: shares(features).index_select(0, wide)}, _close)
    return Work(lambda: voxtool.to_voxels(values, rows, count, reduce="mean"), {"torch": theirs}, _close)


def _frames(name: str, scene: _Scene) -> Work:
    """Eight frames, one after another. The peer waits to learn their sizes, and then takes each in turn."""
    x, coords, frames = scene.features, scene.coords.clone(), 8
    coords[:, 0] = frame_of = torch.arange(len(x), device=x.device) * frames // len(x)
    dy, own, (weight, bias) = scene.random(len(x)), scene.random(frames), scene.random(2).requires_grad_()

    def parts(values: Tensor) -> tuple[Tensor, ...]:
        return values.split(frame_of.bincount(minlength=frames).tolist())

    def normalized(values: Tensor) -> Tensor:
        return torch.cat([F.batch_norm(part, None, None, weight, bias, True) for part in parts(values)])

    def gradients() -> Tensor:
        return torch.autograd.grad(normalized(leaf := x.detach().requires_grad_()), (leaf, weight, bias), dy)[
            0
        ]

    calls: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "pool_frames": (
            lambda: voxtool.pool_frames(coords, x, batch_size=frames),
            lambda: torch.stack([part.mean(0) for part in parts(x)]),
        ),
        "broadcast": (
            lambda: voxtool.broadcast(coords, x, own),
            lambda: own.index_select(0, frame_of).add_(x),
        ),
        "pool_frames_gradient": (
            lambda: voxtool.pool_frames_gradient(coords, x, own),
            lambda: (own / frame_of.bincount(minlength=frames)[:, None]).index_select(0, frame_of),
        ),
        "broadcast_gradients": (
            lambda: voxtool.broadcast_gradients(coords, x, own, dy, operation="multiply").per_frame,
            lambda: (
                own.index_select(0, frame_of).mul_(dy),
                torch.stack([each.sum(0) for each in parts(x * dy)]),
            )[1],
        ),
        "instance_norm": (
            lambda: voxtool.instance_norm(coords, x, weight, bias, batch_size=frames),
            torch.no_grad()(lambda: normalized(x)),
        ),
        "instance_norm_gradients": (
            lambda: voxtool.instance_norm_gradients(coords, x, dy, weight, batch_size=frames).features,
            gradients,
        ),
    }
    return Work(calls[name][0], {"torch": calls[name][1]}, _close)


def _prepare(work: Callable[[_Scene], Work], rows: int, device: Device) -> Work:
    return work(_Scene(rows, device))


def cases(rows: int) -> Iterator[Case]:
    """Each has about so many voxels."""
    per_frame: tuple[str, ...] = ("pool_frames", "pool_frames_gradient", "broadcast", "broadcast_gradients")
    per_frame += ("instance_norm", "instance_norm_gradients")
    works = {
        **{f"rulebook, {kind}": partial(_rulebook, kind) for kind in ("parents", "cross", "onto")},
        "lookup": _lookup,
        "union": _union,
        "prune": _prune,
        "interpolate": partial(_interpolate, False),
        "interpolate_gradient": partial(_interpolate, True),
        "corners": _corners,
        **{name: partial(_between, name) for name in ("to_points", "to_voxels", "to_voxels_gradient")},
        **{name: partial(_frames, name) for name in per_frame},
    }
    return (Case(name, f"{rows:,}", partial(_prepare, work, rows), TARGET) for name, work in works.items())
