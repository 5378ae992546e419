// The forward pass of a narrow 16-bit layer on sm_90, with at most WINDOW offsets and COLUMNS output channels. A block
// stays on its multiprocessor, with all the weights in shared memory. Each of its GROUPS groups of four warps takes one
// tile after another, in which a warp has PIECES pieces of 16 rows.
//
// As in direct.cu, the four lanes of a row each load a chunk of each of its LINES lines straight into registers, and
// the L1 cache serves rows that neighbouring offsets share. The rows of FLIGHT offsets are on their way at a time.

#include "ops/conv/cuda/kernels/rows.cuh"

constexpr int THREADS = 128 * GROUPS, WARP_ROWS = 16 * PIECES, TILE_ROWS = 4 * WARP_ROWS;
static_assert(LINE_BYTES == 64 && !SPLIT);

using Window = TableWindow<WARP_ROWS, 4>;
using Words = Run<u32, CHUNK / 4>;
using Inputs = Quarters<LINES>;

struct Memory {
    u8 panels[WINDOW * LINES * PANEL_BYTES];
    Header header;
    Window::Sources sources[4 * GROUPS];
    // The offsets that each warp of a group has. Tiles take the two in turn.
    u32 present[2][GROUPS][4];
};
static_assert(sizeof(Memory) <= WINDOW * (LINES * PANEL_BYTES + 4 * GROUPS * TILE_ROWS) + 1024, "as in tiles.py");

// A product takes word t of each chunk from lane t of a row, which has loaded the tth chunk. So the words of the
// weights' lines are transposed to match.
__device__ inline void load_weights(const Convolution& work, Memory& memory) {
    memory.header.copy<THREADS>(work.packed);
#pragma unroll
    for (u32 first = 0; first < WINDOW * LINES * COLUMNS; first += THREADS) {
        const u32 line = min(first + threadIdx.x, work.offsets * LINES * COLUMNS - 1);
        Words given[CHUNKS];
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk)
            given[chunk] = load_run<u32, 4>(work.packed + HEADER_BYTES + swizzled(LINE_BYTES, line, chunk * CHUNK));
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            Words words;
#pragma unroll
            for (int t = 0; t < 4; ++t) words[t] = given[t][chunk];
            if (line == first + threadIdx.x)
                *reinterpret_cast<Words*>(memory.panels + swizzled(LINE_BYTES, line, chunk * CHUNK)) = words;
        }
    }
    publish_to_group_products();
    __syncthreads();
}

// The input rows of one offset. Lane 4g + t has row g of every eight.
struct Rows {
    Run<u32, 2 * PIECES> sources;
    Words chunks[LINES][2 * PIECES];

    // Starts loading the first of the `offsets`, which are bits, if there is one.
    __device__ void load(const Inputs& inputs, const Window& window, u32 offsets) {
        sources = window.sources_at(__ffs(offsets | 1 << (WINDOW - 1)) - 1);
#pragma unroll
        for (int line = 0; line < LINES; ++line)
#pragma unroll
            for (int i = 0; i < 2 * PIECES; ++i)
                load_if(chunks[line][i].values, inputs.at(sources[i], line),
                        sources[i] < (offsets ? inputs.limits[line] : 0));
    }

    // A product's left operand, from the first or the second half of each chunk. Missing rows become zeros.
    __device__ uint4 operand(const Inputs& inputs, int line, int half, int piece) const {
        const auto word = [&](int i, int j) { return sources[i] < inputs.limits[line] ? chunks[line][i][j] : 0; };
        return {word(2 * piece, 2 * half), word(2 * piece + 1, 2 * half), word(2 * piece, 2 * half + 1),
                word(2 * piece + 1, 2 * half + 1)};
    }
};

// Starts adding the products of one offset. They read `operands` until they are done, but `rows` is free at once.
using Operands = uint4[2 * LINES][PIECES];
__device__ inline void multiply(Sums& sums, const Inputs& inputs, const Rows& rows, Operands& operands, u64 panels) {
#pragma unroll
    for (int i = 0; i < 2 * LINES; ++i)
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece)
            hold(operands[i][piece] = rows.operand(inputs, i / 2, i % 2, piece));
    begin_group_products();
#pragma unroll
    for (int i = 0; i < 2 * LINES; ++i)
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece)
            start_group_product<Element>(sums[piece], operands[i][piece],
                                         advanced(panels, i / 2 * PANEL_BYTES / CHUNK + i % 2 * 2), true);
    commit_group_products();
}

__global__ void __launch_bounds__(THREADS, 1) stationary(const Convolution work) {
    const u32 rows = uniform(output_rows(work)), warp = uniform(warp_id()), group = warp / 4;
    if (blockIdx.x * TILE_ROWS >= rows) return;
    const u32 begin = (blockIdx.x + group * gridDim.x) * TILE_ROWS, stride = gridDim.x * GROUPS * TILE_ROWS;
    Memory& memory = *reinterpret_cast<Memory*>(aligned_shared_memory());
    Window window(work, memory.sources + warp);
    Window::Entries entries;
    window.read(entries, 0, begin + warp % 4 * WARP_ROWS, rows);
    load_weights(work, memory);
    const u64 weights = describe_operand<LINE_BYTES>(memory.panels);
    const Inputs inputs(work);

#pragma unroll 1
    for (u32 tile = begin, flip = 0; tile < rows; tile += stride, flip ^= 1) {
        const u32 first = tile + warp % 4 * WARP_ROWS, present = window.take(entries);
        if (lane_id() == 0) memory.present[flip][group][warp % 4] = present;
        sync_team<128>(group);
        u32 unloaded = warp_or(memory.present[flip][group][lane_id() % 4]), unsummed = unloaded;
        Rows flying[FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < FLIGHT; ++i, unloaded &= unloaded - 1) flying[i].load(inputs, window, unloaded);
        // In a submanifold, the next tile reads its own rows and those near them.
        if (const u32 row = first + stride + lane_id() % WARP_ROWS; work.inputs == work.outputs && row < rows)
            prefetch(row_at(work.features, row, inputs.pitch));

        Sums sums = {};
#pragma unroll 1
        while (unsummed) {
#pragma unroll
            for (int i = 0; i < FLIGHT; ++i, unsummed &= unsummed - 1, unloaded &= unloaded - 1) {
                if (!unsummed) break;
                Operands operands;
                const u64 panels = advanced(weights, (__ffs(unsummed) - 1) * (LINES * PANEL_BYTES / CHUNK));
                multiply(sums, inputs, flying[i], operands, panels);
                flying[i].load(inputs, window, unloaded);
                await_group_products<0>();
            }
        }
        settle(sums);
        const OwnRows<16> own(work, first, rows);
        window.read(entries, 0, first + stride, rows);
        own.store(sums, memory.header.bytes, 0);
    }
}
