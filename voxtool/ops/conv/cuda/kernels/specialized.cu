// The forward pass of a wide layer on sm_90. A block stays on its multiprocessor and takes one tile after another.
// PRODUCERS warps gather rows and weights into a ring in shared memory, DEPTH lines at a time. GROUPS groups of four
// warps multiply them, each for PIECES pieces of 64 rows and all COLUMNS columns.
//
// The two kinds of warp meet only at each stage's barriers. So the next tile's table and first lines are already on
// their way while a tile is finished and stored.

#include "ops/conv/cuda/kernels/gathering.cuh"

constexpr int CONSUMERS = 4 * GROUPS, THREADS = 32 * (CONSUMERS + PRODUCERS);
constexpr int TILE_ROWS = 64 * PIECES * GROUPS, PRODUCER_ROWS = TILE_ROWS / PRODUCERS;
// A stage has DEPTH lines of the rows, and then their panels.
constexpr int ROWS_BYTES = TILE_ROWS * LINE_BYTES, STAGE_BYTES = DEPTH * (ROWS_BYTES + PANEL_BYTES);
static_assert(64 % PRODUCER_ROWS == 0 && PRODUCERS <= 16 && (!SPLIT || PIECES == 1));
// Split products are collected after this many lines, and at the end of each offset.
constexpr int SHORT_LINES = SHORT_BYTES / LINE_BYTES;

using Producer = Gatherer<PRODUCER_ROWS>;

// What follows the ring in shared memory.
struct Control {
    PhaseBarrier full[STAGES], empty[STAGES];
    // The offsets that each producer has in a window. Windows take the two in turn.
    u32 present[2][PRODUCERS];
    // A window's first stage passes those on to the consumers.
    u32 notes[STAGES][PRODUCERS];
    alignas(CHUNK) Producer::Sources sources[PRODUCERS];
    Header headers[GROUPS];
};
static_assert(sizeof(Control) <= 512 + 4 * WINDOW * TILE_ROWS + 8 * COLUMNS * GROUPS, "tiles.py leaves no more room");

// A window's offsets, as bits.
struct Offsets {
    u32 of_producer;

    __device__ explicit Offsets(const u32* present) : of_producer(lane_id() < PRODUCERS ? present[lane_id()] : 0) {}

    // Those that go through the ring. There is always one, which carries the note.
    __device__ u32 of_tile() const { return max(warp_or(of_producer), 1u); }
    __device__ u32 of_piece(u32 piece) const {
        return warp_or(lane_id() * PRODUCER_ROWS / 64 == piece ? of_producer : 0);
    }
};

// A warp's place in the ring.
struct Turn {
    u32 stage = 0, parity = 0;

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// The block's tiles. Each section of the columns makes a tile of its own.
struct Tiles {
    u32 rows, sections, lines, count, reversed;

    __device__ explicit Tiles(const Convolution& work)
        : rows(uniform(output_rows(work))),
          sections((work.out_channels + COLUMNS - 1) / COLUMNS),
          lines((work.row_bytes + LINE_BYTES - 1) / LINE_BYTES),
          count((rows + TILE_ROWS - 1) / TILE_ROWS * sections),
          reversed(gridDim.x - 1 - blockIdx.x) {
        if (gridDim.x % sections == 0)
            reversed += blockIdx.x % sections - reversed % sections;  // It keeps its section.
    }

    // Blocks take tiles in rounds, and every other round in reverse. So where a sorted table has the heavy tiles first,
    // they all get about as much work.
    __device__ u32 in_round(u32 round) const { return round * gridDim.x + (round % 2 ? reversed : blockIdx.x); }
    __device__ u32 first_row(u32 tile) const { return tile / sections * TILE_ROWS; }
    __device__ const u8* packed(const Convolution& work, u32 tile) const {
        return work.packed + tile % sections * section_bytes(work.offsets, lines, PANEL_BYTES);
    }
};

__device__ inline void produce(const Convolution& work, const Tiles& tiles, u8* ring, Control& control, u32 warp) {
    Producer producer(work, control.sources + warp, warp * PRODUCER_ROWS);
    Turn turn;
    u32 waiting = warp;  // The warps take turns to copy the weights.
    Producer::Entries entries;
    producer.read(entries, 0, tiles.first_row(blockIdx.x) + warp * PRODUCER_ROWS, tiles.rows);
#pragma unroll 1
    for (u32 round = 0, tile = blockIdx.x, window = 0, flip = 0; tile < tiles.count; flip ^= 1) {
        const u8* const panels = tiles.packed(work, tile) + HEADER_BYTES + u64(window * tiles.lines) * PANEL_BYTES;
        const u32 present = producer.take(entries);
        if (lane_id() == 0) control.present[flip][warp] = present;
        sync_team<32 * PRODUCERS>();
        const Offsets offsets(control.present[flip]);
        const u32 own = offsets.of_piece(warp * PRODUCER_ROWS / 64);

        if ((window += WINDOW) >= work.offsets) tile = tiles.in_round(++round), window = 0;
        producer.read(entries, window, tiles.first_row(tile) + warp * PRODUCER_ROWS,
                      tile < tiles.count ? tiles.rows : 0);
#pragma unroll 1
        for (u32 unfilled = offsets.of_tile(); unfilled; unfilled &= unfilled - 1) {
            const u32 k = __ffs(unfilled) - 1;
            const auto sources = producer.sources_at(k);
#pragma unroll 1
            for (u32 line = 0; line < tiles.lines; line += DEPTH, turn.advance()) {
                u8* const stage = ring + turn.stage * STAGE_BYTES;
                await_phase(control.empty + turn.stage, turn.parity ^ 1);
                if (waiting-- == 0) {
                    waiting = PRODUCERS - 1;
                    if (lane_id() < PRODUCERS) control.notes[turn.stage][lane_id()] = offsets.of_producer;
                    __syncwarp();
                    if (lane_id() == 0)
                        start_bulk_copy(stage + DEPTH * ROWS_BYTES, panels + u64(k * tiles.lines + line) * PANEL_BYTES,
                                        DEPTH * PANEL_BYTES, control.full + turn.stage);
                }
                if (own >> k & 1) {
#pragma unroll
                    for (int i = 0; i < DEPTH; ++i) producer.gather(stage + i * ROWS_BYTES, sources, line + i);
                }
                arrive_after_copies(control.full + turn.stage);
            }
        }
    }
    commit_copies();
    await_copies<0>();  // A thread must outlive its copies.
}

// A consumer's side of the ring.
class Stages {
public:
    __device__ Stages(const u8* ring, Control& control)
        : ring(ring), first(describe_operand<LINE_BYTES>(ring)), control(control) {}

    // The next stage's beginning, as an operand.
    __device__ u64 description() const { return advanced(first, turn.stage * (STAGE_BYTES / CHUNK)); }

    // Waits for the next stage.
    __device__ const u8* await() const {
        await_phase(control.full + turn.stage, turn.parity);
        return ring + turn.stage * STAGE_BYTES;
    }

    // The offsets of the window that the next stage begins.
    __device__ Offsets await_window() const {
        await();
        return Offsets(control.notes[turn.stage]);
    }

    // Moves on from that stage, but holds it. The products of the one that was held must be done.
    __device__ void advance() {
        release();
        held = turn.stage;
        turn.advance();
    }

    // Gives back any stage that is held.
    __device__ void release() {
        arrive_if(held < STAGES && lane_id() == 0, control.empty + held);
        held = STAGES;
    }

private:
    const u8* const ring;
    const u64 first;
    Control& control;
    Turn turn;
    u32 held = STAGES;
};

// With LAG, a stage's products are still running while the next stage is awaited.
template <class S>
__device__ void multiply_window(S (&sums)[PIECES][EIGHTS][4], Stages& stages, u32 lines, u32 warp) {
    const Offsets offsets = stages.await_window();
    u32 own[PIECES], any = 0;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) any |= own[piece] = offsets.of_piece(warp / 4 * PIECES + piece);
#pragma unroll 1
    for (u32 left = offsets.of_tile(); left; left &= left - 1) {
#pragma unroll 1
        for (u32 line = 0; line < lines; line += DEPTH) {
            const u64 stage = stages.description();
            const u64 rows = stage + warp / 4 * PIECES * 64 * LINE_BYTES / CHUNK,
                      panels = stage + DEPTH * ROWS_BYTES / CHUNK;
            stages.await();
            publish_to_group_products();
#pragma unroll
            for (int piece = 0; piece < PIECES; ++piece) {
                if (!(own[piece] & left & -left)) continue;
                begin_group_products();
#pragma unroll
                for (int i = 0; i < DEPTH * CHUNKS; i += 2)
                    start_group_product<Element, false>(
                        sums[piece], rows + (i / CHUNKS * ROWS_BYTES + piece * 64 * LINE_BYTES) / CHUNK + i % CHUNKS,
                        panels + i / CHUNKS * PANEL_BYTES / CHUNK + i % CHUNKS);
                commit_group_products();
            }
            if (LAG && (any & left & -left)) await_group_products<LAG>();
            else await_group_products<0>();
            stages.advance();
            if (!LAG) stages.release();
        }
    }
    await_group_products<0>();
    stages.release();
    settle(sums);
}

// The rows are split in registers, 32 bytes at a time, while those before them are multiplied.
template <class S>
__device__ void multiply_split_window(S (&sums)[PIECES][EIGHTS][4], Stages& stages, u32 lines, u32 warp) {
    constexpr int STEPS = CHUNKS / 2;
    const Offsets offsets = stages.await_window();
    const u32 own = offsets.of_piece(warp / 4);
    S recent[PIECES][EIGHTS][4];
    FourParts parts[2];
#pragma unroll 1
    for (u32 left = offsets.of_tile(); left; left &= left - 1) {
        if (!(own & left & -left)) {
#pragma unroll 1
            for (u32 line = 0; line < lines; line += DEPTH) stages.await(), stages.advance(), stages.release();
            continue;
        }
#pragma unroll 1
        for (u32 first = 0; first < lines; first += SHORT_LINES) {
#pragma unroll 1
            for (u32 line = first; line < min(first + SHORT_LINES, lines); line += DEPTH) {
                const u8* const stage = stages.await();
                const u64 panels = stages.description() + DEPTH * ROWS_BYTES / CHUNK;
                const auto load = [&](int i) {
                    return load_left(stage + i / STEPS * ROWS_BYTES, 16 * warp, i % STEPS * 2);
                };
                uint4 ahead = load(0);
#pragma unroll
                for (int i = 0; i < DEPTH * STEPS; ++i) {
                    const uint4 loaded = ahead;
                    if (i + 1 < DEPTH * STEPS) ahead = load(i + 1);
                    FourParts& rows = parts[i % 2] = split_left(loaded);
                    const u64 weights = panels + i / STEPS * PANEL_BYTES / CHUNK + i % STEPS * 2;
                    start_split_product(recent[0], rows, weights, PART_BYTES, i || line > first);
                    if (i == 0) stages.advance();
                }
            }
            await_group_products<0>();
            stages.release();
            settle(recent);
            collect(sums, recent);
        }
    }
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
    // Two sets of sums need more than a third of the registers.
    constexpr bool UNEVEN = SPLIT && COLUMNS > 64 && GROUPS == 2 && PRODUCERS == 4 && RESIDENT == 1;
    if (warp >= CONSUMERS) {
        if constexpr (UNEVEN) set_registers<88, false>();
        return produce(work, tiles, ring, control, warp - CONSUMERS);
    }
    if constexpr (UNEVEN) set_registers<208, true>();
    Stages stages(ring, control);
    Header& header = control.headers[warp / 4];
    u32 section = -1;
#pragma unroll 1
    for (u32 round = 0, tile = blockIdx.x; tile < tiles.count; tile = tiles.in_round(++round)) {
        const OwnRows<64> own(work, tiles.first_row(tile) + warp / 4 * 64 * PIECES + warp % 4 * 16, tiles.rows);
        if (section != tile % tiles.sections) {
            section = tile % tiles.sections;
            sync_team<128>(1 + warp / 4);
            header.copy<128>(tiles.packed(work, tile));
            sync_team<128>(1 + warp / 4);
        }
        Sums sums = {};
#pragma unroll 1
        for (int window = 0; window < work.offsets; window += WINDOW)
            if constexpr (SPLIT) multiply_split_window(sums, stages, tiles.lines, warp);
            else multiply_window(sums, stages, tiles.lines, warp);
        own.store(sums, header.bytes, section);
    }
}
