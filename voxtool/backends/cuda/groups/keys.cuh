// Where a caller's kernel leaves the keys of its rows, for groups.cu.

#include "backends/cuda/groups/groups.cuh"
#include "backends/cuda/rank_index/rank_index.cuh"

// Adds a key to one level of the index, and gives the node that it met. Whole warps must call it.
__device__ inline u32 mark_key(const RankIndex& index, int level, u64 key) {
    return index.mark(level, key >> 5, u32(key != NO_KEY) << (key & 31), true);
}

struct RowKeys {
    u64* keys;
    RankIndex index;

    // Stores a key and marks the index's top level. Whole warps must call it, even lanes whose row does not exist.
    __device__ void put(bool exists, i64 row, u64 key) const {
        if (exists) keys[row] = key;
        mark_key(index, 0, exists ? key : NO_KEY);
    }
};
