// Reading any real dtype without loss, and rounding once to any other. cpu/numbers.py does the same.

#include "backends/cuda/common/common.cuh"

// In the order of core.dtypes.DTYPE_NAMES.
enum class Dtype : i64 { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };

struct Bool {
    u8 byte;
};
struct Half {
    u16 bits;
};
struct BFloat {
    u16 bits;
};

// The integer high * 2^32 + low. Sums of 2^31 such parts cannot overflow.
struct Exact {
    i64 high, low;

    __device__ Exact operator+(Exact other) const { return {high + other.high, low + other.low}; }
    // Only for numbers that are not sums.
    __device__ bool operator>(Exact other) const { return high != other.high ? high > other.high : low > other.low; }
    __device__ Exact carried() const { return {high + (low >> 32), low & 0xffffffff}; }
};

__device__ inline bool is_nan(double value) { return value != value; }
__device__ inline bool is_nan(Exact) { return false; }

// widen() gives a double for every float, and an Exact for every integer.
template <class Integer>
__device__ Exact widen(Integer value) {
    if constexpr (sizeof(Integer) == 8) return {i64(value >> 32), i64(u32(value))};
    else return {i64(value) >> 32, i64(u32(value))};
}
__device__ inline Exact widen(Bool value) { return {0, value.byte != 0}; }
__device__ inline double widen(double value) { return value; }
__device__ inline double widen(float value) { return value; }
__device__ inline double widen(BFloat value) { return __uint_as_float(u32(value.bits) << 16); }
__device__ inline double widen(Half value) {
    const u32 sign = u32(value.bits & 0x8000) << 16, magnitude = u32(value.bits & 0x7fff) << 13;
    if (magnitude >= 0x7c00u << 13) return __uint_as_float(sign | 0x7f800000 | magnitude);
    return __uint_as_float(sign | magnitude) * 0x1p112f;  // moves the exponent's bias from 15 to 127
}

// The nearest double. With `to_odd`, an inexact result is the odd one of the two doubles around the number:
// rounding that to a narrower type equals rounding the number itself.
__device__ inline double to_double(Exact number, bool to_odd = false) {
    const auto [high, low] = number.carried();
    const double upper = double(high >> 11) * 0x1p43, lower = double((high & 2047) << 32 | low);  // both exact
    const double nearest = upper + lower, error = lower - (nearest - upper);
    const i64 bits = __double_as_longlong(nearest);
    if (!to_odd || error == 0 || bits & 1) return nearest;
    return __longlong_as_double((error > 0) == (nearest > 0) ? bits + 1 : bits - 1);
}
__device__ inline double to_double(double number) { return number; }

// The bits of the nearest 16-bit float, ties to even.
template <int FRACTION_BITS>
__device__ u16 round_to_16_bits(double value) {
    constexpr int BIAS = low_bits(14 - FRACTION_BITS);
    constexpr u32 INFINITE = (2 * BIAS + 1) << FRACTION_BITS;
    const u64 bits = __double_as_longlong(value);
    const u32 sign = bits >> 63 << 15;
    const int exponent = max(int(bits >> 52 & 2047) - 1023, 1 - BIAS);
    if (exponent > BIAS) return sign | INFINITE | u32(is_nan(value)) << (FRACTION_BITS - 1);
    const double scale = __longlong_as_double(i64(1023 + FRACTION_BITS - exponent) << 52);
    // The leading one, and any carry from rounding up, add to the exponent's field.
    return sign | (((exponent + BIAS - 1) << FRACTION_BITS) + u32(rint(fabs(value) * scale)));
}

// Stores array[i] in a float dtype. Always true, as a float overflows to infinity.
__device__ inline bool store_as(Dtype dtype, void* array, i64 i, double value) {
    if (dtype == Dtype::F32) static_cast<float*>(array)[i] = float(value);
    else if (dtype == Dtype::F64) static_cast<double*>(array)[i] = value;
    else static_cast<u16*>(array)[i] = dtype == Dtype::F16 ? round_to_16_bits<10>(value) : round_to_16_bits<7>(value);
    return true;
}

template <class Integer>
__device__ bool store_integer(void* array, i64 i, Exact value) {
    const Integer stored = Integer(u64(value.high) << 32 | value.low);
    static_cast<Integer*>(array)[i] = stored;
    return widen(stored).high == value.high && widen(stored).low == value.low;
}

// Stores array[i] in any dtype. False if the value does not fit.
__device__ inline bool store_as(Dtype dtype, void* array, i64 i, Exact value) {
    value = value.carried();
    switch (dtype) {
        case Dtype::BOOL:
            return store_integer<u8>(array, i, {0, (value.high | value.low) != 0});
        case Dtype::I8:
            return store_integer<signed char>(array, i, value);
        case Dtype::I16:
            return store_integer<short>(array, i, value);
        case Dtype::I32:
            return store_integer<int>(array, i, value);
        case Dtype::I64:
            return store_integer<i64>(array, i, value);
        case Dtype::U8:
            return store_integer<u8>(array, i, value);
        case Dtype::U16:
            return store_integer<u16>(array, i, value);
        case Dtype::U32:
            return store_integer<u32>(array, i, value);
        case Dtype::U64:
            return store_integer<u64>(array, i, value);
        default:
            return store_as(dtype, array, i, to_double(value, dtype != Dtype::F64));
    }
}
