// The keys of points' voxels. Points are contiguous rows of `width` values, with x, y and z first.

#include "backends/cuda/groups/keys.cuh"
#include "backends/cuda/numbers/numbers.cuh"

__device__ inline bool is_finite(double value) { return (__double_as_longlong(value) >> 52 & 2047) != 2047; }

template <class T>
__device__ double position(T value) {
    return to_double(widen(value));
}

// As in lattice.py.
struct Lattice {
    i64 dims, columns[4];
    double low[4], size[4], first[4];
    i64 shape[4];
    bool clamp;
};

template <class T>
struct Keying {
    const T* points;
    i64 rows, width;
    Bounded bounded_rows;
    const int* batch;  // each point's frame; without it, that is row / frame_rows
    u32 frames, frame_rows;
    RowKeys keys;
    u32* tallies;  // the points that are not finite, out of range, and in a frame that does not exist
    Lattice lattice;
};

template <class T, class Real>
__global__ void point_keys(const Keying<T> job) {
    const Lattice& lattice = job.lattice;
    const i64 row = thread_rank(), rows = job.bounded_rows.count_or(job.rows);
    if (row - threadIdx.x >= rows) return;
    bool finite = true, inside = true, framed = true;
    u64 key = 0;
    if (row < rows) {
        key = job.batch ? u32(job.batch[row]) : u32(row) / job.frame_rows;
        framed = key < job.frames;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (i >= lattice.dims) continue;
            const double value = position(job.points[row * job.width + lattice.columns[i]]);
            double cell = floor((Real(value) - Real(lattice.low[i])) / Real(lattice.size[i])) - lattice.first[i];
            if (lattice.clamp && is_finite(value)) cell = fmin(fmax(cell, 0.0), lattice.shape[i] - 1.0);
            finite &= is_finite(value);
            inside &= cell >= 0 && cell < lattice.shape[i];
            key = key * lattice.shape[i] + (inside ? int(cell) : 0);
        }
    }
    job.keys.put(row < rows, row, inside && framed ? key : NO_KEY);
    const bool dropped[] = {!finite, finite && !inside, !framed};
#pragma unroll
    for (int reason = 0; reason < 3; ++reason) {
        const u32 count = __syncthreads_count(dropped[reason]);
        if (threadIdx.x == 0 && count) atomicAdd(job.tallies + reason, count);
    }
}

// A nonzero integer that orders finite doubles as they order themselves.
__device__ inline u64 ordinal(double value) {
    const i64 bits = __double_as_longlong(value);
    return bits ^ (bits >> 63 | i64(1ull << 63));
}

template <class T>
struct Bounding {
    const T* points;
    i64 rows, width;
    u64* bounds;
};

// Raises the zeroed bounds[2][3] to the ordinals of the finite points' largest -x, -y, -z and x, y, z.
template <class T>
__global__ void finite_bounds(const Bounding<T> job) {
    u64 largest[6] = {};
    for (i64 row = thread_rank(); row < job.rows; row += thread_count()) {
        const T* point = job.points + row * job.width;
        const double xyz[] = {position(point[0]), position(point[1]), position(point[2])};
        if (!(is_finite(xyz[0]) && is_finite(xyz[1]) && is_finite(xyz[2]))) continue;
#pragma unroll
        for (int i = 0; i < 6; ++i) largest[i] = max(largest[i], ordinal(i < 3 ? -xyz[i] : xyz[i - 3]));
    }
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        for (int step = 16; step > 0; step >>= 1)
            largest[i] = max(largest[i], __shfl_xor_sync(ALL_LANES, largest[i], step));
        if (lane_id() == 0 && largest[i] > __ldcg(job.bounds + i)) atomicMax(job.bounds + i, largest[i]);
    }
}

// For keeping only each frame's first max_voxels voxels to arrive.
struct Capping {
    Groups voxels;
    const int* inverse;   // each point's voxel
    const int* arrivals;  // each voxel's place in the order of arrival_keys
    i64 size, rows, max_voxels;
    u64 frame_cells;
    RowKeys keys;

    __device__ u64 frame_of(i64 voxel) const { return voxels.key(voxel) / frame_cells; }
};

// Keys that order the voxels by frame, and then by their first point.
__global__ void arrival_keys(const Capping job) {
    const i64 voxel = thread_rank();
    const bool exists = voxel < job.voxels.size.count_or(job.size);
    job.keys.put(exists, voxel,
                 exists ? job.frame_of(voxel) * job.rows + job.voxels.order[job.voxels.starts[voxel]] : 0);
}

// The points' keys again, less those of the late voxels.
// A frame's voxels fill the same places in key order as in order of arrival.
__global__ void early_keys(const Capping job) {
    const i64 row = thread_rank();
    const bool exists = row < job.voxels.rows.count_or(job.rows);
    u64 key = NO_KEY;
    if (const int voxel = exists ? job.inverse[row] : -1; voxel >= 0) {
        const i64 rival = job.arrivals[voxel] - job.max_voxels;
        if (rival < 0 || job.frame_of(rival) != job.frame_of(voxel)) key = job.voxels.key(voxel);
    }
    job.keys.put(exists, row, key);
}
