"""The same ranks make each call on Gloo and on commlib, and get the same from both."""

import functools
import operator
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed
c10d = torch._C._distributed_c10d
ReduceOp = dist.ReduceOp

MINUTE = timedelta(minutes=1)
RANKS = range(3)


def gloo_group():
    """Return one group for as long as the ranks live."""
    world = dist.group.WORLD
    if not hasattr(world, "gloo_for_tests"):
        world.gloo_for_tests = dist.new_group(backend="gloo", timeout=MINUTE)
    return world.gloo_for_tests


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.to_dense().tolist()
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def compare(ranks, case):
    """`case(group, rank)` returns what to compare."""

    def run(rank):
        return [plain(case(group, rank)) for group in (gloo_group(), dist.group.WORLD)]

    for on_gloo, on_commlib in ranks(run):
        assert on_commlib == on_gloo


def since(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"came with PyTorch {version}")


def values(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 9, shape or (6,), generator=generator).float()


def parts(seed, count=3):
    return list(values(seed, count, 6))


def options(kind, **fields):
    made = getattr(c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


# ---- The overloads of ProcessGroup's methods ----


def overloads(rank):
    """Each method's arguments by name, in order. The first holds the result."""
    x, xs, out, outs = values(rank), parts(rank), torch.zeros(6), list(torch.zeros(3, 6))
    whole, at_root, top = values(rank, 18), rank == 1, ReduceOp(ReduceOp.MAX)
    rows = {"output_split_sizes": [rank + 1] * 3, "input_split_sizes": [1, 2, 3]}
    scattering = {"opts": options("ReduceScatter", reduceOp=top)}
    gathering = {"opts": options("Allgather")}
    return {
        "allreduce": {"tensors": [x], "opts": options("Allreduce", reduceOp=top)},
        "allreduce-op": {"tensors": [x], "op": top},
        "allreduce-kind-of-op": {"tensors": [x], "op": ReduceOp.MIN},
        "allreduce-tensor": {"tensor": x, "op": top},
        "allreduce-default": {"tensors": [x]},
        "allreduce-several": {"tensors": xs, "opts": options("Allreduce")},
        "allreduce-several-with-op": {"tensors": xs, "op": top},
        "allreduce_coalesced": {"tensors": xs, "opts": options("AllreduceCoalesced", reduceOp=top)},
        "allreduce_coalesced-default": {"tensors": xs},
        "broadcast": {"tensors": [x], "opts": options("Broadcast", rootRank=1)},
        "broadcast-tensor": {"tensor": x, "root": 1},
        "broadcast-default": {"tensors": [x]},
        "broadcast-several": {
            "tensors": xs,
            "opts": options("Broadcast", rootRank=1, rootTensor=2),
        },
        "reduce": {"tensors": [x], "opts": options("Reduce", rootRank=1, reduceOp=top)},
        "reduce-tensor": {"tensor": x, "root": 1, "op": top},
        "reduce-sum": {"tensor": x, "root": 1},
        "allgather": {"output_tensors": [outs], "input_tensors": [x], **gathering},
        "allgather-tensor": {"output_tensors": outs, "input_tensor": x},
        "allgather-several": {
            "output_tensors": [parts(0, 6), parts(0, 6)],
            "input_tensors": xs[:2],
        },
        "_allgather_base": {"output": whole, "input": x, **gathering},
        "allgather_coalesced": {
            "output_lists": [[o] for o in outs],
            "input_list": [x],
            **gathering,
        },
        "allgather_into_tensor_coalesced": {"outputs": [whole], "inputs": [x], **gathering},
        "gather": {
            "output_tensors": [outs] if at_root else [],
            "input_tensors": [x],
            "opts": options("Gather", rootRank=1),
        },
        "gather-tensor": {"output_tensors": outs if at_root else [], "input_tensor": x, "root": 1},
        "gather-default": {"output_tensors": [] if rank else [outs], "input_tensors": [x]},
        "scatter": {
            "output_tensors": [out],
            "input_tensors": [xs] if at_root else [],
            "opts": options("Scatter", rootRank=1),
        },
        "scatter-tensor": {"output_tensor": out, "input_tensors": xs if at_root else [], "root": 1},
        "scatter-default": {"output_tensors": [out], "input_tensors": [] if rank else [xs]},
        "reduce_scatter": {"output_tensors": [out], "input_tensors": [xs], **scattering},
        "reduce_scatter-tensor": {"output": out, "input": xs, "op": top},
        "_reduce_scatter_base": {"outputTensor": out, "inputTensor": whole, **scattering},
        "reduce_scatter_tensor_coalesced": {"outputs": [out], "inputs": [whole], **scattering},
        "alltoall_base": {"output": torch.zeros(3 * rank + 3), "input": x, **rows},
        "alltoall": {"output_tensors": outs, "input_tensors": xs, "opts": options("AllToAll")},
        "barrier": {},
        "barrier-options": {"opts": options("Barrier")},
    }


# The first of the tested releases in which the form works on Gloo.
SINCE = {
    **dict.fromkeys(["reduce_scatter", "reduce_scatter-tensor", "_reduce_scatter_base"], "2.10"),
    **dict.fromkeys(["reduce_scatter_tensor_coalesced", "gather-tensor", "scatter-tensor"], "2.10"),
    "alltoall": "2.14",
}
WITH_TIMEOUT = [
    *("allreduce-op", "allreduce-tensor", "broadcast-tensor", "reduce-tensor", "allgather-tensor"),
    *("gather-tensor", "scatter-tensor", "reduce_scatter-tensor", "alltoall_base", "barrier"),
]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *(
            pytest.param(name, {}, marks=since(SINCE.get(name, "2.7")), id=name)
            for name in overloads(0)
        ),
        *(
            pytest.param(name, {"timeout": MINUTE}, marks=since("2.10"), id=f"{name}-timeout")
            for name in WITH_TIMEOUT
        ),
    ],
)
def test_a_method_takes_its_arguments_by_position_or_by_name(on_three, name, more):
    def case(group, rank):
        method, results = getattr(group, name.split("-")[0]), []
        for count in range(len(overloads(rank)[name] | more) + 1):
            arguments = [*(overloads(rank)[name] | more).items()]
            method(*dict(arguments[:count]).values(), **dict(arguments[count:])).wait()
            # Gloo leaves partial sums on the ranks that are not the root.
            if "barrier" not in name and (rank == 1 or name.split("-")[0] != "reduce"):
                results.append(arguments[0][1])
        return results

    compare(on_three, case)


def test_messages_take_their_arguments_by_name(on_three):
    def case(group, rank):
        sent = group.send(tensors=[values(rank)], dstRank=(rank + 1) % 3, tag=4)
        group.recv(tensors=[out := torch.zeros(6)], srcRank=(rank - 1) % 3, tag=4).wait()
        sent.wait()
        return out

    compare(on_three, case)


# ---- The functions of torch.distributed ----


def result_of(group, rank, call):
    x, outs, whole = values(rank), list(torch.zeros(3, 6)), torch.zeros(18)
    arguments = {
        "all_reduce": [x],
        "broadcast": [x, 1],
        "all_gather": [outs, x],
        "all_gather_into_tensor": [whole, x],
        "gather": [x, outs if rank == 1 else None, 1],
        "scatter": [x, parts(9) if rank == 1 else None, 1],
        "all_to_all_single": [whole, values(rank, 18)],
        "barrier": [],
    }[call]
    work = getattr(dist, call)(*arguments, group=group, async_op=True)
    return work.wait(), work.is_completed(), work.get_future().wait() or [], work.result()


@pytest.mark.parametrize(
    "call",
    ["all_reduce", "broadcast", "all_gather", "gather", "scatter", "all_to_all_single", "barrier"],
)
def test_what_a_work_and_its_future_hold(on_three, call):
    compare(on_three, functools.partial(result_of, call=call))


def test_the_future_of_a_coalesced_gather_holds_a_list_for_each_rank(on_three):
    def case(group, rank):
        lists = [parts(0, 2) for _ in RANKS]
        return dist.all_gather_coalesced(lists, parts(rank, 2), group, async_op=True).wait()

    compare(on_three, case)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "reduce"])
def test_the_ranks_need_only_the_same_number_of_elements(on_three, call, async_op):
    def case(group, rank):
        x = values(rank).view([(6,), (2, 3), (1, 3, 2)][rank])
        root = [] if call == "all_reduce" else [1]
        if work := getattr(dist, call)(x, *root, group=group, async_op=async_op):
            work.wait()
        return x if rank == 1 or call != "reduce" else None

    compare(on_three, case)


@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "reduce"])
def test_one_ranks_tensor_may_be_transposed(on_three, call):
    def case(group, rank):
        x = values(rank, 2, 3)
        if rank == 1 and group.name() != "gloo":  # which ignores strides
            x = x.T.contiguous().T
        getattr(dist, call)(x, *{"broadcast": [2], "reduce": [1]}.get(call, []), group=group)
        return x if rank == 1 or call != "reduce" else None

    compare(on_three, case)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "complex64"]
)
def test_each_reduction_of_a_dtype(on_three, dtype):
    ops = ["SUM"] if dtype == "complex64" else ["SUM", "PRODUCT", "MIN", "MAX"]
    ops += ["BAND", "BOR", "BXOR"] if "int" in dtype or dtype == "bool" else []

    def case(group, rank):
        xs = [values(rank, 30).remainder(3).to(getattr(torch, dtype)) for _ in ops]
        for x, op in zip(xs, ops, strict=True):
            dist.all_reduce(x, getattr(ReduceOp, op), group)
        return xs

    compare(on_three, case)


def test_functions_that_take_ranks_within_the_group(on_three):
    def case(group, rank):
        xs, objects = parts(rank), [rank]
        dist.broadcast(xs[0], group=group, group_src=2)
        dist.scatter(xs[1], parts(7) if rank == 2 else None, group=group, group_src=2)
        dist.broadcast_object_list(objects, group=group, group_src=1)
        sent = dist.isend(values(rank), group=group, group_dst=(rank + 1) % 3)
        dist.irecv(xs[2], group=group, group_src=(rank - 1) % 3).wait()
        sent.wait()
        return xs, objects

    compare(on_three, case)


def test_receiving_from_any_source(on_three):
    def case(group, rank):
        if rank != 1:
            for tag in (1, 2):
                dist.send(values(rank + tag), 1, group, tag)
            return None
        outs = list(torch.zeros(4, 6))
        sources = [dist.recv(out, group=group, tag=1) for out in outs[:2]]
        for work in [dist.irecv(out, group=group, tag=2) for out in outs[2:]]:
            work.wait()
            sources.append(work._source_rank())
        return sorted(zip([1, 1, 2, 2], sources, [out.tolist() for out in outs], strict=True))

    compare(on_three, case)


@pytest.mark.skipif(torch.__version__ >= "2.10", reason="PyTorch itself demands a source")
def test_receiving_objects_from_any_source(on_three):
    def case(group, rank):
        objects = [rank, str(rank)]
        if rank == 2:
            dist.send_object_list(objects, 1, group)
        return dist.recv_object_list(objects, group=group) if rank == 1 else None, objects

    compare(on_three, case)


def all_gather_out(functional, x, group):
    call = operator.attrgetter("ops._c10d_functional.all_gather_into_tensor_out")(torch)
    return functional.wait_tensor(call(x, 3, group.group_name, out=torch.zeros(9, 6)))


FUNCTIONAL = {
    "all_reduce": lambda f, x, group: f.all_reduce(x, "max", group),
    "all_reduce_coalesced": lambda f, x, group: f.all_reduce_coalesced([x, x * 2], "sum", group),
    "all_reduce_inplace": lambda f, x, group: f.all_reduce_inplace(x, "sum", group),
    "broadcast": lambda f, x, group: f.broadcast(x, 1, group),
    "all_gather": lambda f, x, group: f.all_gather_tensor(x, 1, group),
    "all_gather_coalesced": lambda f, x, group: f.all_gather_into_tensor_coalesced([x, x], group),
    "reduce_scatter": lambda f, x, group: f.reduce_scatter_tensor(x, "sum", 1, group),
    "reduce_scatter_coalesced": lambda f, x, group: f.reduce_scatter_tensor_coalesced(
        [x, x * 2], "sum", [0, 0], group
    ),
    "all_to_all": lambda f, x, group: f.all_to_all_single(x, None, None, group),
    "permute": lambda f, x, group: f.permute_tensor(x.view(-1), [1, 2, 0], group),
    "all_gather_out": all_gather_out,
}


@pytest.mark.parametrize("name", FUNCTIONAL)
def test_a_functional_collective(on_three, name):
    if name == "all_gather_out" and torch.__version__ < "2.14":
        pytest.skip("PyTorch does not pass this call to a group that is written in Python")

    def case(group, rank):
        from torch.distributed import _functional_collectives as functional

        result = FUNCTIONAL[name](functional, values(rank, 3, 6), group)
        return [each + 0 for each in result]

    compare(on_three, case)


DIFFERENTIABLE = {
    "broadcast": lambda f, x, group: [f.broadcast(x, 1, group)],
    "all_reduce": lambda f, x, group: [f.all_reduce(x, group=group)],
    "all_gather": lambda f, x, group: f.all_gather(x, group),
    "gather": lambda f, x, group: f.gather(x, 1, group),
    "scatter": lambda f, x, group: [f.scatter([x, x * 2, x * 3], 1, group)],
    "all_to_all": lambda f, x, group: f.all_to_all(parts(0), [x, x * 2, x * 3], group),
    "all_to_all_single": lambda f, x, group: [f.all_to_all_single(values(0), x, group=group)],
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_collective_with_a_gradient(on_three, name):
    def case(group, rank):
        from torch.distributed.nn import functional

        x = values(rank).requires_grad_()
        outs = DIFFERENTIABLE[name](functional, x, group)
        (torch.stack(list(outs)) * values(rank + 5)).sum().backward()
        # The gradient of a broadcast is reduced to its root.
        return outs, x.grad

    compare(on_three, case)


def test_what_a_group_says_of_itself(on_three):
    def case(group, rank):
        group._enable_collectives_timing()
        return [
            (group.rank(), group.size(), dist.get_process_group_ranks(group)),
            group._has_hooks(),
            group.bound_device_id,
            dist.ProcessGroup.unbox(group.boxed()) is group,
            torch.device("cpu") in group._device_types,
        ]

    compare(on_three, case)
