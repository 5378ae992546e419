// Joins single frames into a batch, and cuts that batch's rulebooks into the frames' own.

#include "backends/cuda/common/common.cuh"

constexpr int MOST_FRAMES = 16;

struct Renumber {
    const int* frames[MOST_FRAMES];  // each one's rows
    i64 starts[MOST_FRAMES + 1];     // in values, where each begins in `joined`
    int* joined;
    int count, width;
};

// A thread copies a value. The batch column gets the frame's number.
__global__ void join_frames(const Renumber job) {
    const i64 i = thread_rank();
#pragma unroll
    for (int frame = 0; frame < MOST_FRAMES; ++frame)
        if (frame < job.count && job.starts[frame] <= i && i < job.starts[frame + 1])
            job.joined[i] = i % job.width ? job.frames[frame][i - job.starts[frame]] : frame;
}

// One layer of the batch. Its frames' rows come one after another, and so do their pairs under each kernel offset.
struct Cut {
    const int* inputs;   // [input_rows, width]
    const int* outputs;  // [output_rows, width]
    const int* pairs;    // [2, offsets[kernel_offsets]]
    const i64* offsets;  // [kernel_offsets + 1]
    i64* starts;       // [2 + kernel_offsets, frames + 1]: each frame's first input, output and pair of each offset
    int* cut_pairs;    // for each frame in turn, [2, its pairs]
    int* cut_outputs;  // `outputs` with zeros in the batch column; null if they are the inputs
    i64 input_rows, output_rows;
    int width, kernel_offsets, frames;
};

// A thread finds one of `starts`.
__global__ void find_starts(const Cut job) {
    const int line = thread_rank() / (job.frames + 1), frame = thread_rank() % (job.frames + 1);
    if (line >= 2 + job.kernel_offsets) return;
    const int* rows = line == 1 ? job.outputs : job.inputs;
    i64 low = line < 2 ? 0 : job.offsets[line - 2];
    for (i64 high = line == 0 ? job.input_rows : line == 1 ? job.output_rows : job.offsets[line - 1]; low < high;) {
        const i64 middle = (low + high) / 2, row = line < 2 ? middle : job.pairs[middle];
        if (rows[row * job.width] < frame) low = middle + 1;
        else high = middle;
    }
    job.starts[thread_rank()] = low;
}

// As many blocks take each frame's pairs of each offset, and count their rows from that frame's first.
__global__ void cut_frames(const Cut job) {
    const int runs = job.kernel_offsets * job.frames, run = blockIdx.x % runs;
    const int offset = run / job.frames, frame = run % job.frames;
    const auto start = [&](int line, int of_frame) { return job.starts[line * (job.frames + 1) + of_frame]; };
    i64 earlier_frames = 0, earlier_offsets = 0, own = 0;
    for (int other = lane_id(); other < job.kernel_offsets; other += 32) {
        const i64 count = start(2 + other, frame + 1) - start(2 + other, frame);
        earlier_frames += start(2 + other, frame) - start(2 + other, 0);
        earlier_offsets += other < offset ? count : 0;
        own += count;
    }
    own = warp_sum(own);
    int* target = job.cut_pairs + warp_sum(2 * earlier_frames + earlier_offsets);
    const i64 first = start(2 + offset, frame), count = start(2 + offset, frame + 1) - first;
    const i64 all = job.offsets[job.kernel_offsets];
    const int first_input = start(0, frame), first_output = start(1, frame);
    for (i64 i = blockIdx.x / runs * blockDim.x + threadIdx.x; i < count; i += gridDim.x / runs * blockDim.x) {
        target[i] = job.pairs[first + i] - first_input;
        target[own + i] = job.pairs[all + first + i] - first_output;
    }
    if (job.cut_outputs)
        for (i64 i = thread_rank(); i < job.output_rows * job.width; i += thread_count())
            job.cut_outputs[i] = i % job.width ? job.outputs[i] : 0;
}
