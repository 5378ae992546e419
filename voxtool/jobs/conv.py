"""The `conv` command's job."""

import posixpath
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from voxtool.backends.device import Device
from voxtool.core.errors import DataError
from voxtool.core.geometry import Shape
from voxtool.inputs import ReadOptions, read_array
from voxtool.inputs.address import Address
from voxtool.jobs.job import Job, Loaded, Outcome
from voxtool.jobs.rulebook import describe_rulebook
from voxtool.ops.conv import conv
from voxtool.ops.rulebook import Network, Rulebook
from voxtool.ops.rulebook.padded import unpadded
from voxtool.store.checksums import checksum
from voxtool.store.identity import read_identity, source_name
from voxtool.store.results import load
from voxtool.store.summary import summarize

_GRID_ATTRIBUTES = ("origin", "voxel_size", "axes", "shift")
"""They say where cells lie in space, which stays true only through a submanifold layer."""


@dataclass(frozen=True)
class Operands:
    """What a convolution takes."""

    rulebook: Rulebook
    features: np.ndarray
    weights: np.ndarray
    bias: np.ndarray | None


@dataclass(frozen=True, kw_only=True)
class ConvJob(Job[Operands]):
    """A stored rulebook, applied to features and weights."""

    kind: ClassVar[str] = "conv"
    weights: str
    features: str | None = None
    bias: str | None = None
    groups: int = 1
    tf32: bool = False
    reading: ReadOptions = field(default_factory=ReadOptions)

    def read(self, address: Address) -> Loaded[Operands]:
        book, where = _load_rulebook(address)
        weights = read_array(self.weights, options=self.reading)
        inputs = [Address(where.file, posixpath.join(where.path, name)) for name in _arrays(book)]
        inputs.append(weights.address)
        features = book.features
        options: dict[str, Any] = {"weights": weights.source, **({"tf32": True} if self.tf32 else {})}
        if self.groups != 1:
            options["groups"] = self.groups
        if self.features is not None:
            named = read_array(_beside(address, self.features), ("features", "values"), self.reading)
            _check_same_voxels(named.address, named.array.shape[:1], book)
            inputs.append(named.address)
            features, options["features"] = named.array, named.source
        if features is None:
            raise DataError(
                "The rulebook has no features.", "Name them with --features FILE[::/path].", address
            )
        if features.ndim == 1:  # One value a voxel, as `nonzero --values` stores them.
            features = features[:, None]
        book = replace(book, features=None, input_inverse=None)
        arrays, bias = [*_arrays(book).values(), features, weights.array], None
        if self.bias is not None:
            named = read_array(_beside(weights.address, self.bias), ("bias",), self.reading)
            inputs.append(named.address)
            # A text file holds it as one row or one column.
            bias = named.array.ravel() if named.array.ndim == 2 and 1 in named.array.shape else named.array
            arrays.append(bias)
            options["bias"] = named.source
        read = checksum(*arrays)
        identity = self._identify(source_name(where.file, where.path), read, options)
        taken = f"weights {weights.source}, features {options.get('features', 'from the rulebook')}"
        taken += f", bias {options['bias']}" if self.bias is not None else ""
        return Loaded(Operands(book, features, weights.array, bias), identity, taken, tuple(inputs))

    def _compute(self, data: Operands, device: Device) -> Outcome:
        book, features, weights = data.rulebook, data.features, data.weights
        result = conv(
            device.put(features),
            device.put(weights),
            book,
            bias=data.bias,
            groups=self.groups,
            tf32=self.tf32,
        )
        attrs = {name: book.attrs.get(name) for name in _GRID_ATTRIBUTES if book.mode == "submanifold"}
        summary = {
            **describe_rulebook(book),
            "channels_in": features.shape[1],
            "channels_out": weights.shape[-1],
        }
        return Outcome(replace(result, attrs={**result.attrs, **attrs}), summary)


def _arrays(book: Rulebook) -> dict[str, np.ndarray]:
    return {name: value for name, value in vars(book).items() if isinstance(value, np.ndarray)}


def _load_rulebook(address: Address) -> tuple[Rulebook, Address]:
    """The rulebook at `address`, or the only one below it, and where that is."""
    result = unpadded(load(str(address)))
    where = Address(address.file, summarize(address)[0].path)
    if isinstance(result, Rulebook):
        return result, where
    if isinstance(result, Network):
        layer = Address(where.file, posixpath.join(where.path, "layers/NAME"))
        raise DataError(f"{where} is a network.", f"Name a layer as {layer}: {', '.join(result.layers)}.")
    raise DataError(
        f"{where} is a result of `{result.kind}`, not a rulebook.", "Run `voxtool rulebook` on it first."
    )


def _beside(other: Address, text: str) -> Address:
    """A `/path` that is no file lies in the same file as `other`."""
    address = Address.parse(text)
    inside = text.startswith("/") and "::" not in text and not address.file.exists()
    return Address(other.file, text) if inside else address


def _check_same_voxels(features: Address, rows: Shape, book: Rulebook) -> None:
    """Refuse features whose rows are known not to be the rulebook's: the answer would be wrong, silently."""
    group, name = posixpath.split(features.path)
    if name != "features" or read_identity(Address(features.file, group)) is None:
        _check_not_reordered(features, rows, book)
        return
    theirs = read_array(Address(features.file, posixpath.join(group, "coords"))).array[:, -len(book.kernel) :]
    ours = book.coords[:, 1:]
    if not any(np.array_equal(theirs, ours + shift) for shift in (0, np.array(book.attrs.get("shift", 0)))):
        raise DataError(
            f"{features} belongs to other voxels than the rulebook's, or to another order of them.",
            f"Build the rulebook from {features.file}, or name the right features.",
        )


def _check_not_reordered(features: Address, rows: Shape, book: Rulebook) -> None:
    """Merging and voxelizing sort the rows, even where they leave their number as it was."""
    inverse, source = book.input_inverse, str(book.attrs.get("source", ""))
    if inverse is None or rows != inverse.shape or not f"{source}::".startswith(f"{features.file.name}::"):
        return
    if not np.array_equal(inverse, np.arange(len(inverse))):
        raise DataError(
            f"{features} goes with the rows of {source}, which were since merged or voxelized.",
            "Give --features to `voxtool rulebook` instead, or name features in the order of its coords.",
        )
