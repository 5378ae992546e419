// The rank index: a set of cells that tells each member's position in sorted order, with no sort and no hash.
//
// It is a tree of 32-way bitmaps. A leaf holds one bit per cell, and has a 64-bit id; for plain keys that is
// key >> 5. The top level is dense. Each lower level stores only the nodes whose bit is set above, in id order,
// straight after the level above. Building it only ORs bits together, so the order of threads cannot matter.
// __init__.py chooses the depth and the sizes.

#include "backends/cuda/common/grid.cuh"

struct alignas(8) Node {
    u32 bits;
    u32 base;  // where the first child is in `nodes`; in a leaf, the rank that bit 0 would have

    __device__ bool has(int bit) const { return bits >> bit & 1; }
    __device__ u32 position_of(int bit) const { return base + bits_below(bits, bit); }
};

// Cells to add: the same `bits` in each wanted leaf, and `spill` in the leaf after it. A wanted leaf needs some bits.
template <int COUNT>
struct Marks {
    u64 id[COUNT];
    bool wanted[COUNT];
    u32 bits, spill;
    bool follows;  // whether the lane before wants these leaves too
};

// What a build found. The leaves are nodes[first_leaf] up to nodes[end_leaf], in id order.
struct Census {
    u64 cells;
    u32 first_leaf, end_leaf;
};

// A build that would need more nodes than 32 bits can number reports this many cells.
constexpr u64 TOO_MANY_CELLS = 1ull << 62;

struct RankIndex {
    Node* nodes;  // the first top_size must be zero before the first mark; for find(), so must nodes[-1]
    u64* ids;     // optional: the id of every node below the top level, for listing the cells
    i64 depth;    // the number of levels, leaves included
    i64 top_size;
    i64 capacity;

    // The leaves with these ids; empty where absent or not wanted. The loads of a level overlap.
    template <int COUNT>
    __device__ void find(const u64 (&id)[COUNT], const bool (&wanted)[COUNT], Node (&found)[COUNT]) const {
        const Node* from_empty = nodes - 1;  // loading an empty node takes fewer instructions than skipping a load
        int shift = 5 * (int(depth) - 1);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) found[i] = from_empty[wanted[i] ? low_word(id[i] >> shift) + 1 : 0];
#pragma unroll 1
        for (int level = 1; level < int(depth); ++level) {
            shift -= 5;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                // With the child's bit moved to the top, the sign tests it and the count includes it.
                const int through = found[i].bits << (~u32(id[i] >> shift) & 31);
                found[i] = from_empty[through < 0 ? found[i].base + __popc(through) : 0];
            }
        }
    }

    // A leaf that is known to exist.
    __device__ Node leaf(u64 id) const {
        u32 position[1];
        find_ancestors(Marks<1>{{id}, {true}}, int(depth) - 1, position);
        return nodes[position[0]];
    }

    // The id of nodes[position], within its level.
    __device__ u64 id_at(u32 position) const { return position < top_size ? position : ids[position - top_size]; }

    // Adds the marks to one level, and gives the position of the node that each met. Whole warps must call it.
    // `crowded` says that many rows share each word just above the leaves.
    template <int COUNT>
    __device__ void mark(int level, const Marks<COUNT>& marks, bool crowded, u32 (&position)[COUNT]) const {
        const int shift = 5 * (int(depth) - 2 - level);
        find_ancestors(marks, level, position);

        // Sorted rows come in runs that mark one word. Atomics on a word queue, so only a run's first lane makes one.
        u32 bits[COUNT], spill[COUNT];
        if (shift < 0) {
            const u32 joined = join_run(marks.bits, marks.follows);
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                bits[i] = marks.wanted[i] ? joined : 0;
                spill[i] = marks.wanted[i] ? marks.spill : 0;
            }
        } else {
            const u64 within_child = (1ull << shift) - 1;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                const u32 own = marks.wanted[i] ? 1u << (u32(marks.id[i] >> shift) & 31) : 0;
                const u32 before_next = marks.spill && !(~marks.id[i] & within_child) ? own : 0;
                bits[i] = (marks.follows ? 0 : own) | before_next << 1;
                spill[i] = before_next >> 31;
            }
            if (shift > 0) {  // runs are longer here
#pragma unroll
                for (int i = 0; i < COUNT; ++i) bits[i] &= ~same_as_before(position[i], bits[i]);
            }
            // Most rows find their bit already set. A stale word from the nearest cache only costs an atomic.
            if (shift > 0 || crowded) {
#pragma unroll
                for (int i = 0; i < COUNT; ++i) bits[i] &= bits[i] ? ~__ldca(&nodes[position[i]].bits) : 0;
            }
        }
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            Node* node = nodes + position[i];
            set_bits(&node[0].bits, bits[i]);
            if (marks.spill) set_bits(&node[1].bits, spill[i]);  // consecutive ids are neighbours in `nodes`
        }
    }

    // The same for one leaf. No bits add nothing.
    __device__ u32 mark(int level, u64 id, u32 bits, bool crowded = false) const {
        const bool follows = __shfl_up_sync(ALL_LANES, bits ? id : ~0ull, 1) == id && lane_id() > 0;
        u32 position[1];
        mark(level, Marks<1>{{id}, {bits != 0}, bits, 0, follows}, crowded, position);
        return position[0];
    }

    // Completes the index. The caller has marked level 0 and synchronised; mark_level(level) must repeat
    // those marks for each lower level. `with_ids` also fills `ids`. Ends with a sync.
    // The lowest and highest COPIES bits of a leaf are copies of its neighbours' cells, and are not counted.
    // With `self_ranked`, mark_level also sets the bases of the leaves, and the census has no count of cells.
    template <int COPIES = 0, class MarkLevel>
    __device__ Census build(Grid& grid, bool with_ids, MarkLevel mark_level, bool self_ranked = false) const {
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
                    if (!leaves && with_ids) name_children(first + i, bits, end + before);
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
            if (self_ranked && level == depth - 1) return {0, first, end};
        }
    }

private:
    // The positions of the nodes at `level` on the way to the wanted leaves. The levels above must be complete.
    template <int COUNT>
    __device__ void find_ancestors(const Marks<COUNT>& marks, int level, u32 (&position)[COUNT]) const {
        int shift = 5 * (int(depth) - 1);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) position[i] = low_word(marks.id[i] >> shift);
#pragma unroll 1
        for (; level > 0; --level) {
            shift -= 5;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                const Node node = marks.wanted[i] ? nodes[position[i]] : Node{};
                position[i] = node.position_of(u32(marks.id[i] >> shift) & 31);
            }
        }
    }

    // The bits that the lane before has for the same node.
    __device__ static u32 same_as_before(u32 position, u32 bits) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, bits, 1);
        return __shfl_up_sync(ALL_LANES, position, 1) == position && lane_id() > 0 ? earlier : 0;
    }

    // In the first lane of a run, the bits of all its lanes; in the others, none. Long runs are split.
    __device__ static u32 join_run(u32 bits, bool follows) {
        constexpr int LONGEST = 8;
        follows &= lane_id() % LONGEST > 0;
        if (const u32 followers = __ballot_sync(ALL_LANES, follows)) {
            const int later_in_run = __ffs(~(followers >> 1 >> lane_id())) - 1;
#pragma unroll
            for (int step = 1; step < LONGEST; step <<= 1) {
                const u32 later = __shfl_down_sync(ALL_LANES, bits, step);
                if (step <= later_in_run) bits |= later;
            }
        }
        return follows ? 0 : bits;
    }

    __device__ void name_children(u32 parent, u32 bits, u64 child) const {
        const u64 prefix = id_at(parent) << 5;
        for (; bits && child < u64(capacity); bits &= bits - 1) ids[child++ - top_size] = prefix | (__ffs(bits) - 1);
    }
};
