"""Horovod's compressors. Any object with these two methods can be passed as `compression`."""

from typing import Any

import torch

from commlib.torch.tensors import export, restore
from commlib.training import collectives, lossy
from commlib.training.compression import Lossy


class Compressor:
    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Return what is reduced in the tensor's stead, and a context for `decompress`."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        raise NotImplementedError


class NoneCompressor(Compressor):
    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor


class FP16Compressor(Compressor):
    """Send float32 and float64 as float16. bfloat16 would lose its range and save nothing."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        is_wide = tensor.dtype in (torch.float32, torch.float64)
        return tensor.half() if is_wide else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(ctx)


class BF16Compressor(FP16Compressor):
    """Send float32 and float64 as bfloat16, which has float32's range."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        is_wide = tensor.dtype in (torch.float32, torch.float64)
        return tensor.bfloat16() if is_wide else tensor, tensor.dtype


class Compression(Lossy):
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor


def lossy_allreduce(tensors: list[torch.Tensor], **arguments: Any) -> list[torch.Tensor]:
    """Wait for `lossy.allreduce` of a step's gradients, where there are no buckets."""
    with collectives.rejecting_on_failure("allreduce", arguments["name"], arguments["process_set"]):
        views, device_ops = export(tensors, arguments["name"])
    return list(map(restore, lossy.allreduce(views, device_ops=device_ops, **arguments).wait()))
