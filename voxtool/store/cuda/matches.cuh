// LZ77 by one warp: cuts bytes in shared memory into literals and matches, 32 positions at a time.

#include "backends/cuda/common/common.cuh"

constexpr int SEGMENT_BYTES = 16384;
constexpr int HISTORY_BYTES = 1024;  // before a segment, for its first matches; a multiple of 32
constexpr int HASH_BITS = 12;
constexpr int SHORTEST_MATCH = 4, LONGEST_MATCH = 258;
constexpr int FIRST_LOOK = 32;  // a lane follows its own match this far, and the whole warp then helps

struct Text {
    u32 words[(HISTORY_BYTES + SEGMENT_BYTES + FIRST_LOOK) / 4 + 1];
    u16 latest[1 << HASH_BITS];  // by the hash of four bytes, where they were last seen

    // The four bytes from any position.
    __device__ u32 word(u32 at, int skipped_words = 0) const {
        const u32* pair = words + at / 4 + skipped_words;
        return u32((u64(pair[1]) << 32 | pair[0]) >> at % 4 * 8);
    }

    // Notes the lanes' rising positions. Returns for each the latest one before it with the same hash, or else 0.
    __device__ int note(int at) {
        const u32 hash = word(at) * 0x9e3779b1u >> (32 - HASH_BITS);
        const u32 alike = __match_any_sync(ALL_LANES, hash), before = alike & low_bits(lane_id());
        const int in_warp = __shfl_sync(ALL_LANES, at, before ? 31 - __clz(before) : 0), in_table = latest[hash];
        __syncwarp();
        if (alike >> lane_id() == 1) latest[hash] = at;
        __syncwarp();
        return before ? in_warp : in_table;
    }

    // How many of BYTES from `at` equal those from `earlier`. No load waits for a comparison.
    template <int BYTES>
    __device__ int agreeing(int at, int earlier) const {
        u32 first_difference = 1;
        int length = BYTES;
#pragma unroll
        for (int i = BYTES / 4 - 1; i >= 0; --i)
            if (const u32 difference = word(at, i) ^ word(earlier, i)) first_difference = difference, length = 4 * i;
        return length + (__ffs(first_difference) - 1) / 8;
    }
};

// A token is a literal byte, or a match's length or distance plus one of these. A distance follows each length.
constexpr int LENGTH_TOKEN = 256, DISTANCE_TOKEN = 1024;

struct Match {
    int length, distance;
};

// The better of a run and the latest place with the same hash. Shorter than SHORTEST_MATCH, it is no match.
__device__ inline Match best_match(const Text& text, int at, int candidate, int end) {
    const int most = at > 0 ? end - at : 0;
    const int run = min(text.agreeing<FIRST_LOOK>(at, max(at - 1, 0)), most);
    const int repeat = min(text.agreeing<FIRST_LOOK>(at, candidate), most);
    return repeat > run ? Match{repeat, at - candidate} : Match{run, 1};
}

// The whole length of a match of at least FIRST_LOOK bytes, which all lanes name.
__device__ inline int whole_length(const Text& text, int at, int distance, int end) {
    const int most = min(LONGEST_MATCH, end - at), skipped = min(FIRST_LOOK + 8 * lane_id(), most);
    const int more = min(text.agreeing<8>(at + skipped, at + skipped - distance), most - skipped);
    return __shfl_sync(ALL_LANES, skipped + more, __ffs(__ballot_sync(ALL_LANES, more < 8)) - 1);
}

// Writes the tokens of the bytes from `begin` to `end`, and returns their number, which is at most that of the bytes.
// The same bytes give the same tokens on every run.
__device__ inline int find_tokens(Text& text, int begin, int end, u16* tokens) {
    for (int i = lane_id(); i < 1 << HASH_BITS; i += 32) text.latest[i] = 0;
    __syncwarp();
    for (int at = lane_id(); at < begin; at += 32) text.note(at);
    int count = 0;
    for (int first = begin; first < end;) {
        const int at = min(first + lane_id(), end);
        const Match match = best_match(text, at, text.note(at), end);
        // A literal and then a much longer match are the better choice.
        const int next_length = __shfl_down_sync(ALL_LANES, match.length, 1);
        u32 offers = __ballot_sync(ALL_LANES, match.length >= SHORTEST_MATCH && next_length <= match.length + 1);
        int taken = at < end, covered = 0;  // this lane's bytes: 1 for a literal, and 0 inside a match
        while (offers) {
            const int lane = __ffs(offers) - 1;
            int length = __shfl_sync(ALL_LANES, match.length, lane);
            if (length == FIRST_LOOK)
                length = whole_length(text, first + lane, __shfl_sync(ALL_LANES, match.distance, lane), end);
            covered = lane + length;
            if (lane_id() >= lane && lane_id() < covered) taken = lane_id() == lane ? length : 0;
            offers = covered < 32 ? offers & ~low_bits(covered) : 0;
        }
        const u32 takers = __ballot_sync(ALL_LANES, taken), matchers = __ballot_sync(ALL_LANES, taken > 1);
        u16* own = tokens + count + bits_below(takers, lane_id()) + bits_below(matchers, lane_id());
        if (taken) own[0] = taken > 1 ? LENGTH_TOKEN + taken : text.word(at) & 0xff;
        if (taken > 1) own[1] = DISTANCE_TOKEN + match.distance;
        count += __popc(takers) + __popc(matchers);
        first += max(covered, 32);
    }
    __syncwarp();
    return count;
}
