// One layer's geometry, and how an input voxel finds the output cells that it reaches.
//
// plan.py defines the geometry (DIMS, MODE, KERNEL, STRIDE, PADDING, DILATION) and how to walk it:
//   TAPS     A run is this many consecutive taps of the last axis. They reach consecutive cells, which have
//            consecutive ranks, so one lookup answers them all.
//   RUNS     A group is this many runs, at most 32 offsets: one bit each in a mask. Its lookups overlap.
//   HALO     A leaf holds OWN cells of one line along the last axis, between copies of the HALO cells on either
//            side, so that a run around any of its cells never needs a second leaf.
//   Position u32, or u64 where the geometry is too large for 32-bit arithmetic to wrap harmlessly.
// Nothing here depends on the grid's size or the number of voxels, so new data never compiles anything.

#include "backends/cuda/rank_index.cuh"

enum Mode { REGULAR, SUBMANIFOLD, TRANSPOSED };
constexpr bool SUBM = MODE == SUBMANIFOLD;
constexpr int LAST = DIMS - 1;

#define PER_AXIS(name, ...)                          \
    __device__ constexpr Position name(int axis) {   \
        constexpr Position values[] = {__VA_ARGS__}; \
        return values[axis];                         \
    }
PER_AXIS(kernel, KERNEL)
PER_AXIS(stride, STRIDE)
PER_AXIS(padding, PADDING)
PER_AXIS(dilation, DILATION)
PER_AXIS(tap_step, TAP_STEP)  // the distance between the taps through which one cell can reach an output

constexpr int OWN = 32 - 2 * HALO;
constexpr int GROUP = RUNS * TAPS;
constexpr int GROUPS = (OFFSETS + GROUP - 1) / GROUP;
constexpr int WARPS = TILE / 32;

enum Flag : u32 { UNSORTED = 1, OUTSIDE = 2, DUPLICATES = 4, TOO_LARGE = 8, INDEXED = 16 };
constexpr u32 FAULTS = OUTSIDE | DUPLICATES | TOO_LARGE;
enum StateWord { FOUND, STRAYS, VERDICT };  // in GridState::flags

// What the survey tells the host.
struct Report {
    i64 flags, pairs, outputs, first_leaf, end_leaf;
    i64 strays;  // input rows that reach no output
};

// One row of coordinates. In 3-D it moves in one 16-byte access.
struct alignas(DIMS == 3 ? 16 : 4) Voxel {
    u32 at[1 + DIMS];  // the batch, then the axes
};

// What one voxel reaches through one group of offsets.
struct alignas(16) Hits {
    u32 mask;
    u32 lowest[RUNS];  // for each run, the rank of the lowest cell that it reaches

    __device__ u32 rank(int offset) const {
        const int run = offset / TAPS, tap = offset % TAPS;
        const u32 lower_cells = MODE == TRANSPOSED ? low_bits(tap) : low_bits(TAPS) & ~low_bits(tap + 1);
        return lowest[run] + __popc(mask & lower_cells << run * TAPS);
    }
};

// Where one run of one voxel lands.
struct Span {
    u32 taps;  // the taps that land on the output grid
    u32 cell;  // on the last axis: the lowest cell, or for a submanifold the middle one
    u64 line;  // the id of the line's first leaf

    __device__ u64 leaf_id() const { return line + cell / OWN; }
    __device__ int bit() const { return cell % OWN + HALO; }
};

struct Layer {
    i64 extent[1 + DIMS];
    i64 out_extent[DIMS];
    i64 leaf_stride[DIMS];  // of the batch and of each axis but the last
    const Voxel* coords;
    i64 rows;
    i64 tiles;
    GridState* state;
    Report* report;
    i64* starts;      // [OFFSETS, tiles] + 1: each tile's number of pairs, and after the survey its first pair
    Hits* staged;     // optional, [rows, GROUPS] in rank order: see survey.cu
    RankIndex index;  // of the output cells
    u32* row_of;      // for an unsorted submanifold input, rank to row
    u32* rank_of;     // and row to rank

    // Whether cell x of an axis reaches an output cell through `tap`, and which. Negative values wrap out of range.
    __device__ bool reach(int axis, u32 x, u32 tap, u32& y) const {
        const Position shift = padding(axis) - tap * dilation(axis);
        const Position scaled = MODE == TRANSPOSED ? x * stride(axis) - shift : x + shift;
        const Position cell = MODE == TRANSPOSED ? scaled : scaled / stride(axis);
        y = cell;
        return cell < u32(out_extent[axis]) && (MODE == TRANSPOSED || scaled % stride(axis) == 0);
    }

    // The run that starts at these taps.
    __device__ Span span(const Voxel& voxel, const u32 (&tap)[DIMS], bool wanted) const {
        Span result{0, ~0u, voxel.at[0] * u64(leaf_stride[0])};
        u32 y;
#pragma unroll
        for (int axis = 0; axis < LAST; ++axis) {
            wanted &= reach(axis, voxel.at[1 + axis], tap[axis], y);
            result.line += y * u64(leaf_stride[1 + axis]);
        }
        if (SUBM && TAPS > 1) {  // cells beyond the line's ends are never set, so they need no check
            result.taps = low_bits(TAPS);
            result.cell = voxel.at[DIMS];
        } else {
#pragma unroll
            for (int t = 0; t < TAPS; ++t) {
                if (!reach(LAST, voxel.at[DIMS], tap[LAST] + t, y)) continue;
                result.taps |= 1u << t;
                result.cell = min(result.cell, y);
            }
        }
        if (!wanted) result.taps = 0;
        return result;
    }

    // Run number `run` of the kernel.
    __device__ Span span(const Voxel& voxel, u32 run, bool wanted) const {
        u32 tap[DIMS], rest = run * TAPS;
#pragma unroll
        for (int axis = LAST; axis >= 0; --axis) {
            tap[axis] = rest % u32(kernel(axis));
            rest /= u32(kernel(axis));
        }
        return span(voxel, tap, wanted && (OFFSETS % GROUP == 0 || rest == 0));
    }

    // A submanifold voxel's own cell.
    __device__ Span centre(const Voxel& voxel) const { return span(voxel, OFFSETS / 2 / TAPS, true); }

    __device__ Hits search(const Voxel& voxel, int group, bool wanted) const {
        Span spans[RUNS];
        u64 ids[RUNS];
        bool lands[RUNS];
        Node leaves[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            spans[run] = span(voxel, group * RUNS + run, wanted);
            ids[run] = spans[run].leaf_id();
            lands[run] = spans[run].taps;
        }
        index.find(ids, lands, leaves);

        Hits hits{};
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            const int first = spans[run].bit() - (SUBM ? TAPS / 2 : 0);
            // Higher taps reach lower cells, hence the reversal.
            const u32 taps = SUBM ? __brev(leaves[run].bits >> first) >> (32 - TAPS) : spans[run].taps;
            hits.mask |= taps << run * TAPS;
            hits.lowest[run] = leaves[run].position_of(first);
        }
        return hits;
    }
};

__device__ constexpr int offsets_in(int group) {
    return OFFSETS % GROUP == 0 || group < GROUPS - 1 ? GROUP : OFFSETS % GROUP;
}

// Counts a tile's pairs per offset. Every thread of the block makes every call.
class TileCounter {
public:
    // Takes each thread's mask for a group.
    __device__ void add(u32 mask) {
        turn ^= 1;
        counts()[warp_id()][lane_id()] = __popc(warp_transpose(mask));
        __syncthreads();
    }

    // In lane k, the pairs of the group's offset k in the warps before `warp`.
    __device__ u32 before(int warp) const {
        u32 sum = 0;
#pragma unroll
        for (int earlier = 0; earlier < WARPS; ++earlier) sum += earlier < warp ? counts()[earlier][lane_id()] : 0;
        return sum;
    }

private:
    using Counts = u32[WARPS][32];
    // Two sets in turn, so that a fast warp's next add cannot overwrite what a slow one still reads.
    __device__ Counts& counts() const {
        __shared__ Counts both[2];
        return both[turn];
    }

    int turn = 0;
};
