// How the kernels that multiply without tensor cores share a row's channels among LANES lanes.
//
// A lane has one unit: either GROUPS whole groups, or one of the PARTS of a group's outputs. It reads GROUP_INPUTS
// channels of each of its groups, and makes PART_OUTPUTS channels of each.

#include "ops/conv/cuda/kernels/elements.cuh"

constexpr int UNIT_INPUTS = GROUPS * GROUP_INPUTS, UNIT_OUTPUTS = GROUPS * PART_OUTPUTS;
constexpr int UNIT_WEIGHTS = UNIT_OUTPUTS * GROUP_INPUTS, ACROSS = 32 / LANES;
static_assert(GROUPS == 1 || PARTS == 1);

__device__ inline u32 unit_of(u32 section) { return section * LANES + lane_id() % LANES; }

// A unit's weights are numbered by output, and then by input. These are a weight's channels within the unit.
__device__ constexpr int output_of(int weight) { return weight / GROUP_INPUTS; }
__device__ constexpr int input_of(int weight) {
    return output_of(weight) / PART_OUTPUTS * GROUP_INPUTS + weight % GROUP_INPUTS;
}

// The longest runs, of at most a chunk, into which `count` channels divide.
__device__ constexpr int run_within(int count) { return (count & -count) < PER_CHUNK ? count & -count : PER_CHUNK; }

// COUNT channels of a row, which begin at a multiple of COUNT.
template <int COUNT>
class Channels {
public:
    // Unless `wanted`, they become zeros, and `from` may be anything.
    __device__ void load(const u8* from, bool wanted) {
#pragma unroll
        for (int i = 0; i < COUNT / RUN; ++i)
            if constexpr (RUN_BYTES >= 4) load_or_zero(words[i], from + i * RUN_BYTES, wanted);
            else words[i][0] = wanted ? reinterpret_cast<const u16*>(from)[i] : 0;
    }

    __device__ Sum operator[](int i) const {
        const u32* const word = words[i / RUN] + i % RUN * sizeof(Element) / 4;
        if constexpr (same<Element, Half>) return to_sum(Half{u16(*word >> i % RUN % 2 * 16)});
        else if constexpr (same<Element, BFloat>) return __uint_as_float(i % RUN % 2 ? *word & ~0xffffu : *word << 16);
        else if constexpr (same<Element, float>) return __uint_as_float(*word);
        else return __longlong_as_double(u64(word[1]) << 32 | word[0]);
    }

private:
    static constexpr int RUN = run_within(COUNT), RUN_BYTES = RUN * sizeof(Element);
    u32 words[COUNT / RUN][(RUN_BYTES + 3) / 4];
};
