// One layer's geometry, as compile-time constants.
//
// walk.py defines the geometry (DIMS, MODE, KERNEL, STRIDE, PADDING, DILATION) and how to walk it:
//   TAPS     A run is this many consecutive taps of the last axis. Those that reach a cell at all reach
//            consecutive cells, which have consecutive ranks, so one lookup answers the whole run.
//   RUNS     A group is this many runs, at most 32 offsets: one bit each in a mask. Its lookups overlap.
//   SLOTS    The most runs that one voxel can use: a stride lets it through only every TAP_STEP-th tap.
//   OVERLAP     A leaf holds OWN cells of one line along the last axis, between copies of the OVERLAP cells on either
//            side, so that a run around any of its cells never needs a second leaf.
//            MAY_SPILL says whether marking one run can touch a second leaf.
//   Position u32, or u64 where the geometry is too large for 32-bit arithmetic to wrap harmlessly.
// FLOORS and CROSS are for finding the outputs of a layer whose pairs search.cu finds. With FLOORS, the kernel has one
// tap, which rounds down to the stride's lattice. With CROSS, only the taps on an axis through the centre reach a cell.
// KEEPS_LEAVES says that the slots are few enough to mark at once and to note in Layer::leaf_of. STAGED_WORDS is the
// length of a record in staging.cuh.
// Nothing here depends on the grid's size or the number of voxels, so new data never compiles anything.

#include "ops/rulebook/cuda/kernels/axes.cuh"

enum Mode { REGULAR, SUBMANIFOLD, TRANSPOSED };
constexpr bool SUBM = MODE == SUBMANIFOLD;
constexpr int LAST = DIMS - 1;

PER_AXIS(tap_step, TAP_STEP)  // the distance between the taps through which one cell can reach an output

constexpr int OWN = 32 - 2 * OVERLAP;
constexpr int GROUP = RUNS * TAPS;
constexpr int GROUPS = (OFFSETS + GROUP - 1) / GROUP;
constexpr bool BY_SLOT = MODE == REGULAR && GROUPS == 1;  // then only a voxel's slots need a look, not every run
constexpr int LOOKUPS = BY_SLOT ? SLOTS : RUNS;
constexpr int STEP = tap_step(LAST) < TAPS ? tap_step(LAST) : TAPS;
constexpr int CHOICES = (TAPS + STEP - 1) / STEP;  // the most cells that one run reaches
constexpr int WARPS = TILE / 32;

// A submanifold's opposite offsets have the same pairs, swapped, and for sorted rows in the same order too.
// So their lists need a search only as far as the centre: of so many groups, and so many runs in each.
constexpr int CENTRE = OFFSETS / 2;
constexpr int HALF_GROUPS = CENTRE / GROUP + 1;
constexpr int HALF_RUNS = GROUPS == 1 ? LOOKUPS / 2 + 1 : LOOKUPS;

// Shared memory that the phases of a kernel take turns to use: for each thread, a record or a group's leaves.
__shared__ uint4 scratch[TILE * (2 * RUNS > STAGED_WORDS ? 2 * RUNS : STAGED_WORDS + 1) / 4];

template <class T>
__device__ T& block_scratch() {
    static_assert(sizeof(T) <= sizeof scratch);
    return *reinterpret_cast<T*>(scratch);
}

__device__ constexpr int offsets_in(int group) {
    return OFFSETS % GROUP == 0 || group < GROUPS - 1 ? GROUP : OFFSETS % GROUP;
}

// The lowest tap through which cell x meets the stride's lattice; at least the kernel's size if there is none.
__device__ inline u32 first_tap(int axis, u32 x) {
    if (MODE != REGULAR || FLOORS) return 0;
    const Position phase = (x + padding(axis)) % stride(axis);
    if (dilation(axis) == 1) return phase;
    u32 tap = 0;
    while (tap < kernel(axis) && tap * dilation(axis) % stride(axis) != phase) ++tap;
    return tap;
}
