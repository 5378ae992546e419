"""Sparse convolution and its gradients."""

from typing import NamedTuple

from voxtool.backends.arrays import beside, on_gpu, operands
from voxtool.backends.dispatch import backend_of
from voxtool.core.arguments import flag
from voxtool.core.dtypes import check_dtype, float_dtype
from voxtool.core.errors import DataError, LimitError
from voxtool.core.geometry import Geometry, Shape
from voxtool.core.limits import MAX_CHANNELS, format_shape
from voxtool.core.results import Array, Convolved
from voxtool.ops.conv.blocks import checked_groups
from voxtool.ops.rulebook import Rulebook
from voxtool.ops.rulebook.padded import PaddedRulebook


class ConvGradients(NamedTuple):
    """A loss's gradients with respect to a convolution's operands."""

    features: Array
    """`[N, Cin]`."""
    weights: Array
    """`[K, Cin / groups, Cout]`."""


def conv(
    features: Array,
    weights: Array,
    rulebook: Rulebook,
    *,
    bias: Array | None = None,
    groups: int = 1,
    tf32: bool = False,
) -> Convolved:
    """For each pair of offset k, add `features[input row] @ weights[k]` to the output row.

    The result's `features`, `[M, Cout]`, have the wider float type of the two arrays, or float64 if neither
    has one. 16-bit floats are summed in float32. One kind of device gives the same bits on every run; two
    kinds may round differently. If one array has 16-bit floats and the other has integers of 16 bits or
    more, they are multiplied in float32.

    A NaN or infinity in a row reaches only the rows that it is paired with, and only its own group's
    channels. On a GPU, one in the weights of an offset may also reach rows that have no pair at that
    offset.

    The first use of a rulebook checks it, and a pair that points outside the features is an error. Do not
    change its arrays afterwards. While it lives, up to two tables are kept for it, each of 4 bytes per
    offset and row.

    Args:
        features: `[N, Cin]`, one row for each of `rulebook.coords`.
        weights: `[K, Cin / groups, Cout]`, with the offsets in row-major order.
        rulebook: Of any mode and layout. On a GPU, its first use checks it and waits; later uses do neither.
        bias: `[Cout]`, added to every output row before rounding.
        groups: Cuts the input channels and the output channels into so many equal runs. Each run of outputs
            reads only its own run of inputs. With `groups=Cin`, the layer is depthwise.
        tf32: Lets a GPU multiply float32 on its tensor cores, which keep 10 bits of each fraction.
    """
    _check_rulebook(rulebook)
    tf32 = flag("tf32", tf32)
    with operands(features, weights, bias, _on_gpu(rulebook)) as (features, weights, bias, _):
        _check_operands(features, weights, rulebook, groups)
        if bias is not None:
            _check_shape(bias, "The bias", weights.shape[2:], "one value for each output channel")
        backend = backend_of(__name__, features)
        output = backend.conv(features, weights, bias, rulebook, float_dtype(features, weights), tf32)
        coords = rulebook.out_coords
        return Convolved(
            coords=coords if on_gpu(coords) else beside(coords, features),
            features=output,
            spatial_shape=rulebook.out_shape,
            batch_size=rulebook.batch_size,
            batch_ids=rulebook.batch_ids,
            frame_values=rulebook.frame_values,
            attrs={"fitted": "grid"} if rulebook.attrs.get("fitted") == "grid" else {},
        )


def conv_gradients(
    features: Array,
    weights: Array,
    rulebook: Rulebook,
    output_gradient: Array,
    *,
    groups: int = 1,
    tf32: bool = False,
) -> ConvGradients:
    """The gradients of a loss, given its gradient `[M, Cout]` with respect to `conv`'s output features.

    The other arguments are `conv`'s. Both results have the widest float type of the three arrays, and repeat
    as `conv`'s does. The gradient of a bias is the sum of `output_gradient`'s rows.

    The first call with a rulebook waits for the GPU, and later calls do not. Up to two more tables are kept
    for the rulebook, beside those of `conv`.
    """
    _check_rulebook(rulebook)
    tf32 = flag("tf32", tf32)
    with operands(features, weights, output_gradient, _on_gpu(rulebook)) as (features, weights, gradient, _):
        _check_operands(features, weights, rulebook, groups)
        shape = (rulebook.num_outputs, weights.shape[2])
        _check_shape(
            gradient, "The output gradient", shape, "a row for each output voxel, as conv returns them"
        )
        dtype = float_dtype(features, weights, gradient)
        return ConvGradients(
            *backend_of(__name__, features).gradients(features, weights, gradient, rulebook, dtype, tf32)
        )


def _on_gpu(rulebook: Rulebook) -> Array | None:
    """An array that stands for a rulebook on a GPU. One on the host goes wherever the operands are."""
    return rulebook.out_indices if on_gpu(rulebook.out_indices) else None


def _check_rulebook(rulebook: Rulebook) -> None:
    if not isinstance(rulebook, Rulebook):
        raise DataError(
            f"conv needs a Rulebook, not a {type(rulebook).__name__}.", "Make one with voxtool.rulebook."
        )
    if isinstance(rulebook, PaddedRulebook):  # Its arrays may change, and its checked table would not.
        raise DataError(
            "conv does not take a padded rulebook.", "Use its trimmed(), or voxtool.torch.freeze."
        )


def _check_shape(array: Array, what: str, shape: tuple[int, ...], meaning: str) -> None:
    check_dtype(array, what, "biuf")
    if array.shape != shape:
        raise DataError(f"{what} must have shape {shape}, not {array.shape}.", f"Give {meaning}.")


def _check_operands(features: Array, weights: Array, rulebook: Rulebook, groups: int) -> None:
    check_dtype(features, "Features", "biuf")
    check_dtype(weights, "Weights", "biuf")
    if features.ndim != 2 or len(features) != rulebook.num_inputs:
        raise DataError(
            f"The rulebook has {rulebook.num_inputs:,} input voxels, but the features have shape "
            f"{features.shape}.",
            "Give [voxels, channels] features, one row for each.",
        )
    offsets, inputs = rulebook.geometry.volume, features.shape[1]
    if type(groups) is not int or groups != 1:
        groups = checked_groups(groups, inputs, weights.shape[2] if weights.ndim == 3 else inputs)
    if weights.ndim != 3 or weights.shape[:2] != (offsets, inputs // groups):
        raise _misshapen(weights.shape, rulebook.geometry, inputs, groups)
    if (channels := max(inputs, weights.shape[2])) > MAX_CHANNELS:
        raise LimitError(
            f"{channels:,} channels exceed the limit of {MAX_CHANNELS:,}.", "Split the channels."
        )


def _misshapen(shape: Shape, geometry: Geometry, inputs: int, groups: int) -> DataError:
    within = f" in {groups} groups" if groups > 1 else ""
    kernel = f"{format_shape(geometry.kernel)} {'cross' if geometry.cross else 'kernel'}"
    cause = (
        f"A {kernel} on {inputs} channels{within} needs weights of shape "
        f"({geometry.volume}, {inputs // groups}, Cout), not {shape}."
    )
    remedy = (
        f"Arrange them as [kernel offsets, input channels{' of a group' * (groups > 1)}, output channels]"
    )
    if len(shape) == 3 and shape[0] == geometry.volume and 0 < shape[1] <= inputs:
        meant, left = divmod(inputs, shape[1])
        if not left and shape[2] % meant == 0:
            return DataError(cause, lambda option: f"{remedy}, or use {option('groups', meant)}.")
    return DataError(cause, f"{remedy}.")
