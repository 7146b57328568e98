"""Has each setting generate the same text in shuffled rounds, and times it."""

import random
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from commlib._util import checks
from commlib.bench import peers
from commlib.bench.candidates import Candidate, Setting, UnavailableError
from commlib.bench.harness import Harness, Instance, Workload
from commlib.bench.mpi_settings import KEEP_FREED_MEMORY
from commlib.bench.plan import Plan
from commlib.bench.progress import Progress
from commlib.bench.report import Report
from commlib.bench.worker.generation.shape import GROUP, HEAD_WIDTH, Shape
from commlib.bench.worker.protocol import GENERATION
from commlib.bench.workers import WorkersError
from commlib.bench.workloads.generation.report import build_report
from commlib.bench.workloads.generation.results import (
    ALONE,
    OURS,
    PEER,
    GenerationResults,
    TokenSeries,
)


@dataclass(frozen=True)
class Generation(Workload[GenerationResults]):
    runs_in_job = False

    layers: int = 12
    width: int = 1024
    #: The sequences that are generated at once, and the tokens of each one's prompt.
    batch: int = 1
    prompt: int = 32
    #: The timed tokens of each sequence, in a round.
    tokens: int = 16

    def __post_init__(self) -> None:
        for name in ("layers", "width", "batch", "prompt", "tokens"):
            checks.integer(name, getattr(self, name), 1)
        if self.width % (GROUP * HEAD_WIDTH):
            raise ValueError(f"width must be a multiple of {GROUP * HEAD_WIDTH}, not {self.width}")

    @property
    def shape(self) -> Shape:
        return Shape(self.layers, self.width)

    def check(self, plan: Plan) -> None:
        if self.shape.kv_heads % plan.ranks:
            raise ValueError(
                f"{plan.ranks} ranks cannot share {self.shape.kv_heads} key-value heads equally: "
                f"make --width a multiple of {plan.ranks * GROUP * HEAD_WIDTH}"
            )
        if not find_spec("torch"):
            raise UnavailableError("generate needs PyTorch: install pytorch (conda) or torch (pip)")

    def candidates(self, plan: Plan) -> list[Candidate]:
        """All run in this environment, since another PyTorch would compute at another speed."""
        alone = [
            Setting(f"{count} thread{'s' * (count > 1)}", (), KEEP_FREED_MEMORY, {"threads": count})
            for count in sorted({1, plan.ranks})
        ]
        settings = peers.torch_settings(plan)
        ours = Candidate(OURS, "torch:commlib", GENERATION, settings[:1])
        return [
            # OpenMP's threads spin for a while after their work.
            Candidate(ALONE, "", GENERATION, alone, polls=True, ranks=1),
            ours,
            replace(ours, name=PEER, library="torch:gloo", settings=settings, is_peer=True),
        ]

    def measure(self, harness: Harness, progress: Progress) -> GenerationResults:
        """Raise `UnavailableError` if one process cannot generate the text."""
        plan = harness.plan
        results = GenerationResults(
            plan=plan, candidates=harness.candidates, shape=self.shape, batch=self.batch
        )
        running = {
            harness.instance(candidate, setting): TokenSeries(candidate, setting.name)
            for candidate in harness.candidates
            for setting in candidate.settings
        }
        results.series += running.values()
        order = list(running.items())
        for index, (instance, series) in enumerate(order):
            progress(f"starting {series.label}", index / len(order) / 2)
            self._generate(instance, series, results)  # Not timed: it maps pages and fills pools.
            if not results.text:
                raise UnavailableError(results.notes[-1])
        for index in range(plan.rounds):
            progress(f"round {index + 1} of {plan.rounds}", (1 + index / plan.rounds) / 2)
            random.Random(index).shuffle(order)
            for instance, series in order:
                if not series.failed and (ranks := self._generate(instance, series, results)):
                    series.add_round(ranks, self.tokens)
        return results

    def report(self, results: GenerationResults) -> Report:
        unused = "hosts", "device", "share_gpus", "transport", "ucx_tls", "seconds"
        return build_report(results, self.describe(results.plan, *unused))

    def _generate(
        self, instance: Instance, series: TokenSeries, results: GenerationResults
    ) -> list[dict[str, Any]]:
        """Check and return each rank's answer, or nothing if they failed. The first is right."""
        try:
            if not series.version:
                sizes = {"batch": self.batch, "prompt": self.prompt, **self.shape._asdict()}
                instance.call("build", **sizes)
                series.version = instance.ranks[0]["version"]
            ranks = instance.call("generate", tokens=self.tokens)
        except WorkersError as error:
            series.failed = True
            results.note(f"{series.label} failed: {error}")
            return []
        results.text = results.text or ranks[0]["text"]
        if any(rank["text"] != results.text for rank in ranks):
            series.wrong += 1
            results.note(f"{series.label} generated another text than one process on one thread.")
        return ranks
