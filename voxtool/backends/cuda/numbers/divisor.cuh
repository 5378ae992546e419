// Division by a number that the host knows, as one multiplication. divisor.py fills the fields.

#include "backends/cuda/common/common.cuh"

struct Divisor {
    u64 value, magic, shift;

    // Both are exact for numbers below 2^63.
    __device__ u64 quotient(u64 number) const { return __umul64hi(magic, number << 1) >> int(shift); }
    __device__ u64 remainder(u64 number) const { return number - quotient(number) * value; }
};
