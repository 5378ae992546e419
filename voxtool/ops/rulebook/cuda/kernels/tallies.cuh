// Counts the pairs of each tile while the rows come in another order, which spares a pass over their records.
//
// A tile has PARTS parts, each with one tally per group. A tally is one sector, with a byte for each offset, so a row
// adds its whole mask in one access.

#include "ops/rulebook/cuda/kernels/layer.cuh"

class Tallies {
public:
    __device__ explicit Tallies(const Layer& layer) : layer(layer) {}

    __device__ void clear() const {
#pragma unroll 1
        for (i64 i = thread_rank(); i < layer.tiles * PARTS * GROUPS * WORDS; i += thread_count())
            layer.staging.tallies[i] = 0;
    }

    // Whole warps must call it. A lane without a row has an empty mask.
    __device__ void add(u32 own_row, int group, u32 own_mask) const {
        const int word = lane_id() % WORDS;
#pragma unroll
        for (int first = 0; first < 32; first += 32 / WORDS) {
            const int owner = first + lane_id() / WORDS;
            const u32 row = __shfl_sync(ALL_LANES, own_row, owner);
            const u32 bits = __shfl_sync(ALL_LANES, own_mask, owner) >> word;
            add_to(tally(row / PART_ROWS, group) + word, (u64(bits >> 4) << 32 | bits) & 0x0101010101010101);
        }
    }

    // Leaves the counts where a PairCounter would have.
    __device__ void finish() const {
        const u32 tiles = layer.tiles;
        u64 pairs = 0;
#pragma unroll 1
        for (u32 i = thread_rank(); i < GROUPS * tiles * WORDS; i += u32(thread_count())) {
            const u32 word = i % WORDS, tile = i / WORDS % tiles, group = i / WORDS / tiles;
            u64 parts[PARTS];
#pragma unroll
            for (int part = 0; part < PARTS; ++part) parts[part] = tally(tile * PARTS + part, group)[word];
#pragma unroll
            for (int byte = 0; byte < 8; ++byte) {
                const int offset = byte % 4 * 8 + byte / 4 * 4 + word;  // as `add` spreads the bits
                u32 count = 0;
#pragma unroll
                for (int part = 0; part < PARTS; ++part) count += u8(parts[part] >> 8 * byte);
                if (offset < offsets_in(group)) layer.starts[(group * GROUP + offset) * layer.tiles + tile] = count;
                pairs += count;
            }
        }
        pairs = warp_count(pairs);
        if (lane_id() == 0) add_to(&layer.state->totals[ALL_PAIRS], pairs);
    }

private:
    static constexpr int PART_ROWS = 128, PARTS = TILE / PART_ROWS;  // a byte can count so many rows
    static constexpr int WORDS = 4;

    __device__ u64* tally(u32 part, int group) const { return layer.staging.tallies + (part * GROUPS + group) * WORDS; }

    const Layer& layer;
};
