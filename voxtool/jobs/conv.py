"""The `conv` command's job."""

import posixpath
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from voxtool.backends.device import Device
from voxtool.core.errors import DataError
from voxtool.core.results import Network, Rulebook
from voxtool.io.address import Address
from voxtool.io.checksums import checksum
from voxtool.io.identity import read_identity, source_name
from voxtool.io.readers import read_array
from voxtool.io.results import load
from voxtool.jobs.job import Job, Loaded, Outcome, dataset_address, features_address
from voxtool.jobs.rulebook import describe_rulebook
from voxtool.ops.conv import conv

_GRID_ATTRIBUTES = ("origin", "voxel_size", "axes", "shift")
"""They say where cells lie in space, which stays true only through a submanifold layer."""


@dataclass(frozen=True)
class Operands:
    """What a convolution takes."""

    rulebook: Rulebook
    features: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, kw_only=True)
class ConvJob(Job[Operands]):
    """A stored rulebook, applied to features and weights."""

    kind: ClassVar[str] = "conv"
    weights: str
    features: str | None = None

    def read(self, address: Address) -> Loaded[Operands]:
        book = _load_rulebook(address)
        weights_at = Address.parse(self.weights)
        weights = read_array(weights_at)
        inputs, options = [address, dataset_address(weights_at, weights.source)], {"weights": weights.source}
        if self.features is not None:
            features_at = features_address(address, self.features)
            named = read_array(features_at, ("features", "values"))
            inputs.append(dataset_address(features_at, named.source))
            _check_same_voxels(inputs[-1], book)
            features, options["features"] = named.array, named.source
        elif (features := book.features) is None:
            raise DataError(
                f"{address}: The rulebook has no features.\nName them with --features FILE[::/path]."
            )
        if features.ndim == 1:  # One value a voxel, as `nonzero --values` stores them.
            features = features[:, None]
        book = replace(book, features=None, input_inverse=None)
        pairs = next(array for array in (book.rulebook, book.pair, book.pair_fwd) if array is not None)
        read = checksum(book.out_indices, pairs, book.counter, features, weights.array)
        identity = self._identify(source_name(address.file, address.path), read, options)
        description = (
            f"{book.mode} rulebook; weights {weights.source}; features {options.get('features', 'its own')}"
        )
        return Loaded(Operands(book, features, weights.array), identity, description, tuple(inputs))

    def _compute(self, loaded: Loaded[Operands], device: Device) -> Outcome:
        book, features, weights = loaded.data.rulebook, loaded.data.features, loaded.data.weights
        result = conv(device.put(features), device.put(weights), book)
        attrs = {name: book.attrs.get(name) for name in _GRID_ATTRIBUTES if book.mode == "submanifold"}
        summary = {
            **describe_rulebook(book),
            "channels_in": weights.shape[-2],
            "channels_out": weights.shape[-1],
        }
        return Outcome(replace(result, attrs=attrs), summary)


def _load_rulebook(address: Address) -> Rulebook:
    result = load(address)
    if isinstance(result, Rulebook):
        return result
    if isinstance(result, Network):
        group = f"{address.file}::{address.path.rstrip('/')}/layers"
        raise DataError(f"{address} is a network.\nName a layer as {group}/NAME: {', '.join(result.layers)}.")
    raise DataError(
        f"{address} is a result of `{result.kind}`, not a rulebook.\nRun `voxtool rulebook` on it first."
    )


def _check_same_voxels(features: Address, book: Rulebook) -> None:
    """Refuse a result's features if its rows are not the rulebook's: the answer would be wrong, silently."""
    group, name = posixpath.split(features.path)
    if name != "features" or read_identity(Address(features.file, group)) is None:
        return
    theirs = read_array(Address(features.file, posixpath.join(group, "coords"))).array[:, -len(book.kernel) :]
    ours = book.coords[:, 1:]
    if not any(np.array_equal(theirs, ours + shift) for shift in (0, np.array(book.attrs.get("shift", 0)))):
        raise DataError(
            f"{features} belongs to other voxels than the rulebook's, or to another order of them.\n"
            f"Build the rulebook from {features.file}, or name the right features."
        )
