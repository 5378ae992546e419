// The cells around each point, and their weights in a multilinear interpolation. Cell c lies at position c.

#include "ops/rulebook/cuda/kernels/lookup.cuh"

constexpr int LINES = 1 << (DIMS - 1);

template <class Real>
struct Cornering {
    const Real* positions;  // [count, 1 + DIMS], with each point's frame first
    i64 count;
    int* rows;      // [2 * LINES, count], with the last axis running fastest
    Real* weights;  // the same
    i64* fault;     // optional: set by a position that is not finite, or a frame that is no whole number from 0
    CellIndex cells;
};

template <class Real>
__global__ void __launch_bounds__(256) find_corners(const Cornering<Real> job) {
    const i64 point = thread_rank();
    if (point >= job.count) return;
    i64 low[1 + DIMS];
    Real part[1 + DIMS];
    bool finite = true;
#pragma unroll
    for (int column = 0; column <= DIMS; ++column) {
        const Real position = job.positions[point * (1 + DIMS) + column], whole = floor(position);
        finite &= position - position == 0;
        part[column] = position - whole;
        low[column] = whole >= -1 && whole < Real(1ll << 31) ? i64(whole) : -2;  // from -2, no corner is in the grid
    }
    if (job.fault && (!finite || part[0] != 0 || job.positions[point * (1 + DIMS)] < 0)) *job.fault = 1;

    const u32 number = job.cells.leaf_from(low[DIMS]);
    u64 ids[LINES];
    bool wanted[LINES];
    Real shares[LINES];
    Node leaves[LINES] = {};
#pragma unroll
    for (int i = 0; i < LINES; ++i) {
        Line line;
        job.cells.narrow(line, 0, low[0]);
        shares[i] = 1;
#pragma unroll
        for (int column = 1; column < DIMS; ++column) {
            const int high = i >> (DIMS - 1 - column) & 1;
            job.cells.narrow(line, column, low[column] + high);
            shares[i] *= high ? part[column] : 1 - part[column];
        }
        ids[i] = line.first_leaf + number;
        wanted[i] = line.inside;
    }
    if (job.cells.has_rows()) job.cells.index.find(ids, wanted, leaves);
    int rows[2 * LINES];
#pragma unroll
    for (int k = 0; k < 2 * LINES; ++k) rows[k] = job.cells.row_in(leaves[k / 2], number, low[DIMS] + k % 2);
#pragma unroll
    for (int k = 0; k < 2 * LINES; ++k) {
        job.rows[k * job.count + point] = rows[k];
        job.weights[k * job.count + point] = finite ? shares[k / 2] * (k % 2 ? part[DIMS] : 1 - part[DIMS]) : 0;
    }
}
