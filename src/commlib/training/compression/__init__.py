"""Lossy compression of gradients, for NumPy arrays. docs/slow-networks.md is the manual.

A `Codec` turns an array into a message and back. A `LossyCompressor` adds error feedback and
momentum, and an allreduce that sends only encoded messages.
"""

from commlib.training.compression.codecs import Codec, Dithering, MinMax, OneBit, RandomK, TopK
from commlib.training.compression.compressor import Lossy, LossyCompressor

__all__ = ["Codec", "Dithering", "Lossy", "LossyCompressor", "MinMax", "OneBit", "RandomK", "TopK"]
