// The rank index: a set of cells that tells each member's position in sorted order, with no sort and no hash.
//
// It is a tree of 32-way bitmaps. A leaf holds one bit per cell, and has a 64-bit id; for plain keys that is
// key >> 5. The top level is dense. Each lower level stores only the nodes whose bit is set above, in id order,
// straight after the level above. Building it only ORs bits together, so the order of threads cannot matter.
// rank_index.py chooses the depth and the sizes.

#include "backends/cuda/grid.cuh"

struct alignas(8) Node {
    u32 bits;
    u32 base;  // where the first child is in `nodes`; in a leaf, the rank that bit 0 would have

    __device__ bool has(int bit) const { return bits >> bit & 1; }
    __device__ u32 position_of(int bit) const { return base + bits_below(bits, bit); }
};

// What a build found. The leaves are nodes[first_leaf] up to nodes[end_leaf], in id order.
struct Census {
    u64 cells;
    u32 first_leaf, end_leaf;
};

// A build that would need more nodes than 32 bits can number reports this many cells.
constexpr u64 TOO_MANY_CELLS = 1ull << 62;

struct RankIndex {
    Node* nodes;  // the first top_size must be zero before the first mark
    u64* ids;     // optional: the id of every node below the top level, for listing the cells
    i64 depth;    // the number of levels, leaves included
    i64 top_size;
    i64 capacity;

    // The leaves with these ids; empty where absent or not wanted. The loads of a level overlap.
    template <int COUNT>
    __device__ void find(const u64 (&id)[COUNT], const bool (&wanted)[COUNT], Node (&found)[COUNT]) const {
        int shift = 5 * (int(depth) - 1);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) found[i] = wanted[i] ? nodes[low_word(id[i] >> shift)] : Node{};
#pragma unroll 1
        while ((shift -= 5) >= 0) {
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                // With the child's bit moved to the top, the sign tests it and the count includes it.
                const int through = found[i].bits << (~u32(id[i] >> shift) & 31);
                found[i] = through < 0 ? nodes[found[i].base + __popc(through) - 1] : Node{};
            }
        }
    }

    // A leaf that is known to exist, and its position in `nodes`.
    __device__ Node leaf(u64 id) const { return nodes[leaf_position(id)]; }
    __device__ u32 leaf_position(u64 id) const { return ancestor(id, int(depth) - 1); }

    // The id of nodes[position], within its level.
    __device__ u64 id_at(u32 position) const { return position < top_size ? position : ids[position - top_size]; }

    // Adds `bits` of leaf `id` to one level. No bits add nothing. Every lane of the warp must call it.
    // `crowded` says that many rows share each word just above the leaves.
    __device__ void mark(int level, u64 id, u32 bits, bool crowded = false) const {
        const int shift = 5 * (int(depth) - 2 - level);
        constexpr int MERGED = 8;  // the most lanes that join their bits of a leaf
        // Sorted rows come in runs that mark one word. Atomics on a word queue, so only a run's first lane makes one.
        const u64 child = bits ? id >> max(shift, 0) : ~0ull;
        const bool follows =
            __shfl_up_sync(ALL_LANES, child, 1) == child && (lane_id() & (shift < 0 ? MERGED - 1 : 31)) && bits;
        if (shift >= 0) {
            bits = u32(bits != 0) << (child & 31);
        } else if (const u32 followers = __ballot_sync(ALL_LANES, follows)) {
            const int later_in_run = __ffs(~(followers >> 1 >> lane_id())) - 1;
#pragma unroll
            for (int step = 1; step < MERGED; step <<= 1) {
                const u32 later = __shfl_down_sync(ALL_LANES, bits, step);
                if (step <= later_in_run) bits |= later;
            }
        }
        if (follows || !bits) return;
        u32* word = &nodes[ancestor(id, level)].bits;
        // High in the tree, even shuffled rows share few words. Most find their bit already set.
        if (shift < !crowded || !(__ldcg(word) & bits)) set_bits(word, bits);
    }

    // Completes the index. The caller has marked level 0 and synchronised; mark_level(level) must repeat
    // those marks for each lower level. Ends with a sync.
    // The lowest and highest COPIES bits of a leaf are copies of its neighbours' cells, and are not counted.
    template <int COPIES = 0, class MarkLevel>
    __device__ Census build(Grid& grid, MarkLevel mark_level) const {
        u32 first = 0, end = top_size;
#pragma unroll 1
        for (int level = 1;; ++level) {
            const bool leaves = level == depth;
            const u32 counted = leaves ? ALL_LANES >> 2 * COPIES << COPIES : ALL_LANES;
            const u64 total = grid.scan(
                end - first, [&](i64 i) { return nodes[first + i].bits; },
                [&](u32 bits) { return u32(__popc(bits & counted)); },
                [&](i64 i, u32 bits, u64 before) {
                    if (!bits) return;
                    nodes[first + i].base = leaves ? before - bits_below(bits, COPIES) : end + before;
                    if (!leaves && ids) name_children(first + i, bits, end + before);
                });
            if (leaves) {
                grid.sync();
                return {total, first, end};
            }
            if (end + total > u64(capacity)) return {TOO_MANY_CELLS, 0, 0};
            first = end;
            end += total;
#pragma unroll 1
            for (i64 i = first + thread_rank(); i < end; i += thread_count()) nodes[i] = Node{};
            grid.sync();
            mark_level(level);
            grid.sync();
        }
    }

private:
    // The position of the node at `level` on the way to leaf `id`. The levels above must be complete.
    __device__ u32 ancestor(u64 id, int level) const {
        int shift = 5 * (int(depth) - 1);
        u32 position = low_word(id >> shift);
#pragma unroll 1
        for (; level > 0; --level) {
            const Node node = nodes[position];
            position = node.position_of(u32(id >> (shift -= 5)) & 31);
        }
        return position;
    }

    __device__ void name_children(u32 parent, u32 bits, u64 child) const {
        const u64 prefix = id_at(parent) << 5;
        for (; bits && child < u64(capacity); bits &= bits - 1) ids[child++ - top_size] = prefix | (__ffs(bits) - 1);
    }
};
