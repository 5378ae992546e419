// Enough of CUDA for g++ to run the project's kernels on the CPU.
//
// A block's threads are fibers, which switch only at barriers, warp operations and poll(). Ordinary launches run
// their blocks one after another; cooperative launches give each block a system thread. This finds wrong logic and
// missing participants. It says nothing about speed or memory ordering: only a GPU does.

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <initializer_list>
#include <type_traits>
#include <utility>

#define EMULATED
#define __device__
#define __host__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static thread_local

struct Dim { unsigned x = 0, y = 0, z = 0; };
static thread_local Dim threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr size_t STACK = 64 << 10;
struct Barrier { int arrived = 0, alive = 0; unsigned generation = 0; };
struct Fiber { jmp_buf state; bool started, done; };
struct Warp { Barrier barrier; unsigned long long values[2][32]; };
struct Launch { void (*body)(void**); void** arguments; unsigned first, end, blocks, threads; };

struct Block {
    Fiber fibers[1024];
    Warp warps[32];
    Barrier barrier;
    int votes[2];
    jmp_buf scheduler;
    const Launch* launch;
    bool moved;
};
static thread_local Block* block;

// Dynamic shared memory, which cuda.py puts in place of each `extern __shared__` array. A guard follows it.
constexpr size_t GUARD = 4096;
static size_t shared_bytes;
static thread_local unsigned char* shared;

inline void pause() {
    if (!_setjmp(block->fibers[threadIdx.x].state)) _longjmp(block->scheduler, 1);
}

inline void let_others_run() {
    if (threadIdx.x % 32 == 0) sched_yield();
    block->moved = true;
    pause();
}

inline void release_if_full(Barrier& barrier) {
    block->moved = true;
    if (barrier.arrived == barrier.alive) barrier.arrived = 0, ++barrier.generation;
}

inline void arrive(Barrier& barrier) {
    const unsigned generation = barrier.generation;
    ++barrier.arrived;
    release_if_full(barrier);
    while (barrier.generation == generation) pause();
}

inline Warp& warp() { return block->warps[threadIdx.x / 32]; }

// Every lane's value. Two buffers, since a fast lane may start the next exchange before a slow one has read.
template <class T>
const unsigned long long* exchange(unsigned mask, T value) {
    if (mask != ~0u) fprintf(stderr, "emulator: warp operations need the full mask\n"), abort();
    auto* values = warp().values[warp().barrier.generation & 1];
    if (warp().barrier.arrived == 0) memset(values, 0, 32 * sizeof *values);  // lanes that have exited give 0
    memcpy(&values[threadIdx.x % 32], &value, sizeof value);
    arrive(warp().barrier);
    return values;
}

template <class To, class From>
To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline void fiber_main() {
    block->launch->body(block->launch->arguments);
    block->fibers[threadIdx.x].done = true;
    for (Barrier* barrier : {&block->barrier, &warp().barrier}) {
        --barrier->alive;
        if (barrier->arrived) release_if_full(*barrier);
    }
    block->moved = true;
    _longjmp(block->scheduler, 1);
}

__attribute__((noinline)) inline void resume(unsigned thread, char* stacks) {
    Fiber& fiber = block->fibers[thread];
    threadIdx.x = thread;
    if (_setjmp(block->scheduler)) return;
    if (fiber.started) _longjmp(fiber.state, 1);
    fiber.started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK, 0, STACK};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

inline void* run_blocks(void* pointer) {
    const Launch& launch = *static_cast<Launch*>(pointer);
    const size_t bytes = launch.threads * STACK;
    auto* stacks = static_cast<char*>(mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    block = new Block;
    block->launch = &launch;
    shared = static_cast<unsigned char*>(aligned_alloc(1024, (shared_bytes + GUARD + 1023) / 1024 * 1024));
    memset(shared, 0xFF, shared_bytes + GUARD);
    gridDim = {launch.blocks, 1, 1}, blockDim = {launch.threads, 1, 1};
    for (blockIdx.x = launch.first; blockIdx.x < launch.end; ++blockIdx.x) {
        block->barrier = {0, int(launch.threads)};
        for (Warp& each : block->warps) each.barrier = {};
        for (unsigned thread = 0; thread < launch.threads; ++thread) {
            block->fibers[thread].started = block->fibers[thread].done = false;
            ++block->warps[thread / 32].barrier.alive;
        }
        while (block->barrier.alive) {
            bool any_moved = false;
            // Each warp runs as far as it can, last warp first, to expose code that assumes an order.
            for (int first = (launch.threads - 1) / 32 * 32; first >= 0; first -= 32) {
                const Barrier& barrier = block->warps[first / 32].barrier;
                for (unsigned seen = ~barrier.generation; seen != barrier.generation;) {
                    seen = barrier.generation;
                    block->moved = false;
                    for (unsigned thread = first; thread < first + 32u && thread < launch.threads; ++thread)
                        if (!block->fibers[thread].done) resume(thread, stacks);
                    any_moved |= block->moved;
                }
            }
            if (!any_moved) fprintf(stderr, "emulator: deadlock at a barrier or warp operation\n"), abort();
        }
    }
    for (size_t i = 0; i < GUARD; ++i)
        if (shared[shared_bytes + i] != 0xFF) fprintf(stderr, "emulator: a write past shared memory\n"), abort();
    free(shared);
    delete block;
    munmap(stacks, bytes);
    return nullptr;
}

inline void run(void (*body)(void**), void** arguments, unsigned blocks, unsigned threads, bool cooperative) {
    const unsigned count = cooperative ? blocks : 1;
    Launch launches[64];
    pthread_t runners[64];
    for (unsigned i = 0; i < count; ++i) {
        launches[i] = {body, arguments, i, cooperative ? i + 1 : blocks, blocks, threads};
        pthread_create(&runners[i], nullptr, run_blocks, &launches[i]);
    }
    for (unsigned i = 0; i < count; ++i) pthread_join(runners[i], nullptr);
}

template <class Arguments>
void call(void (*kernel)(Arguments), void** parameters) { kernel(*static_cast<Arguments*>(parameters[0])); }

template <class T, class Change>
T update(T* address, Change change) {
    T old = *address, changed;
    do changed = change(old);
    while (!__atomic_compare_exchange(address, &old, &changed, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}

template <class T>
using Same = typename std::enable_if<true, T>::type;

}  // namespace emulator

// Barriers and votes.
inline void __syncthreads() { emulator::arrive(emulator::block->barrier); }
inline void __syncwarp(unsigned = ~0u) { emulator::arrive(emulator::warp().barrier); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() {}
inline void __threadfence_system() { __threadfence(); }
inline int __syncthreads_count(int predicate) {
    int& votes = emulator::block->votes[emulator::block->barrier.generation & 1];
    if (emulator::block->barrier.arrived == 0) votes = 0;
    votes += predicate != 0;
    __syncthreads();
    return votes;
}
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) > 0; }
inline int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
    const auto* values = emulator::exchange(mask, value);
    unsigned equal = 0;
    for (int lane = 0; lane < 32; ++lane) equal |= unsigned(values[lane] == values[threadIdx.x % 32]) << lane;
    return equal;
}
inline unsigned __ballot_sync(unsigned mask, int predicate) {
    const unsigned equal = __match_any_sync(mask, predicate != 0);
    return predicate ? equal : ~equal;
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
    return emulator::bit_cast<T>(emulator::exchange(mask, value)[lane & 31]);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) { return __shfl_sync(mask, value, threadIdx.x ^ flip); }
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by) {
    return __shfl_sync(mask, value, threadIdx.x % 32 >= by ? threadIdx.x - by : threadIdx.x);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by) {
    return __shfl_sync(mask, value, threadIdx.x % 32 + by < 32 ? threadIdx.x + by : threadIdx.x);
}

// Memory.
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldca(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stcs(T* address, emulator::Same<T> value) { *address = value; }
template <class T> void __stcg(T* address, emulator::Same<T> value) { *address = value; }

#define ATOMIC(name, result)                                                \
    template <class T>                                                      \
    T name(T* address, emulator::Same<T> value) {                           \
        return emulator::update(address, [&](T old) { return T(result); }); \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicAnd, old & value)
ATOMIC(atomicExch, value)
ATOMIC(atomicMin, value < old ? value : old)
ATOMIC(atomicMax, value > old ? value : old)
template <class T>
T atomicCAS(T* address, emulator::Same<T> expected, emulator::Same<T> value) {
    return emulator::update(address, [&](T old) { return old == expected ? value : old; });
}

// What memory.cuh writes in PTX.
template <class T>
T poll(const T* address) {
    emulator::let_others_run();
    return __atomic_load_n(address, __ATOMIC_SEQ_CST);
}
inline unsigned read_arrivals(const unsigned* address) { return poll(address); }
inline void signal_arrival(unsigned* address) { atomicAdd(address, 1); }
template <class T>
void store_if(bool wanted, T* address, T value) {
    if (wanted) *address = value;
}
inline void add_to(unsigned long long* address, unsigned long long value) {
    if (value) atomicAdd(address, value);
}
inline void set_bits(unsigned* address, unsigned bits) {
    if (bits) atomicOr(address, bits);
}

// Bits and numbers.
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
    return reversed;
}
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}
inline int __double2loint(double x) { return emulator::bit_cast<long long>(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __float_as_uint(float x) { return emulator::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bit_cast<float>(x); }
inline float __int_as_float(int x) { return emulator::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return emulator::bit_cast<double>(x); }
template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) { return std::common_type_t<A, B>(b) < a ? b : a; }
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) { return std::common_type_t<A, B>(b) > a ? b : a; }

#define VECTORS(name, T)                                      \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };        \
    struct alignas(16) name##4 { T x, y, z, w; };             \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(float, float)
VECTORS(double, double)
VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)
