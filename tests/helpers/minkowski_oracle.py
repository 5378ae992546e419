"""MinkowskiEngine's layers by their definitions, on dicts from a cell to its row of float64 features."""

from itertools import product

import numpy as np
import torch


def cells(seed, dims, count=60, low=-7, high=6, frames=2, unit=1):
    """Distinct shuffled rows, some of them negative, that lie close enough to be neighbours."""
    random = np.random.default_rng(seed)
    side = {1: 5, 2: 1, 3: 0.6, 4: 0.4}[dims]
    places = random.integers(int(low * side), int(high * side) + 1, (count, dims)) * unit
    rows = np.unique(np.c_[random.integers(0, frames, count), places], axis=0)
    return torch.from_numpy(random.permutation(rows)).int()


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def listed(coordinates):
    return [tuple(row) for row in coordinates.tolist()]


def offsets(size, spacing, cross=False):
    """In the order of the weights."""
    if cross:
        found = [(0,) * len(size)]
        for axis, k in enumerate(size):
            steps = [*range(1, k // 2 + 1), *range(-(k // 2), 0)]
            found += [tuple(step * (each == axis) for each in range(len(size))) for step in steps]
    else:
        lines = [range(-(k // 2), k // 2 + 1) if k % 2 else range(k) for k in size]
        found = [each[::-1] for each in product(*lines[::-1])]
    return [tuple(int(each) for each in np.multiply(offset, spacing)) for offset in found]


def moved(cell, offset, sign=1):
    return (cell[0], *(value + sign * step for value, step in zip(cell[1:], offset, strict=True)))


def parent(cell, stride):
    return (cell[0], *(int(value // step * step) for value, step in zip(cell[1:], stride, strict=True)))


def parents(inputs, stride):
    return sorted({parent(cell, stride) for cell in inputs})


def reached(inputs, steps):
    return sorted({moved(cell, offset) for cell in inputs for offset in steps})


def table(inputs, outputs, steps, transposed=False):
    """`[K, M]`: the input row that each output reads under each offset, or -1."""
    row_of = {cell: row for row, cell in enumerate(inputs)}
    found = [
        [row_of.get(moved(cell, each, -1 if transposed else 1), -1) for cell in outputs] for each in steps
    ]
    return torch.tensor(found, dtype=torch.int64).view(len(steps), len(outputs))


def gathered(features, rows):
    """`[K, M, C]`, with zeros for -1."""
    return torch.cat([features, features.new_zeros(1, features.shape[1])])[rows]


def convolve(features, rows, kernel, groups=1):
    taken, blocks = gathered(features, rows).chunk(groups, 2), kernel.chunk(groups, 2)
    return torch.cat([torch.einsum("kmi,kio->mo", *pair) for pair in zip(taken, blocks, strict=True)], 1)


def pool(features, rows, reduction):
    taken, present = gathered(features, rows), (rows >= 0)[..., None]
    if reduction == "Max":
        return taken.where(present, -torch.inf).max(0).values.where(present.any(0), 0)
    return taken.sum(0) / (present.sum(0).clamp(min=1) if reduction == "Avg" else 1)


def corner_weights(inputs, positions, stride):
    """`[Q, N]`."""
    places, corners = positions.double()[:, None], torch.tensor(inputs, dtype=torch.float64)
    is_corner = (corners[:, 1:] % torch.tensor(stride) == 0).all(1)
    nearness = (1 - (places - corners)[..., 1:].abs() / torch.tensor(stride)).clamp(min=0).prod(2)
    return nearness * (places[..., 0] == corners[:, 0]) * is_corner


def assert_same(found, expected, inputs, tolerance=1e-9, keep=True):
    """Of two results, and of their gradients with respect to `inputs`. `keep` retains the graphs."""
    close = {"rtol": tolerance, "atol": tolerance, "check_device": False, "check_dtype": False}
    torch.testing.assert_close(found, expected, **close)
    dy = noise(*found.shape, seed=9)
    ours, theirs = (
        torch.autograd.grad(each, inputs, dy.to(each), retain_graph=keep, materialize_grads=True)
        for each in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, **close)
