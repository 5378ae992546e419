"""The results that hold rulebooks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from voxtool.backends.arrays import operands
from voxtool.core.geometry import PER_AXIS, SWITCHES, Geometry, Shape
from voxtool.core.results import OF_INPUT, Array, FromPoints, Prepared
from voxtool.core.untraced import untraced
from voxtool.ops.rulebook.layouts import layout_named


class _MirroredOnFirstUse:
    """The default of `pair_bwd`. A GPU leaves a mirrored table's out, as it is `pair_fwd` upside down.

    A reversed view would cost nothing, but torch aborts the process when it is handed one.
    """

    def __get__(self, book: "Rulebook | None", _owner: type) -> Array | None:
        if book is None or book.pair_fwd is None:
            return None
        with operands(book.pair_fwd):
            return vars(book).setdefault("pair_bwd", book.pair_fwd[::-1].copy())


@dataclass(frozen=True, eq=False, kw_only=True)
class Rulebook(FromPoints):
    """The (input row, output row) pairs of a sparse convolution, grouped by kernel offset.

    For N inputs, M outputs, K offsets and P pairs, it has `coords` `[N, 1 + D]`, `out_indices` `[M, 1 + D]`,
    `counter` `[K]`, int64 `offsets` `[K + 1]` and the arrays of its `layout`, int32 unless stated:

    - `pairs`: `rulebook` `[2, P]`.
    - `paddle`: `rulebook` `[3, P]` and `out_indices` `[1 + D, M]`, int64 if the input was; `offsets` `[K]`.
    - `spconv`: `pair` `[2, K, N]` and `pair_num` `[K]`.
    - `table`: `pair_fwd` `[K, M]`, `pair_bwd` `[K, N]` and uint32 `mask` `[M, ceil(K / 32)]`.
    """

    kind: ClassVar[str] = "rulebook"
    coords: Array
    out_indices: Array
    counter: Array
    offsets: Array
    mode: str
    """`regular`, `submanifold`, `transposed`, `parent` or `inverse`."""
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    cross: bool = False
    """Whether the kernel has only the taps on the axes through its centre."""
    onto: bool = False
    """Whether the output voxels were given, or for an inverse, the input voxels."""
    layout: str
    spatial_shape: Shape
    """The grid of `coords`."""
    out_shape: Shape
    """The grid of `out_indices`."""
    batch_size: int
    num_pairs: int
    """The sum of `counter`, known without waiting for the GPU."""
    rulebook: Array | None = None
    pair: Array | None = None
    pair_num: Array | None = None
    pair_fwd: Array | None = None
    pair_bwd: Array | None = _MirroredOnFirstUse()
    mask: Array | None = None
    features: Array | None = None
    input_inverse: Array | None = None
    """The dataset `inverse`: each original point's or row's row in `coords`, after voxelizing or merging."""

    @property
    def geometry(self) -> Geometry:
        """Its settings. Those of an inverse have the mode `inverse`, and so equal no layer's."""
        return Geometry(self.mode, *(getattr(self, name) for name in (*PER_AXIS, *SWITCHES)))

    @property
    def num_inputs(self) -> int:
        """The number of input voxels, N."""
        return self.coords.shape[0]

    @property
    def num_outputs(self) -> int:
        """The number of output voxels, M."""
        return self.out_indices.shape[layout_named(self.layout).by_column]

    @property
    def out_coords(self) -> Array:
        """`out_indices` as int32 rows `[M, 1 + D]`, in any layout."""
        if not layout_named(self.layout).by_column:
            return self.out_indices
        with operands(self.out_indices):
            return self.out_indices.T.astype(np.int32, order="C")

    @untraced
    def inverse(self) -> "Rulebook":
        """The rulebook that leads back to `coords`: the same pairs in the same order, swapped.

        Features and other traces of the input are left behind.
        """
        with operands(self.coords):
            arrays: dict[str, Array] = dict.fromkeys(OF_INPUT) | layout_named(self.layout).inverted(self)
        forward = self.mode != "inverse"
        return replace(
            self,
            mode="inverse" if forward else self.attrs.get("inverse_of", "inverse"),
            attrs={"inverse_of": self.mode} if forward else {},
            spatial_shape=self.out_shape,
            out_shape=self.spatial_shape,
            **{"coords": self.out_indices, "out_indices": self.coords} | arrays,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Network(Prepared):
    """Every layer's rulebook, in the network's order. Layers with equal rulebooks share one object."""

    kind: ClassVar[str] = "network"
    layers: Mapping[str, Rulebook]
