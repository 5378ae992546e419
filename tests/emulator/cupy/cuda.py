"""The parts of `cupy.cuda` that the project calls. NVRTC is g++, and a module is a shared library."""

import contextlib
import ctypes
import re
import subprocess
import tempfile
import threading
import zlib
from pathlib import Path
from types import SimpleNamespace

import cupy

HEADER = Path(__file__).parents[1] / "cuda.h"
HEADERS = sorted(HEADER.parent.glob("*.h"))
MULTIPROCESSORS = 3
SHARED_MEMORY = 227 << 10
DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+) (\w+)\[\];")
ENTRY = """
extern "C" __attribute__((visibility("default")))
void launch(void** arguments, unsigned blocks, unsigned threads, unsigned shared, int cooperative) {
    emulator::shared_bytes = shared;
    emulator::run([](void** given) { emulator::call(&%s, given); }, arguments, blocks, threads, cooperative);
}
"""
FLAGS = "-std=c++17 -O1 -w -shared -fPIC -pthread -U_FORTIFY_SOURCE -fno-strict-aliasing -ffp-contract=off"
FLAGS += " -fvisibility=hidden"  # Else modules share a template's `__shared__` arrays, whatever their size.
CHECKS = "-fsanitize=alignment,bounds -fno-sanitize-recover=all"


class NVRTCError(RuntimeError):
    pass


def _compile(program, options):
    source = DYNAMIC_SHARED.sub(
        r"static thread_local auto* const \2 = (\1*)emulator::shared;", program.source
    )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [
            "g++",
            *FLAGS.split(),
            *CHECKS.split(),
            f"-I{HEADER.parent}",
            "-include",
            HEADER,
            "-x",
            "c++",
            "-",
            "-o",
            library,
        ]
        done = subprocess.run(command, input=source + ENTRY % program.name, text=True, capture_output=True)
        program.log = done.stderr
        if done.returncode:
            raise NVRTCError
        program.image = library.read_bytes()


def _load(image):
    with tempfile.NamedTemporaryFile(suffix=f"-{zlib.crc32(image)}.so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)


_capture = threading.local()


def _enqueued(work):
    """While this thread captures a graph, such work is only noted."""

    def enqueue(*arguments):
        if (nodes := getattr(_capture, "nodes", None)) is None:
            return work(*arguments)
        return nodes.append(lambda: work(*arguments))

    return enqueue


def _launch(function, blocks, threads, shared, arguments, cooperative):
    packed = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, 4096)
    _run(function, blocks, threads, shared, ctypes.create_string_buffer(packed), cooperative)


@_enqueued
def _run(function, blocks, threads, shared, packed, cooperative):
    assert shared <= getattr(function, "shared", 48 << 10) <= SHARED_MEMORY
    assert 0 < blocks <= (MULTIPROCESSORS if cooperative else 2**31 - 1)
    assert 0 < threads <= 1024
    function(ctypes.byref(ctypes.c_void_p(ctypes.addressof(packed))), blocks, threads, shared, cooperative)
    cupy.check_guards()


@_enqueued
def _memset(address, byte, size, stream):
    ctypes.memset(address, byte, size)
    cupy.check_guards()


nvrtc = SimpleNamespace(
    NVRTCError=NVRTCError,
    getVersion=lambda: (
        0,  # No real NVRTC has this version, and the next number changes with the emulator.
        zlib.crc32(repr([*map(Path.read_text, HEADERS), FLAGS, CHECKS]).encode()),
    ),
    getSupportedArchs=lambda: (75, 90),
    createProgram=lambda source, *_: SimpleNamespace(source=source),
    addNameExpression=lambda program, name: setattr(program, "name", name),
    compileProgram=_compile,
    getProgramLog=lambda program: program.log,
    getCUBIN=lambda program: program.image,
    getPTX=lambda program: program.image,
    getLoweredName=lambda program, name: "launch",
    destroyProgram=lambda program: None,
)

driver = SimpleNamespace(
    get_build_version=lambda: 0,
    moduleLoadData=_load,
    moduleGetFunction=getattr,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="shared",
    funcSetAttribute=setattr,
    occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 1,
    launchKernel=lambda f, blocks, _y, _z, threads, *rest: _launch(
        f, blocks, threads, rest[2], rest[4], False
    ),
    launchCooperativeKernel=lambda f, blocks, _y, _z, threads, *rest: _launch(
        f, blocks, threads, rest[2], rest[4], True
    ),
)

runtime = SimpleNamespace(
    CUDARuntimeError=RuntimeError,
    cudaDevAttrMultiProcessorCount=16,
    cudaDevAttrMaxSharedMemoryPerBlockOptin=97,
    memcpyDeviceToHost=2,
    memcpyHostToDevice=1,
    memcpyDeviceToDevice=3,
    getDeviceCount=lambda: 1,
    getDevice=lambda: 0,
    setDevice=lambda index: None,
    free=lambda address: None,
    getDeviceProperties=lambda index: {"name": b"Emulated GPU"},
    deviceGetAttribute=lambda attribute, index: {16: MULTIPROCESSORS, 97: SHARED_MEMORY}[attribute],
    memGetInfo=lambda: (cupy.MEMORY, cupy.MEMORY),
    deviceSynchronize=lambda: None,
    eventRecord=lambda event, stream: None,
    streamWaitEvent=lambda stream, event: None,
    streamSynchronize=lambda stream: None,
    hostRegister=lambda address, size, flags: None,
    hostUnregister=lambda address: None,
    memsetAsync=_memset,
    memcpyAsync=_enqueued(lambda to, source, size, kind, stream: ctypes.memmove(to, source, size)),
)

memory = SimpleNamespace(OutOfMemoryError=cupy.OutOfMemoryError)
alloc_pinned_memory = bytearray


def alloc(nbytes):
    return cupy.ndarray(nbytes, "u1").data


class Device(contextlib.nullcontext):
    compute_capability = "90"

    def __init__(self, index=0):
        super().__init__(self)
        self.id = index


class Stream(contextlib.nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False, priority=0):
        super().__init__(self)

    def is_capturing(self):
        return False

    def begin_capture(self):
        _capture.nodes = []

    def end_capture(self):
        nodes = vars(_capture).pop("nodes")
        return SimpleNamespace(launch=lambda: [node() for node in nodes])

    def synchronize(self):
        pass


def Event(disable_timing=False):
    return SimpleNamespace(ptr=0)


def get_current_stream(gpu=-1):
    return Stream()
