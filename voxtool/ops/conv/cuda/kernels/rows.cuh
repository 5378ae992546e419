// A warp's rows of a tile: where their inputs are, and where their sums go. The rows are a product's left operand.

#include "ops/conv/cuda/kernels/layer.cuh"

constexpr int CHUNKS = LINE_BYTES / CHUNK;

// WINDOW offsets of the table for a warp's ROWS rows, in shared memory. So many LANES gather a row together.
template <int ROWS, int LANES>
class TableWindow {
protected:
    // A warp gathers a line of COPY_ROWS rows with one instruction, and so of all its rows with COPIES.
    static constexpr int COPY_ROWS = 32 / LANES, COPIES = ROWS / COPY_ROWS;
    // One load of the table covers TOGETHER offsets, or one of the PARTS of an offset.
    static constexpr int TOGETHER = ROWS < 32 ? 32 / ROWS : 1, PARTS = (ROWS + 31) / 32;
    static constexpr int LOADS = (WINDOW + TOGETHER - 1) / TOGETHER;

public:
    using Sources = u32[WINDOW][ROWS];
    using Entries = u32[LOADS][PARTS];

    __device__ TableWindow(const Convolution& work, Sources* sources)
        : work(work), sources(*sources), own_sources(kept(lane_id() / LANES * COPIES)) {}

    // Starts loading the window of the table that begins at `offset`, for the rows from `first` on, of `rows`.
    __device__ void read(Entries& entries, int offset, u32 first, u32 rows) const {
        const int row = lane_id() % ROWS, own = lane_id() / ROWS;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int count = first + 32 * part + row < rows ? min(work.offsets - offset, WINDOW) : 0;
            const int* column = work.table + (offset + own) * work.table_stride + first + 32 * part + row;
#pragma unroll
            for (int i = 0; i < LOADS; ++i, column += TOGETHER * work.table_stride)
                entries[i][part] = TOGETHER * i + own < count ? __ldcs(column) : -1;
        }
    }

    // Makes that the window to gather from. Returns a bit for each offset that any of the rows has.
    __device__ u32 take(const Entries& entries) {
        u32 present = 0;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < LOADS * PARTS; ++i) {
            const int row = lane_id() % ROWS + i % PARTS * 32, k = i / PARTS * TOGETHER + lane_id() / ROWS;
            const u32 entry = entries[i / PARTS][i % PARTS];
            // The rows that one lane will gather lie side by side.
            if (k < WINDOW) sources[k][row % COPY_ROWS * COPIES + row / COPY_ROWS] = entry;
            present |= u32(entry < work.inputs) << k;
        }
        __syncwarp();
        return warp_or(present);
    }

    // The rows that this lane gathers at the window's kth offset.
    __device__ Run<u32, COPIES> sources_at(u32 k) const { return load_run<u32, COPIES>(&sources[k][own_sources]); }

protected:
    const Convolution& work;

private:
    Sources& sources;
    const u32 own_sources;
};

// A section's scales and biases in shared memory. From global memory, each run of a tile's store would wait for them.
struct Header {
    alignas(CHUNK) u8 bytes[2 * COLUMNS * sizeof(Sum)];

    // So many THREADS call it, from a multiple of that number on.
    template <int THREADS>
    __device__ void copy(const u8* packed) {
        static_assert(sizeof(bytes) <= THREADS * CHUNK);
        if (const u32 byte = threadIdx.x % THREADS * CHUNK; byte < sizeof(bytes))
            *reinterpret_cast<uint4*>(bytes + byte) = *reinterpret_cast<const uint4*>(packed + byte);
    }
};

constexpr int EIGHTS = COLUMNS / 8;
using Sums = Sum[PIECES][EIGHTS][4];

// The output rows of a lane's sums. Lane 4g + t has row g of every eight, in pieces of 16 that lie PIECE_STEP apart.
template <int PIECE_STEP>
class OwnRows {
public:
    __device__ OwnRows(const Convolution& work, u32 first, u32 rows) : work(work) {
#pragma unroll
        for (int i = 0; i < 2 * PIECES; ++i) {
            const u32 place = first + i / 2 * PIECE_STEP + i % 2 * 8 + lane_id() / 4;
            own[i] = place < rows ? output_row(work, place) : -1;
        }
    }

    // The lane has the tth of every four runs of channels.
    __device__ __forceinline__ void store(const Sums& sums, const u8* packed, int section) const {
        constexpr int RUN = run_length(COLUMNS);
#pragma unroll
        for (int run = 0; run < COLUMNS / (4 * RUN); ++run) {
            const Store<RUN> store(work, packed, section, (4 * run + lane_id() % 4) * RUN);
            store.with_whole_runs([&](bool whole) {
#pragma unroll
                for (int i = 0; i < 2 * PIECES; ++i)
                    if (own[i] >= 0)
                        store(whole, own[i],
                              [&](int c) { return sums[i / 2][(run * RUN + c) / 2][i % 2 * 2 + c % 2]; });
            });
        }
    }

private:
    const Convolution& work;
    int own[2 * PIECES];
};
