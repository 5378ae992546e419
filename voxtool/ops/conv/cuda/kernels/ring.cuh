// A ring of STAGES tiles in shared memory, which copies fill while earlier tiles are multiplied.

#include "ops/conv/cuda/kernels/elements.cuh"

// A group's products may lag one stage behind, which keeps the tensor cores busy through the barrier.
constexpr int FILLING = STAGES - 1 - LAG;
static_assert(FILLING > 0 && (LAG == 0 || (METHOD == GROUP && !SPLIT)));

// fill(stage) starts the copies of the next tile, and says whether there was one. multiply(stage) then adds its
// product, and says whether this warp had a part in it. If so, and with no LAG, finish() follows once that product is
// done. The whole block calls this, and needs a barrier before it reuses the ring.
template <class Fill, class Multiply, class Finish>
__device__ void run_ring(Fill fill, Multiply multiply, Finish finish) {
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
        if constexpr (METHOD == GROUP) publish_to_group_products();
        __syncthreads();
        if constexpr (METHOD == GROUP) {
            const bool busy = multiply(from);
            fill_next();
            if (LAG && busy) await_group_products<LAG>();
            else await_group_products<0>();
            if (!LAG && busy) finish();
        } else {
            fill_next();
            if (multiply(from)) finish();
        }
    }
    if constexpr (METHOD == GROUP) await_group_products<0>();
}
