// What a survey finds out about a level's rows.

#include "backends/cuda/common/common.cuh"

enum Flag : u32 { UNSORTED = 1, OUTSIDE = 2, DUPLICATES = 4, TOO_LARGE = 8, INDEXED = 16 };
constexpr u32 FAULTS = OUTSIDE | DUPLICATES | TOO_LARGE;
