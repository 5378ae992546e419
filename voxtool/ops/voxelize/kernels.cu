// The keys of points' voxels. Points are contiguous rows of `width` values, with x, y and z first.

#include "backends/cuda/groups.cuh"
#include "backends/cuda/numbers.cuh"

__device__ inline bool is_finite(double value) { return (__double_as_longlong(value) >> 52 & 2047) != 2047; }

template <class T>
__device__ double position(T value) {
    return to_double(widen(value));
}

// As in lattice.py, one axis after another.
struct Lattice {
    struct {
        i64 column;
        double low, size, first;
        i64 extent;
    } axes[3];
};

// A point's frame is batch[row], or without that row / frame_rows.
// tallies counts the points that are not finite, out of range, and in a frame that does not exist.
template <class T, class Real>
__global__ void point_keys(const T* points, i64 rows, i64 width, const int* batch, u32 frames, u32 frame_rows,
                           u64* keys, u32* tallies, const Lattice lattice) {
    const i64 row = thread_rank();
    bool finite = true, inside = true, framed = true;
    if (row < rows) {
        u64 key = batch ? u32(batch[row]) : u32(row) / frame_rows;
        framed = key < frames;
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            const auto axis = lattice.axes[i];
            const double value = position(points[row * width + axis.column]);
            const double cell = floor((Real(value) - Real(axis.low)) / Real(axis.size)) - axis.first;
            finite &= is_finite(value);
            inside &= cell >= 0 && cell < axis.extent;
            key = key * axis.extent + (inside ? int(cell) : 0);
        }
        keys[row] = inside && framed ? key : NO_KEY;
    }
    const bool dropped[] = {!finite, finite && !inside, !framed};
#pragma unroll
    for (int reason = 0; reason < 3; ++reason) {
        const u32 count = __syncthreads_count(dropped[reason]);
        if (threadIdx.x == 0 && count) atomicAdd(tallies + reason, count);
    }
}

// A nonzero integer that orders finite doubles as they order themselves.
__device__ inline u64 ordinal(double value) {
    const i64 bits = __double_as_longlong(value);
    return bits ^ (bits >> 63 | i64(1ull << 63));
}

// Raises the zeroed bounds[2][3] to the ordinals of the finite points' largest -x, -y, -z and x, y, z.
template <class T>
__global__ void finite_bounds(const T* points, i64 rows, i64 width, u64* bounds) {
    u64 largest[6] = {};
    for (i64 row = thread_rank(); row < rows; row += thread_count()) {
        const T* point = points + row * width;
        const double xyz[] = {position(point[0]), position(point[1]), position(point[2])};
        if (!(is_finite(xyz[0]) && is_finite(xyz[1]) && is_finite(xyz[2]))) continue;
#pragma unroll
        for (int i = 0; i < 6; ++i) largest[i] = max(largest[i], ordinal(i < 3 ? -xyz[i] : xyz[i - 3]));
    }
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        for (int step = 16; step > 0; step >>= 1)
            largest[i] = max(largest[i], __shfl_xor_sync(ALL_LANES, largest[i], step));
        if (lane_id() == 0 && largest[i] > __ldcg(bounds + i)) atomicMax(bounds + i, largest[i]);
    }
}

// Keys that order the voxels by frame, and then by their first point.
__global__ void arrival_keys(i64 size, i64 rows, u64 frame_cells, u64* keys, const Groups voxels) {
    const i64 voxel = thread_rank();
    if (voxel < size) keys[voxel] = voxels.keys[voxel] / frame_cells * rows + voxels.order[voxels.starts[voxel]];
}

// The points' keys again, less those of each frame's voxels after the first max_voxels to arrive.
// A frame's voxels fill the same places in key order as in order of arrival.
__global__ void early_keys(const int* inverse, i64 rows, const int* arrivals, i64 max_voxels, u64 frame_cells,
                           u64* keys, const Groups voxels) {
    const i64 row = thread_rank();
    if (row >= rows) return;
    u64 key = NO_KEY;
    if (const int voxel = inverse[row]; voxel >= 0) {
        const i64 rival = arrivals[voxel] - max_voxels;
        const bool late = rival >= 0 && voxels.keys[rival] / frame_cells == voxels.keys[voxel] / frame_cells;
        if (!late) key = voxels.keys[voxel];
    }
    keys[row] = key;
}
