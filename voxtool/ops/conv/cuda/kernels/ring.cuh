// A ring of STAGES tiles in shared memory, which copies fill while earlier tiles are multiplied.

#include "ops/conv/cuda/kernels/elements.cuh"

// fill(stage) starts the copies of the next tile, and says whether there was one. multiply(stage) then adds its
// product. The whole block calls this, and needs a barrier before it reuses the ring.
//
// A group's products may lag one stage behind, which keeps the tensor cores busy through the barrier.
template <int BEHIND = 0, class Fill, class Multiply>
__device__ void run_ring(Fill fill, Multiply multiply) {
    constexpr int FILLING = STAGES - 1 - BEHIND;
    static_assert(FILLING > 0 && (METHOD == GROUP || BEHIND == 0));
    int filled = 0, to = 0, from = 0;
    const auto fill_next = [&] {
        filled += fill(to);
        commit_copies();
        to = to + 1 == STAGES ? 0 : to + 1;
    };
#pragma unroll 1
    for (int stage = 0; stage < FILLING; ++stage) fill_next();
#pragma unroll 1
    for (; filled > 0; --filled, from = from + 1 == STAGES ? 0 : from + 1) {
        await_copies<FILLING - 1>();
        if constexpr (METHOD == GROUP && !SPLIT) publish_to_group_products();
        __syncthreads();
        if constexpr (METHOD == GROUP) {
            multiply(from);
            fill_next();
            await_group_products<BEHIND>();
        } else {
            fill_next();
            multiply(from);
        }
    }
    if constexpr (METHOD == GROUP) await_group_products<0>();
}
