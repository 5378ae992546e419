// Renumbering the rows that a frame's arrays name, as they are copied into a batch's.

#include "backends/cuda/common/common.cuh"

template <class T>
struct Renumbering {
    const T* source;
    T* target;  // It may be the source.
    i64 lines, width, source_pitch, target_pitch, number;
};

// Adds `number` to every entry but -1.
template <class T>
__global__ void add_to_rows(const Renumbering<T> job) {
    const i64 i = thread_rank();
    if (i >= job.lines * job.width) return;
    const i64 line = i / job.width, column = i - line * job.width;
    const T row = job.source[line * job.source_pitch + column];
    job.target[line * job.target_pitch + column] = row < 0 ? row : T(row + job.number);
}

template <class T>
struct RunCopy {
    const T* source;  // two lines
    T* target;        // two lines
    const i64* runs;  // [3, run_count]: starts in the source, starts in the target, and the pairs before each
    i64 run_count, pairs, source_pitch, target_pitch, input_shift, output_shift;
};

// Each thread finds the run of one pair, and moves that pair.
template <class T>
__global__ void copy_runs(const RunCopy<T> job) {
    const i64 pair = thread_rank();
    if (pair >= job.pairs) return;
    const i64* before = job.runs + 2 * job.run_count;
    i64 run = 0;
    for (i64 end = job.run_count; end - run > 1;) {
        const i64 middle = (run + end) / 2;
        if (before[middle] <= pair) run = middle;
        else end = middle;
    }
    const T* source = job.source + job.runs[run] + (pair - before[run]);
    T* target = job.target + job.runs[job.run_count + run] + (pair - before[run]);
    target[0] = T(source[0] + job.input_shift);
    target[job.target_pitch] = T(source[job.source_pitch] + job.output_shift);
}
