"""Models whose weights, optimizer or layers are divided among ranks train as in one process."""

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed
nn = torch.nn

BATCH = 24
STEPS = range(4)
loss_of = nn.functional.mse_loss


def network(seed=0):
    """Three blocks. No number of ranks here divides their 7 and 5 rows."""
    torch.manual_seed(seed)
    shapes = [(6, 7), (7, 7), (7, 5)]
    return nn.Sequential(*(nn.Sequential(nn.Linear(*s), nn.Tanh()) for s in shapes)).double()


def batch(step):
    numbers = torch.randn(BATCH, 11, generator=torch.Generator().manual_seed(step)).double()
    return numbers[:, :6].contiguous(), numbers[:, 6:].contiguous()


# The optimizer has a state, and its steps depend on the scale of the gradients.
SGD = {"lr": 0.2, "momentum": 0.9}


def sgd(model):
    return torch.optim.SGD(model.parameters(), **SGD)


def train(model, optimizer, steps, rows=slice(None)):
    for step in steps:
        inputs, targets = batch(step)
        optimizer.zero_grad()
        loss_of(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()


def share():
    return slice(dist.get_rank(), None, dist.get_world_size())


def one_process(steps=STEPS):
    model = network()
    train(model, optimizer := sgd(model), steps)
    return model, optimizer


def assert_same_weights(model, reference):
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
        torch.testing.assert_close(whole, expected)


# ---- FSDP2 and HSDP ----


def sharded(model, *shape):
    from torch.distributed.fsdp import fully_shard

    names = ("replicas", "shards")[-len(shape) :]
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train_and_save(shape, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = sharded(network(), *shape)
    train(model, optimizer := sgd(model), STEPS[:2], share())
    assert_same_weights(model, one_process(STEPS[:2])[0])
    weights, state = get_state_dict(model, optimizer)
    checkpoint.save({"weights": weights, "state": state}, checkpoint_id=folder)
    return len(model[0][0].weight.to_local())


def resume(folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = sharded(network(seed=1), dist.get_world_size())
    weights, state = get_state_dict(model, optimizer := sgd(model))
    checkpoint.load({"weights": weights, "state": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(model, optimizer, STEPS[2:], share())
    assert_same_weights(model, one_process()[0])


def test_fsdp2_resumes_on_fewer_ranks(on_three, on_two, tmp_path):
    assert on_three(lambda rank: train_and_save([3], tmp_path)) == [3, 3, 1]
    on_two(lambda rank: resume(tmp_path))


def test_fsdp2_resumes_on_more_ranks(on_three, on_two, tmp_path):
    assert on_two(lambda rank: train_and_save([2], tmp_path)) == [4, 3]
    on_three(lambda rank: resume(tmp_path))


def test_hsdp_trains_and_resumes_as_fsdp2(new_job, on_three, tmp_path):
    def on_two_by_two(rank):
        import commlib.torch_distributed  # noqa: F401

        if torch.__version__ < "2.10":  # HSDP asserts there that it has an event, on any back end.
            torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
        torch.set_num_threads(1)
        dist.init_process_group("commlib", f"file://{tmp_path}/store", rank=rank, world_size=4)
        return train_and_save([2, 2], tmp_path / "checkpoint")

    assert new_job(4).run(on_two_by_two, connect=False) == [4, 3, 4, 3]
    on_three(lambda rank: resume(tmp_path / "checkpoint"))


# ---- ZeRO ----


@pytest.mark.parametrize("as_bucket_view", [False, True])
def test_zero(on_three, as_bucket_view):
    @on_three
    def parameters_with_state(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = nn.parallel.DistributedDataParallel(network(seed=rank))
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, parameters_as_bucket_view=as_bucket_view, **SGD
        )
        train(model, optimizer, STEPS, share())
        reference, whole_optimizer = one_process()
        assert_same_weights(model, reference)
        optimizer.consolidate_state_dict(to=1)
        if rank == 1:
            state, expected = optimizer.state_dict(), whole_optimizer.state_dict()
            torch.testing.assert_close(state["state"], expected["state"])
        return len(optimizer.optim.state)

    assert sum(parameters_with_state) == 6
    assert all(parameters_with_state)


# ---- Pipelines ----


def train_pipeline(schedule, optimizer):
    is_first, is_last = dist.get_rank() == 0, dist.get_rank() == dist.get_world_size() - 1
    for step in STEPS:
        inputs, targets = batch(step)
        optimizer.zero_grad()
        schedule.step(*[inputs] * is_first, target=targets if is_last else None)
        optimizer.step()


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_a_pipeline(on_three, schedule):
    @on_three
    def _(rank):
        from torch.distributed import pipelining

        block = network()[rank]
        stage = pipelining.PipelineStage(block, rank, 3, torch.device("cpu"))
        train_pipeline(getattr(pipelining, schedule)(stage, 4, loss_of), sgd(block))
        assert_same_weights(block, one_process()[0][rank])


def test_a_pipeline_with_two_stages_on_each_rank(on_two):
    @on_two
    def _(rank):
        from torch.distributed import pipelining

        def own_stages(model):
            return nn.ModuleList([model[0], model[1], model[2][0], model[2][1]][rank::2])

        modules = own_stages(network())
        stages = [
            pipelining.PipelineStage(module, rank + 2 * number, 4, torch.device("cpu"))
            for number, module in enumerate(modules)
        ]
        train_pipeline(pipelining.ScheduleInterleaved1F1B(stages, 4, loss_of), sgd(modules))
        assert_same_weights(modules, own_stages(one_process()[0]))
