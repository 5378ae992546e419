// Taking rows by index. A row is `width` pieces, of the widest type that its size and address allow.

#include "backends/cuda/divisor.cuh"

constexpr int PER_THREAD = 4;

// Sets *fault if an index is not below `rows`; a negative one becomes a huge one. Null `params` only checks.
template <class Piece, class Index>
__global__ void gather(const Piece* __restrict__ params, u64 rows, const Index* __restrict__ indices, i64 count,
                       Piece* __restrict__ output, i64* fault, const Divisor width) {
    const i64 first = i64(blockIdx.x) * PER_THREAD * blockDim.x + threadIdx.x;
    i64 places[PER_THREAD];
    u64 sources[PER_THREAD];
    bool bad = false;
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) {
        places[j] = min(first + j * blockDim.x, count - 1);  // past the end, repeat the last piece
        sources[j] = indices[width.quotient(places[j])];
        bad |= sources[j] >= rows;
    }
    if (bad) *fault = 1;
    if (bad || !params) return;

    Piece pieces[PER_THREAD];
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) pieces[j] = params[sources[j] * width.value + width.remainder(places[j])];
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j)
        if (first + j * blockDim.x < count) output[places[j]] = pieces[j];
}
