"""Times an encoder's step with each method, and then trains on the digits with each."""

import math
import random
from dataclasses import dataclass
from importlib.util import find_spec

from commlib._util import checks
from commlib.bench.candidates import Candidate, Setting, UnavailableError, commlib_run
from commlib.bench.harness import Harness, Instance, Workload
from commlib.bench.mpi_settings import KEEP_FREED_MEMORY
from commlib.bench.plan import Plan
from commlib.bench.progress import Progress
from commlib.bench.report import Report
from commlib.bench.worker.protocol import SLOW_NETWORK
from commlib.bench.worker.slow_network.methods import METHODS, choose
from commlib.bench.workloads.slow_network.report import build_report
from commlib.bench.workloads.slow_network.results import Curve, MethodSeries, SlowNetworkResults


@dataclass(frozen=True)
class SlowNetwork(Workload[SlowNetworkResults]):
    runs_in_job = False

    layers: int = 4
    batch: int = 1
    #: Trainings on the digits, of `epochs` each.
    seeds: int = 5
    epochs: int = 10
    #: The time to reach this share of the held-out digits is reported.
    accuracy: float = 0.95
    #: Parts of the candidates' names. With none, all run.
    only: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("layers", "batch", "seeds", "epochs"):
            checks.integer(name, getattr(self, name), 1)
        checks.number("accuracy", self.accuracy, above=0, at_most=1)
        choose(self.only)

    def check(self, plan: Plan) -> None:
        if plan.ranks < 2:
            raise ValueError(f"training between hosts needs at least 2 ranks, not {plan.ranks}")
        if not (find_spec("torch") and find_spec("sklearn")):
            raise UnavailableError("training between hosts needs PyTorch and scikit-learn")

    def candidates(self, plan: Plan) -> list[Candidate]:
        """Return one launch, whose ranks run every method."""
        # With the user's COMMLIB_AUTOTUNE, some methods would be tuned while they are timed.
        env = {**KEEP_FREED_MEMORY, "COMMLIB_TIMEOUT": str(plan.timeout), "COMMLIB_AUTOTUNE": "0"}
        setting = Setting("default", commlib_run(plan, [*env, "GLOO_*"]), env)
        return [Candidate("all methods", program=SLOW_NETWORK, settings=[setting])]

    def measure(self, harness: Harness, progress: Progress) -> SlowNetworkResults:
        methods = choose(self.only)
        named = {each.name: Candidate(each.name, is_peer=each.is_peer) for each in methods}
        results = SlowNetworkResults(
            plan=harness.plan,
            candidates=list(named.values()),
            series=[MethodSeries(named[each.name], each.setting, method=each) for each in methods],
            accuracy=self.accuracy,
            seeds=self.seeds,
        )
        instance = self._start(harness, with_gloo=any(each.is_peer for each in methods))
        results.versions = instance.ranks[0]["version"]

        def shuffled(seed: int) -> list[MethodSeries]:
            return random.Random(seed).sample(results.series, len(methods))

        for number, series in enumerate(shuffled(0)):
            if series.method.on_encoder:
                progress("the encoder", number / len(methods) / 2)
                self._time_encoder(instance, series, results)
        for seed in range(self.seeds):
            progress(f"the digits, seed {seed + 1} of {self.seeds}", (1 + seed / self.seeds) / 2)
            for series in shuffled(seed):
                if series.method.on_digits:
                    self._learn_digits(instance, series, seed)
        for candidate in results.candidates:
            if results.wrong(candidate.name):
                results.note(f"{candidate.name} left its ranks with different weights.")
        return results

    def report(self, results: SlowNetworkResults) -> Report:
        unused = "device", "share_gpus", "transport", "ucx_tls", "seconds"
        return build_report(results, self.describe(results.plan, *unused))

    def _start(self, harness: Harness, with_gloo: bool) -> Instance:
        from sklearn.datasets import load_digits

        instance = harness.instance(harness.candidates[0])
        # A call may take any time on a slow link. The plan's timeout bounds each collective in it.
        instance.timeout = math.inf
        images, labels = (each.astype("uint8").tobytes() for each in load_digits(return_X_y=True))
        instance.call("set_digits", images=images, labels=labels)
        if with_gloo:
            instance.call("start_gloo", timeout=harness.plan.timeout)
        return instance

    def _time_encoder(
        self, instance: Instance, series: MethodSeries, results: SlowNetworkResults
    ) -> None:
        sizes = {"layers": self.layers, "batch": self.batch, "rounds": results.plan.rounds}
        # The ranks have agreed on the times.
        found = instance.call("time_encoder", index=METHODS.index(series.method), **sizes)[0]
        series.rounds, series.baseline = found["steps"], found["baseline"]
        series.wrong += found["wrong"]
        results.gradient_bytes = found["bytes"]

    def _learn_digits(self, instance: Instance, series: MethodSeries, seed: int) -> None:
        index = METHODS.index(series.method)
        ranks = instance.call("learn_digits", index=index, seed=seed, epochs=self.epochs)
        found = next(filter(None, ranks))
        series.curves.append(Curve(found["seconds"], found["accuracies"]))
        series.wrong += found["wrong"]
