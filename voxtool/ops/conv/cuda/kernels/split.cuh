// float32 on tensor cores, at nearly its full precision and over its whole range.
//
// A value a is its leading 11 bits A, which TF32 holds, and a rest r. Then a * b = A * B + (r_a * b + A * r_b).
// The bracket is 2^-11 of the product, so bfloat16 is precise enough for it, and both of its terms fit in one 32-bit
// word of each operand. So a bfloat16 product of the same shape completes a TF32 product. The error of a * b is at most
// 8e-6 of it, and typically a tenth of that. Nothing is scaled, so a value's precision does not depend on any other.
//
// Tensor cores round each sum towards zero. So they only make short sums, which ordinary additions then collect.

#include "ops/conv/cuda/kernels/elements.cuh"

struct Parts {
    u32 leading, correction;
};

// One operand of a product must be SECOND, and the other not.
template <bool SECOND>
__device__ Parts split(float value) {
    // This rounds nearly to the nearest, but never from a finite value to infinity.
    const u32 leading = __float_as_uint(__fmul_rz(value, 1 + 0x1p-11f)) & 0xffffe000;
    const float rest = value - __uint_as_float(leading);
    // The correction of an infinity is kept finite, or it would turn the sum into NaN.
    constexpr u32 MOST = 0x7f7f, MOST_REST = 0x7a80;
    if constexpr (SECOND) return {leading, bounded_bfloats(value, rest, MOST | MOST_REST << 16)};
    else return {leading, bounded_bfloats(rest, __uint_as_float(leading), MOST_REST | MOST << 16)};
}

// The parts of four values, such as a lane has of a product's left operand.
struct FourParts {
    uint4 leading, correction;
};

template <bool SECOND>
__device__ FourParts split_four(float a, float b, float c, float d) {
    const Parts x = split<SECOND>(a), y = split<SECOND>(b), z = split<SECOND>(c), w = split<SECOND>(d);
    return {{x.leading, y.leading, z.leading, w.leading}, {x.correction, y.correction, z.correction, w.correction}};
}

__device__ inline FourParts split_left(uint4 bits) {
    return split_four<false>(__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                             __uint_as_float(bits.w));
}

// As warp_product(), 32 bytes deep.
__device__ inline void split_product(float (&sums)[4], const FourParts& left, Parts right, Parts deeper) {
    warp_product<float>(sums, left.leading, right.leading, deeper.leading);
    warp_product<BFloat>(sums, left.correction, right.correction, deeper.correction);
}

// As start_group_product(), with the right operand's corrections `part_bytes` after its leading parts. It returns once
// the product before this one is done, so the caller can fill two left operands in turn.
template <int EIGHTS>
__device__ void start_split_product(float (&sums)[EIGHTS][4], FourParts& left, u64 right, u32 part_bytes, bool add) {
    begin_group_products();
    start_group_product<float>(sums, left.leading, right, add);
    start_group_product<BFloat>(sums, left.correction, right + part_bytes / CHUNK, true);
    commit_group_products();
    await_group_products<1>();
}

// The most depth of a short sum.
constexpr int SHORT_BYTES = 512;

// Adds short sums to the long ones.
template <class S, int ROWS, int COUNT>
__device__ void collect(S (&sums)[ROWS][COUNT][4], const S (&recent)[ROWS][COUNT][4]) {
#pragma unroll
    for (int i = 0; i < ROWS * COUNT * 4; ++i)
        sums[i / 4 / COUNT][i / 4 % COUNT][i % 4] += recent[i / 4 / COUNT][i / 4 % COUNT][i % 4];
}
