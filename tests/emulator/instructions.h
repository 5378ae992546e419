// What ops/conv/cuda/kernels/instructions.cuh writes in PTX, as NVIDIA's manual defines it.
//
// Copies and group products happen as late as they may, at the wait, and a copy's target is poisoned until then.
// So a missing wait or barrier, or a stage that is refilled too soon, gives a wrong result.

#include <functional>
#include <map>
#include <vector>

namespace emulator {

// One thread's unfinished work, in groups.
struct Backlog {
    std::vector<std::function<void()>> work;
    std::vector<size_t> ends;

    void commit() { ends.push_back(work.size()); }
    void finish(size_t pending) {
        if (ends.size() <= pending) return;
        const size_t done = ends[ends.size() - pending - 1];
        for (size_t i = 0; i < done; ++i) work[i]();
        work.erase(work.begin(), work.begin() + done);
        ends.erase(ends.begin(), ends.end() - pending);
        for (size_t& end : ends) end -= done;
    }
};
static thread_local Backlog copies[1024], products[1024];

inline void check_aligned(const void* pointer, size_t bytes = 16) {
    if (size_t(pointer) % bytes) fprintf(stderr, "emulator: a misaligned access\n"), abort();
}

// Value i of a register, as the tensor cores read it.
template <class T>
float operand(u32 word, int i) {
    if constexpr (same<T, float>) return __uint_as_float(word & 0xffffe000);
    else return widen(T{u16(word >> 16 * i)});
}

// A value of an operand that describe_operand() has described.
template <class T, bool TRANSPOSED>
float shared_operand(u64 description, u32 across, u32 depth) {
    const u32 line = description >> 32, panel = u16(description >> 16) << 4, byte = across * sizeof(T);
    u32 at = u16(description) << 4, word = 0;
    at += TRANSPOSED ? byte / line * panel + depth * line + byte % line : across * line + depth * sizeof(T);
    memcpy(&word, shared + (at ^ (at >> 3 & (line - 16))), sizeof(T));
    return operand<T>(word, 0);
}

}  // namespace emulator

inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - emulator::shared; }

template <class T>
const T* in_global_memory(const T* pointer) { return pointer; }

inline const u8* row_at(const u8* array, u32 row, u32 pitch) { return array + u64(row) * pitch; }

template <int COUNT>
void load_if(u32 (&words)[COUNT], const void* from, bool wanted) {
    if (wanted) emulator::check_aligned(from, sizeof words);
    if (wanted) memcpy(words, from, sizeof words);
}

inline void prefetch(const void* address) { *static_cast<const volatile u8*>(address); }

inline void store_shared_if(bool wanted, uint2* to, uint2 value) {
    if (wanted) *to = value;
}

inline void start_copy(void* to, const void* from, bool wanted = true) {
    emulator::check_aligned(to);
    if (wanted) emulator::check_aligned(from);
    memset(to, 0xFF, 16);
    emulator::copies[threadIdx.x].work.push_back([=] { wanted ? memcpy(to, from, 16) : memset(to, 0, 16); });
}
inline void commit_copies() { emulator::copies[threadIdx.x].commit(); }
template <int PENDING>
void await_copies() { emulator::copies[threadIdx.x].finish(PENDING); }

// The copies that a phase waits for are made when someone finds that all its arrivals are there.
struct PhaseBarrier {
    u16 arrivals, missing;
    u32 phase;
};

namespace emulator {
static thread_local std::map<PhaseBarrier*, std::vector<std::function<void()>>> awaited;
static thread_local Barrier teams[15];
}  // namespace emulator

inline void open_barrier(PhaseBarrier* barrier, u32 arrivals) { *barrier = {u16(arrivals), u16(arrivals), 0}; }

inline void arrive(PhaseBarrier* barrier) {
    if (barrier->missing-- == 0) fprintf(stderr, "emulator: an arrival for a phase that has not begun\n"), abort();
    emulator::block->moved = true;
}

inline void arrive_if(bool wanted, PhaseBarrier* barrier) {
    if (wanted) arrive(barrier);
}

inline void arrive_after_copies(PhaseBarrier* barrier) {
    auto& started = emulator::copies[threadIdx.x].work;
    emulator::awaited[barrier].insert(emulator::awaited[barrier].end(), started.begin(), started.end());
    started.clear();
    arrive(barrier);
}

inline void start_bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier* barrier) {
    emulator::check_aligned(to), emulator::check_aligned(from);
    memset(to, 0xFF, bytes);
    emulator::awaited[barrier].push_back([=] { memcpy(to, from, bytes); });
    arrive(barrier);
}

inline void await_phase(PhaseBarrier* barrier, u32 parity) {
    while (barrier->phase % 2 == parity) {
        if (barrier->missing) {
            emulator::pause();
            continue;
        }
        for (const auto& copy : std::exchange(emulator::awaited[barrier], {})) copy();
        barrier->missing = barrier->arrivals, ++barrier->phase;
    }
    emulator::block->moved = true;
}

template <int COUNT, bool MORE>
void set_registers() {}

template <int THREADS>
void sync_team(u32 team = 0) {
    emulator::teams[team].alive = THREADS;
    emulator::arrive(emulator::teams[team]);
}

template <bool TRANSPOSED = false>
uint4 load_matrices(const void* row) {
    emulator::check_aligned(row);
    const auto* rows = emulator::exchange(~0u, row);
    const int g = lane_id() / 4, t = lane_id() % 4;
    u32 words[4];
    for (int m = 0; m < 4; ++m) {
        const auto half = [&](int r, int i) { return u32(reinterpret_cast<const u16*>(rows[8 * m + r])[i]); };
        words[m] = TRANSPOSED ? half(2 * t, g) | half(2 * t + 1, g) << 16 : half(g, 2 * t) | half(g, 2 * t + 1) << 16;
    }
    __syncwarp();
    return {words[0], words[1], words[2], words[3]};
}

template <class T>
void warp_product(float (&sums)[4], u32 upper, u32 lower, u32 right) {
    u64 left[4];
    memcpy(left, emulator::exchange(~0u, u64(lower) << 32 | upper) + lane_id() / 4 * 4, sizeof left);
    const auto* columns = emulator::exchange(~0u, right);
    for (int s = 0; s < 4; ++s)
        for (int t = 0; t < 4; ++t)
            for (int i = 0; i < 4 / sizeof(T); ++i)
                sums[s] += emulator::operand<T>(left[t] >> s / 2 * 32, i) *
                           emulator::operand<T>(columns[(lane_id() % 4 * 2 + s % 2) * 4 + t], i);
}

template <class T>
void warp_product(float (&sums)[4], uint4 left, u32 right, u32 deeper) {
    warp_product<T>(sums, left.x, left.y, right);
    warp_product<T>(sums, left.z, left.w, deeper);
}

inline void publish_to_group_products() {}
inline void begin_group_products() {}
inline void commit_group_products() { emulator::products[threadIdx.x].commit(); }
template <int PENDING>
void await_group_products() {
    emulator::products[threadIdx.x].finish(PENDING);
    __syncwarp();
}
inline void hold(float (&)[4]) {}
inline void hold(uint4&) {}

template <int WIDTH>
u64 describe_operand(const void* first, u32 panel_bytes = 16) {
    return shared_address(first) >> 4 | panel_bytes >> 4 << 16 | u64(WIDTH) << 32;
}

template <class T, bool TRANSPOSED, int EIGHTS>
void start_group_product(float (&sums)[EIGHTS][4], u64 left, u64 right) {
    const int row = warp_id() % 4 * 16 + lane_id() / 4, column = lane_id() % 4 * 2;
    constexpr auto read = emulator::shared_operand<T, TRANSPOSED>;
    emulator::products[threadIdx.x].work.push_back([=, &sums] {
        for (int depth = 0; depth < 32 / sizeof(T); ++depth) {
            const float rows[] = {read(left, row, depth), read(left, row + 8, depth)};
            for (int j = 0; j < 2 * EIGHTS; ++j) {
                const float value = read(right, j / 2 * 8 + column + j % 2, depth);
                for (int i = 0; i < 2; ++i) sums[j / 2][2 * i + j % 2] += rows[i] * value;
            }
        }
    });
}

template <class T, int EIGHTS>
void start_group_product(float (&sums)[EIGHTS][4], uint4& left, u64 right, u32 add) {
    u32 rows[2][8];  // The two rows of this lane's sums.
    const u32 words[] = {left.x, left.y, left.z, left.w};
    for (int i = 0; i < 4; ++i) {
        const auto* lanes = emulator::exchange(~0u, words[i]) + lane_id() / 4 * 4;
        for (int t = 0; t < 4; ++t) rows[i % 2][i / 2 * 4 + t] = lanes[t];
    }
    const int column = lane_id() % 4 * 2, per_word = 4 / sizeof(T);
    emulator::products[threadIdx.x].work.push_back([=, &sums] {
        if (!add) memset(sums, 0, sizeof sums);
        for (int depth = 0; depth < 32 / sizeof(T); ++depth)
            for (int j = 0; j < 2 * EIGHTS; ++j) {
                const float value = emulator::shared_operand<T, false>(right, j / 2 * 8 + column + j % 2, depth);
                for (int i = 0; i < 2; ++i)
                    sums[j / 2][2 * i + j % 2] += emulator::operand<T>(rows[i][depth / per_word], depth % per_word) * value;
            }
    });
}

inline float __fmul_rz(float a, float b) {
    const double exact = double(a) * b;
    const float nearest = exact;
    return fabs(nearest) > fabs(exact) ? nextafterf(nearest, 0) : nearest;
}

inline u32 bounded_bfloats(float low, float high, u32 bounds) {
    const auto bounded = [](u32 bits, u32 bound) { return (bits & 0x8000) | std::min(bits & 0x7fff, bound); };
    return bounded(round_to_16_bits<7>(low), bounds & 0xffff) | bounded(round_to_16_bits<7>(high), bounds >> 16) << 16;
}

inline float half_to_float(Half value) { return widen(value); }
inline Half round_to_half(float value) { return {round_to_16_bits<10>(value)}; }
inline BFloat round_to_bfloat(float value) { return {round_to_16_bits<7>(value)}; }
inline float round_to_tf32(float value) {
    return isfinite(value) ? __uint_as_float((__float_as_uint(value) + 0x1000) & 0xffffe000) : value;
}
