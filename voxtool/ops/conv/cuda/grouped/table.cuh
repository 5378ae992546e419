// Reading a table of each output's input rows.

#include "ops/conv/cuda/kernels/elements.cuh"

__device__ inline u32 existing_rows(const int* row_count, u32 capacity) {
    return row_count ? min(u32(*row_count), capacity) : capacity;
}

// Unless `wanted`, it gives a number that is no row, and `entry` may be anything.
__device__ inline u32 read_entry(const int* entry, bool wanted) {
    u32 value[1];
    load_or_zero(value, entry, wanted);
    return wanted ? value[0] : ~0u;
}
