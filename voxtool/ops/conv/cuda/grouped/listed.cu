// The forward pass of the narrowest groups, by fused multiply-adds. It is bound by its instructions, so a warp first
// lists each row's pairs, and spends none on a missing row. The L1 cache serves the weights, and the rows that
// neighbours share.

#include "ops/conv/cuda/grouped/forward.cuh"
#include "ops/conv/cuda/grouped/units.cuh"

// A panel has a chunk of weights for each lane, then the next chunk for each, and so on.
constexpr int LOADS = (UNIT_WEIGHTS + PER_CHUNK - 1) / PER_CHUNK, PANEL_BYTES = LOADS * LANES * CHUNK;
constexpr int LONGEST = WINDOW + 1, RUN = run_within(UNIT_OUTPUTS);
static_assert(LONGEST % BATCH == 0);

// The pairs of each row of a block, within a window of offsets. Row r's begin at r * LONGEST.
struct alignas(CHUNK) Lists {
    u32 sources[32 * WARPS * LONGEST];
    u8 offsets[32 * WARPS * LONGEST];
};

// Lists the pairs of this lane's row, and returns their number.
__device__ inline int list_pairs(const Convolution& work, const Tile& tile, int start, Lists& lists) {
    u32 entries[WINDOW];
    tile.read(start, entries);
    __syncwarp();
    u32 place = threadIdx.x * LONGEST;
#pragma unroll
    for (int k = 0; k < WINDOW; ++k) {
        lists.sources[place] = entries[k], lists.offsets[place] = k;  // The next pair replaces a missing one.
        if (entries[k] < work.inputs) ++place;
    }
    __syncwarp();
    return place - threadIdx.x * LONGEST;
}

// A RunStore for each run of a unit. An array would not do, as they have no default constructor.
template <int RUNS>
struct UnitStore {
    __device__ UnitStore(const Convolution& work, const Tile& tile, int channel)
        : first(work, tile, channel), others(work, tile, channel + RUN) {}
    __device__ __forceinline__ void operator()(u32 row, const Sum* sums) const {
        first(row, sums), others(row, sums + RUN);
    }

    const RunStore<RUN> first;
    const UnitStore<RUNS - 1> others;
};
template <>
struct UnitStore<0> {
    __device__ UnitStore(const Convolution&, const Tile&, int) {}
    __device__ void operator()(u32, const Sum*) const {}
};

__global__ void __launch_bounds__(32 * WARPS, RESIDENT) listed(const Convolution work) {
    __shared__ Lists lists;
    const Tile tile(work);
    if (!tile.rows) return;
    const u32 unit = unit_of(tile.section);
    const u8* const features = kept(work.features + unit / PARTS * UNIT_INPUTS * sizeof(Element));
    const UnitStore<UNIT_OUTPUTS / RUN> store(work, tile, unit * UNIT_OUTPUTS);

    Run<Sum, UNIT_OUTPUTS> earlier[LANES];  // in local memory, and used only by kernels with several windows
#pragma unroll 1
    for (int start = 0; start < work.offsets; start += WINDOW) {
        const int counts = list_pairs(work, tile, start, lists);
        const u8* const panels =
            kept(work.packed + (u64(tile.section) * work.offsets + start) * PANEL_BYTES + lane_id() % LANES * CHUNK);
#pragma unroll 1
        for (int step = 0; step < LANES; ++step) {
            const int row = step * ACROSS + lane_id() / LANES, listed = __shfl_sync(ALL_LANES, counts, row);
            const int count = unit * UNIT_OUTPUTS < work.out_channels ? listed : 0;
            Run<Sum, UNIT_OUTPUTS> sums = {};
            if (start) sums = earlier[step];
#pragma unroll 1
            for (int first = (32 * warp_id() + row) * LONGEST, left = count; left > 0; first += BATCH, left -= BATCH) {
                const auto sources = load_run<u32, BATCH>(lists.sources + first);
                const auto offsets = load_run<u8, BATCH>(lists.offsets + first);
                Channels<UNIT_INPUTS> inputs[BATCH];
                Channels<PER_CHUNK> weights[BATCH][LOADS];
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    const bool wanted = i == 0 || i < left;
                    inputs[i].load(row_at(features, sources[i], work.feature_pitch), wanted);
#pragma unroll
                    for (int j = 0; j < LOADS; ++j)
                        weights[i][j].load(row_at(panels, offsets[i], PANEL_BYTES) + j * LANES * CHUNK, wanted);
                }
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    if (i && i >= left) break;
#pragma unroll
                    for (int w = 0; w < UNIT_WEIGHTS; ++w) {
                        Sum& sum = sums[output_of(w)];
                        sum = fma(inputs[i][input_of(w)], weights[i][w / PER_CHUNK][w % PER_CHUNK], sum);
                    }
                }
            }
            if (start + WINDOW < work.offsets) earlier[step] = sums;
            else store(row, sums.values);
        }
    }
}
