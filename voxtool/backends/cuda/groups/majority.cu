// The most frequent value of each group of rows, the smallest on a tie. cpu/majority.py does the same.

#include "backends/cuda/numbers/divisor.cuh"
#include "backends/cuda/groups/groups.cuh"
#include "backends/cuda/numbers/numbers.cuh"

constexpr u64 TOP_BIT = 1ull << 63;

// Integers that order and equal each other as the values do. Every NaN is one value, and the largest.
__device__ inline u64 ordinal(u64 value) { return value; }
__device__ inline u64 ordinal(Exact value) { return (u64(value.high) << 32 | value.low) ^ TOP_BIT; }
__device__ inline u64 ordinal(double value) {
    if (is_nan(value)) return ~0ull;
    const i64 bits = value == 0 ? 0 : __double_as_longlong(value);
    return bits ^ (bits >> 63 | TOP_BIT);
}
template <class T>
__device__ u64 ordinal(T value) {
    return ordinal(widen(value));
}

// One distinct value of a crowded group: one of its members, counted from 1, and how many there are.
struct Tally {
    u32 member, count;
};

template <class T>
struct Vote {
    const T* values;    // [rows, width]
    i64 size, crowded;  // the numbers of groups, and of crowded ones
    bool ignoring;
    u64 ignored;  // the ordinal that wins only alone
    Dtype dtype;
    void* output;    // [size, width]
    u32* overflow;   // lowered to the first group whose winner does not fit in `dtype`
    Tally* tallies;  // scratch: two for each row, if any group is crowded
    Divisor width;
    Groups groups;

    __device__ T value(u32 group, u32 member, u64 column) const {
        return values[groups.order[groups.starts[group] + member] * width.value + column];
    }
    __device__ u32 weight(u64 key, u32 count) const { return ignoring && key == ignored ? 0 : count; }
    __device__ void elect(u32 group, u32 member, u64 column) const {
        if (!store_as(dtype, output, group * width.value + column, widen(value(group, member, column))))
            atomicMin(overflow, group);
    }

    // One thread counts the distinct values in ascending order, a pass each, until the rest are too few to win.
    __device__ void count_alone(u32 group, u64 column) const {
        const u32 members = groups.members(group);
        u32 winner = 0, most = 0;
        u64 least = 0;
        for (u32 left = members; left > most;) {
            u64 smallest = 0;
            u32 first = 0, count = 0;
#pragma unroll 4
            for (u32 member = 0; member < members; ++member) {
                const u64 key = ordinal(value(group, member, column));
                if (key >= least && (!count || key < smallest)) smallest = key, first = member, count = 0;
                count += key >= least && key == smallest;
            }
            if (weight(smallest, count) > most) winner = first, most = count;
            left -= count;
            least = smallest + 1;
        }
        elect(group, winner, column);
    }

    // The block calls visit(member, ordinal, weight) for each distinct value of a counted group.
    template <class Visit>
    __device__ void each_tally(u32 group, u64 column, Visit visit) const {
        const Tally* const table = tallies + 2 * u64(groups.starts[group]);
        for (u64 slot = threadIdx.x; slot < 2 * u64(groups.members(group)); slot += blockDim.x)
            if (const u32 member = __ldcg(&table[slot].member)) {
                const u64 key = ordinal(value(group, member - 1, column));
                visit(member - 1, key, weight(key, __ldcg(&table[slot].count)));
            }
        __syncthreads();
    }

    // A whole block counts in a hash table. Slots fill in any order, but the winner does not depend on it.
    __device__ void count_together(u32 group, u64 column) const {
        __shared__ u32 most, winner;
        __shared__ u64 smallest;
        const u64 members = groups.members(group), slots = 2 * members;
        Tally* const table = tallies + 2 * u64(groups.starts[group]);
        const auto key_of = [&](u32 member) { return ordinal(value(group, member, column)); };

        for (u64 slot = threadIdx.x; slot < slots; slot += blockDim.x) table[slot] = {0, 0};
        if (threadIdx.x == 0) most = 0, smallest = ~0ull;
        __syncthreads();
        for (u32 member = threadIdx.x; member < members; member += blockDim.x) {
            const u64 key = key_of(member);
            u64 slot = ((key ^ key >> 32) * 0x9e3779b97f4a7c15 >> 32) * slots >> 32;
            for (u32 held; (held = atomicCAS(&table[slot].member, 0, member + 1)) && key_of(held - 1) != key;)
                slot = slot + 1 < slots ? slot + 1 : 0;
            atomicMin(&table[slot].member, member + 1);  // 0.0 or -0.0, whichever comes first
            atomicAdd(&table[slot].count, 1u);
        }
        __syncthreads();
        each_tally(group, column, [&](u32, u64, u32 count) { atomicMax(&most, count); });
        each_tally(group, column, [&](u32, u64 key, u32 count) {
            if (count == most) atomicMin(&smallest, key);
        });
        each_tally(group, column, [&](u32 member, u64 key, u32) {
            if (key == smallest) winner = member;
        });
        if (threadIdx.x == 0) elect(group, winner, column);
        __syncthreads();
    }
};

// The first blocks take a crowded group each. Each thread after them takes one column of another group.
template <class T>
__global__ void majority(const Vote<T> vote) {
    if (blockIdx.x < vote.crowded) {
        for (u64 column = 0; column < vote.width.value; ++column)
            vote.count_together(vote.groups.crowded[blockIdx.x], column);
        return;
    }
    const i64 item = thread_rank() - vote.crowded * blockDim.x, group = vote.width.quotient(item);
    if (group < vote.size && vote.groups.rows_with_key(group) <= CROWD)
        vote.count_alone(group, vote.width.remainder(item));
}
