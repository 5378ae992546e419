// What one voxel finds through one group of offsets.

#include "ops/rulebook/cuda/kernels/geometry.cuh"

constexpr u32 NO_ROW = ~0u;

// A submanifold voxel's neighbours, by rank.
struct Neighbours {
    u32 mask;
    u32 lowest[RUNS];  // for each run, the rank of the lowest cell that it reaches

    // In the group that has the kernel's centre.
    __device__ u32 own_rank() const {
        constexpr int AT = CENTRE % GROUP;
        return lowest[AT / TAPS] + __popc(mask >> AT >> 1 & low_bits(TAPS / 2));
    }
};

// A voxel's pairs in one group of offsets, at fixed places so that they stay in registers.
struct Pairs {
    static constexpr int PLACES = LOOKUPS * CHOICES;
    u32 mask;
    bool exists[PLACES];
    u32 offset[PLACES];  // within the group
    u32 output[PLACES];

    __device__ void set_run(int run, u32 first_offset, u32 taps, u32 lowest_rank) {
#pragma unroll
        for (int cell = 0; cell < CHOICES; ++cell) {
            const int choice = MODE == TRANSPOSED ? cell : CHOICES - 1 - cell;  // higher taps reach lower cells
            const int place = run * CHOICES + choice;
            exists[place] = taps >> choice * STEP & 1;
            offset[place] = first_offset + choice * STEP;
            output[place] = lowest_rank;
            lowest_rank += exists[place];
        }
    }
};
