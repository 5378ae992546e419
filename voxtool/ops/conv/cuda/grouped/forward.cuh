// What the forward kernels of grouped layers share: their tiles and the store.
//
// A warp works alone, on a tile of 32 output rows and a section of the channels. It adds a row's offsets in order, so
// a row's result does not depend on the rows beside it.

#include "ops/conv/cuda/grouped/table.cuh"
#include "ops/conv/cuda/kernels/convolution.cuh"

class Tile {
public:
    __device__ Tile(const Convolution& work) : work(work) {
        const u32 stripe = blockIdx.x / work.stripe, all = output_rows(work);
        section = stripe % work.sections;
        first = uniform((stripe / work.sections * work.stripe + blockIdx.x % work.stripe) * WARPS + warp_id()) * 32;
        rows = first < all ? min(all - first, 32u) : 0;
    }

    // Lane r reads the table for row r, at COUNT offsets from `start`.
    template <int COUNT>
    __device__ void read(int start, u32 (&entries)[COUNT]) const {
        const int* from = work.table + start * work.table_stride + first + lane_id();
        if (COUNT > 1 && rows == 32 && work.offsets - start >= COUNT) {  // The usual case needs half the instructions.
            from = kept(from);  // If both branches share their addresses, NVRTC 13.0 computes them in only one.
#pragma unroll
            for (int k = 0; k < COUNT; ++k, from += work.table_stride) entries[k] = __ldcs(from);
            return;
        }
        const int left = lane_id() < rows ? work.offsets - start : 0;
#pragma unroll
        for (int k = 0; k < COUNT; ++k, from += work.table_stride) entries[k] = read_entry(from, k < left);
    }

    u32 section, first, rows;

private:
    const Convolution& work;
};

// Stores a run of COUNT adjacent channels of a tile's row: sum * scale + bias + residual, then ReLU.
template <int COUNT>
class RunStore {
public:
    // The run begins at `channel`. Only those of its channels that exist and have a bit in `wanted` are stored.
    __device__ RunStore(const Convolution& work, const Tile& tile, int channel, u32 wanted = low_bits(COUNT))
        : work(work),
          tile(tile),
          channel(channel),
          wanted(wanted & low_bits(max(min(work.out_channels - channel, COUNT), 0))) {
        const u32 starts = u32(u64(work.output) | u64(work.residual)) / sizeof(Element);
        const bool aligned = (channel | work.output_pitch | work.residual_pitch | starts) % COUNT == 0;
        whole = aligned && this->wanted == low_bits(COUNT);
        plain = whole && !work.residual && !work.relu && !work.order;
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            terms[i] = static_cast<const Run<Sum, 2>*>(work.terms)[min(channel + i, work.out_channels - 1)];
    }

    __device__ __forceinline__ void operator()(u32 row, const Sum* sums) const {
        if (row >= tile.rows) return;
        if (plain) write<true, true>(tile.first + row, sums);
        else if (whole) write<true, false>(tile.first + row, sums);
        else if (wanted) write<false, false>(tile.first + row, sums);
    }

private:
    template <bool WHOLE, bool PLAIN>
    __device__ __forceinline__ void write(u32 place, const Sum* sums) const {
        const u32 row = !PLAIN && work.order ? work.order[place] : place;
        Element* const to = work.output + u64(row) * u32(work.output_pitch) + channel;
        const Element* const from = work.residual + u64(row) * u32(work.residual_pitch) + channel;
        Run<Element, COUNT> run = {};
        if (WHOLE && !PLAIN && work.residual) run = load_run<Element, COUNT>(from);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            if (!WHOLE && !(wanted >> i & 1)) continue;
            if (!WHOLE && work.residual) run[i] = from[i];
            Sum value = fma(sums[i], terms[i][0], terms[i][1]);
            if (!PLAIN) value += to_sum(run[i]);
            run[i] = round_sum(!PLAIN && work.relu && value < 0 ? 0 : value);  // a NaN stays
            if (!WHOLE) to[i] = run[i];
        }
        if (WHOLE) *reinterpret_cast<Run<Element, COUNT>*>(to) = run;
    }

    const Convolution& work;
    const Tile& tile;
    const int channel;
    const u32 wanted;
    Run<Sum, 2> terms[COUNT];
    bool whole, plain;
};
