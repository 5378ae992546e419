"""The sizes of a rank index (rank_index.cuh), chosen so that memory follows the rows and not the grid."""

NODE_BYTES = ID_BYTES = 8
MAX_NODES = 2**32 - 1

# A level costs a pass over the rows; a dense top costs a pass over itself. These mark where the two meet.
SMALL_TOP = 1 << 19
TOP_PER_ROW = 2


def plan_index(leaf_ids: int, rows: int, marks: int) -> tuple[int, int, int]:
    """`RankIndex`'s (depth, top_size, capacity) for at most `marks` of the ids below `leaf_ids`."""
    largest_top = min(max(SMALL_TOP, TOP_PER_ROW * rows), MAX_NODES // 2)
    depth, size, below = 1, leaf_ids, 0
    while size > largest_top:
        below += min(size, marks)
        size = (size + 31) >> 5
        depth += 1
    return depth, size, min(size + below, MAX_NODES)
