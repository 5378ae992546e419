// The weight gradient in split float32 on sm_90. A group's TF32 products need lines that run along the pairs, and
// gathered rows run across them. So the block rewrites each stage's inputs as a panel, and splits them on the way.
// The output gradients go through registers.

#include "ops/conv/cuda/kernels/operands.cuh"
#include "ops/conv/cuda/kernels/split.cuh"

// The panel has a line for each input channel, with the leading parts of 32 pairs, and then as many with their
// corrections.
constexpr int PANEL_LINE = 128, PART_BYTES = REWRITING * INPUTS * PANEL_LINE;
static_assert(!REWRITING || (PAIRS == 32 && LAG == 0 && Right::LINE == 128));

class Panel {
public:
    __device__ Panel(u8* lines, Corner corner) : lines(lines) {
        const int chunk = threadIdx.x % 8, channel = threadIdx.x / 8 * 4;
        written = kept(swizzled(PANEL_LINE, channel, chunk * CHUNK));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            right_places[i] = kept(Right::at(pair_at(chunk, i), channel));
            left_places[i] = kept(Left::at(pair_at(2 * i, lane_id() % 4), corner.output + lane_id() / 4 * 2));
        }
    }

    // A thread takes four channels of the four pairs of a chunk. The whole block calls this.
    __device__ void write(const u8* inputs) const {
#pragma unroll
        for (int first = 0; first < INPUTS; first += THREADS / 2) {
            if (first + THREADS / 2 > INPUTS && first + threadIdx.x / 2 >= INPUTS) break;
            Run<float, 4> values[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) values[i] = load_run<float, 4>(inputs + Right::at(0, first) + right_places[i]);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const FourParts parts = split_four<true>(values[0][i], values[1][i], values[2][i], values[3][i]);
                u8* const to = lines + first * PANEL_LINE + (written ^ swizzled(PANEL_LINE, i, 0));
                *reinterpret_cast<uint4*>(to) = parts.leading;
                *reinterpret_cast<uint4*>(to + PART_BYTES) = parts.correction;
            }
        }
        publish_to_group_products();
        __syncthreads();
    }

    // Starts the products with a stage's output gradients. Unless `add` is set, they replace the sums.
    template <class S>
    __device__ void multiply(S (&sums)[PIECES][EIGHTS][4], const u8* outputs, bool add) const {
        const u64 right = describe_operand<PANEL_LINE>(lines);
        const auto load = [&](int step, int odd) {
            return load_run<float, 2>(outputs + (left_places[step] ^ Left::at(odd, 0)));
        };
        Run<float, 2> ahead[] = {load(0, 0), load(0, 1)};
        FourParts parts[2];
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            FourParts& left = parts[step % 2] = split_four<false>(ahead[0][0], ahead[0][1], ahead[1][0], ahead[1][1]);
            if (step < 3) ahead[0] = load(step + 1, 0), ahead[1] = load(step + 1, 1);
            start_split_product(sums[0], left, right + 2 * step, PART_BYTES, add || step);
        }
    }

private:
    // The pair at a word of a chunk of a line. In this order, neither operand's loads conflict in the banks.
    __device__ static int pair_at(int chunk, int word) { return (chunk + 2 * word) % 8 + 8 * word; }

    u8* const lines;
    u32 written, right_places[4], left_places[4];
};
