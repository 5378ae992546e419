"""The sizes of a rank index (rank_index.cuh), chosen so that memory follows the rows and not the grid."""

from typing import NamedTuple

from voxtool.backends.cuda.structs import read_struct

NODE_BYTES = ID_BYTES = 8
MAX_NODES = 2**32 - 1

# A level costs a pass over the rows; a dense top costs a pass over itself. These mark where the two meet.
SMALL_TOP = 1 << 19
TOP_PER_ROW = 2
CACHED_TOP, CACHED_TOP_PER_ROW = 1 << 21, 8
"""A top that fits the cache is cheaper, and spares shuffled rows a crowded level."""
_pack = read_struct("backends/cuda/rank_index/rank_index.cuh", "RankIndex").pack


class IndexSizes(NamedTuple):
    """As in `RankIndex`."""

    depth: int
    top_size: int
    capacity: int

    def at(self, nodes: int, ids: int) -> bytes:
        """The `RankIndex` with its arrays at these addresses."""
        depth, top_size, capacity = self
        return _pack(nodes=nodes, ids=ids, depth=depth, top_size=top_size, capacity=capacity)


def plan_index(leaf_ids: int, rows: int, marks: int) -> IndexSizes:
    """The sizes for at most `marks` of the ids below `leaf_ids`."""
    largest_top = min(
        max(SMALL_TOP, min(CACHED_TOP, CACHED_TOP_PER_ROW * rows), TOP_PER_ROW * rows), MAX_NODES // 2
    )
    depth, size, below = 1, leaf_ids, 0
    while size > largest_top:
        below += min(size, marks)
        size = (size + 31) >> 5
        depth += 1
    return IndexSizes(depth, size, min(size + below, MAX_NODES))
