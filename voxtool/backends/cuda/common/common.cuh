// Integer types and warp-level helpers. Blocks are one-dimensional and hold whole warps,
// and every lane of a warp must call the warp_ functions.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffffu;

__device__ inline int lane_id() { return threadIdx.x & 31; }
__device__ inline int warp_id() { return threadIdx.x >> 5; }
__device__ inline i64 thread_rank() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline i64 thread_count() { return i64(gridDim.x) * blockDim.x; }

// How many of a buffer's rows exist. A null `row_count` means all of them.
__device__ inline u32 existing_rows(const int* row_count, u32 capacity) {
    return row_count ? min(u32(*row_count), capacity) : capacity;
}

// The lowest `count` bits, for count < 32.
__device__ constexpr u32 low_bits(int count) { return (1u << count) - 1; }

// u32(value), in a form that the compiler does not widen again: as an index it costs one instruction, not six.
__device__ inline u32 low_word(u64 value) { return __double2loint(__longlong_as_double(value)); }

// A value that all lanes share, in a form that tells the compiler so. Branches on it then stay cheap.
__device__ inline u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// The number of set bits below `position`.
__device__ inline int bits_below(u32 bits, int position) { return __popc(bits & low_bits(position)); }

// The position of the set bit that has `n` others below it.
__device__ inline int nth_bit(u32 bits, int n) {
    int position = 0;
#pragma unroll
    for (int step = 16; step > 0; step >>= 1) position += bits_below(bits, position + step) <= n ? step : 0;
    return position;
}

// `sum` plus the products of the four pairs of bytes. NVRTC has __dp4a only from 12.3.
__device__ inline u32 dot_bytes(u32 a, u32 b, u32 sum) {
#ifdef EMULATED
    return __dp4a(a, b, sum);
#else
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#endif
}

// The sum over the warp, in every lane.
template <class T>
__device__ T warp_sum(T value) {
#pragma unroll
    for (int step = 16; step > 0; step >>= 1) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// The same for a sum below 2^54, in two instructions where the GPU has them.
__device__ inline u64 warp_count(u64 value) {
#if __CUDA_ARCH__ >= 800
    const u64 high = __reduce_add_sync(ALL_LANES, u32(value >> 27));
    return (high << 27) + __reduce_add_sync(ALL_LANES, u32(value) & low_bits(27));
#else
    return warp_sum(value);
#endif
}

// The bitwise OR over the warp, in every lane.
__device__ inline u32 warp_or(u32 bits) {
#if __CUDA_ARCH__ >= 800
    return __reduce_or_sync(ALL_LANES, bits);
#else
#pragma unroll
    for (int step = 16; step > 0; step >>= 1) bits |= __shfl_xor_sync(ALL_LANES, bits, step);
    return bits;
#endif
}

// The sum over this lane and the lanes before it.
template <class T>
__device__ T warp_inclusive_sum(T value) {
#pragma unroll
    for (int step = 1; step < 32; step <<= 1) {
        const T before = __shfl_up_sync(ALL_LANES, value, step);
        if (lane_id() >= step) value += before;
    }
    return value;
}

// Transposes the warp's 32 x 32 bits: lane k gets the ballot of bit k. Five shuffles replace 32 votes.
__device__ inline u32 warp_transpose(u32 bits) {
    u32 low = 0x0000ffff;
#pragma unroll
    for (int step = 16; step > 0; step >>= 1, low ^= low << step) {
        const u32 other = __shfl_xor_sync(ALL_LANES, bits, step);
        bits = lane_id() & step ? (bits & ~low) | (other >> step & low) : (bits & low) | (other << step & ~low);
    }
    return bits;
}
