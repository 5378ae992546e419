// The forward pass of a wide layer, where specialized.cu does not apply. Gathered rows and weights flow through a ring
// in shared memory, a line at a time. Each of the block's WARPS warps owns PIECES pieces of 16 rows, and all COLUMNS
// columns.

#include "ops/conv/cuda/kernels/gathering.cuh"
#include "ops/conv/cuda/kernels/ring.cuh"

constexpr int THREADS = 32 * WARPS, WARP_ROWS = 16 * PIECES, TILE_ROWS = WARPS * WARP_ROWS;
constexpr int STAGE_BYTES = TILE_ROWS * LINE_BYTES + PANEL_BYTES;

// `rows` and `panel` are swizzled lines: those of this warp's rows, and those of the columns.
template <Method HOW, class S>
__device__ void multiply_line(S (&sums)[PIECES][EIGHTS][4], const u8* rows, const u8* panel) {
    const int lane = lane_id();
    if constexpr (HOW == WARP) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            uint4 left[PIECES];
#pragma unroll
            for (int piece = 0; piece < PIECES; ++piece) left[piece] = load_left(rows, 16 * piece, chunk);
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight += 2) {
                const int column = 8 * (eight + lane / 16) + lane % 8;
                const u8* const from = panel + swizzled(LINE_BYTES, column, (chunk + lane / 8 % 2) * CHUNK);
                const uint4 right = load_matrices(from), more = SPLIT ? load_matrices(from + PART_BYTES) : uint4{};
#pragma unroll
                for (int piece = 0; piece < PIECES; ++piece)
                    if constexpr (SPLIT) {
                        const FourParts parts = split_left(left[piece]);
                        split_product(sums[piece][eight], parts, {right.x, more.x}, {right.y, more.y});
                        split_product(sums[piece][eight + 1], parts, {right.z, more.z}, {right.w, more.w});
                    } else {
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

__global__ void __launch_bounds__(THREADS, RESIDENT) staged(const Convolution work) {
    const u32 sections = (work.out_channels + COLUMNS - 1) / COLUMNS, section = blockIdx.x % sections;
    const u32 rows = output_rows(work), tile = blockIdx.x / sections, warp = uniform(warp_id());
    if (tile * TILE_ROWS >= rows) return;
    const u32 first = tile * TILE_ROWS + warp * WARP_ROWS;
    const int lines = (work.row_bytes + LINE_BYTES - 1) / LINE_BYTES;
    const u8* const packed = work.packed + section * section_bytes(work.offsets, lines, PANEL_BYTES);

    u8* const ring = aligned_shared_memory();
    u32* const present_by_warp = reinterpret_cast<u32*>(ring + STAGES * STAGE_BYTES);
    const auto sources = reinterpret_cast<Gatherer<WARP_ROWS>::Sources*>(present_by_warp + 32);
    Gatherer<WARP_ROWS> gatherer(work, sources + warp, warp * WARP_ROWS);
    const u8* const panels = kept(packed + HEADER_BYTES + threadIdx.x * CHUNK);
    const u32 own_chunk = kept(TILE_ROWS * LINE_BYTES + threadIdx.x * CHUNK);

    Sums sums = {};
#pragma unroll 1
    for (int window = 0; window < work.offsets; window += WINDOW) {
        if (window > 0) __syncthreads();
        Gatherer<WARP_ROWS>::Entries entries;
        gatherer.read(entries, window, first, rows);
        const u32 own = gatherer.take(entries);
        if (lane_id() == 0) present_by_warp[warp] = own;
        __syncthreads();

        // `queued` has a bit for each stage in the ring, set if this warp has rows in it.
        u32 unfilled = warp_or(lane_id() < WARPS ? present_by_warp[lane_id()] : 0), queued = 0, line = 0;
        const auto fill = [&](int stage) {
            if (!unfilled) return false;
            const u32 k = __ffs(unfilled) - 1, needed = own >> k & 1;
            u8* const to = ring + stage * STAGE_BYTES;
            queued = queued & ~(1 << stage) | needed << stage;
            if (needed) gatherer.gather(to, gatherer.sources_at(k), line);
            const u8* const panel = panels + u64((window + k) * lines + line) * PANEL_BYTES;
#pragma unroll
            for (int part = 0; part < PANEL_BYTES; part += THREADS * CHUNK)
                if (part + THREADS * CHUNK <= PANEL_BYTES || part + threadIdx.x * CHUNK < PANEL_BYTES)
                    start_copy(to + own_chunk + part, panel + part);
            if (++line == lines) line = 0, unfilled &= unfilled - 1;
            return true;
        };
        run_ring(fill, [&](int stage) {
            if (!(queued >> stage & 1)) return;
            const u8* const from = ring + stage * STAGE_BYTES;
            Sums recent = {};
            multiply_line<METHOD>(SPLIT ? recent : sums, from + warp * WARP_ROWS * LINE_BYTES,
                                  from + TILE_ROWS * LINE_BYTES);
            if constexpr (SPLIT) collect(sums, recent);
        });
    }
    OwnRows<16>(work, first, rows).store(sums, packed, section);
}
