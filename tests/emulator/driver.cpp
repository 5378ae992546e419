// A stand-in for libcuda.so.1, for the C that `voxtool compile` writes. A module is one of the emulator's kernels.
//
// Work runs as it is enqueued, or is kept if its stream is being captured. Whatever the real driver would refuse
// ends the program, as do a write outside an allocation and anything that is not released by the end.
// DRIVER_ARCHITECTURE and DRIVER_VERSION describe the card, and DRIVER_FAILS_AT makes the Nth resource unavailable.

#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#define REQUIRE(condition) ((condition) ? void() : (fprintf(stderr, "driver: not so: %s\n", #condition), abort()))

struct CUfunc_st {
    void (*launch)(void**, unsigned, unsigned, unsigned, int);
    int shared_bytes = 48 << 10;
};
struct CUmod_st {
    void* library;
    CUfunc_st function;
};
struct CUgraph_st {
    std::vector<std::function<void()>> work;
    std::set<CUstream> streams;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
    CUgraph capture = nullptr;
    std::set<size_t> after;  // the captured work that its next work would follow
};
struct CUevent_st : CUstream_st {};

namespace {

constexpr int MULTIPROCESSORS = 2, BLOCKS_EACH = 2, GUARD = 512, PATTERN = 0xA5;
std::atomic<int> held, asked;
std::mutex lock;
std::map<CUdeviceptr, size_t> allocations;
thread_local int contexts, captures;
thread_local CUstream_st default_stream;

__attribute__((destructor)) void check_leaks() { REQUIRE(held == 0 || getenv("DRIVER_ALLOWS_LEAKS")); }

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

template <class Handle, class Make>
CUresult acquire(Handle* handle, Make make) {
    REQUIRE(contexts > 0 && captures == 0);
    if (++asked == setting("DRIVER_FAILS_AT", 0)) return CUDA_ERROR_OUT_OF_MEMORY;
    ++held;
    *handle = make();
    return CUDA_SUCCESS;
}

template <class Resource>
CUresult release(Resource* resource) {
    REQUIRE(resource && captures == 0);
    --held;
    delete resource;
    return CUDA_SUCCESS;
}

CUstream_st& named(CUstream stream) { return stream ? *stream : default_stream; }

CUresult enqueue(CUstream given, std::function<void()> work) {
    REQUIRE(contexts > 0);
    CUstream_st& stream = named(given);
    REQUIRE(bool(stream.capture) == bool(captures));
    if (!stream.capture) return work(), CUDA_SUCCESS;
    stream.after.insert(stream.capture->work.size());
    stream.capture->work.push_back(work);
    return CUDA_SUCCESS;
}

void* checked(CUdeviceptr address, size_t bytes) {
    std::lock_guard<std::mutex> locked(lock);
    auto found = allocations.upper_bound(address);
    REQUIRE(found-- != allocations.begin() && address + bytes <= found->first + found->second);
    return reinterpret_cast<void*>(address);
}

CUresult launch(CUfunction function, unsigned blocks, unsigned threads, unsigned shared, CUstream stream,
                void** parameters, bool cooperative) {
    REQUIRE(blocks > 0 && threads > 0 && int(shared) <= function->shared_bytes);
    REQUIRE(!cooperative || blocks <= MULTIPROCESSORS * BLOCKS_EACH);
    void* arguments = parameters[0];  // Their size is not known here, so a captured launch keeps their address.
    return enqueue(stream, [=]() mutable { function->launch(&arguments, blocks, threads, shared, cooperative); });
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = setting("DRIVER_VERSION", 13000), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult code, const char** text) {
    return *text = code == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : nullptr, CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int number) {
    return *device = 0, number ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    const int architecture = setting("DRIVER_ARCHITECTURE", 90);
    *value = std::map<CUdevice_attribute, int>{{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, architecture / 10},
                                               {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, architecture % 10},
                                               {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, MULTIPROCESSORS}}
                 .at(attribute);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    return ++held, *context = reinterpret_cast<CUcontext>(&held), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return --held, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return ++held, ++contexts, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return --held, REQUIRE(contexts-- > 0), CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    REQUIRE(bytes > 0);
    return acquire(address, [=] {
        void* block = aligned_alloc(GUARD, (bytes / GUARD + 3) * GUARD);
        const auto start = reinterpret_cast<CUdeviceptr>(memset(block, PATTERN, bytes + 2 * GUARD)) + GUARD;
        std::lock_guard<std::mutex> locked(lock);
        allocations[start] = bytes;
        return start;
    });
}
CUresult cuMemFree(CUdeviceptr address) {
    std::lock_guard<std::mutex> locked(lock);
    auto* const start = reinterpret_cast<unsigned char*>(address);
    const size_t bytes = allocations.at(address);
    for (int i = 0; i < GUARD; ++i) REQUIRE(start[-1 - i] == PATTERN && start[bytes + i] == PATTERN);
    memset(start, PATTERN, bytes);
    allocations.erase(address);
    return free(start - GUARD), --held, CUDA_SUCCESS;
}
CUresult cuMemAllocHost(void** address, size_t bytes) {
    return acquire(address, [=] { return memset(malloc(bytes), PATTERN, bytes); });
}
CUresult cuMemFreeHost(void* address) { return free(address), --held, CUDA_SUCCESS; }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { memset(checked(to, bytes), byte, bytes); });
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { memcpy(checked(to, bytes), from, bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { memcpy(to, checked(from, bytes), bytes); });
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) { return cuMemcpyHtoDAsync(to, from, bytes, 0); }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return cuMemcpyDtoHAsync(to, from, bytes, 0); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return acquire(module, [=] {
        const auto* header = static_cast<const Elf64_Ehdr*>(image);
        const ssize_t bytes = header->e_shoff + header->e_shnum * header->e_shentsize;
        // The loader knows a library by its path, so the file stays open, and its number is never used again.
        const int file = memfd_create("kernel", 0);
        REQUIRE(write(file, image, bytes) == bytes);
        void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
        REQUIRE(library);
        return new CUmod_st{library, {}};
    });
}
CUresult cuModuleUnload(CUmodule module) { return release(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
    *function = &module->function;
    REQUIRE(module->function.launch = decltype(CUfunc_st::launch)(dlsym(module->library, symbol)));
    return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int bytes) {
    return function->shared_bytes = bytes, CUDA_SUCCESS;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
    return *blocks = BLOCKS_EACH, CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                        unsigned shared, CUstream stream, void** parameters, void**) {
    return launch(function, blocks, threads, shared, stream, parameters, false);
}
CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                                   unsigned, unsigned shared, CUstream stream, void** parameters) {
    return launch(function, blocks, threads, shared, stream, parameters, true);
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
    return acquire(stream, [] { return new CUstream_st; });
}
CUresult cuStreamDestroy(CUstream stream) { return release(stream); }
CUresult cuStreamSynchronize(CUstream) { return REQUIRE(contexts > 0 && captures == 0), CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned) {
    return acquire(event, [] { return new CUevent_st; });
}
CUresult cuEventDestroy(CUevent event) { return release(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return *event = {named(stream)}, CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    REQUIRE(!named(stream).capture || stream->capture == event->capture);
    if (event->capture) {
        (stream->capture = event->capture)->streams.insert(stream);
        stream->after.insert(event->after.begin(), event->after.end());
    }
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return *status = CUstreamCaptureStatus(bool(named(stream).capture)), CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    const CUresult code = acquire(&stream->capture, [=] { return new CUgraph_st{{}, {stream}}; });
    return captures += !code, code;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    const bool all_joined = stream->after.size() == stream->capture->work.size();
    REQUIRE(all_joined);
    for (CUstream each : (*graph = stream->capture)->streams) *each = {};
    return --captures, CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return release(graph); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
    return acquire(ready, [=] { return new CUgraphExec_st{*graph}; });
}
CUresult cuGraphExecDestroy(CUgraphExec graph) { return release(graph); }
CUresult cuGraphUpload(CUgraphExec, CUstream) { return CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    REQUIRE(contexts > 0 && !named(stream).capture);
    for (auto& work : graph->work) work();
    return CUDA_SUCCESS;
}
