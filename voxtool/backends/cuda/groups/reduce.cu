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

// The features, whose rows from `split` on are in a second array.
template <class T>
struct Table {
    const T *first, *rest;
    u64 width;
    u32 split;

    __device__ const T* operator[](u32 row) const {
        return row < split ? first + row * width : rest + (row - split) * width;
    }
};

template <class Wide>
__device__ Wide extreme(Reduction reduction, Wide best, Wide value) {
    return is_nan(value) || (reduction == Reduction::MAX ? value > best : best > value) ? value : best;
}

// One column of the features, at the rows of one group.
template <class T>
struct Column {
    using Wide = decltype(widen(T{}));
    Table<T> table;
    u64 channel;
    const u32* rows;
    u32 count;

    // Past the end it repeats the last value, so that loads need no branch.
    __device__ Wide operator[](u32 i) const { return widen(table[rows[min(i, count - 1)]][channel]); }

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
        return fold<SHARERS>((*this)[0], [&](Wide best, Wide value) { return extreme(reduction, best, value); });
    }
};

// Neighbouring floats, which are loaded and stored together.
template <class T>
struct alignas(16) Piece {
    static constexpr int SPAN = 16 / sizeof(T);
    T values[SPAN];
};

__device__ inline void round_into(Half& to, double value) { to.bits = round_to_16_bits<10>(value); }
__device__ inline void round_into(BFloat& to, double value) { to.bits = round_to_16_bits<7>(value); }
__device__ inline void round_into(float& to, double value) { to = value; }
__device__ inline void round_into(double& to, double value) { to = value; }

struct Reducing {
    const void *features, *rest;
    i64 split;          // the first row that is in `rest`
    i64 size, crowded;  // the numbers of groups, and of crowded ones
    Reduction reduction;
    Dtype dtype;
    void* output;
    u32* overflow;  // lowered to the first group whose integer result does not fit
    Divisor width;
    Divisor pieces;  // the threads of a group: fewer than `width` if each takes a Piece, and keeps its type
    Groups groups;

    template <class T>
    __device__ Table<T> table() const {
        return {static_cast<const T*>(features), static_cast<const T*>(rest), width.value, u32(split)};
    }

    template <class T, int SHARERS>
    __device__ void produce(u32 group, u64 channel) const {
        const Column<T> column{table<T>(), channel, groups.order + groups.starts[group], groups.members(group)};
        const auto result = column.template reduce<SHARERS>(reduction);
        if (threadIdx.x % SHARERS) return;
        const i64 i = group * width.value + channel;
        if (reduction == Reduction::MEAN) store_as(dtype, output, i, to_double(result) / column.count);
        else if (!store_as(dtype, output, i, result)) atomicMin(overflow, group);
    }

    template <class T>
    __device__ void produce_piece(u32 group, u64 piece) const {
        constexpr int SPAN = Piece<T>::SPAN, BATCH = 2;  // loads in flight per thread
        const u32* const rows = groups.order + groups.starts[group];
        const u32 count = reduction == Reduction::FIRST ? 1 : groups.members(group);
        double results[SPAN] = {};
#pragma unroll 1
        for (u32 first = 0; first < count; first += BATCH) {
            Piece<T> loaded[BATCH];
#pragma unroll
            for (int j = 0; j < BATCH; ++j)
                loaded[j] = reinterpret_cast<const Piece<T>*>(table<T>()[rows[min(first + j, count - 1)]])[piece];
#pragma unroll
            for (int j = 0; j < BATCH; ++j) {
                if (first + j >= count) continue;
#pragma unroll
                for (int i = 0; i < SPAN; ++i) {
                    const double value = widen(loaded[j].values[i]);
                    if (reduction <= Reduction::MEAN) results[i] += value;
                    else results[i] = first + j ? extreme(reduction, results[i], value) : value;
                }
            }
        }
        if (reduction == Reduction::MEAN) {
#pragma unroll
            for (int i = 0; i < SPAN; ++i) results[i] /= count;
        }
        Piece<T> rounded;
#pragma unroll
        for (int i = 0; i < SPAN; ++i) round_into(rounded.values[i], results[i]);
        static_cast<Piece<T>*>(output)[group * pieces.value + piece] = rounded;
    }
};

// The first warps take one value of a crowded group each. Each thread after them takes one value, or one Piece, of
// another group.
template <class T>
__global__ void __launch_bounds__(256, 6) reduce_groups(const Reducing work) {
    constexpr bool IS_FLOAT = sizeof(widen(T{})) == sizeof(double);
    const Bounded& bound = work.groups.size;
    const i64 crowded = bound.occupancy ? work.groups.tallies[CROWDED] : work.crowded;
    const i64 item = thread_rank() - 32 * crowded * work.width.value;
    const bool in_pieces = work.pieces.value != work.width.value;
    if (item < 0) {
        const i64 warp = thread_rank() >> 5;
        work.produce<T, 32>(work.groups.crowded[work.width.quotient(warp)], work.width.remainder(warp));
    } else if (const i64 group = work.pieces.quotient(item); group < bound.count_or(work.size)) {
        if (work.groups.rows_with_key(group) > CROWD) return;
        if constexpr (IS_FLOAT)
            if (in_pieces) return work.produce_piece<T>(group, work.pieces.remainder(item));
        work.produce<T, 1>(group, work.width.remainder(item));
    } else if (group < bound.dirty_or(0)) {
        if (in_pieces) static_cast<Piece<T>*>(work.output)[item] = {};
        else store_as(work.dtype, work.output, item, 0.0);  // fixed buffers hold floats
    }
}
