// Rows of features, of which a thread takes SPAN channels. The host defines Element and SPAN.

#include "backends/cuda/numbers/divisor.cuh"
#include "ops/conv/cuda/kernels/elements.cuh"

using Piece = Run<Element, SPAN>;
using Sums = Run<Sum, SPAN>;

// Calls step(i) for each of a piece's channels.
template <class Step>
__device__ void for_each_channel(Step step) {
#pragma unroll
    for (int i = 0; i < SPAN; ++i) step(i);
}

__device__ inline Piece piece_at(const void* array, i64 position) { return static_cast<const Piece*>(array)[position]; }

__device__ inline Sums at(const void* array, i64 position) {
    const Piece piece = piece_at(array, position);
    Sums sums;
    for_each_channel([&](int i) { sums[i] = to_sum(piece[i]); });
    return sums;
}

__device__ inline void store_piece(void* array, i64 position, const Sums& sums) {
    Piece piece;
    for_each_channel([&](int i) { piece[i] = round_sum(sums[i]); });
    static_cast<Piece*>(array)[position] = piece;
}

__device__ inline Sum minus_infinity() { return __uint_as_float(0xff800000); }

// A NaN wins, as in torch.
template <class T>
__device__ T larger(T best, T value) {
    return value > best || value != value ? value : best;
}
