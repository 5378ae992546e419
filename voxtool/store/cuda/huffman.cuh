// Huffman codes as deflate defines them (RFC 1951, section 3.2.2), each made by one warp.

#include "backends/cuda/common/common.cuh"

constexpr int MOST_SYMBOLS = 286;
constexpr int LONGEST_CODE = 13;

// Bits to write, the first one lowest.
struct Bits {
    u64 value;
    int count;

    __device__ Bits then(Bits more) const { return {value | more.value << count, count + more.count}; }
};

// A Huffman code is written from its highest bit.
__device__ inline Bits code_bits(u32 code, int length) { return {__brev(code) >> (32 - length), length}; }

struct Tree {
    static constexpr int SYMBOL_BITS = 9;
    u32 used[MOST_SYMBOLS];    // each one's count, and then its symbol
    u32 leaves[MOST_SYMBOLS];  // the same, in rising order
    u32 weights[MOST_SYMBOLS];      // of the inner nodes
    u16 parents[2 * MOST_SYMBOLS];  // of the leaves, and then of the inner nodes

    // Returns the number of leaves.
    __device__ int sort_leaves(const u32* counts, int symbols) {
        int size = 0;
        for (int first = 0; first < symbols; first += 32) {
            const int symbol = first + lane_id();
            const u32 count = symbol < symbols ? counts[symbol] : 0;
            const u32 lanes = __ballot_sync(ALL_LANES, count);
            if (count) used[size + bits_below(lanes, lane_id())] = count << SYMBOL_BITS | symbol;
            size += __popc(lanes);
        }
        __syncwarp();
        for (int i = lane_id(); i < size; i += 32) {
            const u32 own = used[i];
            int rank = 0;
            for (int other = 0; other < size; ++other) rank += used[other] < own;
            leaves[rank] = own;
        }
        __syncwarp();
        return size;
    }

    // One lane joins the two lightest nodes until one is left. Inner nodes come about in rising order too.
    __device__ void join(int size, u32 least_weight) {
        for (int made = 0, leaf = 0, inner = 0; made < size - 1; ++made) {
            u32 sum = 0;
            for (int child = 0; child < 2; ++child) {
                const u32 of_leaf = leaf < size ? max(leaves[leaf] >> SYMBOL_BITS, least_weight) : ~0u;
                const u32 of_inner = inner < made ? weights[inner] : ~0u;
                parents[of_leaf <= of_inner ? leaf++ : size + inner++] = size + made;
                sum += min(of_leaf, of_inner);
            }
            weights[made] = sum;
        }
    }
};

// Gives each symbol that occurs a length. At least two must. While the tree is too deep, rare symbols count for more.
__device__ inline void choose_lengths(Tree& tree, const u32* counts, int symbols, u8* lengths) {
    for (int symbol = lane_id(); symbol < symbols; symbol += 32) lengths[symbol] = 0;
    const int size = tree.sort_leaves(counts, symbols);
    bool too_deep = true;
    for (u32 least_weight = 1; __any_sync(ALL_LANES, too_deep); least_weight *= 4) {
        if (lane_id() == 0) tree.join(size, least_weight);
        __syncwarp();
        too_deep = false;
        for (int leaf = lane_id(); leaf < size; leaf += 32) {
            int depth = 0;
            for (int node = leaf; node != 2 * size - 2; node = tree.parents[node]) ++depth;
            lengths[tree.leaves[leaf] & low_bits(Tree::SYMBOL_BITS)] = depth;
            too_deep |= depth > LONGEST_CODE;
        }
        __syncwarp();
    }
}

// The codes that these lengths stand for, ready to be written.
__device__ inline void assign_codes(const u8* lengths, int symbols, u16* codes) {
    u32 next = 0;
    for (int length = 1; length <= LONGEST_CODE; ++length, next *= 2)
        for (int first = 0; first < symbols; first += 32) {
            const int symbol = first + lane_id();
            const bool has_it = symbol < symbols && lengths[symbol] == length;
            const u32 lanes = __ballot_sync(ALL_LANES, has_it);
            if (has_it) codes[symbol] = code_bits(next + bits_below(lanes, lane_id()), length).value;
            next += __popc(lanes);
        }
    __syncwarp();
}
