// What one voxel finds through one group of offsets.

#include "ops/rulebook/geometry.cuh"

// A submanifold voxel's neighbours, by rank.
struct Neighbours {
    u32 mask;
    u32 lowest[RUNS];  // for each run, the rank of the lowest cell that it reaches
};

// Neighbours as the survey stages them, in one 32-byte sector. Each word has a rank below 2^28 and four bits of the
// mask. A ninth run is the voxel's own, and follows from its rank.
struct alignas(32) Staged {
    static constexpr int WORDS = 8, OWN_RUN = RUNS > WORDS ? RUNS / 2 : RUNS;
    u32 words[WORDS];

    __device__ static Staged pack(const Neighbours& found) {
        Staged staged;
#pragma unroll
        for (int i = 0; i < WORDS; ++i)
            staged.words[i] = (i < RUNS ? found.lowest[i + (i >= OWN_RUN)] << 4 : 0) | (found.mask >> 4 * i & 15);
        return staged;
    }

    __device__ Neighbours unpack(u32 rank) const {
        Neighbours found{};
#pragma unroll
        for (int i = 0; i < WORDS; ++i) {
            found.mask |= (words[i] & 15) << 4 * i;
            if (i < RUNS) found.lowest[i + (i >= OWN_RUN)] = words[i] >> 4;
        }
        const u32 lower_in_own_run = found.mask >> (OFFSETS / 2 + 1) % 32 & low_bits(TAPS / 2);
        if (OWN_RUN < RUNS) found.lowest[OWN_RUN % RUNS] = rank - __popc(lower_in_own_run);
        return found;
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
