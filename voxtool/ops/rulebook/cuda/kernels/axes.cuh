// A layer's settings along each axis, from the lists that walk.py defines, in the type Position.

#include "backends/cuda/common/common.cuh"

#define PER_AXIS(name, ...)                                 \
    __host__ __device__ constexpr Position name(int axis) { \
        constexpr Position values[] = {__VA_ARGS__};        \
        return values[axis];                                \
    }
PER_AXIS(kernel, KERNEL)
PER_AXIS(stride, STRIDE)
PER_AXIS(padding, PADDING)
PER_AXIS(dilation, DILATION)
