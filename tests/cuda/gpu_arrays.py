"""A tiny array library on CUDA's runtime, which is the real one or its double.

Its arrays speak DLPack and the CUDA array interface, as CuPy's do, and like a framework it gives
memory back in the order of the stream that allocated it.
"""

import contextlib
import ctypes
import functools
import os
import sys
from ctypes import byref, c_int, c_int64, c_long, c_size_t, c_uint8, c_uint16, c_void_p

import ml_dtypes  # noqa: F401  It teaches NumPy the name "bfloat16".
import numpy as np

_current = {"device": 0, "stream": 1}
_exports = {}


@functools.cache
def _runtime():
    if double := os.environ.get("TEST_CUDA_DOUBLE"):
        return ctypes.CDLL(double)
    from commlib import _core

    _core.check_plugin("cuda")
    with open("/proc/self/maps") as maps:
        return ctypes.CDLL(next(line.split()[-1] for line in maps if "libcudart.so" in line))


def cuda(name, *arguments):
    status = getattr(_runtime(), f"cuda{name}")(*arguments)
    assert status == 0, f"cuda{name} returned {status}"


def knob(name, value=None):
    """Set one of the double's knobs, or read it."""
    if value is not None:
        _runtime().double_set(name.encode(), c_long(value))
    _runtime().double_get.restype = c_long
    return _runtime().double_get(name.encode())


def counted(*names):
    """Return a function that gives how much these counts of the double have grown since."""
    before = [knob(name) for name in names]
    return lambda: [knob(name) - was for name, was in zip(names, before, strict=True)]


def device_count():
    cuda("GetDeviceCount", byref(count := c_int()))
    return count.value


def use_device(index):
    cuda("SetDevice", index)
    _current.update(device=index, stream=1)


def stream():
    return c_void_p(_current["stream"])


@contextlib.contextmanager
def new_stream():
    cuda("StreamCreateWithPriority", byref(made := c_void_p()), 1, 0)
    before, _current["stream"] = _current["stream"], made.value
    try:
        yield
    finally:
        _current["stream"] = before


def synchronize():
    cuda("StreamSynchronize", stream())


def delay(seconds):
    """Keep the current stream busy."""
    cuda("LaunchHostFunc", stream(), ctypes.CDLL(None).usleep, c_void_p(int(seconds * 1e6)))


def _copy(to, source, size):
    if size:
        cuda("MemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(size), 4, stream())


@functools.cache
def _pinned():
    cuda("HostAlloc", byref(data := c_void_p()), c_size_t(16 << 20), 0)
    return np.ctypeslib.as_array(ctypes.cast(data, ctypes.POINTER(c_uint8)), (16 << 20,))


class Memory:
    def __init__(self, size):
        self.size, self.device, self._stream = size, _current["device"], stream()
        self._data = c_void_p()
        if size:
            cuda("MallocAsync", byref(self._data), c_size_t(size), self._stream)
        self.address = self._data.value or 0

    def __del__(self):
        # Another thread's default stream would be that of another device.
        if self.size and (self._stream.value > 1 or self.device == _current["device"]):
            cuda("FreeAsync", self._data, self._stream)


class _Managed(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_int64),
        ("manager", c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, c_void_p)),
    )


@ctypes.CFUNCTYPE(None, c_void_p)
def _delete(address):
    del _exports[address]


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class BareArray:
    """It has only DLPack, so it tells neither its stream nor how to make another."""

    def __init__(self, memory, model):
        # `model` is a host array with the same layout, whose values mean nothing.
        self.memory, self._model, self.device = memory, model, memory.device
        self.dtype = model.dtype
        base = model
        while base.base is not None:
            base = base.base
        self._offset = model.ctypes.data - base.ctypes.data

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream):
        if stream != _current["stream"]:
            synchronize()
        model = self._model
        extents = c_int64 * model.ndim
        code = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}[model.dtype.kind]
        tensor = _Managed(
            *(self.memory.address + self._offset, 2, self.device, model.ndim),
            *(code, 8 * model.itemsize, 1),
            extents(*model.shape),
            extents(*(stride // model.itemsize for stride in model.strides)),
            deleter=_delete,
        )
        _exports[ctypes.addressof(tensor)] = tensor, self.memory
        return _new_capsule(ctypes.addressof(tensor), b"dltensor", None)

    def view(self, cut):
        """Return the view that `cut` makes of a NumPy array."""
        return type(self)(self.memory, cut(self._model))

    def assign(self, other):
        """Queue a copy of all the memory behind `other`."""
        _copy(self.memory.address, other.memory.address, self.memory.size)

    def numpy(self):
        host = _pinned()[: self.memory.size]
        _copy(host.ctypes.data, self.memory.address, host.size)
        synchronize()
        model = self._model
        if not model.size:
            return model.copy()
        return np.ndarray(model.shape, model.dtype, host, self._offset, model.strides).copy()


class Array(BareArray):
    @property
    def __cuda_array_interface__(self):
        return {"version": 3, "stream": _current["stream"]}

    def __array_namespace__(self):
        return sys.modules[__name__]


def __getattr__(name):
    """The namespace's dtypes."""
    try:
        return np.dtype(name)
    except TypeError:
        raise AttributeError(name) from None


def empty(shape, dtype, device=None, kind=Array):
    assert device in (None, _current["device"])
    model = np.empty(shape, dtype)
    return kind(Memory(model.nbytes), model)


def array(values, kind=Array):
    values = np.asarray(values)
    made = empty(values.shape, values.dtype, kind=kind)
    _pinned()[: values.nbytes] = np.frombuffer(values.tobytes(), np.uint8)
    _copy(made.memory.address, _pinned().ctypes.data, values.nbytes)
    synchronize()
    return made


def full(value, count=300_000):
    """By default more than a socket of the double holds, so that a send waits for its receive."""
    return array(np.full(count, value, "float32"))


def assert_full(x, value):
    np.testing.assert_array_equal(x.numpy(), value)
