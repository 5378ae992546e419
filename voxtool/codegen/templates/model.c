// Written by voxtool compile. The code loads kernels and replays launches. The tables below it say which.

#include "model.h"

#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#define LANES @LANES@  // streams: the caller's, and those beside it
#define CUDA_MAJOR @CUDA_MAJOR@
#define ARCHITECTURES "@ARCHITECTURES@"

typedef struct {
    size_t bytes;
    const char* contents;  // or NULL
    int only_for_setup;
} Buffer;

typedef struct {
    const char* symbol;
    const char* image;
    unsigned shared_bytes;
} Kernel;

// A word of the arguments that holds an offset into a buffer, until the buffer's address is added.
typedef struct {
    size_t word;
    int buffer;
} Pointer;

typedef enum { LAUNCH, COOPERATIVE_LAUNCH, FILL, SEND_STATUS, SIGNAL, WAIT } Action;

// How a launch's blocks are cut to the GPU at hand.
typedef enum { UNCUT, TO_RESIDENT, TO_MULTIPROCESSORS } Cut;

typedef struct {
    Action action;
    int lane;
    int object;        // the kernel or the event
    size_t arguments;  // the first word of a kernel's struct, or of an address, a size and a byte
    unsigned blocks, threads;
    Cut cut;
} Step;

// What the kernels know of a set of rows. The status is an array of these.
typedef struct {
    int32_t count, dirty, needed, fault;
} Occupancy;
enum { TOO_MANY = 1 };

typedef struct {
    const char* layer;
    int slot;  // in the status
    int32_t capacity;
} Room;

typedef struct {
    model_output described;
    size_t addresses;  // the first of two words: the data, and the number of rows
    int slot;          // of that number in the status, or 0
} Output;

// The steps before `intake` are the setup. That step copies the caller's points, and the rest follow it.
typedef struct {
    int architecture;
    const Buffer* buffers;
    const Kernel* kernels;
    const Pointer* pointers;
    const Step* steps;
    const Room* rooms;
    const Output* outputs;
    const char* arguments;
    size_t buffer_count, kernel_count, pointer_count, step_count, room_count, word_count, event_count;
    size_t intake, status_address, status_bytes;
} Program;

static const Program* program_for(int architecture);

struct model_instance {
    const Program* program;
    CUdevice device;
    CUcontext context;
    CUstream streams[LANES];  // The first serves only the setup.
    CUgraphExec graph;        // the steps after the intake
    CUdeviceptr* buffers;
    CUmodule* modules;
    CUfunction* functions;
    CUevent* events;
    unsigned* blocks;
    uint64_t* arguments;
    Occupancy* status;  // page-locked
    model_output outputs[MODEL_OUTPUTS];
};

#define TRY(call)                        \
    do {                                 \
        const int failure = (int)(call); \
        if (failure) return failure;     \
    } while (0)

static CUresult run_step(model_instance* self, size_t number, CUstream caller) {
    const Step* step = &self->program->steps[number];
    CUstream stream = step->lane ? self->streams[step->lane] : caller;
    uint64_t* words = self->arguments + step->arguments;
    if (step->action == FILL) return cuMemsetD8Async(words[0], (unsigned char)words[2], words[1], stream);
    if (step->action == SEND_STATUS) return cuMemcpyDtoHAsync(self->status, words[0], words[1], stream);
    if (step->action == SIGNAL) return cuEventRecord(self->events[step->object], stream);
    if (step->action == WAIT) return cuStreamWaitEvent(stream, self->events[step->object], 0);

    CUfunction function = self->functions[step->object];
    const unsigned blocks = self->blocks[number], shared = self->program->kernels[step->object].shared_bytes;
    void* parameters[] = {words};
    if (step->action == LAUNCH)
        return cuLaunchKernel(function, blocks, 1, 1, step->threads, 1, 1, shared, stream, parameters, NULL);
    return cuLaunchCooperativeKernel(function, blocks, 1, 1, step->threads, 1, 1, shared, stream, parameters);
}

static int run_steps(model_instance* self, size_t first, size_t end, CUstream caller) {
    for (size_t number = first; number < end; ++number) TRY(run_step(self, number, caller));
    return MODEL_OK;
}

static int run_after_intake(model_instance* self, CUstream caller) {
    return run_steps(self, self->program->intake + 1, self->program->step_count, caller);
}

static int create_streams(model_instance* self) {
    for (int lane = 0; lane < LANES; ++lane)  // The lanes beside the caller's are more urgent.
        TRY(cuStreamCreateWithPriority(&self->streams[lane], CU_STREAM_NON_BLOCKING, lane ? -1 : 0));
    for (size_t i = 0; i < self->program->event_count; ++i)
        TRY(cuEventCreate(&self->events[i], CU_EVENT_DISABLE_TIMING));
    return MODEL_OK;
}

static int load_kernels(model_instance* self) {
    for (size_t i = 0; i < self->program->kernel_count; ++i) {
        const Kernel* kernel = &self->program->kernels[i];
        TRY(cuModuleLoadData(&self->modules[i], kernel->image));
        TRY(cuModuleGetFunction(&self->functions[i], self->modules[i], kernel->symbol));
        if (kernel->shared_bytes)
            TRY(cuFuncSetAttribute(self->functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                   (int)kernel->shared_bytes));
    }
    return MODEL_OK;
}

// Cards of one architecture differ in size. A kernel whose blocks are cut does the same work with fewer.
static int cut_blocks(model_instance* self) {
    int multiprocessors;
    TRY(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, self->device));
    for (size_t i = 0; i < self->program->step_count; ++i) {
        const Step* step = &self->program->steps[i];
        int most = (int)step->blocks;
        if (step->cut != UNCUT) {
            TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&most, self->functions[step->object], (int)step->threads,
                                                            self->program->kernels[step->object].shared_bytes));
            most *= multiprocessors;
        }
        // A cooperative launch that filled the GPU would wait for every kernel on other streams.
        if (step->action == COOPERATIVE_LAUNCH) most -= most / 16;
        if (step->cut == TO_MULTIPROCESSORS && most > multiprocessors) most = multiprocessors;
        self->blocks[i] = step->blocks < (unsigned)most ? step->blocks : (unsigned)most;
    }
    return MODEL_OK;
}

static int allocate(model_instance* self) {
    const Program* program = self->program;
    void* status;
    TRY(cuMemAllocHost(&status, program->status_bytes));
    self->status = (Occupancy*)memset(status, 0, program->status_bytes);
    for (size_t i = 0; i < program->buffer_count; ++i) {
        const Buffer* buffer = &program->buffers[i];
        TRY(cuMemAlloc(&self->buffers[i], buffer->bytes));
        if (buffer->contents)
            TRY(cuMemcpyHtoDAsync(self->buffers[i], buffer->contents, buffer->bytes, self->streams[0]));
    }
    memcpy(self->arguments, program->arguments, program->word_count * sizeof(uint64_t));
    for (size_t i = 0; i < program->pointer_count; ++i)
        self->arguments[program->pointers[i].word] += self->buffers[program->pointers[i].buffer];
    for (size_t i = 0; i < MODEL_OUTPUTS; ++i) {
        const uint64_t* addresses = self->arguments + program->outputs[i].addresses;
        self->outputs[i] = program->outputs[i].described;
        self->outputs[i].data = (const void*)(uintptr_t)addresses[0];
        self->outputs[i].rows = (const int32_t*)(uintptr_t)addresses[1];
    }
    return MODEL_OK;
}

// Fills the buffers and packs the weights, then frees the weights as they came.
static int run_setup(model_instance* self) {
    TRY(run_steps(self, 0, self->program->intake, self->streams[0]));
    TRY(cuStreamSynchronize(self->streams[0]));
    for (size_t i = 0; i < self->program->buffer_count; ++i) {
        if (!self->program->buffers[i].only_for_setup) continue;
        TRY(cuMemFree(self->buffers[i]));
        self->buffers[i] = 0;
    }
    return MODEL_OK;
}

static int capture_graph(model_instance* self) {
    CUstream stream = self->streams[0];
    CUgraph graph = NULL;
    TRY(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    int code = run_after_intake(self, stream);
    const int ended = (int)cuStreamEndCapture(stream, &graph);
    if (!code) code = ended;
    if (!code) code = (int)cuGraphInstantiateWithFlags(&self->graph, graph, 0);
    if (graph) cuGraphDestroy(graph);
    TRY(code);
    TRY(cuGraphUpload(self->graph, stream));
    return (int)cuStreamSynchronize(stream);
}

static int prepare(model_instance* self) {
    TRY(create_streams(self));
    TRY(load_kernels(self));
    TRY(cut_blocks(self));
    TRY(allocate(self));
    TRY(run_setup(self));
    return capture_graph(self);
}

// Undoes cuCtxPushCurrent, and passes a call's result on.
static int leave_context(int code) {
    CUcontext context;
    const int left = (int)cuCtxPopCurrent(&context);
    return code ? code : left;
}

static int open_gpu(model_instance* self, int gpu) {
    int driver, major, minor;
    TRY(cuInit(0));
    TRY(cuDriverGetVersion(&driver));
    if (driver / 1000 < CUDA_MAJOR) return MODEL_OLD_DRIVER;
    TRY(cuDeviceGet(&self->device, gpu));
    TRY(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self->device));
    TRY(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self->device));
    const Program* program = self->program = program_for(10 * major + minor);
    if (!program) return MODEL_OTHER_GPU;

    self->buffers = (CUdeviceptr*)calloc(program->buffer_count, sizeof(CUdeviceptr));
    self->modules = (CUmodule*)calloc(program->kernel_count, sizeof(CUmodule));
    self->functions = (CUfunction*)calloc(program->kernel_count, sizeof(CUfunction));
    self->events = (CUevent*)calloc(program->event_count, sizeof(CUevent));
    self->blocks = (unsigned*)calloc(program->step_count, sizeof(unsigned));
    self->arguments = (uint64_t*)calloc(program->word_count, sizeof(uint64_t));
    if (!self->buffers || !self->modules || !self->functions || !self->events || !self->blocks || !self->arguments)
        return (int)CUDA_ERROR_OUT_OF_MEMORY;

    TRY(cuDevicePrimaryCtxRetain(&self->context, self->device));
    TRY(cuCtxPushCurrent(self->context));
    return leave_context(prepare(self));
}

int model_create(model_instance** instance, int gpu) {
    model_instance* self = (model_instance*)calloc(1, sizeof(model_instance));
    const int code = self ? open_gpu(self, gpu) : (int)CUDA_ERROR_OUT_OF_MEMORY;
    if (code) model_destroy(self);
    *instance = code ? NULL : self;
    return code;
}

static int enqueue(model_instance* self, const float* points, const int32_t* count, CUstream stream) {
    uint64_t* intake = self->arguments + self->program->steps[self->program->intake].arguments;
    intake[0] = (uintptr_t)points;
    intake[1] = (uintptr_t)count;
    CUstreamCaptureStatus capture;
    TRY(cuStreamIsCapturing(stream, &capture));
    TRY(run_step(self, self->program->intake, stream));
    // A graph's launch cannot be captured, so the caller's graph gets the steps themselves.
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) return run_after_intake(self, stream);
    return (int)cuGraphLaunch(self->graph, stream);
}

int model_enqueue(model_instance* self, const float* points, const int32_t* count, CUstream stream) {
    if (!count) return (int)CUDA_ERROR_INVALID_VALUE;
    TRY(cuCtxPushCurrent(self->context));
    return leave_context(enqueue(self, points, count, stream));
}

int model_status(model_instance* self, CUstream stream, model_report* report) {
    model_report unwanted;
    if (!report) report = &unwanted;
    memset(report, 0, sizeof *report);
    TRY(cuCtxPushCurrent(self->context));
    TRY(leave_context((int)cuStreamSynchronize(stream)));

    for (size_t i = 0; i < self->program->room_count; ++i) {
        const Room* room = &self->program->rooms[i];
        const Occupancy* found = &self->status[room->slot];
        if (!found->fault) continue;
        if (found->fault != TOO_MANY) return MODEL_BAD_COUNT;
        report->layer = room->layer;
        report->needed = found->needed;
        report->capacity = room->capacity;
        return MODEL_OVERFLOW;
    }
    for (size_t i = 0; i < MODEL_OUTPUTS; ++i) {
        const int slot = self->program->outputs[i].slot;
        report->rows[i] = slot ? self->status[slot].count : self->outputs[i].shape[0];
    }
    return MODEL_OK;
}

const model_output* model_outputs(const model_instance* self) { return self->outputs; }

const int32_t* model_overflow_flag(const model_instance* self) {
    return (const int32_t*)(uintptr_t)self->arguments[self->program->status_address];
}

static void release(model_instance* self) {
    if (self->streams[0]) cuStreamSynchronize(self->streams[0]);  // A setup that failed may still be running.
    if (self->graph) cuGraphExecDestroy(self->graph);
    for (size_t i = 0; i < self->program->buffer_count; ++i)
        if (self->buffers[i]) cuMemFree(self->buffers[i]);
    for (size_t i = 0; i < self->program->kernel_count; ++i)
        if (self->modules[i]) cuModuleUnload(self->modules[i]);
    for (size_t i = 0; i < self->program->event_count; ++i)
        if (self->events[i]) cuEventDestroy(self->events[i]);
    for (int lane = 0; lane < LANES; ++lane)
        if (self->streams[lane]) cuStreamDestroy(self->streams[lane]);
    if (self->status) cuMemFreeHost(self->status);
}

void model_destroy(model_instance* self) {
    if (!self) return;
    if (self->context) {
        if (cuCtxPushCurrent(self->context) == CUDA_SUCCESS) {
            release(self);
            leave_context(MODEL_OK);
        }
        cuDevicePrimaryCtxRelease(self->device);
    }
    free(self->buffers);
    free(self->modules);
    free(self->functions);
    free(self->events);
    free(self->blocks);
    free(self->arguments);
    free(self);
}

const char* model_error_text(int code) {
    const char* text = NULL;
    if (code == MODEL_OVERFLOW) return "the frame does not fit: compile with more --points or --capacity";
    if (code == MODEL_BAD_COUNT) return "the number of points is negative";
    if (code == MODEL_OTHER_GPU) return "the model is compiled only for " ARCHITECTURES ": add this GPU to --arch";
    if (code == MODEL_OLD_DRIVER) return "the driver is older than CUDA @CUDA_MAJOR@: compile with the driver's CUDA";
    cuGetErrorString((CUresult)code, &text);
    return text ? text : "unknown error";
}

// The rest is data: the kernels' machine code and the weights, then a program for each architecture.

#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Woverlength-strings"
#endif

