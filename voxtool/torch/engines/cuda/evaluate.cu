// A BatchNorm in evaluation, in one launch. The host defines Element and SPAN.

#include "ops/pool/pieces.cuh"

struct Evaluation {
    const void* inputs;
    void* outputs;
    const void* gamma;
    const void* beta;
    const void* running_mean;
    const void* running_var;
    i64 total;   // pieces in all rows
    i64 stride;  // threads that work: a multiple of a row's pieces, so that each keeps to its channels
    float epsilon;
    int pieces;
    Dtype parameter_type;
};

__global__ void __launch_bounds__(256) evaluate(const Evaluation work) {
    if (thread_rank() >= work.stride) return;
    const int first = u32(thread_rank()) % u32(work.pieces) * SPAN;
    Sums mean, scale, shift;
    for_each_channel([&](int i) {
        const auto read = [&](const void* vector) { return read_float(work.parameter_type, vector, first + i); };
        mean[i] = read(work.running_mean), shift[i] = read(work.beta);
        scale[i] = read(work.gamma) / sqrtf(read(work.running_var) + work.epsilon);
    });
#pragma unroll 4
    for (i64 position = thread_rank(); position < work.total; position += work.stride) {
        Sums values = at(work.inputs, position);
        for_each_channel([&](int i) { values[i] = fmaf(values[i] - mean[i], scale[i], shift[i]); });
        store_piece(work.outputs, position, values);
    }
}
