"""Ranks that keep one default process group, since importing PyTorch takes them seconds."""

import importlib.util
import sys

import cloudpickle
import pytest
from harness import Job


@pytest.fixture(scope="package", autouse=True)
def _needs_torch():
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")


def _in_default_group(fn, store, size, rank):
    import torch
    import torch.distributed as dist

    import commlib.torch_distributed  # noqa: F401

    if not dist.is_initialized():
        torch.set_num_threads(1)
        dist.init_process_group("commlib", f"file://{store}", rank=rank, world_size=size)
    return fn(rank)


class Ranks:
    """A job whose ranks have called `init_process_group`. It starts again after a failure."""

    def __init__(self, size, folders):
        self._size, self._folders = size, folders
        self.job = None

    def start(self, fn):
        if self.job is None or self.job.stopped:
            self._folder = self._folders.mktemp("ranks")
            self.job = Job(self._size, self._folder)
        cloudpickle.register_pickle_by_value(sys.modules[fn.__module__])
        store, size = self._folder / "store", self._size
        self.job.start(lambda rank: _in_default_group(fn, store, size, rank), connect=False)
        return self.job

    def __call__(self, fn):
        """Call `fn(rank)` on every rank, and return the results."""
        return self.start(fn).results()

    def stop(self):
        if self.job is not None:
            self.job.stop()


@pytest.fixture(scope="package")
def on_three(tmp_path_factory):
    ranks = Ranks(3, tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="package")
def on_two(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    yield ranks
    ranks.stop()
