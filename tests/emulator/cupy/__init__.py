"""A stand-in for CuPy that runs the project's kernels on the CPU, for `pytest --emulate-gpu`.

Arrays offer views and copies but no arithmetic, because the project computes only in its own kernels.
New memory is filled with a pattern, and the bytes around it are checked after every launch.
"""

import threading
import weakref

import numpy as np

GUARD, PATTERN = 512, 0xA5
MEMORY = 2 << 30

_allocations = weakref.WeakValueDictionary()
_lock = threading.Lock()


class OutOfMemoryError(MemoryError):
    pass


def _allocate(nbytes):
    if nbytes > MEMORY:
        raise OutOfMemoryError(f"Out of memory allocating {nbytes:,} bytes (allocated so far: 0 bytes).")
    raw = np.full(nbytes + 3 * GUARD, PATTERN, np.uint8)
    with _lock:
        _allocations[raw.ctypes.data] = raw
    return raw[_start(raw) :][:nbytes]


def _start(raw):
    return GUARD + -raw.ctypes.data % GUARD


def check_guards():
    with _lock:
        live = list(_allocations.values())
    for raw in live:
        start, size = _start(raw), len(raw) - 3 * GUARD
        intact = (raw[:start] == PATTERN).all() and (raw[start + size :] == PATTERN).all()
        assert intact, f"a kernel wrote outside an allocation of {size} bytes"


def _wrap(host):
    array = object.__new__(ndarray)
    array._host = host
    return array


def _viewing(name):
    return lambda self, *args, **options: _wrap(getattr(self._host, name)(*args, **options))


class MemoryPointer:
    device_id = 0

    def __init__(self, ptr, owner):
        self.ptr, self.owner = ptr, owner

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset, self.owner)


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        if memptr:  # NumPy checks that the array lies within the memory.
            offset = memptr.ptr - memptr.owner.ctypes.data
            self._host = np.ndarray(shape, dtype, memptr.owner, offset, strides)
        else:
            nbytes = int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
            self._host = _allocate(nbytes).view(dtype).reshape(shape)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
            return getattr(self._host, name)
        raise AttributeError(f"the emulator's arrays have no {name!r}")

    reshape, view, ravel, transpose = map(_viewing, ("reshape", "view", "ravel", "transpose"))
    T = property(lambda self: self.transpose())
    data = property(lambda self: MemoryPointer(self._host.ctypes.data, self._host))
    device = property(lambda self: cuda.Device(0))

    def __len__(self):
        return len(self._host)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        assert all(part is None or part is ... or isinstance(part, int | slice) for part in key)
        return _wrap(self._host[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        self[key]._host[...] = value._host if isinstance(value, ndarray) else value

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return 2, 0

    def astype(self, dtype, order="C", copy=True):
        return asarray(self._host.astype(dtype))

    def copy(self, order="C"):
        return asarray(self._host)

    def take(self, indices, axis):
        return asarray(self._host.take(asarray(indices)._host, axis))

    def get(self):
        return self._host.copy()

    def set(self, host):
        assert (host.shape, host.dtype) == (self.shape, self.dtype)
        self._host[...] = host


def asarray(host):
    if isinstance(host, ndarray):
        return host
    host = np.asarray(host)
    array = ndarray(host.shape, host.dtype)
    array.set(host)
    return array


from cupy import cuda  # noqa: E402

__version__ = "emulated"
