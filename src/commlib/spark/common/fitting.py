"""A rank's part in a fit, as far as it is the same for every framework."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

import commlib
from commlib.communicator import Communicator
from commlib.settings import Settings
from commlib.spark import task
from commlib.spark.common import frameworks
from commlib.spark.common.archive import Parts
from commlib.spark.common.arrays import Array
from commlib.spark.common.checkpoints import Checkpoint
from commlib.spark.common.dataset import RankDataset
from commlib.spark.common.errors import InputError
from commlib.spark.common.plan import FitPlan, FitResult
from commlib.training import basics


class FitContext:
    def __init__(
        self,
        plan: FitPlan,
        dataset: RankDataset,
        comm: Communicator,
        save: Callable[[Checkpoint], None],
    ) -> None:
        self.plan, self.dataset, self.comm = plan, dataset, comm
        self.history = list(plan.resumed.history) if plan.resumed else []
        self.first_epoch = plan.resumed.epochs if plan.resumed else 0
        self.lr_scale = float(comm.size if plan.scale_lr else 1)
        self.lr_change = self.lr_scale / (plan.resumed.lr_scale if plan.resumed else 1)
        """The factor for the learning rates as they are, after any checkpoint is loaded."""
        self._save = save

    def seed(self, epoch: int) -> int:
        """Return this rank's seed for an epoch, the same whether or not the run was resumed."""
        entropy = np.random.SeedSequence([self.plan.seed, self.comm.rank, epoch, 1])
        return int(entropy.generate_state(1)[0] >> 1)

    def gpu(self, count: int) -> int | None:
        """Return which of the `count` GPUs that the framework sees is this rank's."""
        if not (count and self.plan.use_gpu):
            return None
        assigned = task.get_available_devices()
        return int(assigned[0]) if assigned else self.comm.local_rank % count

    def mean(self, values: Mapping[str, Any], rows: int) -> dict[str, Any]:
        """Collective: average the ranks' means, which are over `rows` rows and may be absent."""
        everyone = [each for each in self.comm.allgather_object((values, rows)) if each[1]]
        weights = [count for _, count in everyone]
        return {
            name: np.average([each[name] for each, _ in everyone], 0, weights).tolist()
            for name in everyone[0][0]
        }

    def end_epoch(self, record: dict[str, Any], state: Callable[[], Parts]) -> None:
        """Add to the history, and on rank 0 return only when the checkpoint is in the store."""
        plan = self.plan
        self.history.append(record)
        if self.comm.rank == 0 and plan.saves_checkpoints:
            done, history = len(self.history), list(self.history)
            about = plan.framework, done, plan.seed, self.lr_scale, history
            self._save(Checkpoint(*about, state(), self.dataset.fingerprint))

    def output_sizes(self, outputs: list[Array]) -> list[int]:
        if len(outputs) != len(self.plan.label_cols):
            raise InputError(
                f"the model has {len(outputs)} outputs, but label_cols is {self.plan.label_cols}"
            )
        return [math.prod(output.shape[1:]) for output in outputs]

    def checkpoint_mismatch(self, error: Exception) -> InputError:
        return InputError(
            f"the checkpoint of the run {self.plan.run_id!r} is of another model or optimizer: "
            f"choose a new run_id, or delete that run from the store. {error}"
        )


def on_rank(plan: FitPlan) -> FitResult | None:
    if not plan.use_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return fit_partition(plan, task.partition(), task.report)


def fit_partition(
    plan: FitPlan, partition: Iterable[pa.RecordBatch], save: Callable[[Checkpoint], None]
) -> FitResult | None:
    timeout = Settings.load().timeout  # given to `init`, it also limits receives
    with closing(RankDataset(plan, partition)) as dataset, commlib.init(timeout=timeout) as comm:
        dataset.rebalance(comm)
        if plan.resumed and plan.resumed.rows not in (None, dataset.fingerprint):
            raise InputError(
                f"the run {plan.run_id!r} is of another model or of other rows: it was trained on "
                f"{plan.resumed.rows}, and the columns {plan.columns} now have "
                f"{dataset.fingerprint}. Choose a new run_id, or delete that run from the store."
            )
        framework = frameworks.load(plan.framework)
        basics.init()
        try:
            trained = framework.train(FitContext(plan, dataset, comm, save))
            comm.barrier()
        finally:
            basics.shutdown()
        return trained
