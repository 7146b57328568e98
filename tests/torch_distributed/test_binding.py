"""A communicator takes PyTorch's CPU tensors with no Python frame, and keeps every check."""

import gc
import sys

import pytest

import commlib

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def comm():
    with commlib.init() as comm:
        comm.allreduce(torch.ones(1))  # which tells the binding of PyTorch
        yield comm


def frames_in(function, *args, **kwargs):
    frames = []
    gc.disable()
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        result = function(*args, **kwargs)
    finally:
        sys.setprofile(None)
        gc.enable()
    return frames, result


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float64", "complex64"]
)
@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 4)])
def test_no_frame_runs(comm, dtype, shape):
    x = (torch.rand(shape) * 9).to(getattr(torch, dtype)).transpose(0, -1)
    out = torch.nn.Parameter(torch.zeros_like(x), requires_grad=False)
    assert frames_in(comm.allreduce, x, out=out)[0] == []
    assert torch.equal(out, x)
    frames, result = frames_in(comm.allreduce, x)
    assert torch.equal(result, x)
    assert (type(result), result.dtype, result.is_contiguous()) == (torch.Tensor, x.dtype, True)
    assert frames == [] or not hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


def test_lazy_bits_are_resolved(comm):
    x = torch.tensor([1 + 2j])
    assert comm.allreduce(x.conj()).tolist() == [1 - 2j]
    assert comm.allreduce(x.conj().imag).tolist() == [-2]
    with pytest.raises(ValueError, match="lazily"):
        comm.allreduce(x.real, out=x.conj().imag)


@pytest.mark.parametrize("in_place", [True, False])
def test_autograd_sees_a_write(comm, in_place):
    weight = torch.nn.Parameter(torch.ones(2))
    loss = weight.square().sum()
    comm.allreduce(weight)
    loss.backward(retain_graph=True)
    comm.allreduce(weight if in_place else torch.ones(2), out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_can_be_written(comm):
    with torch.inference_mode():
        out = torch.zeros(2)
    assert comm.allreduce(torch.ones(2), out=out).tolist() == [1, 1]


def test_a_tensor_with_no_plain_memory_gets_its_error(comm):
    for x in (torch.ones(2).to_sparse(), torch.ones(2, device="meta")):
        with pytest.raises(TypeError, match="dense tensor"):
            comm.allreduce(x)
    with pytest.raises(TypeError, match="float8"):
        comm.allreduce(torch.ones(2).to(torch.float8_e5m2))


def test_a_request_keeps_the_memory_of_a_tensor_that_gets_other_data(comm):
    x = torch.arange(10_000_000.0)  # large enough to be unmapped if it were freed
    request = comm.isend(x, 0)
    x.data = torch.zeros(1)
    assert torch.equal(comm.recv(torch.empty(10_000_000), 0), torch.arange(10_000_000.0))
    request.wait()
