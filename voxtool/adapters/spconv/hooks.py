"""Replacements for spconv's two rulebook functions, with their arguments and their results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from spconv.constants import SPCONV_DO_SORT
from spconv.core import ConvAlgo

from voxtool.adapters.spconv.sources import Live, Replay, Request
from voxtool.adapters.spconv.tensors import Pairs, Tensor, as_tensor
from voxtool.backends.arrays import operands
from voxtool.core.errors import DataError, OptionError
from voxtool.core.limits import format_shape
from voxtool.torch.indice_data import spconv_geometry


def _split_masks(offsets: int, algo: Any) -> list[int]:
    """The kernel offsets that each pass of the implicit GEMM covers, as bits."""
    if algo != ConvAlgo.MaskSplitImplicitGemm:
        return [0xFFFFFFFF]
    if offsets > 32:
        raise OptionError(
            f"MaskSplitImplicitGemm takes 32 kernel offsets at most, not {offsets}.",
            "Give the layer algo=ConvAlgo.Native.",
        )
    first = (1 << (offsets - offsets // 2)) - 1
    return [first, (1 << offsets) - 1 - first]


def _sorted_masks(table: Tensor, splits: list[int], sort: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Each pass's sorted masks, and their rows."""
    from voxtool.adapters.spconv.cuda_masks import sorted_masks

    device, (offsets, rows) = table.device, table.shape
    found = [sorted_masks(table.data_ptr(), offsets, rows, bits, sort) for bits in splits]
    return [as_tensor(masks, device) for masks, _ in found], [as_tensor(rows, device) for _, rows in found]


class Hooks:
    """spconv calls these by position and by keyword, so the parameters keep its names."""

    def __init__(self, source: Live | Replay) -> None:
        self._source = source

    def _pairs(self, request: Request, layout: str, bound: int, backward: bool) -> Pairs:
        if bound > 0:
            raise OptionError("voxtool keeps every output voxel.", "Leave out num_out_act_bound.")
        pairs = self._source.pairs(request, layout, backward) if len(request.indices) else None
        if pairs is None:  # spconv's kernels cannot run on nothing, and it raises a ValueError too.
            raise DataError(
                f"A layer with {len(request.indices):,} input voxels on the grid "
                f"{format_shape(request.shape)} has no output voxels.",
                "Check the input, or give the layer more padding or a larger grid.",
            )
        return pairs

    @torch.compiler.disable
    def native(
        self,
        indices: Tensor,
        batch_size: int,
        spatial_shape: Sequence[int],
        algo: Any,
        ksize: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        out_padding: Sequence[int],
        subm: bool = False,
        transpose: bool = False,
        num_out_act_bound: int = -1,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`get_indice_pairs`."""
        geometry = spconv_geometry(
            *map(tuple, (ksize, stride, padding, dilation, out_padding)), subm, transpose
        )
        with operands(indices) as (coords,):
            request = Request(indices, coords, int(batch_size), tuple(spatial_shape), geometry)
            pairs = self._pairs(request, "spconv", num_out_act_bound, backward=False)
        return pairs.out_indices, pairs.forward, pairs.counter

    @torch.compiler.disable
    def implicit_gemm(
        self,
        indices: Tensor,
        batch_size: int,
        spatial_shape: Sequence[int],
        algo: Any,
        ksize: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        out_padding: Sequence[int],
        subm: bool = False,
        transpose: bool = False,
        is_train: bool = True,
        alloc: Any = None,
        timer: Any = None,
        num_out_act_bound: int = -1,
        direct_table: bool = True,
        do_sort: bool = SPCONV_DO_SORT,
    ) -> tuple[Any, ...]:
        """`get_indice_pairs_implicit_gemm`. Only `is_train` gets what leads from outputs back to inputs."""
        geometry = spconv_geometry(
            *map(tuple, (ksize, stride, padding, dilation, out_padding)), subm, transpose
        )
        if not indices.is_cuda:
            raise OptionError("Implicit GEMM runs only on a GPU.", "Give the layer algo=ConvAlgo.Native.")
        splits = _split_masks(geometry.volume, algo)
        with operands(indices) as (coords,):
            request = Request(indices, coords, int(batch_size), tuple(spatial_shape), geometry)
            pairs = self._pairs(request, "table", num_out_act_bound, backward=is_train)
            masks, orders = _sorted_masks(pairs.forward, splits, do_sort)
            # spconv mirrors a submanifold layer's masks itself.
            back_masks, back_orders = (
                _sorted_masks(pairs.backward, splits, do_sort) if is_train and not subm else ([], [])
            )
        return (
            pairs.out_indices,
            pairs.counter,
            pairs.forward,
            torch.Tensor() if pairs.backward is None else pairs.backward,
            masks,
            back_masks,
            orders,
            back_orders,
            [np.array([bits], np.uint32) for bits in splits],
        )
