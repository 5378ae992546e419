// What the emit is given.

#include "ops/rulebook/cuda/kernels/neighbours.cuh"

// OUTPUTS has only out_indices, and needs rows that have been checked.
enum Layout { PAIRS, PADDLE, SPCONV, TABLE, COUNTS, OUTPUTS };

struct Emit {
    Layer layer;
    int* counter;
    void* offsets;      // optional
    void* values;       // rulebook, pair_fwd, or pair (filled with -1); for COUNTS, zeroed i64 [2, batch]
    int* pair_bwd;      // TABLE, optional, unless submanifold. Then both tables are filled with -1, and the mask with 0
    void* out_columns;  // PADDLE's out_indices
    u32* seen;          // Optional. TABLE's mask, or else zeroed, one bit per (output row, offset)
    Voxel* out_indices;  // unless submanifold
    u32* unpaired;         // optional: a zeroed hash table, of a power of two slots, for the rows that reach nothing
    i64 unpaired_slots;
    i64 outputs, first_leaf, end_leaf;
    i64 fewest_pairs, most_pairs;  // a submanifold's PAIRS are written only if their number is in this range
};

// The tile of a block that takes rows; negative in one that takes leaves.
__device__ int own_tile(const Layer& layer) { return int(blockIdx.x) - int(gridDim.x - u32(layer.tiles)); }
