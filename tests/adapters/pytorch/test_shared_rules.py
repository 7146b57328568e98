"""What all adapters do alike, and the error for a private name that has moved."""

import adapter_checks
import pytest

torch = pytest.importorskip("torch")
hvd = pytest.importorskip("commlib.torch")


def test_push_pull_and_the_optimizers_arguments(on_cpus):
    @on_cpus
    def _(rank):
        adapter_checks.check_push_pull(hvd, torch.tensor, torch.Tensor.numpy)
        sgd = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        adapter_checks.check_predivide_factor(lambda **x: hvd.DistributedOptimizer(sgd, **x))
        with pytest.raises(ValueError, match="backward_passes_per_step must be at least 1"):
            hvd.DistributedOptimizer(sgd, backward_passes_per_step=0, op=hvd.Adasum)


def test_a_moved_name_breaks_only_its_own_feature(on_cpus):
    @on_cpus
    def _(rank):
        compat = adapter_checks.import_compat_without_private_names("torch")
        with adapter_checks.raises_for_moved_name("torch", "batchnorm._BatchNorm"):
            compat["BatchNorm"](3)
        with adapter_checks.raises_for_moved_name("torch", "Tensor._version"):
            compat["version_of"](torch.ones(1))
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(torch._C, "_get_accelerator")
            with adapter_checks.raises_for_moved_name("torch", "_get_accelerator"):
                hvd.join()
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 3
