// HDF5's shuffle and deflate filters: turns each chunk into a zlib stream (RFC 1950 and 1951) of its byte planes.
//
// A block of one warp takes a segment of a plane, and makes it one deflate block with a Huffman code of its own.
// An empty stored block follows, so that every segment ends on a byte. `plan_segments` finds the tokens and chooses
// the codes, which gives the sizes. `write_segments` can then write each segment straight to its final place.

#include "store/cuda/huffman.cuh"
#include "store/cuda/matches.cuh"
#include "store/cuda/sources.cuh"

// The two alphabets lie end to end: literals, the end of the block and lengths; and then distances.
constexpr int END_OF_BLOCK = 256, FIRST_LENGTH = 257, FIRST_DISTANCE = 286, DISTANCES = 30;
constexpr int SYMBOLS = 316;
constexpr u32 ADLER_MODULUS = 65521;

struct Plan {
    u8 lengths[SYMBOLS];
    u16 sum, weighted_sum;  // its share of the chunk's Adler-32
    int count;              // of its tokens
};

struct Deflate {
    const Source* sources;  // [count]
    Plan* plans;            // [segments]
    u16* tokens;            // [segments, SEGMENT_BYTES]
    i64* sizes;             // [segments]: each one's bytes, from `plan_segments`
    const i64* starts;      // [segments]: for `write_segments`, where each goes
    u32* out;               // zeroed
    int count;
};

// This block's segment.
struct Segment {
    int begin, end;      // in the text, which starts with the history
    int number, count;   // among its chunk's segments
    i64 place, chunk_bytes;  // where its text starts in the shuffled chunk, and that chunk's size
    const u8* bytes;
    int stride, present;  // of the text's bytes in the array; zeros follow them

    __device__ explicit Segment(const Deflate& job) {
        const Source array = source_of(job.sources, job.count, &Source::first_segment, blockIdx.x);
        const int per_plane = (array.chunk_length + SEGMENT_BYTES - 1) / SEGMENT_BYTES;
        const i64 per_line = (array.line_length + array.chunk_length - 1) / array.chunk_length;
        count = per_plane * array.itemsize;
        number = (blockIdx.x - array.first_segment) % count;
        const i64 chunk = (blockIdx.x - array.first_segment) / count;
        const i64 column = chunk % array.columns, line = chunk / array.columns / per_line;
        const int plane = number / per_plane, start = number % per_plane * SEGMENT_BYTES;
        begin = min(start, HISTORY_BYTES);
        end = begin + min(i64(SEGMENT_BYTES), array.chunk_length - start);
        place = plane * array.chunk_length + start - begin;
        chunk_bytes = array.itemsize * array.chunk_length;

        const i64 in_line = chunk / array.columns % per_line * array.chunk_length + start - begin;
        const i64 first_value = (line * array.line_length + in_line) * array.columns + column;
        bytes = array.values + first_value * array.itemsize + plane;
        stride = array.columns * array.itemsize;
        present = max(min(i64(end), array.line_length - in_line), i64(0));
    }

    __device__ bool is_first() const { return number == 0; }
    __device__ bool is_last() const { return number == count - 1; }

    __device__ void load(Text& text) const {
        constexpr int BATCH = 8;  // words in flight per lane
        for (int first = 4 * lane_id(); first <= end + FIRST_LOOK; first += 128 * BATCH) {
            u32 words[BATCH] = {};
#pragma unroll
            for (int i = 0; i < 4 * BATCH; ++i) {
                const int at = first + i / 4 * 128 + i % 4;
                words[i / 4] |= (at < present ? u32(bytes[at * stride]) : 0) << i % 4 * 8;
            }
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (first + 128 * i <= end + FIRST_LOOK) text.words[first / 4 + 32 * i] = words[i];
        }
        __syncwarp();
    }
};

struct Symbol {
    int number;
    Bits extra;
};

// Lengths and distances have a symbol for each value at first, and then 2^`fine` symbols for each power of two.
__device__ inline Symbol ranged_symbol(int first, int value, int fine) {
    const int extra = max(31 - __clz(value) - fine, 0);
    return {first + (extra << fine) + (value >> extra), {value & low_bits(extra), extra}};
}

__device__ inline Symbol symbol_of(int token) {
    if (token < LENGTH_TOKEN) return {token, {}};
    if (token > DISTANCE_TOKEN) return ranged_symbol(FIRST_DISTANCE, token - DISTANCE_TOKEN - 1, 1);
    const int length = token - LENGTH_TOKEN;
    return length == LONGEST_MATCH ? Symbol{FIRST_DISTANCE - 1, {}} : ranged_symbol(FIRST_LENGTH, length - 3, 2);
}

constexpr int TOKENS_PER_LANE = 2;  // whose bits fit one `Bits`

// Calls `use` with the symbols of a lane's tokens, from `first`.
template <class Use>
__device__ void for_symbols(const u16* tokens, int first, int count, Use use) {
    const u32 both = first < count ? *reinterpret_cast<const u32*>(tokens + first) : 0;
    if (first < count) use(symbol_of(both & 0xffff));
    if (first + 1 < count) use(symbol_of(both >> 16));
}

// A header gives the code lengths in a code of their own. Ours is fixed, with four bits for each of the lengths 0 to
// LONGEST_CODE and for the two kinds of runs of zeros.
constexpr int SHORT_RUN_CODE = 14, LONG_RUN_CODE = 15;

// What describes one symbol's length. The first zero of a run describes the whole run.
__device__ inline Bits length_bits(const u8* lengths, int symbol) {
    if (symbol >= SYMBOLS) return {};
    if (lengths[symbol]) return code_bits(lengths[symbol], 4);
    if (symbol > 0 && !lengths[symbol - 1]) return {};
    int zeros = 1;
    while (symbol + zeros < SYMBOLS && !lengths[symbol + zeros]) ++zeros;
    Bits bits{};
    for (int some; zeros >= 11; zeros -= some) {
        some = min(zeros, 138);
        bits = bits.then(code_bits(LONG_RUN_CODE, 4)).then({u64(some - 11), 7});
    }
    return bits.then(zeros >= 3 ? code_bits(SHORT_RUN_CODE, 4).then({u64(zeros - 3), 3}) : Bits{0, 4 * zeros});
}

// Calls `put` in all lanes together, with what comes before a segment's tokens.
template <class Put>
__device__ void for_header(const Segment& segment, const u8* lengths, Put put) {
    const Bits zlib_header{0x0178, 16}, dynamic_block{0b100, 3};
    const Bits sizes = Bits{FIRST_DISTANCE - 257, 5}.then({DISTANCES - 1, 5}).then({19 - 4, 4});
    // The lengths of the header's own 19 codes. In the format's order, 16 comes first, and 14 and 15 near the end.
    const Bits own_code{04444444444444440 | 4ull << 3 * 17, 3 * 19};
    const Bits opening = (segment.is_first() ? zlib_header : Bits{}).then(dynamic_block).then(sizes);
    put(lane_id() == 0 ? opening : lane_id() == 1 ? own_code : Bits{});
    for (int first = 0; first < SYMBOLS; first += 32) put(length_bits(lengths, first + lane_id()));
}

__device__ inline void note_adler_sums(const Segment& segment, const Text& text, Plan& plan) {
    u64 sum = 0, weighted_sum = 0;
    for (int at = segment.begin + 4 * lane_id(); at < segment.end; at += 128) {
        const u32 word = text.words[at / 4], bytes = dot_bytes(word, 0x01010101, 0);
        sum += bytes;
        weighted_sum += bytes * u64(segment.chunk_bytes - segment.place - at) - dot_bytes(word, 0x03020100, 0);
    }
    sum = warp_sum(sum), weighted_sum = warp_sum(weighted_sum);
    if (lane_id() == 0) plan.sum = sum % ADLER_MODULUS, plan.weighted_sum = weighted_sum % ADLER_MODULUS;
}

// The Adler-32 of the chunk whose segments have these plans, with its highest byte first.
__device__ inline Bits adler_bits(const Segment& segment, const Plan* plans) {
    u64 sum = 0, weighted_sum = 0;
    for (int i = lane_id(); i < segment.count; i += 32) sum += plans[i].sum, weighted_sum += plans[i].weighted_sum;
    const u64 low = (1 + warp_sum(sum)) % ADLER_MODULUS;
    const u64 high = (segment.chunk_bytes + warp_sum(weighted_sum)) % ADLER_MODULUS;
    return Bits{high >> 8, 8}.then({high & 0xff, 8}).then({low >> 8, 8}).then({low & 0xff, 8});
}

__global__ void __launch_bounds__(32) plan_segments(const Deflate job) {
    __shared__ union {
        Text text;
        Tree tree;
    } room;
    __shared__ u32 counts[SYMBOLS];
    __shared__ u8 lengths[SYMBOLS];
    const Segment segment(job);
    segment.load(room.text);
    Plan& plan = job.plans[blockIdx.x];
    u16* tokens = job.tokens + i64(blockIdx.x) * SEGMENT_BYTES;
    note_adler_sums(segment, room.text, plan);

    // A code needs two symbols, so the first two distances are counted once too often.
    const auto unwritten = [](int symbol) { return symbol == FIRST_DISTANCE || symbol == FIRST_DISTANCE + 1; };
    for (int i = lane_id(); i < SYMBOLS; i += 32) counts[i] = i == END_OF_BLOCK || unwritten(i);
    const int count = find_tokens(room.text, segment.begin, segment.end, tokens);
    u32 bits = 0;
    for (int first = TOKENS_PER_LANE * lane_id(); first < count; first += 32 * TOKENS_PER_LANE)
        for_symbols(tokens, first, count, [&](Symbol symbol) {
            atomicAdd(&counts[symbol.number], 1u);
            bits += symbol.extra.count;
        });
    __syncwarp();
    choose_lengths(room.tree, counts, FIRST_DISTANCE, lengths);
    choose_lengths(room.tree, counts + FIRST_DISTANCE, DISTANCES, lengths + FIRST_DISTANCE);

    for_header(segment, lengths, [&](Bits more) { bits += more.count; });
    for (int i = lane_id(); i < SYMBOLS; i += 32) {
        plan.lengths[i] = lengths[i];
        bits += (counts[i] - unwritten(i)) * lengths[i];
    }
    // The stored block has three bits and, from the next byte, four bytes. So has a chunk's Adler-32.
    const u32 bytes = (warp_sum(bits) + 3 + 7) / 8 + 4 + 4 * segment.is_last();
    if (lane_id() == 0) job.sizes[blockIdx.x] = bytes, plan.count = count;
}

// Appends the lanes' bits, in the lanes' order, to memory that holds zeros.
struct BitWriter {
    u32* out;
    i64 position;

    __device__ void put(Bits bits) {
        const int through = warp_inclusive_sum(bits.count);
        const i64 at = position + through - bits.count;
        u32* word = out + (at >> 5);
        if (const u32 first = u32(bits.value << (at & 31))) atomicOr(word, first);
        for (u64 rest = bits.value >> (32 - (at & 31)); rest; rest >>= 32) atomicOr(++word, u32(rest));
        position += __shfl_sync(ALL_LANES, through, 31);
    }

    // For bits that all lanes name.
    __device__ void put_once(Bits bits) { put(lane_id() == 0 ? bits : Bits{}); }
};

__global__ void __launch_bounds__(32) write_segments(const Deflate job) {
    __shared__ u16 codes[SYMBOLS];
    __shared__ u8 lengths[SYMBOLS];
    const Segment segment(job);
    const Plan& plan = job.plans[blockIdx.x];
    u16* tokens = job.tokens + i64(blockIdx.x) * SEGMENT_BYTES;
    for (int i = lane_id(); i < SYMBOLS; i += 32) lengths[i] = plan.lengths[i];
    __syncwarp();
    assign_codes(lengths, FIRST_DISTANCE, codes);
    assign_codes(lengths + FIRST_DISTANCE, DISTANCES, codes + FIRST_DISTANCE);
    const auto code_of = [&](int symbol) { return Bits{codes[symbol], lengths[symbol]}; };

    BitWriter writer{job.out, 8 * job.starts[blockIdx.x]};
    for_header(segment, lengths, [&](Bits bits) { writer.put(bits); });
    for (int first = 0, count = plan.count; first < count; first += 32 * TOKENS_PER_LANE) {
        Bits bits{};
        for_symbols(tokens, first + TOKENS_PER_LANE * lane_id(), count, [&](Symbol symbol) {
            bits = bits.then(code_of(symbol.number)).then(symbol.extra);
        });
        writer.put(bits);
    }
    const Bits stored_block{segment.is_last(), 3}, of_no_bytes{0xffff0000, 32};
    writer.put_once(code_of(END_OF_BLOCK).then(stored_block));
    writer.position += -writer.position & 7;
    writer.put_once(of_no_bytes);
    if (segment.is_last()) writer.put_once(adler_bits(segment, &plan - segment.number));
}
