"""Applying a rulebook to features and weights: gather, matrix product, scatter."""

import numpy as np

from voxtool.backends.arrays import beside, on_gpu, operands
from voxtool.backends.dispatch import backend_of
from voxtool.core.dtypes import check_dtype, kind_of
from voxtool.core.errors import DataError
from voxtool.core.limits import format_shape
from voxtool.core.results import Array, Convolved
from voxtool.ops.rulebook import Rulebook
from voxtool.ops.rulebook.layouts import pair_lists


def conv(features: Array, weights: Array, rulebook: Rulebook) -> Convolved:
    """For each pair of offset k, add `features[input row] @ weights[k]` to the output row.

    This is a reference, without bias or gradients. A device repeats its result exactly, but two devices may
    round differently. The result has the wider float type of the two arrays, or float64 if neither has one;
    16-bit floats are summed in float32.

    Args:
        features: `[N, Cin]`, one row for each of `rulebook.coords`.
        weights: `[K, Cin, Cout]`, with the offsets in row-major order.
        rulebook: Of any mode and layout.
    """
    if not isinstance(rulebook, Rulebook):
        raise DataError(
            f"conv needs a Rulebook, not a {type(rulebook).__name__}.", "Make one with voxtool.rulebook."
        )
    # The pairs are listed inside the block, so that they are made on the stream that reads them.
    with operands(features, weights, rulebook.out_indices) as (features, weights, _):
        _check_arrays(features, weights, rulebook)
        arrays = rulebook.out_coords, *pair_lists(rulebook)
        coords, pairs, offsets = (each if on_gpu(each) else beside(each, features) for each in arrays)
        dtype = _result_dtype(features.dtype, weights.dtype)
        backend = backend_of(__name__, features)
        if (pairs.dtype, offsets.dtype) != (np.int32, np.int64):
            raise DataError(
                f"The rulebook's pairs are {pairs.dtype} and its offsets {offsets.dtype}, "
                "not int32 and int64.",
                "Build it again.",
            )
        output = None
        if offsets.shape == (len(weights) + 1,) and pairs.shape == (2, rulebook.num_pairs):
            output = backend.conv(features, weights, pairs, offsets, rulebook.num_outputs, dtype)
        if output is None:
            raise DataError("The rulebook names pairs or rows that do not exist.", "Build it again.")
    return Convolved(
        coords=coords,
        features=output,
        spatial_shape=rulebook.out_shape,
        batch_size=rulebook.batch_size,
        batch_ids=rulebook.batch_ids,
    )


def _check_arrays(features: Array, weights: Array, rulebook: Rulebook) -> None:
    check_dtype(features, "Features", "biuf")
    check_dtype(weights, "Weights", "biuf")
    if features.ndim != 2 or len(features) != rulebook.num_inputs:
        raise DataError(
            f"The rulebook has {rulebook.num_inputs:,} input voxels, but the features have shape "
            f"{features.shape}.",
            "Give [voxels, channels] features, one row for each.",
        )
    wanted = (len(rulebook.counter), features.shape[1])
    if weights.ndim != 3 or weights.shape[:2] != wanted:
        raise DataError(
            f"A {format_shape(rulebook.kernel)} kernel on {wanted[1]} channels needs weights of shape "
            f"({wanted[0]}, {wanted[1]}, Cout), not {weights.shape}.",
            "Arrange them as [kernel offsets, input channels, output channels].",
        )


def _result_dtype(features: np.dtype, weights: np.dtype) -> np.dtype:
    floats = {dtype for dtype in (features, weights) if kind_of(dtype) == "f"}
    if len(floats) == 1:
        return floats.pop()
    return np.dtype(np.float32 if floats and np.dtype(np.float64) not in floats else np.float64)
