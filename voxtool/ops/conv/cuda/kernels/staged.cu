// The forward pass of a wide layer. Gathered rows and weights flow through a ring in shared memory, a line at a time.
// Each of the block's WARPS warps owns PIECES pieces of 16 rows, and all COLUMNS columns.

#include "ops/conv/cuda/kernels/layer.cuh"
#include "ops/conv/cuda/kernels/ring.cuh"

constexpr int THREADS = 32 * WARPS, WARP_ROWS = 16 * PIECES, TILE_ROWS = WARPS * WARP_ROWS;
constexpr int EIGHTS = COLUMNS / 8, RUN = run_length(COLUMNS);
constexpr int STAGE_BYTES = TILE_ROWS * LINE_BYTES + PANEL_BYTES;
// A warp copies a line of COPY_ROWS rows with one instruction, and so of all its rows with COPIES.
constexpr int CHUNKS = LINE_BYTES / CHUNK, COPY_ROWS = 32 / CHUNKS, COPIES = WARP_ROWS / COPY_ROWS;
// Split products are collected after this many lines, and at the end of each offset.
constexpr int SHORT_LINES = 512 / LINE_BYTES;
// The table is taken this many offsets at a time.
constexpr int WINDOW = 27;
static_assert(PIECES <= 2 && (METHOD != GROUP || (PIECES == 1 && WARPS % 4 == 0)));

using Sums = Sum[PIECES][EIGHTS][4];

// `rows` and `panel` are swizzled lines: those of this warp's rows, and those of the columns.
template <Method HOW, class S>
__device__ void multiply_line(S (&sums)[PIECES][EIGHTS][4], const u8* rows, const u8* panel) {
    const int lane = lane_id();
    if constexpr (HOW == GROUP) {
        const u64 left = describe_operand<LINE_BYTES>(rows), right = describe_operand<LINE_BYTES>(panel);
        begin_group_products();
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2)
            start_group_product<Element, false>(sums[0], left + chunk, right + chunk);
        commit_group_products();
    } else if constexpr (HOW == WARP) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            uint4 left[PIECES];
#pragma unroll
            for (int piece = 0; piece < PIECES; ++piece)
                left[piece] =
                    load_matrices(rows + swizzled(LINE_BYTES, 16 * piece + lane % 16, (chunk + lane / 16) * CHUNK));
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight += 2) {
                const int column = 8 * (eight + lane / 16) + lane % 8;
                const uint4 right = load_matrices(panel + swizzled(LINE_BYTES, column, (chunk + lane / 8 % 2) * CHUNK));
#pragma unroll
                for (int piece = 0; piece < PIECES; ++piece) {
                    warp_product<Element>(sums[piece][eight], left[piece], right.x, right.y);
                    warp_product<Element>(sums[piece][eight + 1], left[piece], right.z, right.w);
                }
            }
        }
    } else {
#pragma unroll 2
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            Run<Element, PER_CHUNK> left[2 * PIECES];
#pragma unroll
            for (int i = 0; i < 2 * PIECES; ++i)
                left[i] = load_run<Element, PER_CHUNK>(rows + swizzled(LINE_BYTES, 8 * i + lane / 4, chunk * CHUNK));
#pragma unroll
            for (int j = 0; j < 2 * EIGHTS; ++j) {
                const int column = j / 2 * 8 + lane % 4 * 2 + j % 2;
                const auto right = load_run<Element, PER_CHUNK>(panel + swizzled(LINE_BYTES, column, chunk * CHUNK));
#pragma unroll
                for (int depth = 0; depth < PER_CHUNK; ++depth)
#pragma unroll
                    for (int i = 0; i < 2 * PIECES; ++i) {
                        Sum& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
                        sum = fma(to_sum(left[i][depth]), to_sum(right[depth]), sum);
                    }
            }
        }
    }
}

// The same in split float32. Unless `add` is set, the products replace the sums. A group's products read `left` until
// they are done.
template <Method HOW, class S>
__device__ void multiply_split_line(S (&sums)[PIECES][EIGHTS][4], LeftParts (&left)[CHUNKS / 2], const u8* rows,
                                    const u8* panel, bool add) {
    const int lane = lane_id();
    const auto read_left = [&](int piece, int chunk) {
        return split_left(
            load_matrices(rows + swizzled(LINE_BYTES, 16 * piece + lane % 16, (chunk + lane / 16) * CHUNK)));
    };
    if constexpr (HOW == GROUP) {
        const u64 right = describe_operand<LINE_BYTES>(panel);
#pragma unroll
        for (int i = 0; i < CHUNKS / 2; ++i) left[i] = read_left(0, 2 * i);
        begin_group_products();
#pragma unroll
        for (int i = 0; i < CHUNKS / 2; ++i) {
            start_group_product<float>(sums[0], left[i].leading, right + 2 * i, add || i);
            start_group_product<BFloat>(sums[0], left[i].correction, right + PART_BYTES / CHUNK + 2 * i, true);
        }
        commit_group_products();
    } else if constexpr (HOW == WARP) {
        if (!add) {
#pragma unroll
            for (int i = 0; i < PIECES * EIGHTS * 4; ++i) sums[i / 4 / EIGHTS][i / 4 % EIGHTS][i % 4] = 0;
        }
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
#pragma unroll
            for (int piece = 0; piece < PIECES; ++piece) left[piece] = read_left(piece, chunk);
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight += 2) {
                const int column = 8 * (eight + lane / 16) + lane % 8;
                const u8* const from = panel + swizzled(LINE_BYTES, column, (chunk + lane / 8 % 2) * CHUNK);
                const uint4 leading = load_matrices(from), correction = load_matrices(from + PART_BYTES);
#pragma unroll
                for (int piece = 0; piece < PIECES; ++piece) {
                    split_product(sums[piece][eight], left[piece], {leading.x, correction.x},
                                  {leading.y, correction.y});
                    split_product(sums[piece][eight + 1], left[piece], {leading.z, correction.z},
                                  {leading.w, correction.w});
                }
            }
        }
    }
}

// Copies a warp's part of the table, for up to WINDOW offsets from `offset`, so that the rows which one lane
// will gather lie side by side. Returns a bit for each offset that any of the rows has.
__device__ inline u32 read_table(const Convolution& work, int offset, u32 first, u32 rows, u32 (*sources)[WARP_ROWS]) {
    constexpr int TOGETHER = 32 / WARP_ROWS, LOADS = (WINDOW + TOGETHER - 1) / TOGETHER;
    const int row = lane_id() % WARP_ROWS, own = lane_id() / WARP_ROWS;
    const int count = first + row < rows ? min(work.offsets - offset, WINDOW) : 0;
    const int* column = work.table + (offset + own) * work.table_stride + first + row;
    u32 read[LOADS], present = 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i, column += TOGETHER * work.table_stride)
        read[i] = TOGETHER * i + own < count ? __ldcs(column) : -1;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        const int k = TOGETHER * i + own;
        if (k < WINDOW) sources[k][row % COPY_ROWS * COPIES + row / COPY_ROWS] = read[i];
        present |= u32(read[i] < work.inputs) << k;
    }
    return warp_or(present);
}

__global__ void __launch_bounds__(THREADS, RESIDENT) staged(const Convolution work) {
    const u32 sections = (work.out_channels + COLUMNS - 1) / COLUMNS, section = blockIdx.x % sections;
    const u32 rows = output_rows(work), tile = blockIdx.x / sections, warp = uniform(warp_id());
    if (tile * TILE_ROWS >= rows) return;
    const u32 first = tile * TILE_ROWS + warp * WARP_ROWS;
    const int lines = (work.row_bytes + LINE_BYTES - 1) / LINE_BYTES, byte = lane_id() % CHUNKS * CHUNK;
    const u8* const packed = work.packed + section * section_bytes(work.offsets, lines, PANEL_BYTES);

    u8* const ring = aligned_shared_memory();
    u32* const present_by_warp = reinterpret_cast<u32*>(ring + STAGES * STAGE_BYTES);
    const auto sources = reinterpret_cast<u32(*)[WARP_ROWS]>(present_by_warp + 32) + warp * WINDOW;

    // What a lane needs in order to fill a stage.
    const u8 *const features = kept(work.features + byte), *const panels =
                                                               kept(packed + HEADER_BYTES + threadIdx.x * CHUNK);
    const int bytes_left = kept(work.row_bytes - byte);
    const u32 own_sources = kept(lane_id() / CHUNKS * COPIES),
              own_chunk = kept(TILE_ROWS * LINE_BYTES + threadIdx.x * CHUNK);
    u32 places[2];  // The swizzle repeats after eight rows.
#pragma unroll
    for (int i = 0; i < 2; ++i)
        places[i] = kept(swizzled(LINE_BYTES, warp * WARP_ROWS + i * COPY_ROWS + lane_id() / CHUNKS, byte));

    Sums sums = {}, recent = {};
    LeftParts left[CHUNKS / 2];
    int multiplied = 0;  // lines of the present offset
#pragma unroll 1
    for (int window = 0; window < work.offsets; window += WINDOW) {
        if (window > 0) __syncthreads();
        u32 own = read_table(work, window, first, rows, sources);
        if (lane_id() == 0) present_by_warp[warp] = own;
        __syncthreads();
        const u32 of_warp = lane_id() < WARPS ? present_by_warp[lane_id()] : 0;
        if constexpr (METHOD == GROUP) own = warp_or(lane_id() / 4 == warp / 4 ? of_warp : 0);

        // `queued` has a bit for each stage in the ring, set if this warp has rows in it.
        u32 unfilled = warp_or(of_warp), queued = 0, line = 0;
        const auto fill = [&](int stage) {
            if (!unfilled) return false;
            const u32 k = __ffs(unfilled) - 1, needed = own >> k & 1;
            u8* const to = ring + stage * STAGE_BYTES;
            queued = queued & ~(1 << stage) | needed << stage;
            if (needed) {
                const auto source = load_run<u32, COPIES>(&sources[k][own_sources]);
                const u8* const from = features + line * LINE_BYTES;
                const u32 limit = int(line * LINE_BYTES) < bytes_left ? work.inputs : 0;
#pragma unroll
                for (int i = 0; i < COPIES; ++i)
                    start_copy(to + places[i % 2] + i / 2 * 2 * COPY_ROWS * LINE_BYTES,
                               row_at(from, source[i], work.feature_pitch), source[i] < limit);
            }
            const u8* const panel = panels + u64((window + k) * lines + line) * PANEL_BYTES;
#pragma unroll
            for (int part = 0; part < PANEL_BYTES; part += THREADS * CHUNK)
                if (part + THREADS * CHUNK <= PANEL_BYTES || part + threadIdx.x * CHUNK < PANEL_BYTES)
                    start_copy(to + own_chunk + part, panel + part);
            if (++line == lines) line = 0, unfilled &= unfilled - 1;
            return true;
        };
        const auto multiply = [&](int stage) {
            if (!(queued >> stage & 1)) return false;
            const u8 *const from = ring + stage * STAGE_BYTES, *const panel = from + TILE_ROWS * LINE_BYTES;
            const int first_row = (METHOD == GROUP && !SPLIT ? warp & ~3 : warp) * WARP_ROWS;
            const u8* const gathered = from + first_row * LINE_BYTES;
            if constexpr (SPLIT)
                multiply_split_line<SPLIT ? METHOD : SCALAR>(recent, left, gathered, panel, multiplied % SHORT_LINES);
            else multiply_line<METHOD>(sums, gathered, panel);
            return true;
        };
        run_ring(fill, multiply, [&] {
            if constexpr (SPLIT) {
                settle(recent);
                if (++multiplied == lines) multiplied = 0;
                if (multiplied % SHORT_LINES == 0) collect(sums, recent);
            }
        });
    }
    settle(sums);

    // Lane 4g + t has the tth of every four runs of channels, for row g of every eight.
    const u32 place = first + lane_id() / 4;
    u32 own_rows[2 * PIECES];
#pragma unroll
    for (int i = 0; i < 2 * PIECES; ++i) own_rows[i] = place + 8 * i < rows ? output_row(work, place + 8 * i) : 0;
#pragma unroll
    for (int run = 0; run < COLUMNS / (4 * RUN); ++run) {
        const Store<RUN> store(work, packed, section, (4 * run + lane_id() % 4) * RUN);
        store.with_whole_runs([&](bool whole) {
#pragma unroll
            for (int i = 0; i < 2 * PIECES; ++i)
                if (place + 8 * i < rows)
                    store(whole, own_rows[i],
                          [&](int c) { return sums[i / 2][(run * RUN + c) / 2][i % 2 * 2 + c % 2]; });
        });
    }
}
