// Reading a table of each output's input rows.

#include "ops/conv/cuda/kernels/elements.cuh"

// Unless `wanted`, it gives a number that is no row, and `entry` may be anything.
__device__ inline u32 read_entry(const int* entry, bool wanted) {
    u32 value[1];
    load_or_zero(value, entry, wanted);
    return wanted ? value[0] : ~0u;
}
