// One layer's geometry, and how an input voxel finds the output cells that it reaches.
//
// plan.py defines the geometry (DIMS, MODE, KERNEL, STRIDE, PADDING, DILATION) and how to walk it:
//   TAPS     A run is this many consecutive taps of the last axis. Those that reach a cell at all reach
//            consecutive cells, which have consecutive ranks, so one lookup answers the whole run.
//   RUNS     A group is this many runs, at most 32 offsets: one bit each in a mask. Its lookups overlap.
//   SLOTS    The most runs that one voxel can use: a stride lets it through only every TAP_STEP-th tap.
//   HALO     A leaf holds OWN cells of one line along the last axis, between copies of the HALO cells on either
//            side, so that a run around any of its cells never needs a second leaf.
//   Position u32, or u64 where the geometry is too large for 32-bit arithmetic to wrap harmlessly.
// Nothing here depends on the grid's size or the number of voxels, so new data never compiles anything.

#include "backends/cuda/rank_index.cuh"

enum Mode { REGULAR, SUBMANIFOLD, TRANSPOSED };
constexpr bool SUBM = MODE == SUBMANIFOLD;
constexpr int LAST = DIMS - 1;

#define PER_AXIS(name, ...)                          \
    __host__ __device__ constexpr Position name(int axis) { \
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
constexpr bool BY_SLOT = MODE == REGULAR && GROUPS == 1;  // then only a voxel's slots need a look, not every run
constexpr int LOOKUPS = BY_SLOT ? SLOTS : RUNS;
constexpr int STEP = tap_step(LAST) < TAPS ? tap_step(LAST) : TAPS;
constexpr int CHOICES = (TAPS + STEP - 1) / STEP;  // the most cells that one run reaches
constexpr int WARPS = TILE / 32;

enum Flag : u32 { UNSORTED = 1, OUTSIDE = 2, DUPLICATES = 4, TOO_LARGE = 8, INDEXED = 16 };
constexpr u32 FAULTS = OUTSIDE | DUPLICATES | TOO_LARGE;
enum StateWord { FOUND, STRAYS };  // in GridState::flags

// What the host waits for. It is in host memory, and each field is written once.
struct Report {
    i64 flags, outputs, first_leaf, end_leaf;
    i64 strays;  // input rows that reach no output
    i64 pairs;
};

// One row of coordinates. In 3-D it moves in one 16-byte access.
struct alignas(DIMS == 3 ? 16 : 4) Voxel {
    u32 at[1 + DIMS];  // the batch, then the axes
};

// Where one run of one voxel lands.
struct Span {
    u64 line;    // the id of the line's first leaf
    u32 cell;    // on the last axis: the lowest cell, or for a submanifold the middle one
    u32 offset;  // of its first usable tap, counted from the start of the group
    u32 taps;    // from that tap on, those that land on the output grid

    __device__ u64 leaf_id() const { return line + cell / OWN; }
    __device__ int bit() const { return cell % OWN + HALO; }
};

// What a submanifold voxel finds through one group of offsets.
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

// The lowest tap through which cell x meets the stride's lattice; at least the kernel's size if there is none.
__device__ inline u32 first_tap(int axis, u32 x) {
    if (MODE != REGULAR) return 0;
    const Position phase = (x + padding(axis)) % stride(axis);
    if (dilation(axis) == 1) return phase;
    u32 tap = 0;
    while (tap < kernel(axis) && tap * dilation(axis) % stride(axis) != phase) ++tap;
    return tap;
}

struct Layer {
    i64 extent[1 + DIMS];
    i64 out_extent[DIMS];
    i64 leaf_stride[DIMS];  // of the batch and of each axis but the last
    const Voxel* coords;
    i64 rows;
    i64 tiles;
    GridState* state;
    Report* report;
    u32* verdict;         // the flags, for the second launch
    i64* starts;          // [OFFSETS, tiles] + 1: each tile's number of pairs, and after the survey its first pair
    Staged* staged;       // optional, [GROUPS, tiles * TILE] in rank order: see survey.cu
    u32* staged_masks;    // with it and of the same shape, the masks alone, which fit the cache for counting
    RankIndex index;  // of the output cells
    u32* row_of;      // for an unsorted submanifold input, rank to row
    u32* rank_of;     // and row to rank

    __device__ i64 staged_at(int group, u32 rank) const { return group * tiles * TILE + rank; }

    // Whether cell x of an axis reaches an output cell through `tap`, and which. Negative values wrap out of range.
    __device__ bool reach(int axis, u32 x, u32 tap, u32& y) const {
        const Position shift = padding(axis) - tap * dilation(axis);
        const Position scaled = MODE == TRANSPOSED ? x * stride(axis) - shift : x + shift;
        const Position cell = MODE == TRANSPOSED ? scaled : scaled / stride(axis);
        y = cell;
        return cell < u32(out_extent[axis]) && (MODE == TRANSPOSED || scaled % stride(axis) == 0);
    }

    // The run at these taps. Where a run is a whole line of the kernel, the last tap is ignored.
    __device__ Span span(const Voxel& voxel, const u32 (&tap)[DIMS], bool wanted) const {
        Span result{voxel.at[0] * u64(leaf_stride[0]), ~0u, 0, 0};
        u32 y;
#pragma unroll
        for (int axis = 0; axis < LAST; ++axis) {
            const u32 x = voxel.at[1 + axis];
            const u64 step = leaf_stride[1 + axis];
            wanted &= tap[axis] < kernel(axis) & reach(axis, x, tap[axis], y);
            // Written so that a submanifold's runs share one product, and differ by constants.
            result.line += SUBM ? x * step + (i64(padding(axis)) - i64(tap[axis] * dilation(axis))) * step : y * step;
            result.offset = (result.offset + tap[axis]) * u32(kernel(axis + 1));
        }
        const u32 first = TAPS == kernel(LAST) ? first_tap(LAST, voxel.at[DIMS]) : tap[LAST];
        result.offset += first;
        if (SUBM && TAPS > 1) {  // cells beyond the line's ends are never set, so they need no check
            result.taps = low_bits(TAPS);
            result.cell = voxel.at[DIMS];
        } else {
#pragma unroll
            for (int t = 0; t < TAPS; t += STEP) {
                if (!(first + t < kernel(LAST) & reach(LAST, voxel.at[DIMS], first + t, y))) continue;
                result.taps |= 1u << t;
                result.cell = min(result.cell, y);
            }
        }
        if (!wanted) result.taps = 0;
        return result;
    }

    // Run number `run` of the kernel.
    __device__ Span run_span(const Voxel& voxel, u32 run, bool wanted) const {
        u32 tap[DIMS], rest = run * TAPS;
#pragma unroll
        for (int axis = LAST; axis >= 0; --axis) {
            tap[axis] = rest % u32(kernel(axis));
            rest /= u32(kernel(axis));
        }
        return span(voxel, tap, wanted && (OFFSETS % GROUP == 0 || rest == 0));
    }

    // The run in one of a voxel's SLOTS.
    __device__ Span slot_span(const Voxel& voxel, u32 slot, bool wanted) const {
        u32 tap[DIMS] = {};
#pragma unroll
        for (int axis = TAPS == kernel(LAST) ? LAST - 1 : LAST; axis >= 0; --axis) {
            const u32 choices = (kernel(axis) + tap_step(axis) - 1) / tap_step(axis);
            tap[axis] = first_tap(axis, voxel.at[1 + axis]) + slot % choices * u32(tap_step(axis));
            slot /= choices;
        }
        return span(voxel, tap, wanted);
    }

    // A submanifold voxel's own cell.
    __device__ Span centre(const Voxel& voxel) const { return run_span(voxel, OFFSETS / 2 / TAPS, true); }

    // A group's spans, and the mask of the offsets that land on the output grid.
    __device__ u32 group_spans(const Voxel& voxel, int group, bool wanted, Span (&spans)[LOOKUPS]) const {
        u32 mask = 0;
#pragma unroll
        for (int i = 0; i < LOOKUPS; ++i) {
            spans[i] = BY_SLOT ? slot_span(voxel, i, wanted) : run_span(voxel, group * RUNS + i, wanted);
            if (!BY_SLOT) spans[i].offset = i * TAPS + (TAPS > 1 ? first_tap(LAST, voxel.at[DIMS]) : 0);
            mask |= spans[i].taps << (spans[i].offset & 31);
        }
        return mask;
    }

    __device__ void find_leaves(const Span (&spans)[LOOKUPS], Node (&leaves)[LOOKUPS]) const {
        u64 ids[LOOKUPS];
        bool lands[LOOKUPS];
#pragma unroll
        for (int i = 0; i < LOOKUPS; ++i) {
            ids[i] = spans[i].leaf_id();
            lands[i] = spans[i].taps;
        }
        index.find(ids, lands, leaves);
    }

    // For a submanifold.
    __device__ Neighbours neighbours(const Voxel& voxel, int group, bool wanted) const {
        Span spans[LOOKUPS];
        Node leaves[LOOKUPS];
        group_spans(voxel, group, wanted, spans);
        find_leaves(spans, leaves);
        Neighbours found{};
#pragma unroll
        for (int run = 0; run < LOOKUPS; ++run) {
            const int first = spans[run].bit() - TAPS / 2;
            found.mask = found.mask << TAPS | (leaves[run].bits >> first & low_bits(TAPS));
            found.lowest[run] = leaves[run].position_of(first);
        }
        found.mask = __brev(found.mask) >> (32 - GROUP);  // cells ascend where taps descend
        return found;
    }

    // For a strided or transposed layer.
    __device__ Pairs reached(const Voxel& voxel, int group, bool wanted) const {
        Span spans[LOOKUPS];
        Node leaves[LOOKUPS];
        Pairs pairs;
        pairs.mask = group_spans(voxel, group, wanted, spans);
        find_leaves(spans, leaves);
#pragma unroll
        for (int i = 0; i < LOOKUPS; ++i)
            pairs.set_run(i, spans[i].offset, spans[i].taps, leaves[i].position_of(spans[i].bit()));
        return pairs;
    }
};

__device__ constexpr int offsets_in(int group) {
    return OFFSETS % GROUP == 0 || group < GROUPS - 1 ? GROUP : OFFSETS % GROUP;
}

// Counts a tile's pairs per offset. Every thread of the block makes every call.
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
            sum = __dp4a(all.words[word], u32(0x01010101ull >> 8 * skipped), sum);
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
