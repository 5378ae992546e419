"""Operations on whole frames: pooling, broadcasts and instance normalization, with their gradients.

In each, `coords` is integers `[N, 1 + D]` of which only the first column counts, or each row's frame `[N]`,
or a result or a sparse tensor. The rows may come in any order. Results have the widest float type among the
arrays, or float64 if none has one, and one kind of device gives the same bits on every run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import isfinite
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from voxtool.backends.arrays import operands, to_host
from voxtool.backends.dispatch import backend_of
from voxtool.core.arguments import check_choice, whole_number
from voxtool.core.dtypes import check_dtype, float_dtype, sum_type
from voxtool.core.errors import DataError, OptionError
from voxtool.core.limits import check_grid, check_rows
from voxtool.core.results import Array
from voxtool.ops.features import Backend, as_floats, as_int32, check_features
from voxtool.ops.sources import unpack

POOLS = ("mean", "sum", "max")
OPERATIONS = ("add", "multiply")


class BroadcastGradients(NamedTuple):
    """A loss's gradients with respect to the operands of `broadcast`."""

    features: Array
    per_frame: Array


class NormGradients(NamedTuple):
    """A loss's gradients with respect to the operands of `instance_norm`."""

    features: Array
    weight: Array
    bias: Array


class _Frames:
    """Checked `coords` and `features`, and the call's `others` arrays, all on one device."""

    def __init__(self, coords: Array, features: Array, others: list[Array], batch_size: int | None) -> None:
        check_dtype(coords, "Coordinates", "iu")
        if coords.ndim not in (1, 2) or 0 in coords.shape[1:]:
            raise DataError(
                f"Coordinates have the shape {list(coords.shape)}, not [N, 1 + D] or [N].",
                "Give one row for each voxel, with its frame first.",
            )
        check_rows(len(coords))
        check_features(
            features, "The features", (len(coords), None), "[rows, channels], a row for each of coords"
        )
        self._coords = coords if coords.ndim == 2 else coords[:, None]
        self.features, self.others, self.batch_size = features, others, batch_size

    def settle(self, frames: int | None = None) -> tuple[int, int]:
        """The shape of an array with a row for each frame. The default number is the largest frame + 1."""
        if self.batch_size is None and frames is None:
            frames = backend_of("voxtool.ops.coalesce", self._coords).infer_extents(self._coords[:, :1])[0]
        self.batch_size = whole_number(
            "batch_size", frames if self.batch_size is None else self.batch_size, 0
        )
        check_grid((self.batch_size,), "batch")
        return self.batch_size, self.features.shape[1]

    def _check(self) -> None:
        frames = to_host(self._coords)[:, 0]
        if len(frames) and (frames.min() < 0 or frames.max() >= self.batch_size):
            row = int(((frames < 0) | (frames >= self.batch_size)).argmax())
            raise DataError(
                f"Row {row} is in frame {frames[row]}, but there are {self.batch_size:,} frames.",
                "Put each row's frame first, and number the frames from 0.",
            )

    @contextmanager
    def work(self, *floats: Array, ordered: bool = True) -> Iterator[tuple[Any, list[Array]]]:
        """What calls the backend on the features and the rows, and `floats` in the features' type."""
        dtype = float_dtype(self.features, *floats)
        self.features, *converted = (as_floats(each, dtype) for each in (self.features, *floats))
        if not (self.batch_size and self.features.size):  # No kernel would look at the frames.
            self._check()
        with Backend(__name__, self._coords, self._check) as backend:
            rows = backend.call(
                "frame_rows", as_int32(self._coords), self.batch_size, ordered, **backend.watch
            )

            def call(name: str, *arguments: Any, on: Array = self.features) -> Any:
                return backend.call(name, *backend.typed(on), rows, *arguments)

            yield call, converted

    def check_gradient(self, gradient: Array) -> None:
        """Refuse the gradient of a result with a row for each of the rows, unless it is shaped like that."""
        check_features(
            gradient, "The output gradient", self.features.shape, "a value for each of the result's"
        )


@contextmanager
def _taken(coords: Any, features: Any, *others: Any, batch_size: int | None = None) -> Iterator[_Frames]:
    if source := unpack(coords):
        coords, features = source.coords, source.features if features is None else features
        batch_size = (
            (source.shape[0] if source.shape else source.batch_size) if batch_size is None else batch_size
        )
    with operands(coords, features, *others) as (coords, features, *arrays):
        yield _Frames(coords, features, arrays, batch_size)


def pool_frames(
    coords: Any, features: Any = None, *, reduce: str = "mean", batch_size: int | None = None
) -> Array:
    """`[batch_size, C]`: the `mean`, `sum` or `max` of each frame's rows of `features` `[N, C]`.

    `coords` is integers `[N, 1 + D]` or `[N]`, with each row's frame first, or a result, whose own features
    and batch size are then the defaults. A frame with no rows gives zeros, and a NaN wins a maximum.
    """
    check_choice("reduction", reduce, POOLS)
    with _taken(coords, features, batch_size=batch_size) as frames:
        frames.settle()
        with frames.work() as (call, _):
            return call("pool", reduce)


def pool_frames_gradient(
    coords: Any, features: Any, output_gradient: Array, *, reduce: str = "mean"
) -> Array:
    """`[N, C]`: a loss's gradient with respect to the features, from that `[B, C]` of `pool_frames`' result.

    The rows that tie for a maximum share its gradient evenly.
    """
    check_choice("reduction", reduce, POOLS)
    with _taken(coords, features, output_gradient) as frames:
        _check_per_frame(frames, "The output gradient")
        with frames.work(*frames.others, ordered=reduce != "sum") as (call, (gradient,)):
            return call("pool_gradient", reduce, call("pool", reduce) if reduce == "max" else None, gradient)


def _check_per_frame(frames: _Frames, what: str) -> None:
    """The first of the other arrays has a row for each frame."""
    shape = frames.batch_size, frames.features.shape[1]
    check_features(frames.others[0], what, shape, "a row for each frame, with the features' channels")
    frames.settle(len(frames.others[0]))


def broadcast(coords: Any, features: Any, per_frame: Array, *, operation: str = "add") -> Array:
    """`[N, C]`: each row of `features` with its frame's row of `per_frame` `[B, C]`, by `add` or `multiply`.

    `coords` is as for `pool_frames`. To give each row its frame's values alone, use `to_points`.
    """
    check_choice("operation", operation, OPERATIONS)
    with _taken(coords, features, per_frame) as frames:
        _check_per_frame(frames, "per_frame")
        with frames.work(*frames.others, ordered=False) as (call, (operand,)):
            return call("broadcast", operand, operation)


def broadcast_gradients(
    coords: Any, features: Any, per_frame: Array, output_gradient: Array, *, operation: str = "add"
) -> BroadcastGradients:
    """The gradients of a loss, given its gradient `[N, C]` with respect to `broadcast`'s result."""
    check_choice("operation", operation, OPERATIONS)
    with _taken(coords, features, per_frame, output_gradient) as frames:
        _check_per_frame(frames, "per_frame")
        frames.check_gradient(frames.others[1])
        with frames.work(*frames.others) as (call, (operand, gradient)):
            if operation == "add":
                return BroadcastGradients(gradient.copy(), call("pool", "sum", on=gradient))
            return BroadcastGradients(
                call("broadcast", operand, operation, on=gradient), call("pool_products", gradient)
            )


def _affine(frames: _Frames, eps: float, *vectors: Array) -> None:
    if not (isinstance(eps, Real) and isfinite(eps) and eps >= 0):
        raise OptionError(f"eps is {eps!r}.", "Give a small number that is not negative, such as 1e-5.")
    shape = frames.settle()[1:]
    for name, vector in zip(("The weight", "The bias"), vectors, strict=False):
        if vector is not None:
            check_features(vector, name, shape, "one value for each channel")


def _in_sum_type(frames: _Frames) -> Any:
    return partial(as_floats, dtype=np.dtype(sum_type(frames.features.dtype.name)))


def instance_norm(
    coords: Any,
    features: Any = None,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    batch_size: int | None = None,
) -> Array:
    """`[N, C]`: `(x - mean) / sqrt(variance + eps) * weight + bias`, with each frame's own mean and variance.

    `coords` is as for `pool_frames`. The variance is the biased one. `weight` and `bias` are `[C]`, and have
    no say in the result's type.
    """
    with _taken(coords, features, weight, bias, batch_size=batch_size) as frames:
        _affine(frames, eps, *frames.others)
        with frames.work() as (call, _):
            return call("normalize", *map(_in_sum_type(frames), frames.others), float(eps))[0]


def instance_norm_gradients(
    coords: Any,
    features: Any,
    output_gradient: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-5,
    batch_size: int | None = None,
) -> NormGradients:
    """The gradients of a loss, given its gradient `[N, C]` with respect to `instance_norm`'s result.

    Those of the weight and the bias are float32, or float64 beside float64 features.
    """
    with _taken(coords, features, output_gradient, weight, batch_size=batch_size) as frames:
        frames.check_gradient(frames.others[0])
        _affine(frames, eps, frames.others[1])
        with frames.work(frames.others[0]) as (call, (gradient,)):
            weight, moments = _in_sum_type(frames)(frames.others[1]), call("moments_of", float(eps))
            return NormGradients(*call("normalize_gradients", weight, moments, gradient))
