// Finds equal rows in a strided or transposed layer, whose index holds only its outputs.

#include "ops/rulebook/cuda/kernels/emit.cuh"

// Only equal rows reach one output through one offset, so finding the bit set finds a duplicate.
template <Layout LAYOUT>
__device__ void claim(const Emit& emit, int output, int offset) {
    const u64 bit = u64(output) * (LAYOUT == TABLE ? 32 * MASK_WORDS : OFFSETS) + offset;
    if (atomicOr(&emit.seen[bit >> 5], 1u << (bit & 31)) >> (bit & 31) & 1) emit.layer.findings->flags = DUPLICATES;
}

// Rows that reach no output claim a slot of a hash table instead.
__device__ void claim_unpaired(const Emit& emit, u32 row, const Voxel& voxel) {
    u64 hash = 0;
#pragma unroll
    for (int column = 0; column <= DIMS; ++column)
        hash = (hash ^ hash >> 32 ^ voxel.at[column]) * 0x9e3779b97f4a7c15ull;
    for (u32 slot = hash >> 32;; ++slot) {
        const u32 holder = atomicCAS(&emit.unpaired[slot & (emit.unpaired_slots - 1)], 0u, row + 1);
        if (!holder) return;
        const Voxel other = emit.layer.coords[holder - 1];
        bool equal = true;
#pragma unroll
        for (int column = 0; column <= DIMS; ++column) equal &= other.at[column] == voxel.at[column];
        if (equal) break;
    }
    emit.layer.findings->flags = DUPLICATES;
}

// One pair is enough to tell a row from its duplicate.
template <Layout LAYOUT>
__device__ void claim_one(const Emit& emit, int group, const Pairs& pairs) {
    u32 output = 0, offset = 0;
#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i)
        if (pairs.exists[i]) output = pairs.output[i], offset = pairs.offset[i];
    claim<LAYOUT>(emit, output, group * GROUP + offset);
}
