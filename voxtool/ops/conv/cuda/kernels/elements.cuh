// The types that the kernels compute in, and how their tiles lie in memory.
// tiles.py defines Element (Half, BFloat, float or double), and a tile's method and sizes.

#include "ops/conv/cuda/kernels/instructions.cuh"

// How products are made: by fused multiply-adds in full precision, or on tensor cores. There float means TF32,
// unless SPLIT is set (split.cuh).
enum Method { SCALAR, WARP, GROUP };

template <class T>
struct SumOf {
    using Type = float;
};
template <>
struct SumOf<double> {
    using Type = double;
};
using Sum = SumOf<Element>::Type;

// Rows move 16 bytes at a time, so the kernels take them aligned and padded to that.
constexpr int CHUNK = 16, PER_CHUNK = CHUNK / sizeof(Element);

// COUNT values that are loaded and stored together, in pieces of up to 16 bytes.
template <class T, int COUNT>
struct alignas(COUNT * sizeof(T) % CHUNK ? (COUNT & -COUNT) * sizeof(T) : CHUNK) Run {
    T values[COUNT];

    __device__ T& operator[](int i) { return values[i]; }
    __device__ T operator[](int i) const { return values[i]; }
};

template <class T, int COUNT>
__device__ Run<T, COUNT> load_run(const void* address) {
    return *static_cast<const Run<T, COUNT>*>(address);
}

template <int COUNT>
__device__ void load_or_zero(u32 (&words)[COUNT], const void* from, bool wanted) {
#pragma unroll
    for (u32& word : words) word = 0;
    load_if(words, from, wanted);
}

__device__ inline Sum to_sum(Half value) { return half_to_float(value); }
__device__ inline Sum to_sum(BFloat value) { return __uint_as_float(u32(value.bits) << 16); }
__device__ inline Sum to_sum(float value) { return value; }
__device__ inline Sum to_sum(double value) { return value; }

template <class T = Element>
__device__ T round_sum(Sum value) {
    if constexpr (same<T, Half>) return round_to_half(value);
    else if constexpr (same<T, BFloat>) return round_to_bfloat(value);
    else return value;
}

// Where an offset's matrix starts among weights. `order` has each offset's place, or is null if they are in order.
__device__ inline i64 matrix_start(const int* order, int offset, i64 offset_stride) {
    return (order ? order[offset] : offset) * offset_stride;
}

// Element i of an array of any float type.
__device__ inline Sum read_float(Dtype dtype, const void* array, i64 i) {
    if (dtype == Dtype::F16) return to_sum(static_cast<const Half*>(array)[i]);
    if (dtype == Dtype::BF16) return to_sum(static_cast<const BFloat*>(array)[i]);
    if (dtype == Dtype::F32) return static_cast<const float*>(array)[i];
    return static_cast<const double*>(array)[i];
}

__device__ inline void write_float(Dtype dtype, void* array, i64 i, Sum value) {
    if (dtype == Dtype::F16) static_cast<Half*>(array)[i] = round_to_half(value);
    else if (dtype == Dtype::BF16) static_cast<BFloat*>(array)[i] = round_to_bfloat(value);
    else if (dtype == Dtype::F32) static_cast<float*>(array)[i] = value;
    else static_cast<double*>(array)[i] = value;
}

// Calls use(dtype) with a constant, so that several loads in it are in flight at once, with no branch between them.
template <class Use>
__device__ void with_float_type(Dtype dtype, Use use) {
    if (dtype == Dtype::F16) use(Dtype::F16);
    else if (dtype == Dtype::BF16) use(Dtype::BF16);
    else if (dtype == Dtype::F32) use(Dtype::F32);
    else use(Dtype::F64);
}

// Where a byte of a tile lies. The chunks of each line are permuted, so that the same chunk of eight lines falls in
// different banks of shared memory. sm_90a's products expect just this, in a tile that starts at a multiple of 1024.
__device__ constexpr u32 swizzled(u32 line_bytes, u32 line, u32 byte) {
    return line * line_bytes + (byte ^ (line * line_bytes >> 3 & (line_bytes - CHUNK)));
}

// The block's dynamic shared memory, from a multiple of 1024 bytes. The launch leaves room for that.
__device__ inline u8* aligned_shared_memory() {
    extern __shared__ __align__(16) u8 dynamic_memory[];
    return dynamic_memory + (-shared_address(dynamic_memory) & 1023);
}

// An operand's description, moved on by so many chunks. The compiler would otherwise carry into the high word.
__device__ inline u64 advanced(u64 description, u32 chunks) {
    return description >> 32 << 32 | u32(description) + chunks;
}

// Call it when a group's products are done, before reading their sums.
template <class S, int ROWS, int COUNT>
__device__ void settle(S (&sums)[ROWS][COUNT][4]) {
    if constexpr (same<S, float>) {
#pragma unroll
        for (int i = 0; i < ROWS * COUNT; ++i) hold(sums[i / COUNT][i % COUNT]);
    }
}

// The value, in a form that the compiler keeps in a register. It would otherwise work it out again in every round
// of a loop, and those loops are bound by their instructions. Every lane must call it.
template <class T>
__device__ T kept(T value) {
    return __shfl_sync(ALL_LANES, value, lane_id());
}
template <class T>
__device__ const T* kept(const T* global) {
    return in_global_memory(reinterpret_cast<const T*>(kept(u64(global))));
}
