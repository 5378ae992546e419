// The few memory operations that CUDA C++ has no suitable function for. The tests' emulator supplies its own.

#include "backends/cuda/common/common.cuh"

#ifndef EMULATED

// atomicOr without the answer. With no bits it does nothing, and the address may be anything.
// In a kernel that has fences, atomicOr waits for the answer even when it is unused.
__device__ inline void set_bits(u32* address, u32 bits) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p red.relaxed.gpu.global.or.b32 [%0], %1;}" ::"l"(address),
                 "r"(bits)
                 : "memory");
}

// The same for atomicAdd.
__device__ inline void add_to(u64* address, u64 value) {
    asm volatile("{.reg .pred p; setp.ne.u64 p, %1, 0; @p red.relaxed.gpu.global.add.u64 [%0], %1;}" ::"l"(address),
                 "l"(value)
                 : "memory");
}

// A streaming store under a predicate. From `if (wanted)`, the compiler makes a branch around the address too.
template <class T>
__device__ void store_if(bool wanted, T* address, T value) {
    if constexpr (sizeof(T) == 4)
        asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.cs.b32 [%1], %2;}" ::"r"(u32(wanted)),
                     "l"(address), "r"(value));
    else if (wanted) __stcs(address, value);
}

// Adds 1, after the earlier writes of this thread and of those that it has synchronised with.
__device__ inline void signal_arrival(u32* address) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(address) : "memory");
}

// Reads a count of arrivals. Later reads see what was written before those arrivals.
__device__ inline u32 read_arrivals(const u32* address) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

// Reads a value that another thread is about to change. __ldcv will not do: NVRTC hoists it out of a loop.
template <class T>
__device__ T poll(const T* address) {
    return *static_cast<const volatile T*>(address);
}

#endif
