// The tables of a layer whose inputs and outputs are both known and indexed. A thread takes one row of either, and
// looks up the cells that its taps meet among the others. So every entry is written once, and in order.
//
// walk.py defines the geometry. A run is TAPS consecutive taps of the last axis, whose cells one leaf holds.

#include "ops/rulebook/cuda/kernels/axes.cuh"
#include "ops/rulebook/cuda/kernels/frame_totals.cuh"
#include "ops/rulebook/cuda/kernels/lookup.cuh"

constexpr int THREADS = 128;
constexpr int LAST = DIMS - 1;
constexpr int RUNS = OFFSETS / TAPS;
constexpr int AT_ONCE = RUNS < 9 ? RUNS : 9;  // lookups in flight
constexpr int MASK_WORDS = (OFFSETS + 31) / 32;

// One table, which has a column for each row of `coords`.
struct Side {
    const int* coords;           // [width, 1 + DIMS]
    i64 width;                   // 0 if this table is not wanted
    const Occupancy* occupancy;  // optional: the columns that are in use
    int* table;                  // optional, [OFFSETS, width]
    u32* mask;                   // optional
    int* counter;                // optional: zeroed, [OFFSETS]
    u64* frame_totals;           // optional: zeroed, [2, frames], for each frame's rows and pairs
    i64 frames;
    CellIndex others;
};

struct Search {
    Side forward, backward;
    u32 forward_blocks;
};

// As Geometry.taps lists them. A cross has the low arm of each axis, the centre, and the high arms in reverse.
__device__ inline void taps_of(int offset, int (&tap)[DIMS]) {
    int along_arms = offset > OFFSETS / 2 ? OFFSETS - 1 - offset : offset;
#pragma unroll
    for (int axis = 0; CROSS && axis < DIMS; ++axis) {
        const int arm = kernel(axis) / 2, low = along_arms >= 0 && along_arms < arm ? along_arms : arm;
        tap[axis] = offset > OFFSETS / 2 ? 2 * arm - low : low;
        along_arms -= arm;
    }
#pragma unroll
    for (int axis = LAST; !CROSS && axis >= 0; --axis) {
        tap[axis] = offset % int(kernel(axis));
        offset /= int(kernel(axis));
    }
}

// The cell that x meets through a tap, which is negative if there is none.
template <bool COARSE>
__device__ i64 met(int axis, int x, int tap) {
    if (COARSE) return x * stride(axis) - padding(axis) + tap * dilation(axis);
    const i64 scaled = x + padding(axis) - tap * dilation(axis);  // below 2^32
    if (stride(axis) == 1 || scaled < 0) return scaled;
    return u32(scaled) % u32(stride(axis)) ? -1 : i64(u32(scaled) / u32(stride(axis)));
}

// No cell that x meets through the run from `tap` on is lower.
template <bool COARSE>
__device__ i64 lowest_met(int x, int tap) {
    if (COARSE) return met<true>(LAST, x, tap);
    return u32(max(x + padding(LAST) - (tap + TAPS - 1) * dilation(LAST), i64(0))) / u32(stride(LAST));
}

// COARSE says that the side's own rows are the coarse cells. `counts` is the block's share of the counter.
template <bool COARSE>
__device__ void write_column(const Side& side, i64 row, int* counts) {
    const CellIndex& others = side.others;
    const bool exists = row < (side.occupancy ? side.occupancy->count : side.width), searches = others.has_rows();
    const bool written = row < (side.occupancy ? side.occupancy->dirty : side.width);
    int cell[1 + DIMS];
#pragma unroll
    for (int column = 0; column <= DIMS; ++column) cell[column] = exists ? side.coords[row * (1 + DIMS) + column] : -1;

    u32 pairs = 0, mask = 0;
#pragma unroll 1
    for (int first = 0; first < RUNS; first += AT_ONCE) {
        u64 ids[AT_ONCE];
        bool wanted[AT_ONCE];
        u32 numbers[AT_ONCE];
        int last_taps[AT_ONCE];
        Node leaves[AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            int tap[DIMS];
            taps_of((first + i) * TAPS, tap);
            Line line;
            others.narrow(line, 0, cell[0]);
#pragma unroll
            for (int axis = 0; axis < LAST; ++axis)
                others.narrow(line, 1 + axis, met<COARSE>(axis, cell[1 + axis], tap[axis]));
            last_taps[i] = tap[LAST];
            numbers[i] = others.leaf_from(lowest_met<COARSE>(cell[DIMS], tap[LAST]));
            ids[i] = line.first_leaf + numbers[i];
            wanted[i] = line.inside && first + i < RUNS;
        }
        if (searches) others.index.find(ids, wanted, leaves);

        int found[AT_ONCE * TAPS];
#pragma unroll
        for (int k = 0; k < AT_ONCE * TAPS; ++k) {
            const int i = k / TAPS;
            found[k] = others.row_in(leaves[i], numbers[i], met<COARSE>(LAST, cell[DIMS], last_taps[i] + k % TAPS));
        }
#pragma unroll
        for (int k = 0; k < AT_ONCE * TAPS; ++k) {
            const int offset = first * TAPS + k;
            if (offset >= OFFSETS) break;
            if (written && side.table) side.table[offset * side.width + row] = found[k];
            pairs += found[k] >= 0;
            mask |= u32(found[k] >= 0) << offset % 32;
            if (offset % 32 < 31 && offset < OFFSETS - 1) continue;
            if (written && side.mask) side.mask[row * MASK_WORDS + offset / 32] = mask;
            if (side.counter) {
                const int count = __popc(warp_transpose(mask));
                if (count) atomicAdd(&counts[offset / 32 * 32 + lane_id()], count);
            }
            mask = 0;
        }
    }
    if (!side.frame_totals) return;
    add_to_frame(side.frame_totals, cell[0], exists);
    add_to_frame(side.frame_totals + side.frames, cell[0], pairs);
}

template <bool COARSE>
__device__ void write_table(const Side& side, u32 block, int* counts) {
    const i64 first = i64(block) * THREADS;
    if (side.occupancy && first >= side.occupancy->dirty) return;
    for (int offset = threadIdx.x; offset < OFFSETS; offset += THREADS) counts[offset] = 0;
    __syncthreads();
    write_column<COARSE>(side, first + threadIdx.x, counts);
    if (!side.counter) return;
    __syncthreads();
    for (int offset = threadIdx.x; offset < OFFSETS; offset += THREADS)
        if (counts[offset]) atomicAdd(side.counter + offset, counts[offset]);
}

__global__ void __launch_bounds__(THREADS) search(const Search job) {
    __shared__ int counts[OFFSETS];
    if (blockIdx.x < job.forward_blocks) write_table<!IS_TRANSPOSED>(job.forward, blockIdx.x, counts);
    else write_table<IS_TRANSPOSED>(job.backward, blockIdx.x - job.forward_blocks, counts);
}
