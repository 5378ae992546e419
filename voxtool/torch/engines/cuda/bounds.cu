// The bounds of signed rows, and whether any repeats, in one launch. With no grid there is no rank index yet,
// so the rows go into a hash table. Which thread wins a slot changes neither answer.

#include "backends/cuda/common/common.cuh"

constexpr int MAX_COLUMNS = 5, DISTINCT = 2 * MAX_COLUMNS, ARRIVALS = DISTINCT + 1;
constexpr u32 EMPTY = ~0u, SIGN = 1u << 31;

struct Bounding {
    const int* coords;  // [count, columns]
    // Both are filled with EMPTY beforehand. `state` has each column's least `value ^ SIGN`, then the least
    // complement of that, then DISTINCT, which a repeat clears, and ARRIVALS.
    u32* state;
    u32* slots;
    i64* answers;  // in host memory: `state` up to DISTINCT
    i64 count, columns, slot_mask;
};

__device__ inline bool finds_twin(const Bounding& job, u32 row, const int (&cell)[MAX_COLUMNS]) {
    u64 hash = 0;
#pragma unroll
    for (int column = 0; column < MAX_COLUMNS; ++column) {
        hash = (hash ^ u32(cell[column])) * 0x9E3779B97F4A7C15ull;
        hash ^= hash >> 32;
    }
    for (;; ++hash) {
        const u32 other = atomicCAS(job.slots + (hash & job.slot_mask), EMPTY, row);
        if (other == EMPTY) return false;
        bool same = true;
#pragma unroll
        for (int column = 0; column < MAX_COLUMNS; ++column)
            if (column < job.columns) same &= job.coords[other * job.columns + column] == cell[column];
        if (same) return true;
    }
}

__global__ void __launch_bounds__(256) bound_rows(const Bounding job) {
    __shared__ u32 of_block[ARRIVALS];
    __shared__ bool is_last;
    if (threadIdx.x < ARRIVALS) of_block[threadIdx.x] = EMPTY;
    __syncthreads();

    u32 least[ARRIVALS];
#pragma unroll
    for (int i = 0; i < ARRIVALS; ++i) least[i] = EMPTY;
    for (i64 row = thread_rank(); row < job.count; row += thread_count()) {
        int cell[MAX_COLUMNS];
#pragma unroll
        for (int column = 0; column < MAX_COLUMNS; ++column) {
            cell[column] = column < job.columns ? job.coords[row * job.columns + column] : 0;
            const u32 value = u32(cell[column]) ^ SIGN;
            least[column] = min(least[column], value);
            least[MAX_COLUMNS + column] = min(least[MAX_COLUMNS + column], ~value);
        }
        if (least[DISTINCT] && finds_twin(job, u32(row), cell)) least[DISTINCT] = 0;
    }
#pragma unroll
    for (int i = 0; i < ARRIVALS; ++i) {
#pragma unroll
        for (int flip = 16; flip; flip >>= 1) least[i] = min(least[i], __shfl_xor_sync(ALL_LANES, least[i], flip));
        if (lane_id() == 0) atomicMin(of_block + i, least[i]);
    }
    __syncthreads();

    if (threadIdx.x < ARRIVALS) atomicMin(job.state + threadIdx.x, of_block[threadIdx.x]);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicAdd(job.state + ARRIVALS, 1u) + 2u == gridDim.x;
    __syncthreads();
    __threadfence();
    if (is_last && threadIdx.x < ARRIVALS) job.answers[threadIdx.x] = atomicMin(job.state + threadIdx.x, EMPTY);
}
