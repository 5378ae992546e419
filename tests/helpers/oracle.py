"""Rulebooks by the definition: dictionaries and Python integers, sharing no code with the package."""

from itertools import product
from types import SimpleNamespace

import numpy as np


def random_voxels(rng, count, batch, shape):
    """Up to `count` distinct int32 rows (batch, c1 .. cD), shuffled."""
    rows = np.stack([rng.integers(0, extent, count) for extent in (batch, *shape)], axis=1)
    return rng.permutation(np.unique(rows, axis=0)).astype(np.int32)


def brute_force_rulebook(
    coords,
    shape,
    *,
    kernel,
    stride=1,
    padding=0,
    dilation=1,
    subm=False,
    transposed=False,
    output_padding=0,
    parents=False,
    cross=False,
    onto=None,
):
    """The fields of the pairs layout, and `out_shape`; None where an output size is below 1."""
    dims = len(shape)
    kernel, stride, padding, dilation, extra = (
        np.broadcast_to(value, dims).tolist() for value in (kernel, stride, padding, dilation, output_padding)
    )
    if subm or parents:
        padding = [d * (k // 2) if k % 2 else 0 for k, d in zip(kernel, dilation, strict=True)]
    axes = list(zip(shape, kernel, stride, padding, dilation, extra, strict=True))
    if transposed:
        out_shape = tuple((n - 1) * s - 2 * p + d * (k - 1) + 1 + e for n, k, s, p, d, e in axes)
    elif subm or parents:
        out_shape = tuple(-(-n // s) for n, s in zip(shape, stride, strict=True))
    else:
        out_shape = tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in axes)
    if onto is not None:
        out_shape = tuple(map(max, out_shape, (np.max(onto[:, 1:], axis=0, initial=-1) + 1).tolist()))
    elif min(out_shape) < 1:
        return None

    def reached(row, taps):
        cell = [row[0]]
        for x, tap, size, (_, _, s, p, d, _) in zip(row[1:], taps, out_shape, axes, strict=True):
            y, remainder = (x * s - p + tap * d, 0) if transposed else divmod(x + p - tap * d, s)
            if remainder or not 0 <= y < size:
                return None
            cell.append(y)
        return tuple(cell)

    rows = [tuple(row) for row in np.asarray(coords).tolist()]
    offsets = [
        taps
        for taps in product(*map(range, kernel))
        if not cross or sum(tap != k // 2 for tap, k in zip(taps, kernel, strict=True)) <= 1
    ]
    found = [
        (offset, i, cell)
        for offset, taps in enumerate(offsets)
        for i, row in enumerate(rows)
        if (cell := reached(row, taps))
    ]
    outputs = rows if subm else sorted({cell for _, _, cell in found})
    if parents:
        outputs = sorted({(row[0], *(x // s for x, s in zip(row[1:], stride, strict=True))) for row in rows})
    if onto is not None:
        outputs = [tuple(row) for row in onto.tolist()]
    row_of = {cell: i for i, cell in enumerate(outputs)}
    triples = [(offset, i, row_of[cell]) for offset, i, cell in found if cell in row_of]
    triples = np.array(triples, np.int32).reshape(-1, 3).T
    counter = np.bincount(triples[0], minlength=len(offsets)).astype(np.int32)
    return SimpleNamespace(
        coords=np.array(rows, np.int32).reshape(-1, 1 + dims),
        out_indices=np.array(outputs, np.int32).reshape(-1, 1 + dims),
        rulebook=triples[1:],
        counter=counter,
        offsets=np.concatenate([[0], np.cumsum(counter, dtype=np.int64)]),
        out_shape=out_shape,
    )


def in_layout(expected, layout, wide=False):
    """Every array of a layout, from `brute_force_rulebook`'s answer."""
    names = ("coords", "out_indices", "counter", "offsets")
    arrays = {name: getattr(expected, name) for name in names}
    volume, inputs, outputs = len(expected.counter), len(expected.coords), len(expected.out_indices)
    offset = np.repeat(np.arange(volume), expected.counter)
    source, target = expected.rulebook
    if layout == "pairs":
        arrays["rulebook"] = expected.rulebook
    elif layout == "paddle":
        dtype = np.int64 if wide else np.int32
        arrays["rulebook"] = np.array([offset, source, target], dtype)
        arrays["out_indices"] = expected.out_indices.T.astype(dtype)
        arrays["offsets"] = expected.offsets[:-1].astype(np.int32)
    elif layout == "spconv":
        arrays["pair"], arrays["pair_num"] = np.full((2, volume, inputs), -1, np.int32), expected.counter
        arrays["pair"][:, offset, np.arange(len(offset)) - expected.offsets[offset]] = expected.rulebook
    else:
        arrays["pair_fwd"] = np.full((volume, outputs), -1, np.int32)
        arrays["pair_bwd"] = np.full((volume, inputs), -1, np.int32)
        arrays["mask"] = np.zeros((outputs, -(-volume // 32)), np.uint32)
        arrays["pair_fwd"][offset, target], arrays["pair_bwd"][offset, source] = source, target
        np.bitwise_or.at(arrays["mask"], (target, offset // 32), (1 << offset % 32).astype(np.uint32))
    return arrays


def assert_arrays(book, expected):
    """`book` (on the host) has exactly these arrays, in these dtypes."""
    present = {name for name, value in vars(book).items() if isinstance(value, np.ndarray)}
    assert present == set(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(getattr(book, name), array, err_msg=name, strict=True)
