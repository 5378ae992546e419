// Counts for each frame.

#include "backends/cuda/common/common.cuh"

// Most warps lie within one frame, so they add once.
__device__ void add_to_frame(u64* totals, u32 frame, u32 value) {
    const bool with_first = frame == __shfl_sync(ALL_LANES, frame, 0);
    const u32 sum = warp_sum(with_first ? value : 0);
    if (with_first) value = lane_id() == 0 ? sum : 0;
    if (value) atomicAdd(&totals[frame], u64(value));
}
