// Buffers of a fixed capacity, whose number of rows is known only on the GPU. __init__.py owns the memory.
//
// Beyond its count a buffer holds padding. A call restores that in just the rows that the call before used,
// so its work follows the counts, and not the capacity.

#include "backends/cuda/common/common.cuh"

enum class Fault : u32 { NONE, TOO_MANY, BAD_COUNT, BAD_ROWS };

struct alignas(16) Occupancy {
    int count;   // 0 after a fault
    int dirty;   // rows from `count` up to here need their padding restored
    int needed;  // the count, had there been no fault
    Fault fault;

    __device__ int written() const { return fault == Fault::NONE || fault == Fault::BAD_ROWS ? needed : 0; }
};

struct Bounded {
    Occupancy* occupancy;  // null where the host knows the count
    int* overflow;         // set by any fault
    i64 capacity;

    __device__ i64 count_or(i64 known) const { return occupancy ? occupancy->count : known; }
    __device__ i64 dirty_or(i64 known) const { return occupancy ? occupancy->dirty : known; }

    // What follows a call that had `written` rows, if this one needs so many.
    __device__ Occupancy after(int written, u64 needed) const {
        const bool fits = needed <= u64(capacity);
        const int count = fits ? needed : 0;
        return {count, max(count, written), int(min(needed, u64(0x7fffffff))), fits ? Fault::NONE : Fault::TOO_MANY};
    }

    // For one thread to call, once every thread has read what it needs of the old occupancy.
    __device__ void publish(Occupancy next) const {
        *occupancy = next;
        if (next.fault != Fault::NONE) *overflow = 1;
    }
    __device__ void reject_rows() const { publish({0, occupancy->dirty, occupancy->needed, Fault::BAD_ROWS}); }
};
