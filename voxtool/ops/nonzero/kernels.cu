// Nonzero in three steps: pack the cells to bits, scan the counts, expand the bits to coordinates.
// The array is read once. Each warp owns one share of consecutive cells, in both pack and expand.

#include "backends/cuda/divisor.cuh"
#include "backends/cuda/grid.cuh"

constexpr int THREADS = 256;
constexpr int SHARE = 8192;
constexpr int MAX_RANK = 9;

// The 16 bytes at `offset`, with zeros beyond the array's end.
__device__ inline ulonglong2 load_vector(const u8* array, i64 offset, i64 bytes) {
    if (offset + 16 <= bytes) return __ldcs(reinterpret_cast<const ulonglong2*>(array + offset));
    ulonglong2 vector{};
#pragma unroll 1
    for (i64 i = bytes - 1; i >= offset; --i) vector = {vector.x << 8 | array[i], vector.y << 8 | vector.x >> 56};
    return vector;
}

// One bit for each cell of SIZE bytes: whether any of its significant bits is set.
template <int SIZE>
__device__ u32 test_cells(ulonglong2 vector, u64 significant) {
    if constexpr (SIZE == 16) return ((vector.x | vector.y) & significant) != 0;
    if constexpr (SIZE <= 4) significant = u32(significant);  // tells the compiler that 32 bits will do
    u32 flags = 0;
#pragma unroll
    for (int cell = 0; cell < 16 / SIZE; ++cell) {
        const int byte = cell * SIZE;
        flags |= u32(((byte < 8 ? vector.x : vector.y) >> byte % 8 * 8 & significant) != 0) << cell;
    }
    return flags;
}

// The array is aligned to 16 bytes. `bits` has room for whole shares.
template <int SIZE>
__global__ void __launch_bounds__(THREADS)
pack(const u8* array, i64 cells, u64 significant, u32* bits, u32* counts) {
    constexpr int PER_LANE = 16 / SIZE, PER_WARP = 32 * PER_LANE, BATCH = 4;  // BATCH loads in flight per thread
    const i64 share = thread_rank() >> 5;
    if (share * SHARE >= cells) return;

    u32 count = 0;
#pragma unroll 1
    for (int step = 0; step < SHARE; step += BATCH * PER_WARP) {
        const i64 first = share * SHARE + step + lane_id() * PER_LANE;
        ulonglong2 vectors[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; ++j) vectors[j] = load_vector(array, (first + j * PER_WARP) * SIZE, cells * SIZE);
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            u32 flags = test_cells<SIZE>(vectors[j], significant);
            count += __popc(flags);
#pragma unroll
            for (int lanes = 1; lanes * PER_LANE < 32; lanes *= 2)
                flags |= __shfl_down_sync(ALL_LANES, flags, lanes) << lanes * PER_LANE;
            if (lane_id() * PER_LANE % 32 == 0) bits[(first + j * PER_WARP) >> 5] = flags;
        }
    }
    count = warp_sum(count);
    if (lane_id() == 0) counts[share] = count;
}

// A cooperative launch. `total` may be null.
__global__ void scan_counts(const u32* counts, i64 shares, i64* first_rows, i64* total, GridState* state) {
    const u64 sum = Grid(state).scan(
        shares, [&](i64 share) { return counts[share]; }, [](u32 count) { return count; },
        [&](i64 share, u32, u64 before) { first_rows[share] = before; });
    if (total && thread_rank() == 0) *total = sum;
}

struct Axes {
    struct {
        Divisor stride, extent;
    } of[MAX_RANK];
};

template <int SIZE>
struct alignas(SIZE) Cell {
    u8 bytes[SIZE];
};

// Writes the rows before `limit`. `values` may be null.
template <int SIZE>
__global__ void __launch_bounds__(THREADS) expand(
    const u64* bits, const i64* first_rows, i64 shares, i64 limit, int rank, i64* coords, const Cell<SIZE>* array,
    Cell<SIZE>* values, const __grid_constant__ Axes axes) {
    constexpr int TILE = 32 * 64, TILES = SHARE / TILE;
    __shared__ u16 hits_of_warp[THREADS / 32][TILE];
    u16* const hits = hits_of_warp[warp_id()];
    const i64 share = thread_rank() >> 5;
    if (share >= shares) return;

    u64 words[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) words[tile] = __ldcs(bits + (share * TILES + tile) * 32 + lane_id());
    i64 row = min(first_rows[share], limit);

    // Each lane keeps to one axis, and neighbouring lanes write neighbouring values.
    const int rows_per_step = 32 / rank, own_row = lane_id() / rank, own_axis = lane_id() % rank;
    const auto axis = axes.of[own_axis];

#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
        const int own = __popcll(words[tile]), through = warp_inclusive_sum(own);
        int place = through - own;
        for (u64 word = words[tile]; word; word &= word - 1) hits[place++] = lane_id() * 64 + __ffsll(word) - 1;
        const int count = min(i64(__shfl_sync(ALL_LANES, through, 31)), limit - row);
        __syncwarp();

        const i64 first_cell = share * SHARE + tile * TILE;
        if (own_row < rows_per_step)
            for (int i = own_row; i < count; i += rows_per_step)
                coords[(row + i) * rank + own_axis] = axis.extent.remainder(axis.stride.quotient(first_cell + hits[i]));
        if (values)
            for (int i = lane_id(); i < count; i += 32) values[row + i] = array[first_cell + hits[i]];
        row += count;
        __syncwarp();
    }
}
