"""`Compression` for PyTorch's tensors."""

from typing import Any

import torch

from commlib.communicator.buffer_pool import pool
from commlib.torch.arrays import dtype_name, from_array
from commlib.torch.tensors import export, restore
from commlib.training import collectives, lossy
from commlib.training.casting import Cast
from commlib.training.casting import Compressor as Compressor
from commlib.training.casting import NoneCompressor as NoneCompressor
from commlib.training.compression import Lossy
from commlib.training.device_ops import numpy_dtype


class _Cast(Cast):
    def name_of(self, dtype: torch.dtype) -> str:
        return dtype_name(dtype)

    def convert(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype)


class _BucketCast(_Cast):
    """Casts a flat bucket, on the CPU into memory that peers map."""

    def convert(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not tensor.is_cpu:
            return tensor.to(dtype)
        return from_array(pool.empty(len(tensor), numpy_dtype(dtype_name(dtype)))).copy_(tensor)

    def decompress(self, tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor  # The copy into the bucket converts it.


_fp16, _bf16 = _Cast(torch.float16), _Cast(torch.bfloat16)


class FP16Compressor(Compressor):
    """Sends float32 and float64 as float16."""

    compress, decompress = _fp16.compress, _fp16.decompress


class BF16Compressor(Compressor):
    """Sends float32 and float64 as bfloat16, which has float32's range."""

    compress, decompress = _bf16.compress, _bf16.decompress


class Compression(Lossy):
    """The values for a `compression` argument. Its methods make the lossy compressors.

    Attributes:
        none: Sends tensors unchanged.
        fp16: Sends float32 and float64 as float16.
        bf16: Sends float32 and float64 as bfloat16, which has float32's range.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


def bucket_cast(compression: Any) -> Cast | None:
    """Return what does the work of `compression` on a whole bucket, if it is a built-in cast."""
    if compression is Compression.fp16:
        return _BucketCast(torch.float16)
    return _BucketCast(torch.bfloat16) if compression is Compression.bf16 else None


def lossy_allreduce(tensors: list[torch.Tensor], **arguments: Any) -> list[torch.Tensor]:
    """Wait for `lossy.allreduce` of a step's gradients, where there are no buckets."""
    with collectives.rejecting_on_failure("allreduce", arguments["name"], arguments["process_set"]):
        views, device_ops = export(tensors, arguments["name"])
    return list(map(restore, lossy.allreduce(views, device_ops=device_ops, **arguments).wait()))
