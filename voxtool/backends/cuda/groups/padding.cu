// The rows of each group side by side. A row is `width` pieces, of the widest type that suits it.

#include "backends/cuda/numbers/divisor.cuh"
#include "backends/cuda/groups/groups.cuh"

template <class Piece>
struct Padding {
    const Piece* table;  // [rows, width]
    Piece* padded;       // [groups, slots, width]; zeros follow a group's members
    i64 count;           // the pieces of `padded`
    Divisor width, slots;
    Groups groups;
};

template <class Piece>
__global__ void pad_groups(const Padding<Piece> job) {
    const i64 place = thread_rank();
    if (place >= job.count) return;
    const u64 line = job.width.quotient(place), group = job.slots.quotient(line), slot = job.slots.remainder(line);
    Piece piece{};
    if (slot < job.groups.members(group)) {
        const u64 row = job.groups.order[job.groups.starts[group] + slot];
        piece = job.table[row * job.width.value + job.width.remainder(place)];
    }
    job.padded[place] = piece;
}
