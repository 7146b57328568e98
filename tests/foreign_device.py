"""A double of an accelerator that commlib has no plugin for, and of its vendor's collectives.

PyTorch sees a device "npu", whose tensors keep their values in CPU tensors, and a back end "hccl",
which is Gloo underneath. A process cannot undo `install`.
"""

import contextlib
import types

import torch
import torch.distributed as dist
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from commlib.communicator.backends import torch_backend

calls = []
"""The names of the collectives that the vendor's library has carried."""


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        with torch.inference_mode(held.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, held.shape, dtype=held.dtype, device="npu:0", **layout
            )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"NpuTensor({self.held})"

    def data_ptr(self):
        return self.held.data_ptr()

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_host = [x for x in given if not isinstance(x, cls)]
        copies = operator in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)
        assert copies or not any(x.ndim for x in on_host), f"{operator} mixes devices"
        wanted = kwargs.get("device")
        if wanted:
            kwargs["device"] = torch.device("cpu")
        originals = {id(_held(x)): x for x in given}
        result = operator(*tree_map(_held, args), **tree_map(_held, kwargs))
        if wanted and wanted.type == "cpu":
            return result.clone()

        def wrap(x):
            if not isinstance(x, torch.Tensor):
                return x
            return originals[id(x)] if operator._schema.is_mutable else cls(x)

        return tree_map(wrap, result)


def _held(x):
    return x.held if isinstance(x, NpuTensor) else x


class _Hccl:
    def __init__(self, store, rank, size, timeout):
        self._gloo = torch_backend._create("gloo", store, rank, size, "127.0.0.1", timeout)

    def __getattr__(self, name):
        def call(*args):
            tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            assert all(isinstance(x, NpuTensor) for x in tensors), "a tensor is on the host"
            calls.append(name)
            return getattr(self._gloo, name)(*tree_map(_held, args))

        return call


_libraries = []


def install():
    if _libraries:
        return
    event = types.SimpleNamespace(synchronize=lambda: None)
    stream = types.SimpleNamespace(
        record_event=lambda: event, wait_event=lambda _: None, synchronize=lambda: None
    )
    module = backend_registration._DummyBackendModule()
    module.Stream = module.current_stream = lambda *_, **__: stream
    module.device = module.stream = contextlib.nullcontext
    backend_registration._setup_privateuseone_for_python_backend("npu", module)

    def empty(shape, **options):
        return NpuTensor(torch.empty(shape, dtype=options.get("dtype")))

    def empty_strided(shape, strides, **options):
        return NpuTensor(torch.empty_strided(shape, strides, dtype=options.get("dtype")))

    _libraries.append(torch.library.Library("aten", "IMPL", "PrivateUse1"))
    _libraries[0].impl("empty.memory_format", empty)
    _libraries[0].impl("empty_strided", empty_strided)
    dist.Backend.register_backend("hccl", _Hccl, devices=["npu"])
