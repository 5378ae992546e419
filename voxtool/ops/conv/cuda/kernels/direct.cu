// The forward pass of a narrow layer. A warp owns 32 rows, and loads its operands from global memory straight into
// registers: the weights stay in the L1 cache, and so do rows that neighbouring offsets share.
//
// The order of a product's depth is free, so the four lanes of a row each load a contiguous quarter of a line. With
// the rows as the right operand, those registers are used as they arrive. An input row has LINES lines. The loads of
// BATCH offsets are in flight together.

#include "ops/conv/cuda/kernels/layer.cuh"

constexpr int WORDS = LINE_BYTES / 16, SIXTEENS = COLUMNS / 16;
// The table comes from far away, so it is read this many offsets ahead.
constexpr int AHEAD = 9;
static_assert(AHEAD % BATCH == 0 && LINE_BYTES <= 64);

using Quarter = Run<u32, WORDS>;
using Sums = float[4][SIXTEENS][4];

// Adds the products of `rows` with the fragments of one part of a panel.
template <class T>
__device__ void multiply_part(Sums& sums, const Quarter (&rows)[4], const u8* part) {
#pragma unroll
    for (int m = 0; m < SIXTEENS; ++m)
#pragma unroll
        for (int w = 0; w < WORDS; w += 2) {
            const auto weights = load_run<u32, WORDS == 1 ? 2 : 4>(part + fragment_byte(LINE_BYTES, m, 0, w, 0));
#pragma unroll
            for (int j = 0; j < 4; ++j)
                if constexpr (WORDS == 1) warp_product<T>(sums[j][m], weights[0], weights[1], rows[j][0]);
                else
                    warp_product<T>(sums[j][m], {weights[0], weights[1], weights[2], weights[3]}, rows[j][w],
                                    rows[j][w + 1]);
        }
}

// `rows` has lane 4g + t's quarter of the rows g, g + 8, g + 16 and g + 24. `panel` is at this lane's first fragment.
__device__ inline void multiply_line(Sums& sums, const Quarter (&rows)[4], const u8* panel) {
    if constexpr (SPLIT) {
        Quarter leading[4], correction[4];
#pragma unroll
        for (int i = 0; i < 4 * WORDS; ++i) {
            const Parts parts = split<false>(__uint_as_float(rows[i / WORDS][i % WORDS]));
            leading[i / WORDS][i % WORDS] = parts.leading, correction[i / WORDS][i % WORDS] = parts.correction;
        }
        Sums recent = {};
        multiply_part<float>(recent, leading, panel);
        multiply_part<BFloat>(recent, correction, panel + PART_BYTES);
        collect(sums, recent);
    } else {
        multiply_part<Element>(sums, rows, panel);
    }
}

__global__ void __launch_bounds__(32 * WARPS, RESIDENT) direct(const Convolution work) {
    const u32 sections = (work.out_channels + COLUMNS - 1) / COLUMNS, section = blockIdx.x % sections;
    const u32 rows = output_rows(work), first = uniform(blockIdx.x / sections * WARPS + warp_id()) * 32;
    if (first >= rows) return;
    const u8* const packed = work.packed + section * section_bytes(work.offsets, LINES, PANEL_BYTES);
    const Quarters<LINES> inputs(work);

    // Lane r reads the table for row r.
    const int* column = work.table + first + lane_id();
    int unread = first + lane_id() < rows ? work.offsets : 0;
    u32 next[AHEAD];
    const auto read_ahead = [&] {
#pragma unroll
        for (int i = 0; i < AHEAD; ++i, column += work.table_stride) next[i] = i < unread ? __ldcs(column) : -1;
        unread -= AHEAD;
    };
    read_ahead();

    Sums sums = {};
    const u8* panels = kept(packed + HEADER_BYTES + fragment_byte(LINE_BYTES, 0, lane_id(), 0, 0));
#pragma unroll 1
    for (int offset = 0; offset < work.offsets; offset += AHEAD, panels += AHEAD * LINES * PANEL_BYTES) {
        u32 sources[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) sources[i] = next[i];
        read_ahead();

#pragma unroll
        for (int batch = 0; batch < AHEAD; batch += BATCH) {
            u32 least = sources[batch];
#pragma unroll
            for (int i = 1; i < BATCH; ++i) least = min(least, sources[batch + i]);
            Quarter gathered[BATCH][LINES][4];
            if (__any_sync(ALL_LANES, least < work.inputs)) {
#pragma unroll
                for (int i = 0; i < BATCH; ++i)
#pragma unroll
                    for (int j = 0; j < 4; ++j) {
                        const u32 source = __shfl_sync(ALL_LANES, sources[batch + i], 8 * j + lane_id() / 4);
#pragma unroll
                        for (int line = 0; line < LINES; ++line)
                            load_or_zero(gathered[i][line][j].values, inputs.at(source, line),
                                         source < inputs.limits[line]);
                    }
            }
            // A branch of their own keeps the products, which wait, from being scheduled between those loads.
            bool present[BATCH], any = false;
#pragma unroll
            for (int i = 0; i < BATCH; ++i) any |= present[i] = __any_sync(ALL_LANES, sources[batch + i] < work.inputs);
            if (!any) continue;
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (!present[i]) continue;
#pragma unroll
                for (int line = 0; line < LINES; ++line)
                    multiply_line(sums, gathered[i][line], panels + ((batch + i) * LINES + line) * PANEL_BYTES);
            }
        }
    }

    // Lane 4g + t has the gth run of channels, for rows 2t and 2t + 1 of every eight.
    const Store<2 * SIXTEENS> store(work, packed, section, lane_id() / 4 * 2 * SIXTEENS);
    store.with_whole_runs([&](bool whole) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 place = first + i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
            if (place < rows)
                store(whole, output_row(work, place), [&](int c) { return sums[i / 2][c / 2][c % 2 * 2 + i % 2]; });
        }
    });
}
