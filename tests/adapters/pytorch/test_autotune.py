"""Training while autotuning changes the buckets and the streams."""

import pytest
from tuning import rigged_autotuner

pytest.importorskip("torch")


@pytest.mark.parametrize("way", ["plain", "onebit", "accumulating"])
def test_every_step_is_exact_while_tuning(torch_pool, way):
    """Gradients are whole numbers, so sums in any order have the bits of an untuned job."""

    def train(rank):
        import torch

        import commlib.torch as hvd

        torch.set_num_threads(1)
        hvd.init()
        try:
            weights = [torch.zeros(70_000, requires_grad=True) for _ in range(3)]
            compression = hvd.Compression.onebit() if way == "onebit" else hvd.Compression.none
            passes = 1 + (way == "accumulating")
            optimizer = hvd.DistributedOptimizer(
                torch.optim.SGD(weights, lr=1), None, compression, passes, hvd.Sum
            )
            draws = torch.Generator().manual_seed(rank)
            layouts = set()
            for _ in range(90):
                optimizer.zero_grad(set_to_none=passes == 1)
                for _ in range(passes):
                    slope = torch.randint(-9, 9, (70_000,), generator=draws)
                    sum(((i + 1) * slope * w).sum() for i, w in enumerate(weights)).backward()
                optimizer.step()
                layouts.add(len(optimizer._reducer._buckets))
            return torch.stack(weights).detach().numpy().tobytes(), layouts
        finally:
            hvd.shutdown()

    @torch_pool.on_ranks("mixed", 3, connect=False)
    def outputs(rank):
        expected, layouts = train(rank)
        assert layouts == {1}
        with rigged_autotuner(2, 512 << 10) as seen:
            assert train(rank) == (expected, {0, 1, 3})
        return seen.output.getvalue()

    assert outputs[0].endswith("COMMLIB_STREAMS=2 COMMLIB_FUSION_THRESHOLD=524288\n")
