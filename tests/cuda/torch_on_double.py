"""Stand-ins for `torch.cuda`, with which a CPU build of PyTorch uses the double's devices.

A tensor from `tensor` lies in the double's memory and says that it is on CUDA. Streams and events
are the double's. PyTorch's own operations still run on the host, so `copy_` first waits for the
current stream.

As in PyTorch, a new thread's device is 0, and selecting a device makes a context there. Leaving
`torch.cuda.device` makes none, but leaving `torch.cuda.stream` and completing a future do.
"""

import collections
import contextlib
import ctypes
import functools
import threading
from ctypes import byref, c_int, c_void_p

import gpu_arrays as gpu
import torch
from torch import Tensor

contexts = set()
calls = collections.Counter()  # of CUDA, by Python code

_memories = {}
_libc = ctypes.CDLL(None)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_thread = _Thread()


def _index(device):
    return _thread.device if device is None else getattr(device, "index", device)


def _call(name, *arguments):
    calls[name] += 1
    gpu.cuda(name, *arguments)


def set_device(device):
    _thread.device = _index(device)
    contexts.add(_thread.device)
    gpu.cuda("SetDevice", _thread.device)


@contextlib.contextmanager
def device(where):
    before = _thread.device
    set_device(where)
    try:
        yield
    finally:
        _thread.device = before


class Stream:
    def __init__(self, where, priority=0):
        self.index = _index(where)

    @functools.cached_property
    def cuda_stream(self):
        with device(self.index):
            gpu.cuda("StreamCreateWithPriority", byref(made := c_void_p()), 1, 0)
        return made.value

    def wait_event(self, event):
        if event.handle:
            _call("StreamWaitEvent", c_void_p(self.cuda_stream), event.handle, 0)

    def record_event(self):
        (event := Event()).record(self)
        return event

    def synchronize(self):
        gpu.cuda("StreamSynchronize", c_void_p(self.cuda_stream))


class Event:
    handle = None

    def record(self, stream):
        with device(stream.index):
            if not self.handle:
                self.handle = c_void_p()
                _call("EventCreateWithFlags", byref(self.handle), 2)
            _call("EventRecord", self.handle, c_void_p(stream.cuda_stream))

    def query(self):
        calls["EventQuery"] += 1
        return not self.handle or gpu._runtime().cudaEventQuery(self.handle) == 0


_default_stream = functools.cache(Stream)


def current_stream(where=None):
    return _thread.streams.get(_index(where)) or _default_stream(_index(where))


@contextlib.contextmanager
def stream(chosen):
    if chosen is None:
        yield
        return
    earlier = [current_stream(chosen.index), current_stream()]
    try:
        _set_stream(chosen)
        yield
    finally:
        for each in earlier:
            _set_stream(each)


def _set_stream(chosen):
    set_device(chosen.index)
    _thread.streams[chosen.index] = chosen


def tensor(values, dtype=torch.float32):
    """Return a copy of `values` on the current device."""
    values = torch.as_tensor(values, dtype=dtype)
    memory = gpu.Memory(values.nbytes)
    _memories[memory.address] = memory
    data = (ctypes.c_char * values.nbytes).from_address(memory.address)
    made = torch.frombuffer(data, dtype=dtype).view(values.shape)
    made[...] = values
    return made


def read(x):
    current_stream(x.device).synchronize()
    return x.tolist()


def hold():
    """Keep the current stream from going on, and return the function that releases it."""
    _libc.malloc.restype = c_void_p
    semaphore = c_void_p(_libc.malloc(64))
    _libc.sem_init(semaphore, 0, 0)
    gpu.cuda("LaunchHostFunc", c_void_p(current_stream().cuda_stream), _libc.sem_wait, semaphore)
    return lambda: _libc.sem_post(semaphore)


def _gpu_of(x):
    if x.layout != torch.strided or x.is_meta:
        return None
    memory = _memories.get(x.untyped_storage().data_ptr())
    return memory and torch.device("cuda", memory.device)


def _patch_tensors():
    base, export = torch._C.TensorBase, torch.utils.dlpack.to_dlpack
    Tensor.__dlpack_c_exchange_api__ = None  # it would say that every tensor is on the CPU

    def to_dlpack(x):
        capsule = export(x)
        if x.is_cuda:
            place = (c_int * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
            place[:] = 2, x.device.index
        return capsule

    def new_empty(x, *shape, **options):
        made = base.new_empty(x, *shape, **options)
        return tensor(made, made.dtype) if x.is_cuda else made

    def copy_(x, source, **options):
        if where := _gpu_of(x) or _gpu_of(source):
            calls["MemcpyAsync"] += 1
            current_stream(where).synchronize()
        return base.copy_(x, source, **options)

    torch.utils.dlpack.to_dlpack = to_dlpack
    Tensor.is_cuda = property(lambda x: bool(_gpu_of(x)))
    Tensor.is_cpu = property(lambda x: not _gpu_of(x) and base.is_cpu.__get__(x))
    Tensor.device = property(lambda x: _gpu_of(x) or base.device.__get__(x))
    Tensor.get_device = lambda x: x.device.index if x.is_cuda else -1
    Tensor.record_stream = lambda *_: None
    Tensor.new_empty, Tensor.copy_ = new_empty, copy_


def _patch_futures():
    future = torch.futures.Future
    start, set_result, wait = future.__init__, future.set_result, future.wait

    def __init__(self, *, devices=None):
        start(self)
        self.devices = devices or []

    def publish(self, result):
        self.events = [current_stream(where).record_event() for where in self.devices]
        if self.devices:
            set_device(_thread.device)
        set_result(self, result)

    def follow(self):
        result = wait(self)
        for where, event in zip(self.devices, self.events, strict=True):
            current_stream(where).wait_event(event)
        return result

    future.__init__, future.set_result, future.wait = __init__, publish, follow


@functools.cache
def install(index):
    """For the rest of this process, whose main thread gets that device."""
    for each in (set_device, device, Stream, Event, current_stream, stream):
        setattr(torch.cuda, each.__name__, each)
    torch.cuda.device_count = gpu.device_count
    _patch_tensors()
    _patch_futures()
    gpu.use_device(index)
    set_device(index)
