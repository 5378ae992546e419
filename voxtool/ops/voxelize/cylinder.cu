// Radius, angle and height, by the steps of cylinder.py, which says why atan2 will not do.

#include "backends/cuda/numbers/numbers.cuh"

constexpr double PI = 3.141592653589793, TAN_PI_8 = 0.41421356237309503;
constexpr int TERMS = 21;

__device__ inline bool has_sign_bit(double value) { return __double_as_longlong(value) < 0; }

__device__ inline double angle_of(double x, double y) {
    const double across = fabs(x), up = fabs(y);
    const double low = up > across ? across : up, high = up > across ? up : across;
    const bool far = low > TAN_PI_8 * high;
    const double ratio = high == 0 ? 0 : far ? (low - high) / (low + high) : low / high;
    const double square = ratio * ratio;
    double series = 0;
#pragma unroll
    for (int term = TERMS - 1; term > 0; --term) series = (1.0 / (2 * term + 1) - series) * square;
    double angle = ratio - ratio * series + (far ? PI / 4 : 0);
    if (up > across) angle = PI / 2 - angle;
    if (has_sign_bit(x)) angle = PI - angle;
    return has_sign_bit(y) ? -angle : angle;
}

template <class T>
struct Cylinder {
    const T* points;    // [rows, width]
    double* positions;  // [rows, 3]
    i64 rows, width;
};

template <class T>
__global__ void cylindrical(const Cylinder<T> job) {
    const i64 row = thread_rank();
    if (row >= job.rows) return;
    const T* point = job.points + row * job.width;
    const double x = to_double(widen(point[0])), y = to_double(widen(point[1]));
    job.positions[3 * row] = sqrt(x * x + y * y);
    job.positions[3 * row + 1] = angle_of(x, y);
    job.positions[3 * row + 2] = to_double(widen(point[2]));
}
