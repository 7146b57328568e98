"""The collectives, their gradients and their errors."""

import inspect
import subprocess
import sys

import pytest
from harness import wait_until

from commlib import MismatchError

torch = pytest.importorskip("torch")
hvd = pytest.importorskip("commlib.torch")


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def inputs(dtype=torch.float32, shape=(4, 5)):
    """One tensor for each rank, of small whole numbers."""
    return [torch.randint(0, 4, shape).to(dtype) for _ in range(3)]


def test_the_signatures_are_horovods():
    factors, which = "prescale_factor=1.0 postscale_factor=1.0", "process_set=all"
    reducing = f"average=None name=None {{}}op=None {factors} {which}"
    scattering = f"name=None {{}}op=0 {which} {factors}"
    expected = {
        "DistributedOptimizer": "optimizer named_parameters=None compression=none "
        "backward_passes_per_step=1 op=0 gradient_predivide_factor=1.0 num_groups=0 groups=None "
        f"sparse_as_dense=False {which} algorithm=None",
        "sparse_allreduce_async": f"tensor name op {which}",
        "join": "device=-1",
    }
    for prefix, first in (("", "tensor"), ("grouped_", "tensors")):
        for name, rest in (("allreduce", reducing), ("reducescatter", scattering)):
            expected[prefix + name] = f"{first} {rest.format('compression=none ')}"
            for suffix in ("_async", "_", "_async_")[: 3 if name == "allreduce" else 1]:
                expected[prefix + name + suffix] = f"{first} {rest.format('')}"
        for suffix in ("", "_async"):
            expected[f"{prefix}allgather{suffix}"] = f"{first} name=None {which}"
            expected[f"alltoall{suffix}"] = f"tensor splits=None name=None {which}"
            for tail in ("", "_"):
                expected[f"broadcast{suffix}{tail}"] = f"tensor root_rank name=None {which}"

    shown = {hvd.global_process_set: "all", hvd.Compression.none: "none"}
    for name, signature in expected.items():
        assert name in hvd.__all__
        assert signature.split() == [
            p.name if p.default is p.empty else f"{p.name}={shown.get(p.default, p.default)}"
            for p in inspect.signature(getattr(hvd, name)).parameters.values()
        ]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the back end needs PyTorch 2.7")
def test_the_import_registers_the_back_end_of_torch_distributed(on_cpus):
    assert all(on_cpus(lambda _: "commlib" in torch.distributed.Backend.backend_list))


def test_without_pytorch_the_error_names_the_package():
    code = "import sys; sys.modules['torch'] = None; import commlib.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=150)
    assert "ImportError: torch is not installed: run `conda install commlib-pytorch`" in done.stderr


def test_every_form_of_allreduce(everywhere):
    @everywhere
    def _(rank):
        for name in ("uint8", "int32", "int64", "float16", "bfloat16", "float64", "complex64"):
            for shape in ((), (0, 2), (4, 5)):
                xs = inputs(getattr(torch, name), shape)
                x, total = xs[rank].clone(), xs[0] + xs[1] + xs[2]
                same(hvd.allreduce(x, op=hvd.Sum), total)
                same(hvd.allreduce(x * 3), total)
                same(hvd.synchronize(hvd.allreduce_async(x, average=False)), total)
                same(hvd.grouped_allreduce([x, x], op=hvd.Sum, prescale_factor=2), [2 * total] * 2)
                same(x, xs[rank])
                assert hvd.allreduce_(x, op=hvd.Sum, postscale_factor=2) is x
                assert hvd.synchronize(hvd.allreduce_async_(x, op=hvd.Sum)) is x
                same(x, 6 * total)
                group = [xs[rank] * 3, xs[rank] * 6]
                hvd.synchronize(hvd.grouped_allreduce_async_(group))
                hvd.grouped_allreduce_(group, op=hvd.Sum)
                same(group, [3 * total, 6 * total])
        xs = torch.stack(inputs())
        for op, expected in (
            (hvd.Min, xs.amin(0)),
            (hvd.Max, xs.amax(0)),
            (hvd.Product, xs.prod(0)),
        ):
            same(hvd.synchronize(hvd.grouped_allreduce_async([xs[rank]], op=op)), [expected])
        same(hvd.allreduce(torch.tensor([-2, 49]) * (rank < 2)), torch.tensor([-1, 32]))
        same(hvd.allreduce(torch.eye(3)[rank], op=hvd.Adasum), torch.ones(3))
        third = torch.tensor([1 / 3])
        halved = hvd.allreduce(third, op=hvd.Max, compression=hvd.Compression.fp16)
        same(halved, third.half().float())


def test_strided_lazy_and_inference_tensors(everywhere):
    @everywhere
    def _(rank):
        xs = inputs(torch.bfloat16, (6, 8))
        x, expected = xs[rank].clone(), xs[rank].clone()
        expected[1::2, ::3] = sum(xs)[1::2, ::3]
        same(hvd.allreduce(x.T[::2], op=hvd.Sum), sum(xs).T[::2])
        hvd.allreduce_(x[1::2, ::3].T, op=hvd.Sum)
        same(x, expected)
        z = torch.tensor([1 + 2j]).conj()
        same(hvd.allreduce(z), torch.tensor([1 - 2j]))
        same(hvd.allreduce(z.imag), torch.tensor([-2.0]))
        with pytest.raises(ValueError, match="z is lazily"):
            hvd.allreduce_(z, name="z")
        with torch.inference_mode():
            handle = hvd.allreduce_async_(torch.ones(2), prescale_factor=2)
            wait_until(lambda: hvd.poll(handle))
            same(hvd.synchronize(handle), torch.full([2], 2.0))


def test_moving_tensors(everywhere):
    @everywhere
    def _(rank):
        xs = [torch.randn(rows, 2).bfloat16() for rows in (2, 0, 3)]
        same(hvd.allgather(xs[rank]), torch.cat(xs))
        same(hvd.synchronize(hvd.allgather_async(xs[rank])), torch.cat(xs))
        handle = hvd.grouped_allgather_async([xs[rank], torch.tensor(rank)])
        same(hvd.synchronize(handle), [torch.cat(xs), torch.arange(3)])

        xs = inputs()
        x, rows = xs[rank].clone(), sum(xs).split([2, 1, 1])[rank]
        same(hvd.reducescatter(3 * x), rows)
        same(hvd.synchronize(hvd.reducescatter_async(x, op=hvd.Sum)), rows)
        same(hvd.synchronize(hvd.grouped_reducescatter_async([x], op=hvd.Sum)), [rows])
        same(hvd.broadcast(x, 1), xs[1])
        same(hvd.synchronize(hvd.broadcast_async(x, 2)), xs[2])
        same(x, xs[rank])
        same(hvd.broadcast_(x.clone(), 1), xs[1])
        hvd.synchronize(hvd.broadcast_async_(x, 2))
        same(x, xs[2])

        same(hvd.alltoall(xs[rank][:3]), torch.stack([each[rank] for each in xs]))
        splits = [1, 0, 3]
        expected = torch.cat([each.split(splits)[rank] for each in xs])
        counts = torch.full([3], splits[rank], dtype=torch.int32, device="cpu")
        same(hvd.alltoall(xs[rank], torch.tensor(splits)), (expected, counts))
        same(hvd.synchronize(hvd.alltoall_async(xs[rank], splits)), (expected, counts))


def test_sparse_allreduce(everywhere):
    @everywhere
    def _(rank):
        xs = [x * (x > 1) * r for r, x in enumerate(inputs())]
        for axes in (1, 2):
            wait = hvd.sparse_allreduce_async((3 * xs[rank]).to_sparse(axes), "s", hvd.Average)
            same(wait().to_dense(), sum(xs))
        large = torch.tensor([0, 2**62 + 1, -rank - (rank == 2) * 2], device=xs[0].device)
        mean = hvd.sparse_allreduce_async(large.to_sparse(), "s", hvd.Average)()
        assert mean.to_dense().tolist() == [0, 2**62 + 1, -1]
        with pytest.raises(RuntimeError, match="disagree on allgather 's'"):
            hvd.sparse_allreduce_async(torch.ones(2 + rank).to_sparse(), "s", hvd.Sum)()


def test_gradients_are_horovods(everywhere):
    """The factors were read off Horovod 0.28.1."""

    @everywhere
    def _(rank):
        def gradient(call, rows=3):
            x = torch.ones(rows, requires_grad=True)
            y = call(x).mul_(1)
            y.backward(torch.arange(1.0, len(y) + 1) * (rank + 1))
            return x.grad.tolist()

        scaled = {"prescale_factor": 2, "postscale_factor": 5, "name": "x"}
        assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, **scaled)) == [60, 120, 180]
        assert gradient(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16)) == [2, 4, 6]
        assert gradient(lambda x: hvd.grouped_allreduce([x.long(), x, x])[1]) == [2, 4, 6]
        assert gradient(lambda x: hvd.reducescatter(x, **scaled)) == [10, 20, 30]
        assert gradient(lambda x: hvd.grouped_reducescatter([x], op=hvd.Sum)[0]) == [3, 6, 9]
        mine = [[], [2], [4, 6]][rank]
        assert gradient(hvd.allgather, rank) == mine
        assert gradient(lambda x: hvd.grouped_allgather([torch.ones(1), x])[1], rank) == mine
        assert gradient(lambda x: hvd.broadcast(x, 1)) == ([2, 4, 6] if rank == 1 else [0, 0, 0])
        assert gradient(hvd.alltoall) == [r * (rank + 1) for r in (1, 2, 3)]
        assert gradient(lambda x: hvd.alltoall(x, [0, 0, 1])[0], 1) == [3 * (rank + 1)]
        with pytest.raises(NotImplementedError, match="Max has no gradient"):
            gradient(lambda x: hvd.allreduce(x, op=hvd.Max))

        x = torch.ones(1, requires_grad=True)
        (first,) = torch.autograd.grad(hvd.allreduce(x, op=hvd.Sum) ** 2, x, create_graph=True)
        assert (first.item(), torch.autograd.grad(first, x)[0].item()) == (18, 18)


def test_changing_a_saved_tensor_in_place_is_noticed(on_cpus):
    @on_cpus
    def _(rank):
        y = torch.ones(2, requires_grad=True).exp()
        hvd.allreduce_(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_names_process_sets_and_join(everywhere):
    @everywhere
    def _(rank):
        names = ["a", "b", "c"][rank:] + ["a", "b", "c"][:rank]
        handles = {n: hvd.allreduce_async(torch.tensor(ord(n)), name=n) for n in names}
        assert all(hvd.synchronize(handle) == ord(n) for n, handle in handles.items())

        pair = hvd.add_process_set([1, 2])
        if pair.included():
            x = torch.tensor([float(rank)], requires_grad=True)
            assert hvd.allreduce(x, process_set=pair) == 1.5
            y = hvd.broadcast(x, 2, process_set=pair)
            y.backward()
            assert (y, x.grad) == (2, rank == 2)
        for step in range(rank):
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2 - step
        assert hvd.join() == 2


def test_errors(on_cpus):
    @on_cpus
    def _(rank):
        x = torch.ones(3)
        with pytest.raises(hvd.HorovodInternalError, match=r"'loss'\n.*\n  rank 2 .*bfloat16\[3\]"):
            hvd.allreduce(x.bfloat16() if rank == 2 else x, name="loss")
        for call, error, message in [
            (lambda: hvd.allreduce([1.0], name="n"), TypeError, "n must be a torch.Tensor"),
            (lambda: hvd.allreduce(x.to_sparse()), TypeError, "sparse_allreduce_async"),
            (lambda: hvd.allreduce(x.to("meta")), TypeError, "is on meta"),
            (lambda: hvd.allreduce(x.to(torch.float8_e5m2)), TypeError, "dtype float8_e5m2"),
            (lambda: hvd.allreduce(x, True, op=hvd.Sum), ValueError, "not both"),
            (lambda: hvd.grouped_allreduce(x), TypeError, "list of tensors"),
            (lambda: hvd.broadcast(x, 3), ValueError, "root_rank"),
            (lambda: hvd.alltoall(x, x), ValueError, "one integer for each rank"),
            (lambda: hvd.alltoall(x, [1, 1, 2]), ValueError, "splits"),
            (lambda: hvd.sparse_allreduce_async(x, "s", hvd.Sum), TypeError, "sparse COO"),
            (lambda: hvd.sparse_allreduce_async(x.to_sparse(), "s", hvd.Max), ValueError, "Max"),
            (lambda: hvd.synchronize(7), ValueError, "_async"),
        ]:
            with pytest.raises(error, match=message):
                call()
        same(hvd.allreduce(x), x)


@pytest.mark.gpu
def test_calls_follow_the_current_stream_and_do_not_wait_for_it(on_cuda):
    @on_cuda
    def _(rank):
        x, stream = torch.zeros(1 << 20), torch.cuda.Stream()
        # The first pass connects NCCL and loads the kernels, which may wait for the GPU.
        for cycles in (0, 4_000_000_000):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles)
                total = hvd.allreduce(x + 1, op=hvd.Sum)
                total = hvd.synchronize(hvd.allreduce_async_(total, op=hvd.Sum))
                assert not (cycles and stream.query())
                assert (total == 9).all()


@pytest.mark.parametrize("name", [None, "x"])
def test_an_argument_that_one_rank_rejects_fails_the_call_on_all(on_cpus, name):
    @on_cpus
    def _(rank):
        x = torch.ones(3)
        for call, good, bad in [
            (lambda op: hvd.allreduce(x, name=name, op=op), hvd.Sum, 99),
            (lambda op: hvd.reducescatter(x, name, op=op), hvd.Sum, hvd.Adasum),
            (lambda xs: hvd.synchronize(hvd.grouped_allgather_async(xs, name)), [x], x),
            (lambda y: hvd.sparse_allreduce_async(y, name, hvd.Sum)(), x.to_sparse(), x),
            (lambda root: hvd.broadcast_object(1, root, name), 0, "first"),
            (lambda params: hvd.broadcast_parameters(params, 0), [x], [1]),
        ]:
            with pytest.raises((TypeError, ValueError) if rank == 1 else MismatchError):
                call(bad if rank == 1 else good)
            call(good)
