// Orders a table's columns so that rows with the same offsets lie side by side, and a tile can skip more of them.
// The table has at most 32 offsets.
//
// A small table is one region. If neighbouring rows read neighbouring inputs, a large one may be divided into several,
// whose inputs the L2 cache can hold. Rows stay within their region. Its units of sorted rows are then ordered by how
// many offsets they have, so that blocks which take tiles in turn get equal work. The host defines REGION, in rows.

#include "backends/cuda/sorting/grid_sort.cuh"

struct TableSort {
    const int* table;      // [offsets, table_stride]
    const int* row_count;  // if not null, only this many of `rows` exist
    int* sorted;           // out: [offsets, sorted_stride]
    u32* order;            // out: [rows], the row of each sorted column
    GridState* state;
    u64* scratch;  // [2 * rows], and then RADIX_DIGITS words a block
    i64 table_stride;
    i64 sorted_stride;
    int offsets;
    int rows;
    int passes;       // how many bytes of a row's key to sort by; they must cover the number of its region
    bool in_regions;  // whether the layers are bound by memory, and so gain from regions
};

constexpr u32 THREADS = 1024, UNIT = 128;
static_assert(REGION % (8 * UNIT) == 0);

// The bits at even positions, side by side.
__device__ inline u32 even_bits(u32 bits) {
    bits &= 0x55555555;
    bits = (bits | bits >> 1) & 0x33333333;
    bits = (bits | bits >> 2) & 0x0f0f0f0f;
    bits = (bits | bits >> 4) & 0x00ff00ff;
    return (bits | bits >> 8) & 0x0000ffff;
}

// A mask's key, from the top bit down. Adjacent offsets say much the same, so every other one comes first.
// The key is a place in the Gray code, where neighbours differ in few bits.
__device__ inline u32 key_of(u32 mask, int offsets) {
    u32 key = (even_bits(mask) << offsets / 2 | even_bits(mask >> 1)) << (32 - offsets);
#pragma unroll
    for (int step = 1; step < 32; step <<= 1) key ^= key >> step;
    return key;
}

// Calls use(k, entry) for a row's 32 entries, whose loads are in flight together. Missing ones are negative.
template <class Use>
__device__ void for_each_entry(const TableSort& work, u32 row, Use use) {
    int entries[32];
#pragma unroll
    for (int k = 0; k < 32; ++k) entries[k] = k < work.offsets ? __ldg(work.table + k * work.table_stride + row) : -1;
#pragma unroll
    for (int k = 0; k < 32; ++k) use(k, entries[k]);
}

// Whether most rows read inputs near those of the next row. Every block looks at the same sample, and so agrees.
__device__ inline bool reads_in_order(const TableSort& work, u32 rows) {
    u32 least = -1;
    for_each_entry(work, rows / (THREADS / 32) * warp_id() + lane_id(),
                   [&](int, u32 entry) { least = min(least, entry); });
    const u32 next = __shfl_down_sync(ALL_LANES, least, 1);
    return __syncthreads_count(max(least, next) - min(least, next) < REGION / 32) > THREADS * 2 / 3;
}

// The last region has up to half as many rows more or fewer than the others.
struct Regions {
    u32 last;

    __device__ u32 of(u32 row) const { return min(row / REGION, last); }
    // A key that begins with the row's region, and has lost as many of its own last bits.
    __device__ u32 key(u32 row, u32 within) const { return (u64(of(row)) << 32 | within) >> (32 - __clz(last)); }
};

// The first `count` units of the sorted rows, which are whole. Any other rows stay in place. A whole warp calls each
// method.
struct Units {
    Regions regions;
    u32 count;
    u8* costs;

    // Regions begin with their heaviest and their lightest units in turn, so that the work changes gently. The last
    // one ends with its lightest.
    __device__ void measure(u32 unit, const u64* sorted) const {
        u32 mask = 0;
#pragma unroll
        for (u32 first = 0; first < UNIT; first += 32) mask |= sorted[unit * UNIT + first + lane_id()] >> 32;
        const u32 offsets = __popc(warp_or(mask));
        if (lane_id() == 0) costs[unit] = (regions.last - regions.of(unit * UNIT)) % 2 ? 32 - offsets : offsets;
    }

    // A unit follows those of its region that cost more, and the earlier ones that cost the same.
    __device__ u32 place_of(u32 unit) const {
        if (unit >= count) return unit;
        constexpr u32 SIZE = REGION / UNIT, LOADS = (SIZE * 3 / 2 + 255) / 256;
        const u32 region = regions.of(unit * UNIT), own = costs[unit];
        const u32 begin = region * SIZE, end = region == regions.last ? count : begin + SIZE;
        const u32 first = begin + 8 * lane_id();
        u64 eights[LOADS];
#pragma unroll
        for (u32 i = 0; i < LOADS; ++i)
            eights[i] = first + 256 * i < end ? *reinterpret_cast<const u64*>(costs + first + 256 * i) : 0;
        u32 before = 0;
#pragma unroll
        for (u32 i = 0; i < 8 * LOADS; ++i) {
            const u32 other = first + i / 8 * 256 + i % 8;
            before += other < end && u8(eights[i / 8] >> i % 8 * 8) + (other < unit) > own;
        }
        return begin + warp_count(before);
    }
};

// The sorted table is written this many offsets at a time.
constexpr int TOGETHER = 7;

// Copies a row's entries to their `place`. Scattered reads are dear, so only those in the `mask` are read.
__device__ inline void move_row(const TableSort& work, u32 row, u32 mask, u32 place, int first) {
    int entries[TOGETHER];
#pragma unroll
    for (int k = 0; k < TOGETHER; ++k)
        entries[k] = mask >> first >> k & 1 ? __ldg(work.table + (first + k) * work.table_stride + row) : -1;
#pragma unroll
    for (int k = 0; k < TOGETHER; ++k)
        if (first + k < work.offsets) __stcs(work.sorted + (first + k) * work.sorted_stride + place, entries[k]);
}

// The sort moves words that have a row's mask of offsets above its number.
__global__ void __launch_bounds__(THREADS) sort_table(const TableSort work) {
    Grid grid(work.state);
    const u32 rows = existing_rows(work.row_count, work.rows), wanted_regions = (rows + REGION / 2) / REGION;
    const Regions regions = {work.in_regions && wanted_regions > 1 && reads_in_order(work, rows) ? wanted_regions - 1
                                                                                                 : 0};
    u64 *const words = work.scratch, *const spare = words + work.rows;

    const WarpShare own(rows);
    for (u32 row = own.begin + lane_id(); row < own.end; row += 32) {
        u32 mask = 0;
        for_each_entry(work, row, [&](int k, int entry) { mask |= u32(entry >= 0) << k; });
        words[row] = u64(mask) << 32 | row;
    }
    const auto digit_of = [&](u64 word, int pass) {
        return regions.key(word, key_of(word >> 32, work.offsets)) >> 8 * (4 - work.passes + pass) & 255;
    };
    u32* const totals = reinterpret_cast<u32*>(spare + work.rows);
    const u64* const sorted = grid_sort<THREADS>(grid, rows, work.passes, words, spare, totals, digit_of);

    // In a large, undivided table, tiles with like masks share cached inputs, which is worth more than equal work.
    const bool is_undivided = wanted_regions > regions.last + 1;
    const Units units = {regions, is_undivided ? 0 : rows / UNIT,
                         reinterpret_cast<u8*>(sorted == words ? spare : words)};
    for (u32 unit = thread_rank() / 32; unit < units.count; unit += thread_count() / 32) units.measure(unit, sorted);
    grid.sync();

    // The cache holds all of a region's table, but only a few offsets of an undivided one.
    const int at_once = is_undivided ? TOGETHER : work.offsets;
    for (int begin = 0; begin < work.offsets; begin += at_once) {
        u64 ahead = thread_rank() < rows ? sorted[thread_rank()] : 0;
        for (i64 from = thread_rank(); from - lane_id() < rows; from += thread_count()) {
            const u32 row = u32(ahead), mask = ahead >> 32, place = units.place_of(from / UNIT) * UNIT + from % UNIT;
            if (from + thread_count() < rows) ahead = sorted[from + thread_count()];
            if (from >= rows) continue;
            if (begin == 0) work.order[place] = row;
            for (int first = begin; first < begin + at_once; first += TOGETHER) move_row(work, row, mask, place, first);
        }
    }
    grid.release();
}
