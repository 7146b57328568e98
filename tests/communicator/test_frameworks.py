"""Tensors of PyTorch, TensorFlow and JAX cross without a copy, and come back as their own type."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
from harness import BFLOAT16, DTYPES, assert_same, assert_works, call, reduced, sample, samples
from mapped_memory import direct_bytes

from commlib import MismatchError


class Torch:
    name = "torch"

    def tensor(self, array):
        import torch

        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
        return torch.from_numpy(array.copy())

    def array(self, tensor):
        import torch

        assert type(tensor) is torch.Tensor
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(BFLOAT16)
        return tensor.numpy()


class TensorFlow:
    name = "tensorflow"

    def tensor(self, array):
        import tensorflow as tf

        return tf.constant(array)

    def array(self, tensor):
        import tensorflow as tf

        assert isinstance(tensor, tf.Tensor)
        # A kernel aborts the process if the tensor is not aligned as TensorFlow aligns its own.
        tf.cast(tensor, tf.complex128)
        return np.asarray(tensor.numpy())


class Jax:
    name = "jax"

    def tensor(self, array):
        import jax

        jax.config.update("jax_enable_x64", True)
        return jax.numpy.array(array)

    def array(self, tensor):
        import jax

        assert isinstance(tensor, jax.Array)
        return np.asarray(tensor)


def needs(name):
    # Only the ranks import a framework.
    missing = importlib.util.find_spec(name) is None
    return pytest.mark.skipif(missing, reason=f"{name} is not installed")


def each(*frameworks):
    cases = [pytest.param(f, id=f.name, marks=needs(f.name)) for f in frameworks]
    return pytest.mark.parametrize("framework", cases)


every_framework = each(Torch(), TensorFlow(), Jax())
immutable_frameworks = each(TensorFlow(), Jax())


@every_framework
def test_every_dtype(pool, framework):
    @pool.on_ranks("shm", 2)
    def _(comm):
        for dtype in DTYPES:
            for shape in [(), (0, 3), (5,), (70, 301)]:
                inputs = samples(2, shape, dtype)
                x = framework.tensor(inputs[comm.rank])
                assert_same(framework.array(comm.allreduce(x)), reduced(inputs))
                assert_same(framework.array(x), inputs[comm.rank])


@every_framework
@pytest.mark.parametrize("blocking", [True, False])
def test_every_collective(on_ranks, framework, blocking):
    @on_ranks(2)
    def _(comm):
        inputs = samples(2, (5, 3), "float32")
        x, at_root = framework.tensor(inputs[comm.rank]), comm.rank == 0
        shares = [np.array_split(values, 2)[comm.rank] for values in inputs]
        for name, argument, expected in [
            ("allreduce", x, reduced(inputs)),
            ("reduce", x, reduced(inputs) if at_root else None),
            ("reduce_scatter", x, reduced(shares)),
            ("allgather", x, np.concatenate(inputs)),
            ("gather", x, np.concatenate(inputs) if at_root else None),
            ("scatter", x if at_root else None, shares[0]),
            ("alltoall", x, np.concatenate(shares)),
            ("broadcast", x, inputs[0]),
        ]:
            result = call(comm, name, blocking, argument)
            if expected is None:
                assert result is None
            else:
                assert_same(framework.array(result), expected)


@every_framework
@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16], ids=str)
def test_a_tensor_is_matched_with_a_numpy_array(on_ranks, framework, dtype):
    @on_ranks(2)
    def _(comm):
        inputs = samples(2, 1000, dtype)
        if comm.rank == 0:
            x = framework.tensor(inputs[0])
            assert_same(framework.array(comm.allreduce(x)), reduced(inputs))
            assert_same(comm.allreduce(x, out=np.empty(1000, dtype)), reduced(inputs))
            comm.send(x, 1)
        else:
            for _ in range(2):
                assert_same(comm.allreduce(inputs[1]), reduced(inputs))
            assert_same(comm.recv(np.empty(1000, dtype), 0), inputs[0])


@every_framework
def test_neither_input_nor_result_is_copied(pool, framework):
    def bytes_of(name):
        return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    @pool.on_ranks("shm", 2)
    def growth(comm):
        framework.array(comm.allreduce(framework.tensor(np.ones(10, np.float32))))
        # Kept, so that no memory is freed and then used again in the measurement.
        source = np.ones(2**26, np.float32)
        x = framework.tensor(source)
        comm.barrier()
        comm.allreduce(x[:1])
        Path("/proc/self/clear_refs").write_text("5")
        before = bytes_of("VmRSS")
        total = comm.allreduce(x)
        assert float(total[-1]) == 2
        return (bytes_of("VmHWM") - before) / source.nbytes

    assert max(growth) < 1.5


@immutable_frameworks
def test_an_immutable_tensor_is_never_written(on_ranks, framework):
    @on_ranks(2)
    def _(comm):
        inputs = samples(2, 100, "float32")
        x = framework.tensor(inputs[comm.rank])
        assert_same(framework.array(comm.broadcast(x, root=1)), inputs[1])
        with pytest.raises(TypeError, match="out"):
            comm.recv(x, 1 - comm.rank)
        with pytest.raises(MismatchError if comm.rank else TypeError, match="out"):
            comm.allreduce(x, out=None if comm.rank else x)
        assert_same(framework.array(x), inputs[comm.rank])
        assert_works(comm)


@needs("torch")
def test_empty_gives_a_tensor_for_a_dtype_of_pytorch(pool):
    @pool.on_ranks("shm", 2)
    def _(comm):
        import torch

        for dtype in DTYPES:
            for shape in [(), (0, 3), 5, torch.Size([401, 401])]:
                x = comm.empty(shape, getattr(torch, dtype.name))
                assert type(x) is torch.Tensor
                assert_same(Torch().array(x), np.zeros(shape, dtype))
                inputs, before = samples(2, shape, dtype), direct_bytes()
                x.copy_(Torch().tensor(inputs[comm.rank]))
                assert comm.allreduce(x, out=x) is x
                assert_same(Torch().array(x), reduced(inputs))
            assert direct_bytes() > before
        with pytest.raises(TypeError, match="dtype float8_e5m2; commlib supports bool"):
            comm.empty(3, torch.float8_e5m2)
        with pytest.raises(RuntimeError, match="not resizable"):
            x.untyped_storage().resize_(0)


@needs("torch")
def test_torch_views_are_reduced_in_place(on_ranks):
    @on_ranks(2)
    def _(comm):
        import torch

        inputs = samples(2, (40, 30), "float32")
        whole = torch.from_numpy(inputs[comm.rank].copy())
        view = whole.T[3::2, 5:]
        assert comm.allreduce(view, out=view) is view
        expected = inputs[comm.rank].copy()
        expected.T[3::2, 5:] = reduced(inputs).T[3::2, 5:]
        assert_same(whole.numpy(), expected)
        assert comm.broadcast(whole, root=1) is whole
        assert_same(whole[0].numpy(), inputs[1][0])


@needs("torch")
def test_torch_parameters_and_tensors_with_gradients(on_ranks):
    @on_ranks(2)
    def _(comm):
        import torch

        inputs = samples(2, 10, "float32")
        weight = torch.nn.Parameter(torch.tensor(inputs[comm.rank]))
        assert_same(comm.allreduce(weight * 2).numpy(), 2 * reduced(inputs))
        assert comm.broadcast(weight) is weight
        assert weight.requires_grad
        assert_same(weight.detach().numpy(), inputs[0])


@needs("torch")
def test_torch_lazy_conjugates_and_negatives(on_ranks):
    @on_ranks(2)
    def _(comm):
        import torch

        inputs = samples(2, 50, "complex64")
        conjugate = torch.tensor(inputs[comm.rank]).conj()
        assert conjugate.is_conj()
        assert conjugate.imag.is_neg()
        expected = reduced(inputs).conj()
        assert_same(comm.allreduce(conjugate).numpy(), expected)
        assert_same(comm.allreduce(conjugate.imag).numpy(), expected.imag)
        # As `out` it may be refused, but must not be left with a wrong or a stale value.
        try:
            comm.allreduce(conjugate, out=conjugate)
        except (TypeError, ValueError):
            expected = inputs[comm.rank].conj()
        assert_same(conjugate.resolve_conj().numpy(), expected)


@needs("torch")
def test_torch_tensors_that_cannot_cross(on_ranks):
    @on_ranks(2)
    def _(comm):
        import torch

        x = torch.ones(4)
        for error, bad, out in [
            (TypeError, x.to_sparse(), None),
            (TypeError, x.to("meta"), None),
            (TypeError, x.to(torch.float8_e5m2), None),
            (ValueError, x, torch.ones(1).expand(4)),
        ]:
            with pytest.raises(MismatchError if comm.rank else error):
                comm.allreduce(x) if comm.rank else comm.allreduce(bad, out=out)
        assert_works(comm)


@needs("tensorflow")
def test_tensorflow_variables_and_strings(on_ranks):
    @on_ranks(2)
    def _(comm):
        import tensorflow as tf

        inputs = samples(2, (3, 4), "float32")
        assert_same(comm.allreduce(tf.Variable(inputs[comm.rank])).numpy(), reduced(inputs))
        with pytest.raises(TypeError):
            comm.allgather(tf.constant(["text"]))
        assert_works(comm)


@needs("jax")
def test_a_jax_array_is_waited_for_and_a_tracer_refused(on_ranks):
    @on_ranks(2)
    def _(comm):
        import jax

        values = sample((500, 500), "float32")
        x = jax.numpy.asarray(values)
        assert_same(np.asarray(comm.allreduce(x @ x)), 2 * (values @ values))
        with pytest.raises(TypeError):
            jax.jit(comm.allreduce)(x)
        assert_works(comm)


@needs("tensorflow")
def test_a_tensorflow_variable_is_broadcast_in_place(on_ranks):
    @on_ranks(2)
    def _(comm):
        import tensorflow as tf

        weights = tf.Variable([comm.rank + 1.0])
        assert comm.broadcast(weights, root=1) is weights
        assert weights.numpy().tolist() == [2.0]


@needs("torch")
def test_autograd_notices_a_tensor_reduced_in_place(on_ranks):
    @on_ranks(2)
    def _(comm):
        import torch

        weight, saved = torch.ones(1, requires_grad=True), torch.ones(1)
        loss = (weight * saved).sum()
        comm.allreduce(saved, out=saved)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


@needs("jax")
def test_jax_never_truncates_a_result(on_ranks):
    @on_ranks(2)
    def _(comm):
        import jax

        if comm.rank == 0:
            comm.scatter(np.full(2, 2**40))
        else:
            jax.config.update("jax_enable_x64", False)  # other tests on these ranks turn it on
            with pytest.raises(TypeError, match="int64"):
                comm.scatter(jax.numpy.zeros(1))
        assert_works(comm)
