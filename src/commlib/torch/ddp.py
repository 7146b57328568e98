"""Compression for DistributedDataParallel, whatever its back end.

hvd.init()
model.register_comm_hook(hvd.Compression.onebit(), compression_hook)
"""

import torch
import torch.distributed as dist

from commlib.errors import CommError
from commlib.torch.tensors import export
from commlib.training import collectives, lossy
from commlib.training.callback_errors import tagged
from commlib.training.compression import LossyCompressor
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.thread_pool import DaemonThreadPool

State = LossyCompressor | tuple[LossyCompressor, ProcessSet]

_thread_pool = DaemonThreadPool()


def compression_hook(state: State, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average one of DDP's buckets with lossy compression. Pass it to `register_comm_hook`.

    Args:
        state: A lossy compressor, or a pair of one and the process set to average over.
        bucket: The bucket, which DDP passes.

    Returns:
        A future that gives the averaged bucket, or fails with the operation's error.

    Raises:
        TypeError: `state` has no lossy compressor, or the gradients are sparse.
    """
    compressor, process_set = state if isinstance(state, tuple) else (state, global_process_set)
    if not isinstance(compressor, LossyCompressor):
        raise TypeError(
            f"the hook's state must be a compressor such as Compression.onebit(), not {state!r}: "
            "for 16-bit floats PyTorch has fp16_compress_hook and bf16_compress_hook"
        )
    # By parameter, because DDP lays its buckets out anew after the first step.
    keys = [compressor.label(parameter) for parameter in bucket.parameters()]
    name, buffer = f"DDP bucket {bucket.index()}, from parameter {keys[0]}", bucket.buffer()
    with collectives.rejecting_on_failure("allreduce", name, process_set):
        if buffer.is_sparse:
            raise TypeError(
                "a sparse gradient cannot be compressed: pass sparse=False to its layer"
            )
        views, device_ops = export(bucket.gradients(), name)
    operation = lossy.allreduce(
        views,
        outs=views,
        compressor=compressor,
        keys=keys,
        name=name,
        names=[f"parameter {key}" for key in keys],
        process_set=process_set,
        device_ops=device_ops,
    )
    future = torch.futures.Future(devices=None if buffer.is_cpu else [buffer.device])

    def wait() -> None:
        try:
            if not buffer.is_cpu:
                # A new thread's device is 0, where completing a future would make a context.
                torch.get_device_module(buffer.device).set_device(buffer.device)
            operation.wait()
        except Exception as error:
            future.set_exception(tagged(error) if isinstance(error, CommError) else error)
        else:
            future.set_result(buffer)

    _thread_pool.submit(wait)
    # DDP would take a Python future's exception for its value. That of a callback it raises.
    return future.then(lambda done: done.value())
