// Taking rows by index. A row is `width` pieces, of the widest type that its size and address allow.

#include "backends/cuda/numbers/divisor.cuh"

constexpr int PER_THREAD = 4;

template <class Piece, class Index>
struct Gather {
    const Piece* params;   // [rows, width]; null only checks the indices
    const Index* indices;  // [count / width]
    Piece* output;         // [count]
    i64* fault;            // set if an index is not below `rows`; a negative one becomes a huge one
    u64 rows;
    i64 count;
    Divisor width;
};

template <class Piece, class Index>
__global__ void gather(const Gather<Piece, Index> job) {
    const Piece* __restrict__ params = job.params;
    const Index* __restrict__ indices = job.indices;
    const Divisor width = job.width;
    const i64 first = i64(blockIdx.x) * PER_THREAD * blockDim.x + threadIdx.x;
    i64 places[PER_THREAD];
    u64 sources[PER_THREAD];
    bool bad = false;
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) {
        places[j] = min(first + j * blockDim.x, job.count - 1);  // past the end, repeat the last piece
        sources[j] = indices[width.quotient(places[j])];
        bad |= sources[j] >= job.rows;
    }
    if (bad) *job.fault = 1;
    if (bad || !params) return;

    Piece pieces[PER_THREAD];
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) pieces[j] = params[sources[j] * width.value + width.remainder(places[j])];
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j)
        if (first + j * blockDim.x < job.count) job.output[places[j]] = pieces[j];
}
