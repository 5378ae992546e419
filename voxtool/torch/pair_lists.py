"""spconv's two forms of a rulebook, pair lists and tables, to and from kernel maps.

Pair lists are int32 `[2, K, N]`: under each kernel offset, input rows and then output rows, padded with -1.
"""

import torch
from torch import Tensor

from voxtool.core.errors import DataError
from voxtool.torch.sparse.maps import KernelMap
from voxtool.torch.sparse.stored import tables_of_pairs


def pair_lists(found: KernelMap) -> Tensor:
    """The pairs of a layer that is no inverse, in the order of their output rows."""
    sources, counter = found.table.sources, found.table.counter
    inputs = (sources if found.opposite is None else found.opposite.sources).shape[1]
    offset, outputs = (sources >= 0).nonzero().unbind(1)
    place = torch.arange(len(offset), device=offset.device) - (counter.cumsum(0) - counter)[offset]
    pairs = sources.new_full((2, len(sources), inputs), -1)
    pairs[:, offset, place] = torch.stack([sources[offset, outputs], outputs.int()])
    return pairs


def backward_table(found: KernelMap) -> Tensor:
    """A new int32 `[K, inputs]` table of the output row that reads each input row, or -1."""
    return found.table.sources.flip(0) if found.opposite is None else found.opposite.sources.clone()


def map_of_pair_lists(pairs: Tensor, counts: Tensor, inputs: int, outputs: int, subm: bool) -> KernelMap:
    """The checked map of a caller's pair lists, with `counts[k]` pairs in use under offset k."""
    if pairs.dtype != torch.int32 or pairs.dim() != 3 or pairs.shape[:2] != (2, counts.numel()):
        raise DataError(
            f"The pairs are {pairs.dtype} of the shape {list(pairs.shape)}, with {counts.numel()} counts.",
            "Give int32 [2, K, N] and K counts, as get_indice_pairs returns them.",
        )
    counts = counts.to(pairs.device).flatten()
    if subm:  # spconv counts only the offsets before the centre, and the rest mirror them.
        counts = counts.where(counts > 0, counts.flip(0))
        counts[len(counts) // 2] = inputs
    if ((counts < 0) | (counts > pairs.shape[2])).any():
        raise DataError("A count is negative, or more than the pairs hold.", "Build the pairs again.")
    used = torch.arange(pairs.shape[2], device=pairs.device) < counts[:, None]
    return _checked_map(pairs[:, used], counts, inputs, outputs)


def map_of_table(table: Tensor, inputs: int, outputs: int) -> KernelMap:
    """The checked map of a caller's `[K, outputs]` table of the input row that each output reads, or -1."""
    if table.dtype != torch.int32 or table.shape[1:] != (outputs,):
        raise DataError(
            f"The table is {table.dtype} of the shape {list(table.shape)}.",
            f"Give int32 [K, {outputs}], with a column for each output row.",
        )
    used = table >= 0
    return _checked_map(torch.stack([table[used], used.nonzero()[:, 1].int()]), used.sum(1), inputs, outputs)


def _checked_map(pairs: Tensor, counts: Tensor, inputs: int, outputs: int) -> KernelMap:
    try:
        return KernelMap(*tables_of_pairs(pairs, counts.int(), (inputs, outputs), True))
    except DataError as error:
        raise error.with_remedy(
            "Give the pairs of these very rows, and merge repeated cells first."
        ) from None
