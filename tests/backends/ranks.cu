// Ranks and lists plain keys with the rank index.

#include "backends/cuda/rank_index/rank_index.cuh"

struct Ranking {
    const u64* keys;
    i64 count;
    int* out;
    u64* listed;
    i64* cells;
    GridState* state;
    RankIndex index;
};

__global__ void ranks(const Ranking job) {
    const u64* keys = job.keys;
    const i64 count = job.count;
    const RankIndex& index = job.index;
    Grid grid(job.state);
    const auto mark = [&](int level) {
        for (i64 i = thread_rank(); i - lane_id() < count; i += thread_count()) {
            const u64 key = i < count ? keys[i] : 0;
            index.mark(level, key >> 5, u32(i < count) << (key & 31));
        }
    };
    mark(0);
    grid.sync();
    const Census census = index.build(grid, true, mark);
    *job.cells = census.cells;
    for (i64 i = thread_rank(); i < count; i += thread_count())
        job.out[i] = index.leaf(keys[i] >> 5).position_of(keys[i] & 31);
    for (i64 i = census.first_leaf + thread_rank(); i < census.end_leaf; i += thread_count())
        for (int bit = 0; bit < 32; ++bit)
            if (index.nodes[i].has(bit)) job.listed[index.nodes[i].position_of(bit)] = index.id_at(i) << 5 | bit;
}
