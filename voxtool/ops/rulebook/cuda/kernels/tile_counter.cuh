// Counts a tile's pairs per offset.

#include "ops/rulebook/cuda/kernels/geometry.cuh"

// Every thread of the block makes every call.
class TileCounter {
public:
    // Takes each thread's mask for a group. Returns, in lane k, the lanes of this warp that have offset k.
    __device__ u32 add(u32 mask) {
        turn ^= 1;
        const u32 lanes = warp_transpose(mask);
        reinterpret_cast<u8*>(&counts())[warp_id()] = __popc(lanes);
        __syncthreads();
        return lanes;
    }

    // In lane k, the pairs of the group's offset k in the warps before `warp`.
    __device__ u32 before(int warp) const {
        const Counts all = counts();
        u32 sum = 0;
#pragma unroll
        for (int word = 0; word < WARPS / 4; ++word) {
            const int skipped = max(0, min(4 * word + 4 - warp, 4));
            sum = dot_bytes(all.words[word], u32(0x01010101ull >> 8 * skipped), sum);
        }
        return sum;
    }

private:
    struct alignas(WARPS) Counts {
        u32 words[WARPS / 4];  // one byte per warp
    };

    // Two sets in turn, so that a fast warp's next add cannot overwrite what a slow one still reads.
    __device__ Counts& counts() const {
        __shared__ Counts both[2][32];
        return both[turn][lane_id()];
    }

    int turn = 0;
};
