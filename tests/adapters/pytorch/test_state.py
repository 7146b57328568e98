"""Broadcasting weights and optimizer state, and batch normalization over the ranks."""

import copy
import operator

import pytest

torch = pytest.importorskip("torch")
hvd = pytest.importorskip("commlib.torch")
nn = torch.nn


def trained(seed, steps, make=torch.optim.Adam):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer = make(model.parameters(), lr=0.1 / (seed + 1))
    x = torch.randn(5, 3)

    def closure():
        loss = model(x).sin().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


def test_broadcast_parameters(everywhere):
    @everywhere
    def _(rank):
        roots, _ = trained(1, 2)
        model, _ = trained(rank, 2 * rank)
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        torch.testing.assert_close(model.state_dict(), roots.state_dict(), rtol=0, atol=0)
        for listing in (nn.Module.named_parameters, nn.Module.parameters):
            model, _ = trained(rank, 2 * rank)
            hvd.broadcast_parameters(listing(model), root_rank=1)
            assert all(map(torch.equal, model.parameters(), roots.parameters()))

        state = {"a": torch.tensor(rank), "b": torch.ones(1 + (rank == 2))}
        with pytest.raises(RuntimeError, match=r"rank 2 .*'b' float32\[2\]"):
            hvd.broadcast_parameters(state, 0)
        assert state["a"] == rank
        with pytest.raises(ValueError, match="not a Sequential"):
            hvd.broadcast_parameters(model, 0)


@pytest.mark.parametrize("kind", ["Adam", "SGD", "LBFGS"])
def test_the_roots_state_reaches_ranks_that_have_none(everywhere, kind):
    @everywhere
    def _(rank):
        make = getattr(torch.optim, kind)
        expected = trained(1, 1, make)[1].state_dict()
        optimizer = hvd.DistributedOptimizer(trained(rank, rank, make)[1])
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
        actual = optimizer.state_dict()
        assert actual["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)

        model = nn.Linear(2, 1 + (rank == 1))
        with pytest.raises(RuntimeError, match=r"rank 1 .*'weight' float32\[2, 2\]"):
            hvd.broadcast_optimizer_state(make(model.parameters()), 0, model)


def with_master_weights(seed, is_distributed):
    """Return an optimizer of 16-bit weights whose state is of many kinds, and all its objects."""
    torch.manual_seed(seed)
    weights = [nn.Parameter(torch.ones(3, dtype=each)) for each in (torch.float16, torch.bfloat16)]
    optimizer = torch.optim.SGD([{"params": [x]} for x in weights], torch.tensor(0.1))
    if seed == 1:  # on the others the groups share one tensor
        for group in optimizer.param_groups:
            group["lr"] = torch.rand(())
    for x in weights:
        optimizer.state[x].update(
            master=torch.rand(3) + 70_000,
            count=torch.tensor(2**40 + seed),
            scale=torch.rand(seed + 1, dtype=torch.float64 if seed == 1 else torch.float32),
            history=[torch.rand(2).double() for _ in range(seed + 1)],
            nested={"codes": torch.randint(255, (4,), dtype=torch.uint8)},
        )
        optimizer.state[x][f"only on {seed}"] = seed
    return hvd.DistributedOptimizer(optimizer) if is_distributed else optimizer


def objects_in(optimizer):
    groups, states = optimizer.param_groups, list(optimizer.state.values())
    found = [groups, *groups, groups[0]["lr"], optimizer.state, *states]
    for state in states:
        found += [state[key] for key in ("master", "count", "scale", "history", "nested")]
        found += state["history"][0], state["nested"]["codes"]
    return found


@pytest.mark.parametrize("how", ["broadcast", "elastic sync"])
def test_every_rank_gets_the_roots_bits_in_the_objects_that_it_had(everywhere, how):
    @everywhere
    def _(rank):
        expected = with_master_weights(1, False).state_dict()
        for is_distributed, is_empty in (True, False), (False, False), (True, True):
            optimizer = with_master_weights((rank + 1) % 3, is_distributed)
            before = objects_in(optimizer)
            if is_empty and rank:
                optimizer.state.clear()
            if how == "broadcast":
                hvd.broadcast_optimizer_state(optimizer, root_rank=0)
            else:
                state = hvd.elastic.TorchState(optimizer=optimizer)
                state.sync()
                objects_in(optimizer)[-4][0].zero_()
                state.restore()
            actual = optimizer.state_dict()
            torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)
            assert actual["param_groups"] == expected["param_groups"]
            is_same = list(map(operator.is_, objects_in(optimizer), before))
            assert all(is_same[: 5 if is_empty else None])
            if is_distributed:
                assert optimizer._wrapped.param_groups[0] is optimizer.param_groups[0]
                assert optimizer._wrapped.state is optimizer.state


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}], ids=str
)
def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch(everywhere, options):
    @everywhere
    def _(rank):
        whole = nn.BatchNorm2d(3, **options).double()
        for parameter in whole.parameters():
            nn.init.normal_(parameter)
        layer = hvd.SyncBatchNorm(3, **options).double()
        layer.load_state_dict(whole.state_dict())
        for rows, is_training in (([1, 4, 2], True), ([3, 0, 1], True), ([2, 2, 2], False)):
            x = (torch.randn(sum(rows), 3, 2, 2).double() + 5).requires_grad_()
            grad = torch.randn_like(x)
            mine = x.detach().split(rows)[rank].requires_grad_()
            expected, actual = whole.train(is_training)(x), layer.train(is_training)(mine)
            expected.backward(grad)
            actual.backward(grad.split(rows)[rank])
            torch.testing.assert_close(actual, expected.split(rows)[rank])
            torch.testing.assert_close(mine.grad, x.grad.split(rows)[rank])
            torch.testing.assert_close(layer.state_dict(), whole.state_dict())
        for ours, theirs in zip(layer.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)


def test_sync_batch_norm_with_a_large_mean_low_precision_and_joined_ranks(everywhere):
    @everywhere
    def _(rank):
        layer = hvd.SyncBatchNorm(2)
        for dtype, mean, error in ((torch.float32, 1e4, 1e-2), (torch.bfloat16, 0, 2e-2)):
            x = (torch.randn(2, 8, 2) + mean).to(dtype)
            expected = nn.BatchNorm1d(2).double()(x.double().flatten(0, 1)).view_as(x).to(dtype)
            if rank < 2:
                actual = copy.deepcopy(layer)(x[rank].requires_grad_())
                actual.sum().backward()
                torch.testing.assert_close(actual, expected[rank], rtol=0, atol=error)
            hvd.join()
        with pytest.raises(ValueError, match=r"shape \[batch, 2, ...\], not \[4\]"):
            layer(torch.ones(4))
