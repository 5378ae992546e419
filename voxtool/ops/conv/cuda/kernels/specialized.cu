// The forward pass of a wide layer on sm_90. A block stays on its multiprocessor and takes one tile after another.
// PRODUCERS warps gather rows and weights into a ring in shared memory, a line at a time. GROUPS groups of four warps
// multiply them, each for PIECES pieces of 64 rows and all COLUMNS columns.
//
// The two kinds of warp meet only at each stage's barriers. So the next tile's table and first lines are already on
// their way while a tile is finished and stored.

#include "ops/conv/cuda/kernels/gathering.cuh"

constexpr int CONSUMERS = 4 * GROUPS, THREADS = 32 * (CONSUMERS + PRODUCERS);
constexpr int TILE_ROWS = 64 * PIECES * GROUPS, PRODUCER_ROWS = TILE_ROWS / PRODUCERS;
constexpr int STAGE_BYTES = TILE_ROWS * LINE_BYTES + PANEL_BYTES;
static_assert(64 % PRODUCER_ROWS == 0 && PRODUCERS <= 16 && (!SPLIT || PIECES == 1));

using Producer = Gatherer<PRODUCER_ROWS>;

// A stage's note has a bit for each producer that has any row in it, and these.
constexpr u32 ENDS_SHORT_SUM = 1 << 16, ENDS_TILE = 1 << 17;

// The bits of the producers of a piece.
__device__ inline u32 producers_of(u32 piece) { return low_bits(64 / PRODUCER_ROWS) << piece * (64 / PRODUCER_ROWS); }

// What follows the ring in shared memory.
struct Control {
    PhaseBarrier full[STAGES], empty[STAGES];
    u32 notes[STAGES];
    u32 present[2][PRODUCERS];  // The offsets that each producer has in a window. Windows take the two in turn.
    alignas(CHUNK) Producer::Sources sources[PRODUCERS];
};
static_assert(sizeof(Control) <= 512 + 4 * WINDOW * TILE_ROWS, "tiles.py leaves no more room");

// A warp's place in the ring.
struct Turn {
    u32 stage = 0, parity = 0;

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// The block's tiles. Each section of the columns makes a tile of its own.
struct Tiles {
    u32 rows, sections, lines, count;

    __device__ explicit Tiles(const Convolution& work)
        : rows(uniform(output_rows(work))),
          sections((work.out_channels + COLUMNS - 1) / COLUMNS),
          lines((work.row_bytes + LINE_BYTES - 1) / LINE_BYTES),
          count((rows + TILE_ROWS - 1) / TILE_ROWS * sections) {}

    __device__ u32 first_row(u32 tile) const { return tile / sections * TILE_ROWS; }
    __device__ const u8* packed(const Convolution& work, u32 tile) const {
        return work.packed + tile % sections * section_bytes(work.offsets, lines, PANEL_BYTES);
    }
};

__device__ inline void produce(const Convolution& work, const Tiles& tiles, u8* ring, Control& control, u32 warp) {
    Producer producer(work, control.sources + warp, warp * PRODUCER_ROWS);
    const u32 own_piece = producers_of(warp * PRODUCER_ROWS / 64);
    const bool leads = warp == 0 && lane_id() == 0;
    Turn turn;
    Producer::Entries entries;
    producer.read(entries, 0, tiles.first_row(blockIdx.x) + warp * PRODUCER_ROWS, tiles.rows);
#pragma unroll 1
    for (u32 tile = blockIdx.x, window = 0, flip = 0; tile < tiles.count; flip ^= 1) {
        const u8* const panels = tiles.packed(work, tile) + HEADER_BYTES + u64(window * tiles.lines) * PANEL_BYTES;
        const u32 own = producer.take(entries);
        if (lane_id() == 0) control.present[flip][warp] = own;
        sync_team<32 * PRODUCERS>();
        const u32 of_warp = lane_id() < PRODUCERS ? control.present[flip][lane_id()] : 0;

        const bool ends_tile = (window += WINDOW) >= work.offsets;
        if (ends_tile) tile += gridDim.x, window = 0;
        producer.read(entries, window, tiles.first_row(tile) + warp * PRODUCER_ROWS,
                      tile < tiles.count ? tiles.rows : 0);

        // A tile needs a last stage, even one that no piece has a part in.
        u32 unfilled = warp_or(of_warp);
        if (!unfilled && ends_tile) unfilled = 1;
#pragma unroll 1
        while (unfilled) {
            const u32 k = __ffs(unfilled) - 1, having = __ballot_sync(ALL_LANES, of_warp >> k & 1);
            unfilled &= unfilled - 1;
#pragma unroll 1
            for (u32 line = 0; line < tiles.lines; ++line, turn.advance()) {
                u8* const stage = ring + turn.stage * STAGE_BYTES;
                await_phase(control.empty + turn.stage, turn.parity ^ 1);
                if (having & own_piece) producer.gather(stage, k, line);
                arrive_after_copies(control.full + turn.stage);
                if (leads) {
                    const bool last = line + 1 == tiles.lines;
                    control.notes[turn.stage] = having | (last || (line + 1) % SHORT_LINES == 0 ? ENDS_SHORT_SUM : 0) |
                                                (last && ends_tile && !unfilled ? ENDS_TILE : 0);
                    start_bulk_copy(stage + TILE_ROWS * LINE_BYTES, panels + u64(k * tiles.lines + line) * PANEL_BYTES,
                                    PANEL_BYTES, control.full + turn.stage);
                }
            }
        }
    }
    commit_copies();
    await_copies<0>();  // A thread must outlive its copies.
}

// A consumer's side of the ring. It gives a stage back one turn late, so that its products can run in the meantime.
class Stages {
public:
    __device__ Stages(const u8* ring, Control& control) : ring(ring), control(control) {}

    // Waits for the next stage, and returns its note.
    __device__ u32 await(const u8*& stage) {
        await_phase(control.full + turn.stage, turn.parity);
        stage = ring + turn.stage * STAGE_BYTES;
        return uniform(control.notes[turn.stage]);
    }

    // Once the products of the stage before are done.
    __device__ void advance() {
        release();
        held = turn.stage;
        turn.advance();
    }

    // Once all products are done.
    __device__ void release() {
        if (held < STAGES && lane_id() == 0) arrive(control.empty + held);
        held = STAGES;
    }

private:
    const u8* const ring;
    Control& control;
    Turn turn;
    u32 held = STAGES;
};

template <class S>
__device__ void multiply_tile(S (&sums)[PIECES][EIGHTS][4], Stages& stages, u32 warp) {
    u32 note;
#pragma unroll 1
    do {
        const u8* stage;
        note = stages.await(stage);
        publish_to_group_products();
        const u64 right = describe_operand<LINE_BYTES>(stage + TILE_ROWS * LINE_BYTES);
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            const u32 number = warp / 4 * PIECES + piece;
            if (note & producers_of(number)) {
                const u64 left = describe_operand<LINE_BYTES>(stage + number * 64 * LINE_BYTES);
                begin_group_products();
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk += 2)
                    start_group_product<Element, false>(sums[piece], left + chunk, right + chunk);
            }
        }
        commit_group_products();
        await_group_products<1>();
        stages.advance();
    } while (!(note & ENDS_TILE));
    await_group_products<0>();
    stages.release();
    settle(sums);
}

// The rows are split in registers, half a line at a time, while the other half is multiplied.
template <class S>
__device__ void multiply_split_tile(S (&sums)[PIECES][EIGHTS][4], Stages& stages, u32 warp) {
    constexpr int STEPS = CHUNKS / 4;
    S recent[PIECES][EIGHTS][4];
    LeftParts left[2][STEPS];
    u32 note;
#pragma unroll 1
    do {
        bool add = false;
#pragma unroll 1
        do {
            const u8* stage;
            note = stages.await(stage);
            if (!(note & producers_of(warp / 4))) {
                stages.advance();
                continue;
            }
            const u64 right = describe_operand<LINE_BYTES>(stage + TILE_ROWS * LINE_BYTES);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
#pragma unroll
                for (int i = 0; i < STEPS; ++i)
                    left[half][i] = split_left(load_left(stage, 16 * warp, 2 * (half * STEPS + i)));
                begin_group_products();
#pragma unroll
                for (int i = 0; i < STEPS; ++i) {
                    const u64 weights = right + 2 * (half * STEPS + i);
                    start_group_product<float>(recent[0], left[half][i].leading, weights, add || half || i);
                    start_group_product<BFloat>(recent[0], left[half][i].correction, weights + PART_BYTES / CHUNK,
                                                true);
                }
                commit_group_products();
                await_group_products<1>();
                if (half == 0) stages.advance();
            }
            add = true;
        } while (!(note & ENDS_SHORT_SUM));
        await_group_products<0>();
        stages.release();
        settle(recent);
        if (add) collect(sums, recent);
    } while (!(note & ENDS_TILE));
}

__global__ void __launch_bounds__(THREADS, RESIDENT) specialized(const Convolution work) {
    const Tiles tiles(work);
    if (blockIdx.x >= tiles.count) return;
    u8* const ring = aligned_shared_memory();
    Control& control = *reinterpret_cast<Control*>(ring + STAGES * STAGE_BYTES);
    if (threadIdx.x < STAGES) {
        open_barrier(control.full + threadIdx.x, 32 * PRODUCERS + 1);
        open_barrier(control.empty + threadIdx.x, CONSUMERS);
    }
    __syncthreads();

    const u32 warp = uniform(warp_id());
    if (warp >= CONSUMERS) return produce(work, tiles, ring, control, warp - CONSUMERS);
    Stages stages(ring, control);
#pragma unroll 1
    for (u32 tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
        const OwnRows<64> own(work, tiles.first_row(tile) + warp / 4 * 64 * PIECES + warp % 4 * 16, tiles.rows);
        Sums sums = {};
        if constexpr (SPLIT) multiply_split_tile(sums, stages, warp);
        else multiply_tile(sums, stages, warp);
        own.store(sums, tiles.packed(work, tile), tile % tiles.sections);
    }
}
