// How a warp gathers ROWS rows of a tile into swizzled lines in shared memory, for staged.cu and specialized.cu.

#include "ops/conv/cuda/kernels/rows.cuh"

template <int ROWS>
class Gatherer : public TableWindow<ROWS, CHUNKS> {
    using Window = TableWindow<ROWS, CHUNKS>;
    using Window::COPIES, Window::COPY_ROWS, Window::work;

public:
    // The warp's rows begin at `first_line` of a stage.
    __device__ Gatherer(const Convolution& work, typename Window::Sources* sources, u32 first_line)
        : Window(work, sources) {
        const int byte = lane_id() % CHUNKS * CHUNK;
        features = kept(work.features + byte);
        bytes_left = kept(work.row_bytes - byte);
#pragma unroll
        for (int i = 0; i < 2; ++i)
            places[i] = kept(swizzled(LINE_BYTES, first_line + i * COPY_ROWS + lane_id() / CHUNKS, byte));
    }

    // Starts copying one line of the rows from `sources_at`. Missing rows become zeros.
    __device__ void gather(u8* stage, const Run<u32, COPIES>& source, u32 line) const {
        const u8* const from = features + line * LINE_BYTES;
        const u32 limit = int(line * LINE_BYTES) < bytes_left ? work.inputs : 0;
#pragma unroll
        for (int i = 0; i < COPIES; ++i)
            start_copy(stage + places[i % 2] + i / 2 * 2 * COPY_ROWS * LINE_BYTES,
                       row_at(from, source[i], work.feature_pitch), source[i] < limit);
    }

private:
    const u8* features;
    int bytes_left;
    u32 places[2];  // The swizzle repeats after eight rows.
};

// A product's left operand: 32 bytes from `chunk` on, of the 16 swizzled lines from `first` on.
__device__ inline uint4 load_left(const u8* lines, int first, int chunk) {
    return load_matrices(lines + swizzled(LINE_BYTES, first + lane_id() % 16, (chunk + lane_id() / 16) * CHUNK));
}
