// Reducing the features of each group of rows, in row order. Float addition is not associative, so each output
// value is one sequential fold; only the loads run in parallel.

#include "backends/cuda/numbers/divisor.cuh"
#include "backends/cuda/groups/groups.cuh"
#include "backends/cuda/numbers/numbers.cuh"

// In the order of reductions.REDUCTIONS.
enum class Reduction : i64 { SUM, MEAN, MAX, MIN, FIRST };

__device__ inline double from_lane(double value, int lane) { return __shfl_sync(ALL_LANES, value, lane); }
__device__ inline Exact from_lane(Exact value, int lane) {
    return {__shfl_sync(ALL_LANES, value.high, lane), __shfl_sync(ALL_LANES, value.low, lane)};
}

// One column of the features, at the rows of one group.
template <class T>
struct Column {
    using Wide = decltype(widen(T{}));
    const T* values;
    u64 width;
    const u32* rows;
    u32 count;

    // Past the end it repeats the last value, so that loads need no branch.
    __device__ Wide operator[](u32 i) const { return widen(values[rows[min(i, count - 1)] * width]); }

    // SHARERS is 1, or 32 for a whole warp, whose lanes load different rows and all make the same fold.
    template <int SHARERS, class Combine>
    __device__ Wide fold(Wide result, Combine combine) const {
        constexpr int BATCH = SHARERS == 1 ? 4 : 8;  // loads in flight per thread
        for (u32 first = 0; first < count; first += BATCH * SHARERS) {
            Wide loaded[BATCH];
#pragma unroll
            for (int j = 0; j < BATCH; ++j) loaded[j] = (*this)[first + j * SHARERS + threadIdx.x % SHARERS];
#pragma unroll
            for (int j = 0; j < BATCH; ++j) {
                const int available = min(int(count - first) - j * SHARERS, SHARERS);
#pragma unroll 8
                for (int lane = 0; lane < available; ++lane)
                    result = combine(result, SHARERS == 1 ? loaded[j] : from_lane(loaded[j], lane));
            }
        }
        return result;
    }

    template <int SHARERS>
    __device__ Wide reduce(Reduction reduction) const {
        if (reduction == Reduction::FIRST) return (*this)[0];
        if (reduction <= Reduction::MEAN) return fold<SHARERS>({}, [](Wide sum, Wide value) { return sum + value; });
        return fold<SHARERS>((*this)[0], [&](Wide best, Wide value) {
            return is_nan(value) || (reduction == Reduction::MAX ? value > best : best > value) ? value : best;
        });
    }
};

struct Reducing {
    const void* features;
    i64 size, crowded;  // the numbers of groups, and of crowded ones
    Reduction reduction;
    Dtype dtype;
    void* output;
    u32* overflow;  // lowered to the first group whose integer result does not fit
    Divisor width;
    Groups groups;

    template <class T, int SHARERS>
    __device__ void produce(u32 group, u64 channel) const {
        const Column<T> column{static_cast<const T*>(features) + channel, width.value,
                               groups.order + groups.starts[group], groups.members(group)};
        const auto result = column.template reduce<SHARERS>(reduction);
        if (threadIdx.x % SHARERS) return;
        const i64 i = group * width.value + channel;
        if (reduction == Reduction::MEAN) store_as(dtype, output, i, to_double(result) / column.count);
        else if (!store_as(dtype, output, i, result)) atomicMin(overflow, group);
    }
};

// The first warps take one value of a crowded group each. Each thread after them takes one value of another group.
template <class T>
__global__ void reduce_groups(const Reducing work) {
    const Bounded& bound = work.groups.size;
    const i64 crowded = bound.occupancy ? work.groups.tallies[CROWDED] : work.crowded;
    const i64 item = thread_rank() - 32 * crowded * work.width.value;
    if (item < 0) {
        const i64 warp = thread_rank() >> 5;
        work.produce<T, 32>(work.groups.crowded[work.width.quotient(warp)], work.width.remainder(warp));
    } else if (const i64 group = work.width.quotient(item); group < bound.count_or(work.size)) {
        if (work.groups.rows_with_key(group) <= CROWD) work.produce<T, 1>(group, work.width.remainder(item));
    } else if (group < bound.dirty_or(0)) {
        store_as(work.dtype, work.output, item, 0.0);  // fixed buffers hold floats
    }
}
