// The weight gradient. A block sums one share of one offset's pairs, PAIRS at a time, for a tile of OUTPUTS by
// INPUTS channels. add_shares.cu then adds the shares in order, so the result is the same on every run.
//
// The warps split the tile OUT_WARPS by IN_WARPS ways. A tile too small for that is split PAIR_WARPS ways by its pairs.

#include "ops/conv/cuda/kernels/pairs.cuh"
#include "ops/conv/cuda/kernels/panel.cuh"
#include "ops/conv/cuda/kernels/ring.cuh"

struct WeightGradient {
    const u8* features;    // [inputs, in_bytes]
    const u8* gradient;    // [outputs, out_bytes]
    const int* table;      // [offsets, table_stride], as in a Convolution
    const int* row_count;  // if not null, only this many of `outputs` exist
    const u32* counter;    // [offsets]: the pairs of each, which only guide the sharing
    Shares* shares;        // out: [offsets]
    Sum* partial;          // out: [share_count, out_tiles * OUTPUTS, in_tiles * INPUTS]
    i64 table_stride;
    int inputs;
    int outputs;
    int offsets;
    int feature_pitch;  // bytes from row to row
    int gradient_pitch;
    int in_bytes;
    int out_bytes;
    int share_count;
    u32 scanning;  // how many pairs cost as much as reading one line of the table
};

using Queue = PairQueue<WARPS, PER_THREAD>;

// The channels, within a warp's part, of a product's row and column.
__device__ inline int output_of(int piece, int row) {
    return TRANSPOSING ? 16 * piece + row : dealt<2 * PIECES>(row % 8, 2 * piece + row / 8);
}
__device__ inline int input_of(int eight, int column) {
    return TRANSPOSING || REWRITING ? 8 * eight + column : dealt<EIGHTS>(column, eight);
}

template <Method HOW, class S>
__device__ void multiply_pairs(S (&sums)[PIECES][EIGHTS][4], const u8* outputs, const u8* inputs, Corner corner) {
    const int lane = lane_id();
    if constexpr (HOW == GROUP) {
        const u64 left = describe_operand<Left::LINE>(outputs + Left::at(0, corner.output & ~63), Left::PANEL);
        const u64 right = describe_operand<Right::LINE>(inputs, Right::PANEL);
        begin_group_products();
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair += 16)
            start_group_product<Element, true>(sums[0], left + pair * Left::LINE / CHUNK,
                                               right + pair * Right::LINE / CHUNK);
        commit_group_products();
    } else if constexpr (HOW == WARP && TRANSPOSING) {
#pragma unroll
        for (int step = 0; step < WARP_PAIRS; step += 16) {
            const int pair = corner.pair + step;
            uint4 left[PIECES];
#pragma unroll
            for (int piece = 0; piece < PIECES; ++piece)
                left[piece] = load_matrices<true>(
                    outputs + Left::at(pair + lane / 16 * 8 + lane % 8, corner.output + 16 * piece + lane / 8 % 2 * 8));
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight += 2) {
                const uint4 right =
                    load_matrices<true>(inputs + Right::at(pair + lane % 16, corner.input + 8 * (eight + lane / 16)));
#pragma unroll
                for (int piece = 0; piece < PIECES; ++piece) {
                    warp_product<Element>(sums[piece][eight], left[piece], right.x, right.y);
                    warp_product<Element>(sums[piece][eight + 1], left[piece], right.z, right.w);
                }
            }
        }
    } else if constexpr (HOW == WARP) {
        const auto bits = [](float value) { return __float_as_uint(round_to_tf32(value)); };
#pragma unroll
        for (int step = 0; step < WARP_PAIRS; step += 8) {
            Run<Sum, 2 * PIECES> left[2];
            Run<Sum, EIGHTS> right[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const int pair = corner.pair + step + lane % 4 * 2 + i;
                left[i] = Left::read<2 * PIECES>(outputs, pair, corner.output, lane / 4);
                right[i] = Right::read<EIGHTS>(inputs, pair, corner.input, lane / 4);
            }
#pragma unroll
            for (int i = 0; i < 2 * PIECES; i += 2) {
                const float a = left[0][i], b = left[0][i + 1], c = left[1][i], d = left[1][i + 1];
#pragma unroll
                for (int eight = 0; eight < EIGHTS; ++eight) {
                    const float first = right[0][eight], second = right[1][eight];
                    if constexpr (SPLIT)
                        split_product(sums[i / 2][eight], split_four<false>(a, b, c, d), split<true>(first),
                                      split<true>(second));
                    else
                        warp_product<Element>(sums[i / 2][eight], {bits(a), bits(b), bits(c), bits(d)}, bits(first),
                                              bits(second));
                }
            }
        }
    } else {
#pragma unroll 8
        for (int step = 0; step < WARP_PAIRS; ++step) {
            const int pair = corner.pair + step;
            const auto left = Left::read<2 * PIECES>(outputs, pair, corner.output, lane / 4);
            const Run<Sum, EIGHTS> right[] = {Right::read<EIGHTS>(inputs, pair, corner.input, lane % 4 * 2),
                                              Right::read<EIGHTS>(inputs, pair, corner.input, lane % 4 * 2 + 1)};
#pragma unroll
            for (int i = 0; i < 2 * PIECES; ++i)
#pragma unroll
                for (int j = 0; j < 2 * EIGHTS; ++j) {
                    Sum& sum = sums[i / 2][j % EIGHTS][i % 2 * 2 + j / EIGHTS];
                    sum = fma(left[i], right[j / EIGHTS][j % EIGHTS], sum);
                }
        }
    }
}

// Multiplies every stage that `fill` gives.
template <bool WITH_PANEL, class S, class Fill>
__device__ void sum_stages(S (&sums)[PIECES][EIGHTS][4], Fill fill, u8* ring, Corner corner) {
    if constexpr (WITH_PANEL) {
        const Panel panel(ring - 2 * PART_BYTES, corner);
        S recent[PIECES][EIGHTS][4] = {};
        u32 stages = 0;
        run_ring(fill, [&](int stage) {
            const u8* const from = ring + stage * STAGE_BYTES;
            const bool begins = stages++ % (SHORT_BYTES / PANEL_LINE) == 0;
            if (begins) settle(recent), collect(sums, recent);
            panel.write(from + Left::BYTES);
            panel.multiply(recent, from, !begins);
        });
        settle(recent), collect(sums, recent);
    } else {
        run_ring<LAG>(fill, [&](int stage) {
            const u8* const from = ring + stage * STAGE_BYTES;
            S recent[PIECES][EIGHTS][4] = {};
            multiply_pairs<METHOD>(SPLIT ? recent : sums, from, from + Left::BYTES, corner);
            if constexpr (SPLIT) collect(sums, recent);
        });
        if constexpr (METHOD == GROUP) settle(sums);
    }
}

// Adds the sums of the warps that split the pairs to those of the first, in order.
__device__ inline void gather_sums(Sums& sums, Sum* shared, int warp) {
    constexpr int COUNT = PIECES * EIGHTS * 4, OWNERS = THREADS / PAIR_WARPS;
    static_assert(PAIR_WARPS == 1 || COUNT * THREADS * sizeof(Sum) <= STAGES * STAGE_BYTES);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) shared[i * THREADS + threadIdx.x] = sums[i / 4 / EIGHTS][i / 4 % EIGHTS][i % 4];
    __syncthreads();
    if (32 * warp >= OWNERS) return;
#pragma unroll 1
    for (int other = 1; other < PAIR_WARPS; ++other)
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            sums[i / 4 / EIGHTS][i / 4 % EIGHTS][i % 4] += shared[i * THREADS + other * OWNERS + threadIdx.x];
}

__global__ void __launch_bounds__(THREADS, RESIDENT) weight_gradient(const WeightGradient work) {
    const u32 in_tiles = (work.in_bytes + Right::ROW_BYTES - 1) / Right::ROW_BYTES;
    const u32 out_tiles = (work.out_bytes + Left::ROW_BYTES - 1) / Left::ROW_BYTES;
    const u32 in_tile = blockIdx.x % in_tiles, out_tile = blockIdx.x / in_tiles % out_tiles;
    const int share = blockIdx.x / in_tiles / out_tiles, warp = uniform(warp_id());
    Shares shares;
    const int offset = find_share(work.counter, work.offsets, work.scanning, work.share_count, share, shares);
    if (offset < 0) return;
    if (share == shares.first && in_tile + out_tile + threadIdx.x == 0) work.shares[offset] = shares;

    u8* const ring = aligned_shared_memory() + 2 * PART_BYTES;
    const auto memory = reinterpret_cast<Queue::Memory*>(ring + STAGES * STAGE_BYTES);
    const u32 rows = existing_rows(work.row_count, work.outputs);
    Queue queue(memory, work.table + offset * work.table_stride, work.inputs, rows, share - shares.first, shares.count);
    const Corner corner = {warp % OUT_WARPS * 16 * PIECES, warp / OUT_WARPS % IN_WARPS * 8 * EIGHTS,
                           warp / (OUT_WARPS * IN_WARPS) * WARP_PAIRS};

    const Left left(work.gradient, work.gradient_pitch, work.out_bytes, out_tile * Left::ROW_BYTES);
    const Right right(work.features, work.feature_pitch, work.in_bytes, in_tile * Right::ROW_BYTES);

    Sums sums = {};
    const auto fill = [&](int stage) {
        u32 place;
        const u32 count = queue.take(PAIRS, place);
        if (count == 0) return false;
        u32 outputs[Left::COPIES], inputs[Right::COPIES];
        const uint2* const pairs = memory->pairs + place;
#pragma unroll
        for (int i = 0; i < Left::COPIES; ++i) outputs[i] = pairs[left.first_pair % PAIRS + i * Left::TOGETHER].y;
#pragma unroll
        for (int i = 0; i < Right::COPIES; ++i) inputs[i] = pairs[right.first_pair % PAIRS + i * Right::TOGETHER].x;
        left.gather(ring + stage * STAGE_BYTES, outputs, count);
        right.gather(ring + stage * STAGE_BYTES + Left::BYTES, inputs, count);
        return true;
    };
    sum_stages<REWRITING>(sums, fill, ring, corner);
    if constexpr (PAIR_WARPS > 1) gather_sums(sums, reinterpret_cast<Sum*>(ring), warp);
    if (corner.pair > 0) return;

    const i64 width = in_tiles * INPUTS, first_row = (i64(share) * out_tiles + out_tile) * OUTPUTS + corner.output;
    Sum* const partial = work.partial + first_row * width + in_tile * INPUTS + corner.input;
#pragma unroll
    for (int i = 0; i < 2 * PIECES; ++i) {
        Sum* const row = partial + output_of(i / 2, i % 2 * 8 + lane_id() / 4) * width;
#pragma unroll
        for (int eight = 0; eight < EIGHTS; ++eight) {
            const Run<Sum, 2> two = {sums[i / 2][eight][i % 2 * 2], sums[i / 2][eight][i % 2 * 2 + 1]};
            const int column = lane_id() % 4 * 2;
            if constexpr (TRANSPOSING || REWRITING)
                *reinterpret_cast<Run<Sum, 2>*>(row + input_of(eight, column)) = two;
            else row[input_of(eight, column)] = two[0], row[input_of(eight, column + 1)] = two[1];
        }
    }
}
