"""What all adapters do alike, and the error for a private name that has moved."""

import adapter_checks
import pytest

mx = pytest.importorskip("mxnet")


def test_push_pull_and_the_optimizers_arguments(on_mxnet):
    @on_mxnet
    def _(rank):
        import commlib.mxnet as hvd

        adapter_checks.check_push_pull(
            hvd, lambda x: mx.nd.array(x, dtype=x.dtype), lambda x: x.asnumpy()
        )
        sgd = mx.optimizer.SGD()
        adapter_checks.check_predivide_factor(lambda **x: hvd.DistributedOptimizer(sgd, **x))


def test_a_moved_name_breaks_only_its_own_feature(on_mxnet):
    @on_mxnet
    def _(rank):
        import commlib.mxnet as hvd

        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(mx.gluon.Trainer, "_allreduce_grads")
            with adapter_checks.raises_for_moved_name("mxnet", "Trainer._allreduce_grads"):
                hvd.DistributedTrainer([], "sgd")
            assert hvd.allreduce(mx.nd.ones(1), average=False).asscalar() == 3
