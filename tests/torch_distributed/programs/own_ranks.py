"""Starts two ranks with `torch.multiprocessing`, which exchange objects of a class of this file."""

import sys
from dataclasses import dataclass

import evidence
import torch.distributed as dist
import torch.multiprocessing


@dataclass
class Greeting:
    sender: int


def work(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    greetings = [None, None]
    dist.all_gather_object(greetings, Greeting(rank))
    evidence.record(senders=[greeting.sender for greeting in greetings])
    dist.destroy_process_group()


if __name__ == "__main__":
    store, method = sys.argv[1:]
    torch.multiprocessing.start_processes(work, (store,), nprocs=2, start_method=method)
