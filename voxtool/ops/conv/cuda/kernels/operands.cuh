// How the weight gradient's warps share a tile, and how a stage holds the two rows of each of its pairs.

#include "ops/conv/cuda/kernels/elements.cuh"

constexpr int WARPS = OUT_WARPS * IN_WARPS * PAIR_WARPS, THREADS = 32 * WARPS;
constexpr int PIECES = OUTPUTS / OUT_WARPS / 16, EIGHTS = INPUTS / IN_WARPS / 8, WARP_PAIRS = PAIRS / PAIR_WARPS;
// Values of 16 bits are transposed as they are loaded. Otherwise a lane takes runs of adjacent channels.
constexpr bool TRANSPOSING = sizeof(Element) == 2 && METHOD != SCALAR;
// Whether panel.cuh makes the products.
constexpr bool REWRITING = SPLIT && METHOD == GROUP;
static_assert(METHOD != GROUP ||
              ((TRANSPOSING || REWRITING) && PIECES == 1 && OUT_WARPS % 4 == 0 && IN_WARPS * PAIR_WARPS == 1));

using Sums = Sum[PIECES][EIGHTS][4];

// Eight lanes share 8 * COUNT channels, in runs that each lane loads at once. This is the jth channel of a lane.
template <int COUNT>
constexpr int LANE_RUN = COUNT % 4 == 0 ? 4 : 2;
template <int COUNT>
__device__ constexpr int dealt(int lane, int j) {
    return (j / LANE_RUN<COUNT> * 8 + lane) * LANE_RUN<COUNT> + j % LANE_RUN<COUNT>;
}

// CHANNELS values of each of PAIRS gathered rows, in panels of swizzled lines.
template <int CHANNELS>
struct Operand {
    static constexpr int ROW_BYTES = CHANNELS * sizeof(Element), BYTES = PAIRS * ROW_BYTES;
    static constexpr int LINE = ROW_BYTES % 128 == 0 ? 128 : ROW_BYTES % 64 == 0 ? 64 : 32, PANEL = PAIRS * LINE;

    __device__ static u32 at(u32 pair, u32 channel) {
        const u32 byte = channel * sizeof(Element);
        return byte / LINE * PANEL + swizzled(LINE, pair, byte % LINE);
    }

    // A thread copies the same chunk of every panel, for every TOGETHERth pair.
    static constexpr int CHUNKS = LINE / CHUNK, TOGETHER = THREADS / CHUNKS, COPIES = (PAIRS + TOGETHER - 1) / TOGETHER;
    static_assert(TOGETHER % 8 == 0, "the swizzle repeats after eight lines");

    // Takes the rows of `array` from `first_byte` on.
    __device__ Operand(const u8* array, u32 pitch, int row_bytes, int first_byte)
        : pitch(pitch), first_pair(kept(threadIdx.x / CHUNKS)) {
        const int byte = threadIdx.x % CHUNKS * CHUNK;
        from = kept(array + first_byte + byte);
        bytes_left = kept(row_bytes - first_byte - byte);
        place = kept(swizzled(LINE, first_pair, byte));
    }

    // Starts copying the rows of this thread's pairs. Those from `count` on become zeros.
    __device__ void gather(u8* to, const u32 (&rows)[COPIES], u32 count) const {
        if (PAIRS < TOGETHER && first_pair >= PAIRS) return;
#pragma unroll
        for (int panel = 0; panel < ROW_BYTES / LINE; ++panel) {
            const int left = panel * LINE < bytes_left ? count - first_pair : 0;
#pragma unroll
            for (int i = 0; i < COPIES; ++i)
                start_copy(to + place + panel * PANEL + i * TOGETHER * LINE,
                           row_at(from, rows[i], pitch) + panel * LINE, i * TOGETHER < left);
        }
    }

    // The values that are dealt to a lane, of the channels from `channel` on.
    template <int COUNT>
    __device__ static Run<Sum, COUNT> read(const u8* tile, u32 pair, u32 channel, int lane) {
        constexpr int STEP = LANE_RUN<COUNT> < PER_CHUNK ? LANE_RUN<COUNT> : PER_CHUNK;
        Run<Sum, COUNT> values;
#pragma unroll
        for (int first = 0; first < COUNT; first += STEP) {
            const auto run = load_run<Element, STEP>(tile + at(pair, channel + dealt<COUNT>(lane, first)));
#pragma unroll
            for (int i = 0; i < STEP; ++i) values[first + i] = to_sum(run[i]);
        }
        return values;
    }

    const u32 pitch, first_pair;
    const u8* from;
    int bytes_left;
    u32 place;
};
using Left = Operand<OUTPUTS>;
using Right = Operand<INPUTS>;
constexpr int STAGE_BYTES = Left::BYTES + Right::BYTES;

// Where a warp's part of a stage begins.
struct Corner {
    int output, input, pair;
};
