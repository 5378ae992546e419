// The weight gradient of the narrowest groups, by fused multiply-adds. A warp lists the pairs of SPAN offsets, and a
// lane keeps one unit's sums for each of those. collect.cu then adds the shares in order.
//
// A block has one section of the channels, one window of offsets, and one share of the rows. Its warps pass through
// the rows together, so the L1 cache serves most of them.

#include "ops/conv/cuda/grouped/table.cuh"
#include "ops/conv/cuda/grouped/units.cuh"

struct UnitGradient {
    const u8* features;    // [inputs, in_channels]
    const u8* gradient;    // [outputs, out_channels]
    const int* table;      // [offsets, table_stride], as in a Convolution
    const int* row_count;  // if not null, only this many of `outputs` exist
    Sum* partial;          // out: [shares, offsets, GROUP_INPUTS, out_channels]
    i64 table_stride;
    int feature_pitch;  // bytes from row to row
    int gradient_pitch;
    int inputs;
    int outputs;
    int offsets;
    int out_channels;
    int sections;
    int shares;
};

constexpr int WINDOW = WARPS * SPAN, TILE_ROWS = 32 * ENTRIES;

__global__ void __launch_bounds__(32 * WARPS, RESIDENT) listed_gradient(const UnitGradient work) {
    __shared__ uint2 lists[WARPS][TILE_ROWS];
    uint2* const list = lists[warp_id()];
    const u32 windows = (work.offsets + WINDOW - 1) / WINDOW, share = blockIdx.x / work.sections / windows;
    const u32 rows = existing_rows(work.row_count, work.outputs);
    const u32 unit = unit_of(blockIdx.x % work.sections), channel = unit * UNIT_OUTPUTS;
    const u8* const features = kept(work.features + unit / PARTS * UNIT_INPUTS * sizeof(Element));
    const u8* const gradient = kept(work.gradient + channel * sizeof(Element));
    // Offsets near the centre have the most pairs. This order spreads them over the warps.
    const int start = blockIdx.x / work.sections % windows * WINDOW;
    const auto offset_at = [&](int k) { return start + k * WARPS + (warp_id() + 4 * k) % WARPS; };

    u32 next[SPAN][ENTRIES];  // The table is read one tile ahead.
    const auto read_ahead = [&](u32 first, int k) {
        const int* const from = work.table + offset_at(k) * work.table_stride + first + lane_id();
        const u32 limit = offset_at(k) < work.offsets ? rows : 0;
#pragma unroll
        for (int i = 0; i < ENTRIES; ++i) next[k][i] = read_entry(from + 32 * i, first + 32 * i + lane_id() < limit);
    };
#pragma unroll
    for (int k = 0; k < SPAN; ++k) read_ahead(TILE_ROWS * share, k);

    Sum sums[SPAN][UNIT_WEIGHTS] = {};
#pragma unroll 1
    for (u32 first = TILE_ROWS * share; first < rows; first += TILE_ROWS * work.shares) {
        __syncthreads();
#pragma unroll
        for (int k = 0; k < SPAN; ++k) {
            int count = 0;
            __syncwarp();
#pragma unroll
            for (int i = 0; i < ENTRIES; ++i) {
                const bool present = next[k][i] < work.inputs;
                const u32 lanes = __ballot_sync(ALL_LANES, present);
                store_shared_if(present, list + count + bits_below(lanes, lane_id()),
                                {next[k][i], first + 32 * i + lane_id()});
                count += __popc(lanes);
            }
            __syncwarp();
            read_ahead(first + TILE_ROWS * work.shares, k);
            if (channel >= work.out_channels) count = 0;
#pragma unroll 1
            for (int place = lane_id() / LANES; place < count; place += BATCH * ACROSS) {
                Channels<UNIT_INPUTS> inputs[BATCH];
                Channels<UNIT_OUTPUTS> outputs[BATCH];
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    const bool wanted = i == 0 || place + i * ACROSS < count;
                    const uint2 pair = list[wanted ? place + i * ACROSS : 0];
                    inputs[i].load(row_at(features, pair.x, work.feature_pitch), wanted);
                    outputs[i].load(row_at(gradient, pair.y, work.gradient_pitch), wanted);
                }
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    if (i && place + i * ACROSS >= count) break;
#pragma unroll
                    for (int w = 0; w < UNIT_WEIGHTS; ++w)
                        sums[k][w] = fma(inputs[i][input_of(w)], outputs[i][output_of(w)], sums[k][w]);
                }
            }
        }
    }

#pragma unroll
    for (int k = 0; k < SPAN; ++k) {
        const u64 line = (u64(share) * work.offsets + offset_at(k)) * GROUP_INPUTS;
#pragma unroll
        for (int w = 0; w < UNIT_WEIGHTS; ++w) {
            Sum sum = sums[k][w];
#pragma unroll
            for (int step = LANES; step < 32; step <<= 1) sum += __shfl_xor_sync(ALL_LANES, sum, step);
            if (lane_id() < LANES && offset_at(k) < work.offsets && channel + output_of(w) < work.out_channels)
                work.partial[(line + w % GROUP_INPUTS) * work.out_channels + channel + output_of(w)] = sum;
        }
    }
}
