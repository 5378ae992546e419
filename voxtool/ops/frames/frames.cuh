// Rows and their frames.

#include "backends/cuda/common/common.cuh"

struct FrameRows {
    const int* coords;  // [rows, columns], with each row's frame first
    // The rows by frame, and then where each frame begins among them: [rows + frames + 1]. Null for one frame, or
    // for work that takes each row by itself.
    u32* order;
    i64* fault;  // optional: set if a row's frame is out of range
    int rows, columns, frames;

    __device__ u32 frame_of(i64 row) const {
        const u32 frame = coords[row * columns];
        if (frame >= u32(frames) && fault) *fault = 1;
        return min(frame, u32(frames - 1));
    }

    __device__ i64 row_at(i64 place) const { return order ? order[place] : place; }
    __device__ int start_of(int frame) const { return order ? order[i64(rows) + frame] : frame ? rows : 0; }
    __device__ int rows_in(int frame) const { return start_of(frame + 1) - start_of(frame); }
};
