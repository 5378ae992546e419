// Nonzero in three steps: pack the cells to bits, scan the counts, expand the bits to coordinates.
// Few shares need no scan: pack adds up the total, and each warp of expand the counts before its own.
// The array is read once. Each warp owns one share of consecutive cells, in both pack and expand.

#include "backends/cuda/numbers/divisor.cuh"
#include "backends/cuda/common/grid.cuh"

constexpr int THREADS = 256;
constexpr int SHARE = 8192, WORDS = SHARE / 32;
constexpr int MAX_RANK = 9;

// The 16 bytes at `offset`, with zeros beyond the array's end.
__device__ inline uint4 load_tail(const u8* array, i64 offset, i64 bytes) {
    if (offset + 16 <= bytes) return *reinterpret_cast<const uint4*>(array + offset);
    u64 low = 0, high = 0;
#pragma unroll 1
    for (i64 i = bytes - 1; i >= offset; --i) high = high << 8 | low >> 56, low = low << 8 | array[i];
    return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

// One bit for each cell of SIZE bytes: whether any of its significant bits is set.
template <int SIZE>
__device__ u32 test_cells(uint4 vector, u64 significant) {
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
    u32 flags = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if constexpr (SIZE == 1) {
            // Every bit is significant. Carries set the top bit of each nonzero byte; a product gathers the four.
            const u32 tops = (words[i] | (words[i] & 0x7f7f7f7f) + 0x7f7f7f7f) & 0x80808080;
            flags |= tops * 0x00204081 >> 28 << 4 * i;
        } else if constexpr (SIZE == 2) {
            flags |= u32((words[i] & u32(significant)) != 0) << 2 * i;
            flags |= u32((words[i] >> 16 & u32(significant)) != 0) << 2 * i + 1;
        } else {
            const u32 mask = SIZE > 4 && i % 2 ? significant >> 32 : significant;
            flags |= u32((words[i] & mask) != 0) << 4 * i / SIZE;
        }
    }
    return flags;
}

// Packs one share, whose i-th 16 bytes are load(i). Returns how many of this lane's cells are nonzero.
template <int SIZE, class Load>
__device__ u32 pack_share(Load load, u64 significant, u32* bits) {
    constexpr int PER_LANE = 16 / SIZE, BATCH = 4;  // BATCH loads in flight per thread
    u32 count = 0;
#pragma unroll 1
    for (u32 first = lane_id(); first < SHARE / PER_LANE; first += 32 * BATCH) {
        uint4 vectors[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; ++j) vectors[j] = load(first + 32 * j);
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            u32 flags = test_cells<SIZE>(vectors[j], significant);
            count += __popc(flags);
#pragma unroll
            for (int lanes = 1; lanes * PER_LANE < 32; lanes *= 2)
                flags |= __shfl_down_sync(ALL_LANES, flags, lanes) << lanes * PER_LANE;
            if (lane_id() * PER_LANE % 32 == 0) bits[first * PER_LANE / 32 + j * PER_LANE] = flags;
        }
    }
    return count;
}

// What the three kernels work on.
struct Nonzero {
    const u8* array;  // [cells], aligned to 16 bytes
    i64 cells, shares;
    u64 significant;  // the bits that make a cell nonzero
    u32* bits;        // [shares, WORDS]
    u32* counts;      // [shares]
    i64* first_rows;  // [shares]; null if there is no scan
    i64* total;       // may be null
    GridState* state;

    // Every lane of the warp must call it.
    __device__ i64 rows_before(i64 share) const {
        if (first_rows) return first_rows[share];
        u32 sum = 0;
#pragma unroll 8
        for (int earlier = lane_id(); earlier < share; earlier += 32) sum += counts[earlier];
        return warp_sum(sum);
    }
};

template <int SIZE>
__global__ void __launch_bounds__(THREADS) pack(const Nonzero job) {
    const i64 share = thread_rank() >> 5, left = job.cells - share * SHARE;
    if (left <= 0) return;
    const u8* const array = job.array + share * SHARE * SIZE;
    u32* const bits = job.bits + share * WORDS;
    const auto whole = [&](u32 i) { return __ldcs(reinterpret_cast<const uint4*>(array) + i); };
    const auto tail = [&](u32 i) { return load_tail(array, 16 * i, left * SIZE); };
    const u32 count = warp_sum(left >= SHARE ? pack_share<SIZE>(whole, job.significant, bits)
                                             : pack_share<SIZE>(tail, job.significant, bits));
    if (lane_id() > 0) return;
    job.counts[share] = count;
    if (job.first_rows || !job.total) return;
    // The high word counts the shares, so the last one knows the total. It leaves the state zeroed.
    const u64 added = 1ull << 32 | count, sum = atomicAdd(job.state->totals, added) + added;
    if (sum >> 32 == job.shares) job.state->totals[0] = 0, *job.total = u32(sum);
}

// A cooperative launch.
__global__ void scan_counts(const Nonzero job) {
    Grid grid(job.state);
    const u64 sum = grid.scan(
        job.shares, [&](i64 share) { return job.counts[share]; }, [](u32 count) { return count; },
        [&](i64 share, u32, u64 before) { job.first_rows[share] = before; });
    if (job.total && thread_rank() == 0) *job.total = sum;
    grid.release();
}

// One share's bits in shared memory, indexed so that any lane can find the n-th nonzero cell.
struct ShareIndex {
    uint4 vectors[WORDS / 4];
    u16 before[WORDS];  // the set bits in earlier words

    // Returns the number of set bits. Every lane of the warp must call it.
    __device__ int load(const uint4* bits) {
        const uint4 low = __ldcs(bits + 2 * lane_id()), high = __ldcs(bits + 2 * lane_id() + 1);
        vectors[2 * lane_id()] = low, vectors[2 * lane_id() + 1] = high;
        const u32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        int sums[9] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i + 1] = sums[i] + __popc(words[i]);
        const int through = warp_inclusive_sum(sums[8]);
#pragma unroll
        for (int i = 0; i < 8; ++i) before[8 * lane_id() + i] = through - sums[8] + sums[i];
        __syncwarp();
        return __shfl_sync(ALL_LANES, through, 31);
    }

    // The position of set bit number n: a binary search for its word, and another within that.
    __device__ int find(int n) const {
        int word = 0;
#pragma unroll
        for (int step = WORDS / 2; step; step /= 2) word += before[word + step] <= n ? step : 0;
        return 32 * word + nth_bit(reinterpret_cast<const u32*>(vectors)[word], n - before[word]);
    }
};

struct Listing {
    Nonzero found;
    i64* coords;  // [limit, RANK]
    u8* values;   // [limit] cells; may be null
    i64 limit;
    int cell_size;
    int split;  // 2^split warps take turns in each share
    Divisor shape[MAX_RANK];
};

template <class Cell>
__device__ void copy_as(void* to, i64 row, const void* from, i64 cell) {
    static_cast<Cell*>(to)[row] = static_cast<const Cell*>(from)[cell];
}

__device__ inline void copy_cell(int size, void* to, i64 row, const void* from, i64 cell) {
    if (size == 1) copy_as<u8>(to, row, from, cell);
    else if (size == 2) copy_as<u16>(to, row, from, cell);
    else if (size == 4) copy_as<u32>(to, row, from, cell);
    else if (size == 8) copy_as<u64>(to, row, from, cell);
    else copy_as<uint4>(to, row, from, cell);
}

// Writes the rows before `limit`, one nonzero cell to a lane.
template <int RANK>
__global__ void __launch_bounds__(THREADS) expand(const Listing job) {
    __shared__ ShareIndex indexes[THREADS / 32];
    __shared__ i64 stages[THREADS / 32][32 * RANK];  // rows pass through here, so that stores are contiguous
    ShareIndex& index = indexes[warp_id()];
    i64* const stage = stages[warp_id()];
    const i64 share = thread_rank() >> 5 >> job.split;
    if (share >= job.found.shares) return;

    const i64 first_row = min(job.found.rows_before(share), job.limit);
    const auto bits = reinterpret_cast<const uint4*>(job.found.bits + share * WORDS);
    const int count = min(i64(index.load(bits)), job.limit - first_row);
    const int step = 32 << job.split, first = (thread_rank() - lane_id()) & (step - 1);
    i64* coords = job.coords + (first_row + first) * RANK + lane_id();
    for (int done = first; done < count; done += step, coords += step * RANK) {
        if (const int n = done + lane_id(); n < count) {
            u64 cell = share * SHARE + index.find(n);
            if (job.values) copy_cell(job.cell_size, job.values, first_row + n, job.found.array, cell);
#pragma unroll
            for (int axis = RANK - 1; axis > 0; --axis) {
                stage[lane_id() * RANK + axis] = job.shape[axis].remainder(cell);
                cell = job.shape[axis].quotient(cell);
            }
            stage[lane_id() * RANK] = cell;
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 32 * RANK; i += 32)
            if (i + lane_id() < (count - done) * RANK) coords[i] = stage[i + lane_id()];
        __syncwarp();
    }
}
