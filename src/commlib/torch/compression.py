"""`Compression` for PyTorch's tensors."""

from typing import Any

import torch

from commlib.torch.arrays import dtype_name
from commlib.torch.tensors import export, restore
from commlib.training import collectives, lossy
from commlib.training.casting import Cast
from commlib.training.casting import Compressor as Compressor
from commlib.training.casting import NoneCompressor as NoneCompressor
from commlib.training.compression import Lossy


class _Cast(Cast):
    def name_of(self, dtype: torch.dtype) -> str:
        return dtype_name(dtype)

    def convert(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype)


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


def lossy_allreduce(tensors: list[torch.Tensor], **arguments: Any) -> list[torch.Tensor]:
    """Wait for `lossy.allreduce` of a step's gradients, where there are no buckets."""
    with collectives.rejecting_on_failure("allreduce", arguments["name"], arguments["process_set"]):
        views, device_ops = export(tensors, arguments["name"])
    return list(map(restore, lossy.allreduce(views, device_ops=device_ops, **arguments).wait()))
