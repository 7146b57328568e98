"""A rank that launches each of the plugin's kernels, checks the results, and ends normally.

Its argument is the number of devices. Arrays fill their allocations, and have odd lengths and
offsets, so that a kernel that goes too far, or assumes an alignment, touches what it must not.
"""

import contextlib
import sys

import gpu_arrays as gpu
import numpy as np
from gpus import take_gpu
from harness import DTYPES, assert_same, ops_for, reduced, sample, samples

import commlib
from commlib import _core


def reduce(comm, dtype):
    for count in (1, 4099):
        inputs = samples(comm.size, count + 1, dtype)
        x = gpu.array(inputs[comm.rank]).view(lambda a: a[1:])
        for op in ops_for(dtype):
            assert_same(comm.allreduce(x, op).numpy(), reduced(inputs, op)[1:])


def copy_strided(comm, dtype):
    inputs = samples(comm.size, (33, 7), dtype)
    x = gpu.array(inputs[comm.rank]).view(lambda a: a[::-2, ::3].T)
    assert_same(comm.allreduce(x, out=x).numpy(), reduced(inputs)[::-2, ::3].T)


def pack_and_unpack(dtype):
    values = [sample(count, dtype, count) for count in (1, 15, 16, 17, 16385)]
    parts, joined = [gpu.array(each) for each in values], np.concatenate(values)
    buffer = gpu.empty(joined.size, dtype)
    scale = 1 if dtype.kind in "biu" else 2
    _core.pack(parts, buffer, scale)
    _core.unpack(parts, buffer, 1)
    for part, each in zip(parts, values, strict=True):
        assert_same(part.numpy(), each if scale == 1 else each + each)


def abort(comm):
    """The kernel that overwrites a result does so only after an abort."""
    x = gpu.array(np.ones(4100, "float16")).view(lambda a: a[1:])
    gpu.delay(comm.rank)
    comm.iallreduce(x, out=x).wait(60)
    with contextlib.suppress(commlib.CommError):  # Rank 0 may leave it first.
        comm.barrier()
    if comm.rank == 0:
        comm._break("the test aborts")
    # Under the sanitizer a launch may wait for the device, and the sum is then complete.
    result = x.numpy()
    assert np.isnan(result).all() or (result == comm.size).all()


def main(devices):
    comm = commlib.init()
    gpu.use_device(take_gpu(comm.rank, comm.size, devices))
    for dtype in DTYPES:
        reduce(comm, dtype)
        copy_strided(comm, dtype)
        pack_and_unpack(dtype)
    abort(comm)
    with contextlib.suppress(commlib.CommError):
        comm.close()
    print(f"checked {len(DTYPES)} dtypes")


if __name__ == "__main__":
    main(int(sys.argv[1]))
