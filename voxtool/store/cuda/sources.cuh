// The arrays that are stored in one go, and how each is cut into chunks, byte planes and segments.

#include "backends/cuda/common/common.cuh"

// One array. The host writes these as rows of int64, in this order.
struct Source {
    const u8* values;  // C-contiguous, at a multiple of 4
    i64 nbytes;        // a multiple of 4
    i64 itemsize;
    i64 columns;        // if each column has chunks of its own, their number; else 1
    i64 line_length;    // a column's values form lines of this length, and no chunk spans two
    i64 chunk_length;   // the values of a chunk; zeros fill up the last of a line
    i64 first_segment;  // counted over all the arrays
    i64 first_span;     // likewise, of the checksums
};

// The last of `count` sources whose field `first` is at most `number`.
__device__ inline Source source_of(const Source* sources, int count, i64 Source::* first, i64 number) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        const int middle = (low + high) / 2;
        (sources[middle].*first <= number ? low : high) = middle;
    }
    return sources[low];
}
