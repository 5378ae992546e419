// What the forward kernels of dense layers share: the store, and how narrow ones load their rows.
//
// They keep the output still. A tile of output rows walks the kernel's offsets in order, gathers the rows that the
// table names, and skips an offset that none of its rows has. A missing row adds exact zeros, so a row's result does
// not depend on the rows beside it. The input gradient is the same work, on the opposite table.

#include "ops/conv/cuda/kernels/convolution.cuh"
#include "ops/conv/cuda/kernels/packing.cuh"

__device__ inline u32 output_row(const Convolution& work, u32 place) { return work.order ? work.order[place] : place; }

constexpr int PART_BYTES = COLUMNS * LINE_BYTES, PANEL_BYTES = (1 + SPLIT) * PART_BYTES;
static_assert(2 * COLUMNS * sizeof(Sum) <= HEADER_BYTES);

// Where a lane finds its quarter of each line of the input rows, if four lanes load a row straight into registers.
template <int COUNT>
struct Quarters {
    const u8* features;
    u32 pitch;
    u32 limits[COUNT];  // Only the rows below these have that quarter of a line.

    __device__ explicit Quarters(const Convolution& work) : pitch(work.feature_pitch) {
        const u32 byte = lane_id() % 4 * (LINE_BYTES / 4);
        features = kept(work.features + byte);
#pragma unroll
        for (int line = 0; line < COUNT; ++line)
            limits[line] = kept(line * LINE_BYTES + byte < work.row_bytes ? work.inputs : 0);
    }

    __device__ const u8* at(u32 row, int line) const { return row_at(features, row, pitch) + line * LINE_BYTES; }
};

// Stores a run of COUNT adjacent channels of a row: sum * scale + bias + residual, then ReLU.
template <int COUNT>
class Store {
public:
    // The run begins at this `column` of the `section`, whose packed weights begin at `packed`.
    __device__ Store(const Convolution& work, const u8* packed, int section, int column)
        : work(work),
          scale(load_run<Sum, COUNT>(packed + column * sizeof(Sum))),
          bias(load_run<Sum, COUNT>(packed + (COLUMNS + column) * sizeof(Sum))),
          channel(section * COLUMNS + column) {}

    // Calls rows(whole), where `whole` is a constant that says whether the run is complete and aligned in every row.
    template <class Rows>
    __device__ __forceinline__ void with_whole_runs(Rows rows) const {
        const u32 starts = u32(u64(work.output) | u64(work.residual)) / sizeof(Element);
        if (channel >= work.out_channels) return;
        if ((work.out_channels | work.output_pitch | work.residual_pitch | starts) % COUNT == 0) rows(true);
        else rows(false);
    }

    template <class SumAt>
    __device__ __forceinline__ void operator()(bool whole, u32 row, SumAt sum_at) const {
        const int left = work.out_channels - channel;
        Sum values[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) values[i] = fma(sum_at(i), scale[i], bias[i]);
        if (work.residual) {
            const Element* const from = work.residual + u64(row) * u32(work.residual_pitch) + channel;
            Run<Element, COUNT> added = {};
            if (whole) added = load_run<Element, COUNT>(from);
#pragma unroll
            for (int i = 0; i < COUNT; ++i) values[i] += to_sum(!whole && i < left ? from[i] : added[i]);
        }
        Element* const to = work.output + u64(row) * u32(work.output_pitch) + channel;
        Run<Element, COUNT> result;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            result[i] = round_sum(work.relu && values[i] < 0 ? 0 : values[i]);  // a NaN stays
            if (!whole && i < left) to[i] = result[i];
        }
        if (whole) *reinterpret_cast<Run<Element, COUNT>*>(to) = result;
    }

private:
    const Convolution& work;
    const Run<Sum, COUNT> scale, bias;
    const int channel;
};
