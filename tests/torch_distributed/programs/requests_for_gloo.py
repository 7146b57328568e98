"""Asks for Gloo in every way, on two ranks. Each group sums a tensor of a length of its own."""

import sys
from datetime import timedelta

import evidence
import torch
import torch.distributed as dist
from torch.distributed import init_process_group

MIXED = "cpu:gloo,cuda:nccl"
groups = {}


def use(way, group=None):
    x = torch.full([100 + len(groups)], dist.get_rank() + 1.0)
    dist.all_reduce(x, group=group)
    groups[way] = {"backend": dist.get_backend(group), "sum": x.tolist()}


init_process_group("gloo")
rank = dist.get_rank()
use("gloo")
dist.monitored_barrier(timeout=timedelta(seconds=200))
use("new_group", dist.new_group())
for backend in ("gloo", "GLOO", "cpu:gloo", MIXED):
    use(f"new_group {backend}", dist.new_group(backend=backend))
use("mesh", dist.init_device_mesh("cpu", (1, 2)).get_group(1))
dist.destroy_process_group()

for number, backend in enumerate((None, dist.Backend.GLOO, "cpu:gloo", MIXED)):
    init_process_group(backend, f"file://{sys.argv[1]}{number}", rank=rank, world_size=2)
    use(f"init {backend}")
    dist.destroy_process_group()

use("mesh with no group", dist.init_device_mesh("cpu", (2,)).get_group())
evidence.record(groups=groups)
dist.destroy_process_group()
