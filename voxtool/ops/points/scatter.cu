// From points to voxels. The links are grouped by voxel first, so each sum is one fold in a fixed order.

#include "backends/cuda/groups/keys.cuh"
#include "ops/points/links.cuh"

constexpr int THREADS = 256;

enum Fold { TOTAL, MEAN, MAXIMUM };

struct Scattering {
    Links links;
    RowKeys keys;  // for each link; its index leads from a voxel to its group
    Groups groups;
    const void* values;  // [points, channels]
    void* outputs;       // [voxels, channels]
    Divisor pieces;
    int crowd_blocks;  // so many blocks come first, and take the crowded groups
    int lanes;         // there, the threads that take neighbouring pieces of one point: a power of two

    // The fold of one piece over every `step`-th of the links from order[begin] to order[end].
    template <Fold FOLD, class T>
    __device__ void fold(i64 piece, u32 begin, u32 end, u32 step, T (&total)[SPAN]) const {
        constexpr int BATCH = 4;  // links in flight
        for_each_channel([&](int i) { total[i] = FOLD == MAXIMUM ? minus_infinity() : 0; });
#pragma unroll 1
        for (u32 place = begin; place < end; place += BATCH * step) {
            Sum weights[BATCH];
            Piece loaded[BATCH];
#pragma unroll
            for (int j = 0; j < BATCH; ++j) {
                const u32 link = groups.order[min(place + j * step, end - 1)];
                weights[j] = links.weight_of(link);
                loaded[j] = piece_at(values, links.points.remainder(link) * pieces.value + piece);
            }
#pragma unroll
            for (int j = 0; j < BATCH; ++j)
                if (place + j * step < end)
                    for_each_channel(
                        [&](int i) { total[i] = joined<FOLD, T>(total[i], weights[j] * to_sum(loaded[j][i])); });
        }
    }

    template <Fold FOLD, class T>
    __device__ static T joined(T total, T value) {
        return FOLD == MAXIMUM ? larger(total, value) : total + value;
    }

    template <Fold FOLD, class T>
    __device__ void store(i64 voxel, i64 piece, const T (&total)[SPAN], u32 count) const {
        Sums sums;
        for_each_channel([&](int i) { sums[i] = !count ? 0 : FOLD == MEAN ? total[i] / count : total[i]; });
        store_piece(outputs, voxel * pieces.value + piece, sums);
    }

    // The whole block takes it, and adds in double, since there may be millions of links.
    template <Fold FOLD>
    __device__ void fold_crowded(u32 group) const {
        __shared__ double shared[THREADS][SPAN];
        const u32 strand = threadIdx.x / lanes, begin = groups.starts[group], end = groups.starts[group + 1];
        for (i64 first = 0; first < pieces.value; first += lanes) {
            const i64 piece = first + threadIdx.x % lanes;
            double total[SPAN];
            fold<FOLD>(piece, piece < pieces.value ? begin + strand : end, end, THREADS / lanes, total);
            for (int half = THREADS / 2; half >= lanes; half /= 2) {
                for_each_channel([&](int i) { shared[threadIdx.x][i] = total[i]; });
                __syncthreads();
                if (threadIdx.x < half)
                    for_each_channel([&](int i) { total[i] = joined<FOLD>(total[i], shared[threadIdx.x + half][i]); });
                __syncthreads();
            }
            if (strand == 0 && piece < pieces.value) store<FOLD>(groups.key(group), piece, total, end - begin);
        }
    }
};

__global__ void __launch_bounds__(THREADS) link_keys(const Scattering job) {
    const bool exists = thread_rank() < job.links.per_point * job.links.points.value;
    const int row = exists ? job.links.rows[thread_rank()] : -1;
    job.keys.put(exists, thread_rank(), exists && job.links.has_row(row) ? row : NO_KEY);
}

template <Fold FOLD>
__global__ void __launch_bounds__(THREADS) scatter_rows(const Scattering job) {
    const i64 item = thread_rank() - i64(job.crowd_blocks) * THREADS;
    if (item < 0) {
        for (u32 i = blockIdx.x; i < job.groups.tallies[CROWDED]; i += job.crowd_blocks)
            job.fold_crowded<FOLD>(job.groups.crowded[i]);
        return;
    }
    const i64 voxel = job.pieces.quotient(item), piece = job.pieces.remainder(item);
    if (voxel >= job.links.voxels) return;
    Node leaf[1];
    job.keys.index.find({u64(voxel >> 5)}, {true}, leaf);
    u32 begin = 0, end = 0;
    if (leaf[0].has(voxel & 31)) {
        const u32* starts = job.groups.starts + leaf[0].position_of(voxel & 31);
        begin = starts[0], end = starts[1];
    }
    if (end - begin > CROWD) return;
    Sum total[SPAN];
    job.fold<FOLD>(piece, begin, end, 1, total);
    job.store<FOLD>(voxel, piece, total, end - begin);
}
