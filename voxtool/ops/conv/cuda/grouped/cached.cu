// The forward pass on tensor cores. A section has GROUPS groups, of whose weights only the blocks on the diagonal are
// multiplied (diagonal.cuh).
//
// Among sorted cells, a tile's neighbours under several offsets are a short range of rows. So a warp copies such a
// range to shared memory once, and gathers from there. An offset whose rows lie too far apart is copied by itself.
//
// A block may hold several groups, with zeros between them, which would carry a NaN or an infinity from one to
// another. So a warp that finds one among its sums starts again, on only every PERIODth group at a time. That gives a
// sound group the bits that it had anyway.
//
// With SPLIT, float32 is multiplied as split.cuh describes, and each offset's sums are added outside the tensor cores.

#include "ops/conv/cuda/grouped/diagonal.cuh"
#include "ops/conv/cuda/grouped/forward.cuh"
#include "ops/conv/cuda/kernels/split.cuh"

constexpr int OUTPUTS = GROUPS * GROUP_OUTPUTS, EIGHTS = (OUTPUTS + 7) / 8, CHUNKS = GROUPS * GROUP_INPUTS / PER_CHUNK;
constexpr int PER_WORD = PER_CHUNK / 4;
static_assert(GROUPS * GROUP_INPUTS % PER_CHUNK == 0 && EIGHTS <= 8 && SLOTS % 8 == 0 && SLOTS >= 32);

__device__ constexpr Diagonal diagonal() { return {GROUP_INPUTS, GROUP_OUTPUTS, OUTPUTS}; }

__device__ constexpr int first_block(int eight) {
    int blocks = 0;
    for (int j = 0; j < EIGHTS; ++j) blocks += j < eight ? diagonal().blocks(j) : 0;
    return blocks;
}

// The most groups whose inputs meet one output channel.
__device__ constexpr int period() {
    int most = 1;
    for (int j = 0; j < EIGHTS; ++j) {
        const int last = (diagonal().end_chunk(j) * PER_CHUNK - 1) / GROUP_INPUTS;
        const int count = last - diagonal().first_chunk(j) * PER_CHUNK / GROUP_INPUTS + 1;
        most = count > most ? count : most;
    }
    return most;
}

// A panel has four blocks for each lane, then the next four for each, and so on.
constexpr int LOADS = (first_block(EIGHTS) + 3) / 4, PANEL_BYTES = LOADS * 32 * CHUNK;
constexpr int PERIOD = period(), EVERY_GROUP = -1;
// A slot holds an input row, and eight slots of zeros follow. With an odd number of chunks from slot to slot, any
// eight in a row lie in different banks.
constexpr int SLOT_BYTES = (CHUNKS | 1) * CHUNK;
constexpr u32 MISSING = 128;

struct alignas(CHUNK) Memory {
    union {
        u32 entries[WINDOW][36];
        u8 rows[(SLOTS + 8) * SLOT_BYTES + CHUNK];
        float sums[16][(EIGHTS | 1) * 8];
    };
    // For rows r and r + 16: how far the input row lies from the offset's first, or MISSING plus a bank for zeros.
    u8 distances[WINDOW][24][2];
};

using Sums = float[2][EIGHTS][4];

__device__ inline u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(ALL_LANES, value);
#else
#pragma unroll
    for (int step = 16; step > 0; step >>= 1) value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
#endif
}

// The input rows of an offset. If it has none, `last` is negative.
struct Range {
    u32 first;
    int last;
};

// Notes the distances of a window of offsets. Lane k works on the kth, and gets its range.
__device__ inline Range read_window(const Convolution& work, const Tile& tile, int start, Memory& memory) {
    u32 entries[WINDOW];
    tile.read(start, entries);
    __syncwarp();
#pragma unroll
    for (int k = 0; k < WINDOW; ++k) memory.entries[k][lane_id()] = entries[k] < work.inputs ? entries[k] : ~0u;
    __syncwarp();
    Range range = {~0u, -1};
    if (lane_id() < WINDOW) {
        const auto own = load_run<u32, 32>(memory.entries[lane_id()]);
        u32 firsts[4] = {~0u, ~0u, ~0u, ~0u};
#pragma unroll
        for (int r = 0; r < 32; ++r)
            firsts[r / 8] = min(firsts[r / 8], own[r]), range.last = max(range.last, int(own[r]));
        range.first = min(min(firsts[0], firsts[1]), min(firsts[2], firsts[3]));
        Run<u32, 8> words = {};
#pragma unroll
        for (int r = 0; r < 32; ++r) {
            // Eight rows are read together. The bank before that of their first is seldom among them.
            const u32 missing = MISSING + (firsts[r / 8] - range.first - 1) % 8;
            words[r % 16 / 2] += min(own[r] - range.first, missing) << (r % 2 * 16 + r / 16 * 8);
        }
        *reinterpret_cast<Run<u32, 8>*>(memory.distances[lane_id()]) = words;
    }
    __syncwarp();
    for (int i = lane_id(); i < 8 * SLOT_BYTES / CHUNK; i += 32)
        reinterpret_cast<uint4*>(memory.rows + SLOTS * SLOT_BYTES)[i] = {};
    return range;
}

// The offsets that the slots serve, and the input row from which their distances count in slots.
struct Filling {
    u32 offsets, first;
};

// Fills the slots for the first of the `pending` offsets, and for as many of the next as fit.
__device__ inline Filling fill_slots(const Convolution& work, const Tile& tile, int start, u32 pending, Range own,
                                     Memory& memory) {
    constexpr int COPIERS = CHUNKS <= 2 ? 2 : CHUNKS <= 4 ? 4 : 8, TOGETHER = 32 / COPIERS;
    static_assert(CHUNKS <= COPIERS);
    const u32 chunk = lane_id() % COPIERS, byte = (tile.section * CHUNKS + chunk) * CHUNK, slot = lane_id() / COPIERS;
    const auto copy = [&](u32 row, int step) {
        start_copy(memory.rows + (step * TOGETHER + slot) * SLOT_BYTES + chunk * CHUNK,
                   row_at(work.features + byte, row, work.feature_pitch), byte < work.row_bytes);
    };
    const u32 next = __ffs(pending) - 1, first = __shfl_sync(ALL_LANES, own.first, next);
    const u32 beyond = pending & __ballot_sync(ALL_LANES, own.first < first || own.last - first >= SLOTS);
    const u32 served = pending & ((beyond & -beyond) - 1);
    __syncwarp();
    if (served) {
        const u32 last = warp_max(served >> lane_id() & 1 ? own.last : 0);
        const int left = chunk < CHUNKS ? last - first - slot : -1;
#pragma unroll
        for (int step = 0; step * TOGETHER < SLOTS; ++step)
            if (step * TOGETHER <= left) copy(first + slot + step * TOGETHER, step);
    } else {
        u32 entry[1];
        tile.read(start + next, entry);
        memory.distances[next][lane_id() % 16][lane_id() / 16] = entry[0] < work.inputs ? lane_id() : MISSING;
#pragma unroll 2
        for (int step = 0; step < COPIERS; ++step) {
            const u32 row = __shfl_sync(ALL_LANES, entry[0], step * TOGETHER + slot);
            if (row < work.inputs && chunk < CHUNKS) copy(row, step);
        }
    }
    commit_copies();
    await_copies<0>();
    __syncwarp();
    return {served ? served : 1u << next, first};
}

// The bits of this lane's word of a chunk that belong to the groups of a pass.
__device__ inline u32 bits_of_pass(int chunk, int pass) {
    const u32 first = chunk * PER_CHUNK + lane_id() % 4 * PER_WORD, last = first + PER_WORD - 1;
    return (first / GROUP_INPUTS % PERIOD == pass ? 0xffff : 0) | (last / GROUP_INPUTS % PERIOD == pass ? ~0xffffu : 0);
}

// Adds a product of one or both of the two chunks that `left` has.
template <class T>
__device__ void add_product(float (&sums)[4], uint4 left, bool has_one, u32 one, bool has_two, u32 two) {
    if (has_one && has_two) warp_product<T>(sums, left, one, two);
    else if (has_one) warp_product<T>(sums, left.x, left.y, one);
    else warp_product<T>(sums, left.z, left.w, two);
}

// Adds one offset's products. `rows` are this lane's places for load_matrices(), in the tile's two halves.
template <bool CAREFUL>
__device__ __forceinline__ void multiply(Sums& sums, const u8* const (&rows)[2], const u8* panel, int pass) {
    Run<u32, 4> panels[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) panels[i] = load_run<u32, 4>(panel + i * 32 * CHUNK);
    Sums recent = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 2)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint4 left = load_matrices(rows[half] + chunk * CHUNK);
            if constexpr (CAREFUL) {
                const u32 one = bits_of_pass(chunk, pass), two = bits_of_pass(chunk + 1, pass);
                left = {left.x & one, left.y & one, left.z & two, left.w & two};
            }
            const FourParts parts = SPLIT ? split_left(left) : FourParts{};
#pragma unroll
            for (int j = 0; j < EIGHTS; ++j) {
                const int first = diagonal().first_chunk(j), end = diagonal().end_chunk(j);
                const bool has_one = first <= chunk && chunk < end, has_two = first <= chunk + 1 && chunk + 1 < end;
                if (!has_one && !has_two) continue;
                const int block = first_block(j) + chunk - first + !has_one, second = block + (has_one && has_two);
                const u32 one = panels[block / 4][block % 4], two = panels[second / 4][second % 4];
                if constexpr (SPLIT) {
                    const Parts a = split<true>(__uint_as_float(one)), b = split<true>(__uint_as_float(two));
                    add_product<float>(recent[half][j], parts.leading, has_one, a.leading, has_two, b.leading);
                    add_product<BFloat>(recent[half][j], parts.correction, has_one, a.correction, has_two,
                                        b.correction);
                } else {
                    add_product<Element>(sums[half][j], left, has_one, one, has_two, two);
                }
            }
        }
    if constexpr (SPLIT) collect(sums, recent);
}

__device__ inline void sum_tile(const Convolution& work, const Tile& tile, int pass, Memory& memory, Sums& sums) {
#pragma unroll 1
    for (int start = 0; start < work.offsets; start += WINDOW) {
        const Range own = read_window(work, tile, start, memory);
        const u8* const panels =
            kept(work.packed + (u64(tile.section) * work.offsets + start) * PANEL_BYTES + lane_id() * CHUNK);
#pragma unroll 1
        for (u32 pending = __ballot_sync(ALL_LANES, own.last >= 0); pending;) {
            const Filling filling = fill_slots(work, tile, start, pending, own, memory);
            pending &= ~filling.offsets;
#pragma unroll 1
            for (u32 left = filling.offsets; left; left &= left - 1) {
                const int k = __ffs(left) - 1;
                const u32 shift = __shfl_sync(ALL_LANES, own.first - filling.first, k);
                const auto distances = load_run<u8, 2>(memory.distances[k][lane_id() % 16]);
                const auto row_of = [&](u32 slot) {
                    return memory.rows + min(slot, SLOTS | slot % 8) * SLOT_BYTES + lane_id() / 16 * CHUNK;
                };
                const u8* const rows[2] = {row_of(distances[0] + shift), row_of(distances[1] + shift)};
                if (PERIOD == 1 || pass == EVERY_GROUP) multiply<false>(sums, rows, panels + k * PANEL_BYTES, pass);
                else multiply<true>(sums, rows, panels + k * PANEL_BYTES, pass);
            }
        }
    }
}

__device__ inline bool all_finite(const Sums& sums) {
    float zeros[4] = {};
#pragma unroll
    for (int i = 0; i < 8 * EIGHTS; ++i) zeros[i % 4] = fmaf(sums[i / 4 % 2][i / 8][i % 4], 0, zeros[i % 4]);
    return __all_sync(ALL_LANES, zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0);
}

// The sums pass through shared memory, so that a lane stores whole chunks.
__device__ inline void store_tile(const Convolution& work, const Tile& tile, int pass, Memory& memory,
                                  const Sums& sums) {
    constexpr int RUNS = EIGHTS * 8 / PER_CHUNK, STORERS = RUNS <= 2 ? 2 : RUNS <= 4 ? 4 : RUNS <= 8 ? 8 : 16;
    const int column = lane_id() % STORERS * PER_CHUNK;
    u32 wanted = low_bits(max(min(OUTPUTS - column, PER_CHUNK), 0));
    if (pass != EVERY_GROUP) {
#pragma unroll 1
        for (int i = 0; i < PER_CHUNK; ++i) wanted &= ~(u32((column + i) / GROUP_OUTPUTS % PERIOD != pass) << i);
    }
    const RunStore<PER_CHUNK> store(work, tile, tile.section * OUTPUTS + column, wanted);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; ++i) {
            const float* const two = sums[half][i / 2] + i % 2 * 2;
            float* const to = memory.sums[i % 2 * 8 + lane_id() / 4] + i / 2 * 8 + lane_id() % 4 * 2;
            *reinterpret_cast<Run<float, 2>*>(to) = {two[0], two[1]};
        }
        __syncwarp();
#pragma unroll 1
        for (int row = lane_id() / STORERS; row < 16 && wanted; row += 32 / STORERS)
            store(16 * half + row, load_run<float, PER_CHUNK>(memory.sums[row] + column).values);
    }
}

__global__ void __launch_bounds__(32 * WARPS, RESIDENT) cached(const Convolution work) {
    __shared__ Memory memories[WARPS];
    Memory& memory = memories[warp_id()];
    const Tile tile(work);
    if (!tile.rows) return;
#pragma unroll 1
    for (int pass = EVERY_GROUP; pass < PERIOD; ++pass) {
        Sums sums = {};
        sum_tile(work, tile, pass, memory, sums);
        if (PERIOD > 1 && pass == EVERY_GROUP && !all_finite(sums)) continue;
        store_tile(work, tile, pass, memory, sums);
        if (pass == EVERY_GROUP) return;
    }
}
