// The second of a rulebook's two launches: writes the result in its layout.
// The first blocks, if any, list the outputs from the leaves. The last `tiles` take one input row per thread.

#include "ops/rulebook/layer.cuh"
#include "ops/rulebook/tile_counter.cuh"

enum Layout { PAIRS, PADDLE, SPCONV, TABLE, COUNTS };
constexpr int MASK_WORDS = (OFFSETS + 31) / 32;

struct Emit {
    Layer layer;
    int* counter;
    void* offsets;
    void* values;        // rulebook, pair_fwd, or pair (filled with -1); for COUNTS, zeroed i64 [2, batch]
    int* pair_bwd;       // TABLE, unless submanifold. Then both tables are filled with -1, and the mask with 0
    void* out_columns;   // PADDLE's out_indices
    u32* seen;           // TABLE's mask. Else optional: zeroed, one bit per (output row, offset)
    Voxel* out_indices;  // unless submanifold
    u32* strays;         // optional: a zeroed hash table, of a power of two slots, for the rows that reach nothing
    i64 stray_slots;
    i64 outputs, first_leaf, end_leaf, leaves_per_thread;
};

// The tile of a block that takes rows; negative in one that takes leaves.
__device__ int own_tile(const Layer& layer) { return int(blockIdx.x) - int(gridDim.x - u32(layer.tiles)); }

// Most warps lie within one frame, so they add once.
__device__ void add_to_frame(u64* totals, u32 frame, u32 value) {
    const bool with_first = frame == __shfl_sync(ALL_LANES, frame, 0);
    const u32 sum = warp_sum(with_first ? value : 0);
    if (with_first) value = lane_id() == 0 ? sum : 0;
    if (value) atomicAdd(&totals[frame], u64(value));
}

template <Layout LAYOUT, class Int>
__device__ void write_output_row(const Emit& emit, i64 row, const Voxel& voxel) {
    if (!SUBM) emit.out_indices[row] = voxel;
    if (LAYOUT != PADDLE) return;
#pragma unroll
    for (int column = 0; column <= DIMS; ++column)
        static_cast<Int*>(emit.out_columns)[column * emit.outputs + row] = voxel.at[column];
}

template <Layout LAYOUT, class Int>
__device__ void list_cells(const Emit& emit, i64 position, Node leaf) {
    const Layer& layer = emit.layer;
    u32 cells = leaf.bits >> HALO & ALL_LANES >> 2 * HALO;
    if (!__any_sync(ALL_LANES, cells)) return;
    Voxel voxel{};
    u64 rest = cells ? layer.index.id_at(position) : 0;
#pragma unroll
    for (int column = 0; column < DIMS; ++column) {
        voxel.at[column] = rest / u64(layer.leaf_stride[column]);
        rest -= voxel.at[column] * u64(layer.leaf_stride[column]);
    }
    if (LAYOUT == COUNTS) add_to_frame(static_cast<u64*>(emit.values), voxel.at[0], __popc(cells));
    for (u32 row = leaf.position_of(HALO); cells; cells &= cells - 1, ++row) {
        voxel.at[DIMS] = u32(rest) * OWN + __ffs(cells) - 1;
        write_output_row<LAYOUT, Int>(emit, row, voxel);
    }
}

template <Layout LAYOUT, class Int>
__device__ void list_outputs(const Emit& emit) {
    const auto load = [&](i64 position) {
        return position < emit.end_leaf ? emit.layer.index.nodes[position] : Node{};
    };
    i64 position = emit.first_leaf + i64(blockIdx.x) * TILE * emit.leaves_per_thread + threadIdx.x;
    Node next = load(position);
#pragma unroll 1
    for (int left = emit.leaves_per_thread; left > 0; --left, position += TILE) {
        const Node leaf = next;
        if (left > 1) next = load(position + TILE);
        list_cells<LAYOUT, Int>(emit, position, leaf);
    }
}

template <Layout LAYOUT>
__device__ void write_counter(const Emit& emit) {
    const Layer& layer = emit.layer;
#pragma unroll 1
    for (int offset = threadIdx.x; offset <= OFFSETS; offset += TILE) {
        const i64 start = layer.starts[offset * layer.tiles];
        if (offset < OFFSETS) emit.counter[offset] = layer.starts[(offset + 1) * layer.tiles] - start;
        if (LAYOUT != PADDLE) static_cast<i64*>(emit.offsets)[offset] = start;
        else if (offset < OFFSETS) static_cast<int*>(emit.offsets)[offset] = start;
    }
}

// A submanifold table needs no counts to be written, so the survey skips them and they are added up here.
// Each total holds the number of tiles so far above the number of pairs.
__device__ void add_to_totals(const Layer& layer, TileCounter& counter, int group, u32 mask) {
    counter.add(mask);
    u64* totals = reinterpret_cast<u64*>(layer.starts) + group * GROUP;
    if (threadIdx.x < offsets_in(group)) atomicAdd(totals + threadIdx.x, 1ull << 32 | counter.before(WARPS));
}

// One warp waits for every tile. No other block waits for anything, so they all finish.
__device__ void write_totals(const Emit& emit) {
    const Layer& layer = emit.layer;
    i64 before = 0;
#pragma unroll 1
    for (int offset = lane_id(); offset - lane_id() <= OFFSETS; offset += 32) {
        i64 total = 0;
        while (offset < OFFSETS && (total = poll(layer.starts + offset)) >> 32 != layer.tiles) {
        }
        const i64 count = u32(total), through = before + warp_inclusive_sum(count);
        if (offset < OFFSETS) emit.counter[offset] = count;
        if (offset <= OFFSETS) static_cast<i64*>(emit.offsets)[offset] = through - count;
        before = __shfl_sync(ALL_LANES, through, 31);
    }
    if (lane_id() == 0) layer.report->pairs = before;
}

// A submanifold voxel's pairs: searched for here, or fetched from where the survey staged them.
__device__ Pairs neighbour_rows(const Layer& layer, u32 row, const Voxel& voxel, int group, bool unsorted) {
    const bool exists = row < layer.rows;
    Neighbours found{};
    if (!(unsorted && layer.staged)) {
        found = layer.neighbours(voxel, group, exists);
    } else if (exists) {
        const u32 rank = layer.rank_of[row];
        const Staged staged = layer.staged[layer.staged_at(group, rank)];
        found = staged.unpack(rank);
    }

    Pairs pairs;
    pairs.mask = found.mask;
#pragma unroll
    for (int run = 0; run < LOOKUPS; ++run) pairs.set_run(run, run * TAPS, found.mask >> run * TAPS, found.lowest[run]);
    if (unsorted) {
#pragma unroll
        for (int i = 0; i < Pairs::PLACES; ++i)
            if (GROUPS == 1 && i == OFFSETS / 2) pairs.output[i] = row;
            else if (pairs.exists[i]) pairs.output[i] = __ldg(layer.row_of + pairs.output[i]);
    }
    return pairs;
}

// A pair's place is its tile's start, plus the pairs of the earlier warps, plus those of the earlier lanes.
template <Layout LAYOUT, class Int>
__device__ void write_lists(const Emit& emit, TileCounter& counter, int group, u32 row, const Pairs& pairs) {
    struct alignas(16) Cursor {
        Int* start;
        u32 lanes;
    };
    __shared__ Cursor cursors[WARPS][32];

    const Layer& layer = emit.layer;
    const i64 width = LAYOUT == SPCONV ? OFFSETS * layer.rows : layer.starts[OFFSETS * layer.tiles];
    Int* start = static_cast<Int*>(emit.values) + (LAYOUT == PADDLE ? width : 0);
    if (lane_id() < offsets_in(group)) {
        const int offset = group * GROUP + lane_id();
        const i64* starts = layer.starts + offset * layer.tiles;
        start += starts[own_tile(layer)] + (LAYOUT == SPCONV ? offset * layer.rows - starts[0] : 0);
    }
    const u32 lanes = counter.add(pairs.mask);
    cursors[warp_id()][lane_id()] = {start + counter.before(warp_id()), lanes};
    __syncwarp();

#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i) {
        // Only the stores are conditional, so that this compiles without branches.
        const Cursor cursor = cursors[warp_id()][pairs.offset[i] & 31];
        Int* place = cursor.start + u32(bits_below(cursor.lanes, lane_id()));
        if (LAYOUT == PADDLE) store_if(pairs.exists[i], place - width, Int(group * GROUP + pairs.offset[i]));
        store_if(pairs.exists[i], place, Int(row));
        store_if(pairs.exists[i], place + width, Int(pairs.output[i]));
    }
}

// A submanifold is symmetric: the row that offset k leads to is the input that the mirrored offset brings here.
// Groups come last first, so the mask grows upwards.
struct MirroredTable {
    u64 pending = 0;
    int pending_bits = 0, words = 0;

    __device__ void write(const Emit& emit, int group, u32 row, const Pairs& pairs) {
        int* place = static_cast<int*>(emit.values) + (OFFSETS - 1 - group * GROUP) * emit.outputs + row;
#pragma unroll
        for (int k = 0; k < Pairs::PLACES; ++k, place -= emit.outputs)
            if (k < offsets_in(group)) __stcs(place, pairs.exists[k] ? int(pairs.output[k]) : -1);
        pending |= u64(__brev(pairs.mask) >> (32 - offsets_in(group))) << pending_bits;
        pending_bits += offsets_in(group);
        for (; pending_bits >= (group == 0 ? 1 : 32); pending_bits -= 32, pending >>= 32)
            emit.seen[i64(row) * MASK_WORDS + words++] = pending;
    }
};

// Only equal rows reach one output through one offset, so finding the bit set finds a duplicate.
template <Layout LAYOUT>
__device__ void claim(const Emit& emit, int output, int offset) {
    const u64 bit = u64(output) * (LAYOUT == TABLE ? 32 * MASK_WORDS : OFFSETS) + offset;
    if (atomicOr(&emit.seen[bit >> 5], 1u << (bit & 31)) >> (bit & 31) & 1) emit.layer.report->flags = DUPLICATES;
}

// Rows that reach no output claim a slot of a hash table instead.
__device__ void claim_stray(const Emit& emit, u32 row, const Voxel& voxel) {
    u64 hash = 0;
#pragma unroll
    for (int column = 0; column <= DIMS; ++column)
        hash = (hash ^ hash >> 32 ^ voxel.at[column]) * 0x9e3779b97f4a7c15ull;
    for (u32 slot = hash >> 32;; ++slot) {
        const u32 holder = atomicCAS(&emit.strays[slot & (emit.stray_slots - 1)], 0u, row + 1);
        if (!holder) return;
        const Voxel other = emit.layer.coords[holder - 1];
        bool equal = true;
#pragma unroll
        for (int column = 0; column <= DIMS; ++column) equal &= other.at[column] == voxel.at[column];
        if (equal) break;
    }
    emit.layer.report->flags = DUPLICATES;
}

// One pair is enough to tell a row from its duplicate.
template <Layout LAYOUT>
__device__ void claim_one(const Emit& emit, int group, const Pairs& pairs) {
    u32 output = 0, offset = 0;
#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i)
        if (pairs.exists[i]) output = pairs.output[i], offset = pairs.offset[i];
    claim<LAYOUT>(emit, output, group * GROUP + offset);
}

__device__ void write_tables(const Emit& emit, int group, u32 row, const Pairs& pairs) {
#pragma unroll
    for (int i = 0; i < Pairs::PLACES; ++i) {
        if (!pairs.exists[i]) continue;
        const int offset = group * GROUP + pairs.offset[i];
        emit.pair_bwd[offset * emit.layer.rows + row] = pairs.output[i];
        static_cast<int*>(emit.values)[offset * emit.outputs + pairs.output[i]] = row;
        claim<TABLE>(emit, pairs.output[i], offset);
    }
}

template <Layout LAYOUT, class Int>
__global__ void __launch_bounds__(TILE, EMIT_BLOCKS) emit_layout(const Emit emit) {
    const Layer& layer = emit.layer;
    if (!SUBM && own_tile(layer) < 0) return list_outputs<LAYOUT, Int>(emit);

    // Where the result's size is known, the host launches this before it has seen the survey's verdict.
    const u32 flags = SUBM ? *layer.verdict : 0;
    const u32 row = own_tile(layer) * TILE + threadIdx.x;
    const bool exists = row < layer.rows;
    const Voxel voxel = exists ? layer.coords[row] : Voxel{};
    if (flags & FAULTS) return;
    if (SUBM && exists) write_output_row<LAYOUT, Int>(emit, row, voxel);

    constexpr bool ADDS_UP = SUBM && (LAYOUT == TABLE || LAYOUT == COUNTS);
    TileCounter counter;
    MirroredTable mirrored;
    u32 count = 0;
#pragma unroll 1
    for (int group = GROUPS - 1; group >= 0; --group) {
        const Pairs pairs =
            SUBM ? neighbour_rows(layer, row, voxel, group, flags & UNSORTED) : layer.reached(voxel, group, exists);
        if (ADDS_UP) add_to_totals(layer, counter, group, pairs.mask);
        if (LAYOUT == TABLE) {
            if (SUBM && exists) mirrored.write(emit, group, row, pairs);
            if (!SUBM) write_tables(emit, group, row, pairs);
        } else {
            if (LAYOUT != COUNTS) write_lists<LAYOUT, Int>(emit, counter, group, row, pairs);
            if (!SUBM && emit.seen && pairs.mask && !count) claim_one<LAYOUT>(emit, group, pairs);
        }
        count += __popc(pairs.mask);
    }
    if (!SUBM && emit.strays && exists && !count) claim_stray(emit, row, voxel);

    if (LAYOUT == COUNTS) {
        u64* totals = static_cast<u64*>(emit.values);
        if (SUBM) add_to_frame(totals, voxel.at[0], exists);
        add_to_frame(totals + layer.extent[0], voxel.at[0], count);
    }
    if (blockIdx.x != gridDim.x - 1) return;
    if (!ADDS_UP) write_counter<LAYOUT>(emit);
    else if (warp_id() == 0) write_totals(emit);
}
