// Uses a generated model from C++, as an application would:
//
//     runner stream|graph THREADS FOLDER COUNT...
//
// Each thread has an instance and a stream, and runs every frame: FOLDER/N.points, with the Nth COUNT.
// It writes what it got to FOLDER/THREAD-N.status, and each output's rows to FOLDER/THREAD-N.OUTPUT.

#include <cuda.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "model.h"

#define CHECK(call) check(#call, (call))

static void check(const char* call, int code) {
    if (!code) return;
    std::cerr << call << ": " << model_error_text(code) << "\n";
    std::exit(1);
}

static std::string downloaded(const void* data, size_t bytes) {
    std::string host(bytes, 0);
    if (bytes) CHECK(cuMemcpyDtoH(&host[0], reinterpret_cast<CUdeviceptr>(data), bytes));
    return host;
}

static int32_t number_at(const int32_t* address) {
    return *reinterpret_cast<const int32_t*>(downloaded(address, 4).data());
}

static void write_results(model_instance* instance, CUstream stream, const std::string& prefix) {
    model_report report;
    const int code = model_status(instance, stream, &report);
    std::ofstream status(prefix + "status");
    status << code << "\n" << number_at(model_overflow_flag(instance)) << "\n";
    if (report.layer) status << report.layer << "\n" << report.needed << "\n" << report.capacity << "\n";
    for (int i = 0; i < MODEL_OUTPUTS && code == MODEL_OK; ++i) {
        const model_output& output = model_outputs(instance)[i];
        if (output.rows && number_at(output.rows) != report.rows[i]) std::abort();
        size_t bytes = output.item_bytes * report.rows[i];
        status << output.name << "\t" << output.dtype << "\t" << report.rows[i];
        for (int axis = 1; axis < output.rank; ++axis) {
            status << "\t" << output.shape[axis];
            bytes *= output.shape[axis];
        }
        status << "\n";
        std::ofstream(prefix + std::to_string(i), std::ios::binary) << downloaded(output.data, bytes);
    }
}

static void run(CUcontext context, bool graphed, int thread, const std::string& folder, std::vector<int32_t> counts) {
    model_instance* instance;
    CHECK(model_create(&instance, 0));
    CHECK(cuCtxPushCurrent(context));
    CUstream stream;
    CUdeviceptr count, points;
    CHECK(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    CHECK(cuMemAlloc(&count, 4));
    CHECK(cuMemAlloc(&points, (MODEL_MAX_POINTS + 1) * MODEL_POINT_WIDTH * sizeof(float)));
    const auto enqueue = [&](CUdeviceptr from) {
        CHECK(model_enqueue(instance, reinterpret_cast<float*>(from), reinterpret_cast<int32_t*>(count), stream));
    };

    CUgraphExec ready = nullptr;
    if (graphed) {
        CUgraph graph;
        CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        enqueue(points);
        CHECK(cuStreamEndCapture(stream, &graph));
        CHECK(cuGraphInstantiateWithFlags(&ready, graph, 0));
        CHECK(cuGraphDestroy(graph));
    }
    for (size_t turn = 0; turn < counts.size(); ++turn) {
        const size_t frame = (turn + thread) % counts.size();  // So that threads work on different frames.
        std::ifstream file(folder + "/" + std::to_string(frame) + ".points", std::ios::binary);
        const std::string host{std::istreambuf_iterator<char>(file), {}};
        // Outside a graph, each frame has memory of its own, with nothing to spare.
        CUdeviceptr target = graphed ? points : 0;
        if (!graphed && host.size()) CHECK(cuMemAlloc(&target, host.size()));
        if (host.size()) CHECK(cuMemcpyHtoDAsync(target, host.data(), host.size(), stream));
        CHECK(cuMemcpyHtoDAsync(count, &counts[frame], 4, stream));
        if (graphed) CHECK(cuGraphLaunch(ready, stream));
        else enqueue(target);
        write_results(instance, stream, folder + "/" + std::to_string(thread) + "-" + std::to_string(frame) + ".");
        if (!graphed && target) CHECK(cuMemFree(target));
    }

    if (graphed) CHECK(cuGraphExecDestroy(ready));
    CHECK(cuMemFree(points));
    CHECK(cuMemFree(count));
    CHECK(cuStreamDestroy(stream));
    CHECK(cuCtxPopCurrent(&context));
    model_destroy(instance);
}

int main(int argc, char** argv) {
    std::vector<int32_t> counts(argc - 4);
    std::transform(argv + 4, argv + argc, counts.begin(), std::atoi);
    CUdevice device;
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    std::vector<std::thread> threads;
    for (int thread = 0; thread < std::atoi(argv[2]); ++thread)
        threads.emplace_back(run, context, argv[1] == std::string("graph"), thread, argv[3], counts);
    for (std::thread& thread : threads) thread.join();
    CHECK(cuDevicePrimaryCtxRelease(device));
}
