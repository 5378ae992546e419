// Rows grouped by key: what groups.cu builds, and what other kernels read. __init__.py owns the memory.

#include "backends/cuda/occupancy/occupancy.cuh"

constexpr int MAX_COLUMNS = 9;

// The key of a row that joins no group.
constexpr u64 NO_KEY = ~0ull;

// A group with more rows than this is crowded: many threads share the work on it.
constexpr u32 CROWD = 256;

// Indices into the tallies. The first three belong to the kernel that wrote the keys; UNPAIRED are bad rows.
enum TallyIndex { UNPAIRED = 2, MEMBERS, CROWDED, TALLIES };

struct Groups {
    const u64* row_keys;
    u32* starts;   // the rows of group g are order[starts[g]] up to order[starts[g + 1]]
    u32* order;    // ascending within each group, and set only for members; null if not wanted
    u32* any_row;  // in place of `order`: one row of each group
    u32* crowded;  // the crowded groups, in no fixed order
    i64 max_rows;  // only so many of a key's rows are members
    u32* tallies;
    Bounded rows, size;  // for fixed buffers: the numbers of rows and of groups

    // The keys ascend.
    __device__ u64 key(u32 group) const { return row_keys[order ? order[starts[group]] : any_row[group]]; }
    __device__ u32 rows_with_key(u32 group) const { return starts[group + 1] - starts[group]; }
    __device__ u32 members(u32 group) const { return min(rows_with_key(group), u32(max_rows)); }
};
