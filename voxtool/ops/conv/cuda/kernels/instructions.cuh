// The matrix, copy and conversion instructions, each behind a small function. The tests' emulator supplies its own.
//
// In a warp's product, lane 4g + t holds rows g and g + 8 of the left operand and of the sums, column g of the
// right operand, and columns 2t and 2t + 1 of the sums. An operand's register is one of four along the depth.

#include "backends/cuda/numbers/numbers.cuh"

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

#ifdef EMULATED
#include <instructions.h>
#else

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Tells the compiler what it cannot know of a pointer that was a number.
template <class T>
__device__ const T* in_global_memory(const T* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// array + row * pitch in one instruction, where the compiler makes up to three, even from mad.wide.
__device__ inline const u8* row_at(const u8* array, u32 row, u32 pitch) {
    asm("{.reg .b32 low, high; mov.b64 {low, high}, %0;"
        "mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high};}"
        : "+l"(array)
        : "r"(row), "r"(pitch));
    return in_global_memory(array);
}

// A load under a predicate. From `if (wanted)`, the compiler puts the address's arithmetic under it too, and doubles
// that.
template <int COUNT>
__device__ void load_if(u32 (&words)[COUNT], const void* from, bool wanted) {
    if constexpr (COUNT == 1)
        asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.b32 %0, [%1];}"
                     : "+r"(words[0])
                     : "l"(from), "r"(u32(wanted)));
    else if constexpr (COUNT == 2)
        asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%2];}"
                     : "+r"(words[0]), "+r"(words[1])
                     : "l"(from), "r"(u32(wanted)));
    else
        asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];}"
                     : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                     : "l"(from), "r"(u32(wanted)));
}

// The same for a store to shared memory.
__device__ inline void store_shared_if(bool wanted, uint2* to, uint2 value) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v2.b32 [%1], {%2, %3};}" ::"r"(u32(wanted)),
                 "r"(shared_address(to)), "r"(value.x), "r"(value.y)
                 : "memory");
}

// Starts bringing an address's line into the L2 cache.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Starts copying 16 bytes to shared memory; unless `wanted`, it writes zeros and `from` may be anything.
__device__ inline void start_copy(void* to, const void* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(wanted ? 16 : 0));
#else
    *static_cast<uint4*>(to) = wanted ? __ldg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

// Closes a group of copies.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's groups of copies are unfinished.
template <int PENDING>
__device__ void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// sm_90's barriers in shared memory. One goes through phases, each of which ends once its arrivals are all there.
struct alignas(8) PhaseBarrier {
    u64 state;
};

// Before the first use, and before a __syncthreads().
__device__ inline void open_barrier(PhaseBarrier* barrier, u32 arrivals) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(shared_address(barrier)),
        "r"(arrivals)
        : "memory");
}

// A branch in place of the predicate would make the compiler assume divergence.
__device__ inline void arrive_if(bool wanted, PhaseBarrier* barrier) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1];}" ::"r"(u32(wanted)),
                 "r"(shared_address(barrier))
                 : "memory");
}

// Arrives in the background, once the copies that this thread has started are done.
__device__ inline void arrive_after_copies(PhaseBarrier* barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Starts copying a multiple of 16 bytes to shared memory, which counts as one arrival when it is done.
__device__ inline void start_bulk_copy(void* to, const void* from, u32 bytes, PhaseBarrier* barrier) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(barrier))
        : "memory");
}

// Waits until the latest phase of this parity has ended. For a new barrier, an odd one has.
__device__ inline void await_phase(PhaseBarrier* barrier, u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(barrier)),
        "r"(parity)
        : "memory");
}

// A __syncthreads() among some of the block's warps. A kernel may have 15 such teams.
template <int THREADS>
__device__ void sync_team(u32 team = 0) {
    asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(THREADS) : "memory");
}

// Each thread of a group of four warps gives up registers, or waits for more, until it has COUNT.
template <int COUNT, bool MORE>
__device__ void set_registers() {
    if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Loads four matrices of 8 rows of 16 bytes from shared memory. Lane 8m + r names row r of matrix m, and lane
// 4g + t gets word t of each matrix's row g; with TRANSPOSED, the 16-bit values g of its rows 2t and 2t + 1.
template <bool TRANSPOSED = false>
__device__ uint4 load_matrices(const void* row) {
    uint4 m;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_address(row)));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_address(row)));
    return m;
}

#define FOUR_SUMS(s) "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
#define SHALLOW_PRODUCT(shape, type)                            \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type \
        ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "               \
        "{%0, %1, %2, %3};"                                     \
        : FOUR_SUMS(sums)                                       \
        : "r"(upper), "r"(lower), "r"(right))
#define DEEP_PRODUCT(shape, type)                               \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "             \
        "{%8, %9}, {%0, %1, %2, %3};"                           \
        : FOUR_SUMS(sums)                                       \
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right), "r"(deeper))

// Adds a warp's product of 16 rows and 8 columns, 16 bytes deep. T is Half, BFloat, or float for TF32.
template <class T>
__device__ void warp_product(float (&sums)[4], u32 upper, u32 lower, u32 right) {
    if constexpr (same<T, Half>) SHALLOW_PRODUCT("m16n8k8", "f16");
    else if constexpr (same<T, BFloat>) SHALLOW_PRODUCT("m16n8k8", "bf16");
    else SHALLOW_PRODUCT("m16n8k4", "tf32");
}

// The same, 32 bytes deep: left.x and left.y go with `right`, and left.z and left.w with `deeper`.
template <class T>
__device__ void warp_product(float (&sums)[4], uint4 left, u32 right, u32 deeper) {
#if __CUDA_ARCH__ >= 800
    if constexpr (same<T, Half>) DEEP_PRODUCT("m16n8k16", "f16");
    else if constexpr (same<T, BFloat>) DEEP_PRODUCT("m16n8k16", "bf16");
    else DEEP_PRODUCT("m16n8k8", "tf32");
#else
    warp_product<T>(sums, left.x, left.y, right);
    warp_product<T>(sums, left.z, left.w, deeper);
#endif
}

// sm_90a's products, by a group of four warps with the right operand in shared memory. They run in the background.

// After copies have arrived and before the barrier: lets a group's product see them.
__device__ inline void publish_to_group_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void begin_group_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_group_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ void await_group_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving a use of these sums across the wait before it.
__device__ inline void hold(float (&sums)[4]) { asm volatile("" : FOUR_SUMS(sums)::"memory"); }
// Makes the compiler work out a left operand here, before the products begin.
__device__ inline void hold(uint4& left) { asm volatile("" : "+r"(left.x), "+r"(left.y), "+r"(left.z), "+r"(left.w)); }

// Describes lines of WIDTH bytes that swizzled() has arranged, in panels that lie `panel_bytes` apart.
template <int WIDTH>
__device__ u64 describe_operand(const void* first, u32 panel_bytes = 16) {
    constexpr u64 SWIZZLE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3, EIGHT_LINES = 8 * WIDTH;
    return (shared_address(first) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16 | EIGHT_LINES >> 4 << 32 | SWIZZLE << 62;
}

// An instruction names every register of its sums, so each width is spelt out, 32 columns at a time.
#define SUMS_FROM(j) FOUR_SUMS(sums[j]), FOUR_SUMS(sums[j + 1]), FOUR_SUMS(sums[j + 2]), FOUR_SUMS(sums[j + 3])
#define SUMS_32 SUMS_FROM(0)
#define SUMS_64 SUMS_32, SUMS_FROM(4)
#define SUMS_96 SUMS_64, SUMS_FROM(8)
#define SUMS_128 SUMS_96, SUMS_FROM(12)
#define SUMS_256 SUMS_128, SUMS_FROM(16), SUMS_FROM(20), SUMS_FROM(24), SUMS_FROM(28)
#define TEN(tens)                                                                                                     \
    "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens \
    "8, %" #tens "9, "
#define NAMES_32 "%6, %7, %8, %9, " TEN(1) "%20, %21"
#define NAMES_64 NAMES_32 ", %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37"
#define NAMES_96 NAMES_64 ", %38, %39, " TEN(4) "%50, %51, %52, %53"
#define NAMES_128 NAMES_96 ", %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69"
#define NAMES_256 NAMES_128 ", " TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) TEN(12) "%130, %131, %132, %133"
// The left operand is named by `left_names`, and fills the first four places.
#define GROUP_PRODUCT(columns, depth, type, left_names, transposes, ...)                                       \
    asm volatile("{.reg .pred add; setp.ne.u32 add, %5, 0; wgmma.mma_async.sync.aligned.m64n" #columns depth   \
                 ".f32." type "." type " {" NAMES_##columns "}, " left_names ", %4, add, 1, 1" transposes ";}" \
                 : __VA_ARGS__, "+l"(right), "+r"(add), SUMS_##columns)
#define GROUP_PRODUCTS(...)                                               \
    {                                                                     \
        static_assert(EIGHTS == 32 || (EIGHTS <= 16 && EIGHTS % 4 == 0)); \
        if constexpr (EIGHTS == 4) GROUP_PRODUCT(32, __VA_ARGS__);        \
        else if constexpr (EIGHTS == 8) GROUP_PRODUCT(64, __VA_ARGS__);   \
        else if constexpr (EIGHTS == 12) GROUP_PRODUCT(96, __VA_ARGS__);  \
        else if constexpr (EIGHTS == 16) GROUP_PRODUCT(128, __VA_ARGS__); \
        else GROUP_PRODUCT(256, __VA_ARGS__);                             \
    }
#define FROM_SHARED(depth, type, transposes) \
    GROUP_PRODUCTS(depth, type, "%0", transposes, "+l"(left), "=r"(unused.x), "=r"(unused.y), "=r"(unused.z))
#define FROM_REGISTERS(depth, type, transposes) \
    GROUP_PRODUCTS(depth, type, "{%0, %1, %2, %3}", transposes, "+r"(left.x), "+r"(left.y), "+r"(left.z), "+r"(left.w))

// Starts adding a product of 64 rows and 8 * EIGHTS columns, 32 bytes deep. Warp w of the group holds the sums of
// rows 16w to 16w + 15. An operand's lines run along the depth, or with TRANSPOSED (16-bit only) across it.
template <class T, bool TRANSPOSED, int EIGHTS>
__device__ void start_group_product(float (&sums)[EIGHTS][4], u64 left, u64 right) {
    u32 add = 1;
    uint4 unused;
    if constexpr (same<T, float>) FROM_SHARED("k8", "tf32", "")
    else if constexpr (same<T, Half> && TRANSPOSED) FROM_SHARED("k16", "f16", ", 1, 1")
    else if constexpr (same<T, Half>) FROM_SHARED("k16", "f16", ", 0, 0")
    else if constexpr (TRANSPOSED) FROM_SHARED("k16", "bf16", ", 1, 1")
    else FROM_SHARED("k16", "bf16", ", 0, 0")
}

// The same with each warp's rows in registers as for warp_product(). They must not change until
// the product is done. Unless `add` is set, the product replaces the sums.
template <class T, int EIGHTS>
__device__ void start_group_product(float (&sums)[EIGHTS][4], uint4& left, u64 right, u32 add) {
    if constexpr (same<T, float>) FROM_REGISTERS("k8", "tf32", "")
    else if constexpr (same<T, Half>) FROM_REGISTERS("k16", "f16", ", 0")
    else FROM_REGISTERS("k16", "bf16", ", 0")
}

// Two values as bfloat16 in one word. Each is cut to the size of its half of `bounds`, and so is a NaN.
__device__ inline u32 bounded_bfloats(float low, float high, u32 bounds) {
    u32 word = 0;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#if __CUDA_ARCH__ >= 860
    asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(bounds));
#else
    asm("min.bf16x2 %0, %0, %1; max.bf16x2 %0, %0, %2;" : "+r"(word) : "r"(bounds), "r"(bounds | 0x80008000));
#endif
#endif
    return word;
}
__device__ inline float half_to_float(Half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

__device__ inline Half round_to_half(float value) {
    Half rounded;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    return rounded;
}

__device__ inline BFloat round_to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
    BFloat rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
    return rounded;
#else
    return {round_to_16_bits<7>(value)};
#endif
}

// The tensor cores would drop the bits that TF32 lacks, which biases every product towards zero.
__device__ inline float round_to_tf32(float value) {
    u32 rounded = __float_as_uint(value);
#if __CUDA_ARCH__ >= 800
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#endif
    return __uint_as_float(rounded);
}

#endif
