"""Who trains, and with which settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Kind = Literal["compression", "algorithm", "ddp", "fp16", "powersgd", "averaging"]

#: Steps between the exchanges of the rules that skip some.
INTERVAL = 12


@dataclass(frozen=True)
class Candidate:
    #: Candidates of one name are settings of one candidate, of which the best counts.
    name: str
    kind: Kind
    #: The member of `hvd.Compression` or `hvd.algorithms`, where the kind has one.
    member: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    setting: str = ""
    #: On the digits. The candidates that could win the race try both.
    optimizer: Literal["SGD", "Adam"] = "Adam"
    #: A setting is left out of a trial in which it would repeat another.
    on_encoder: bool = True
    on_digits: bool = True
    #: The encoder's timed steps are a multiple of this.
    period: int = 1

    @property
    def is_peer(self) -> bool:
        return self.kind not in ("compression", "algorithm")


UNCOMPRESSED = Candidate("uncompressed", "compression", "none")


def choose(patterns: Sequence[str]) -> list[Candidate]:
    """Return the candidates whose names match, or all, and always the uncompressed one."""
    every = [*_compressors(), *_algorithms(), *_peers()]
    for pattern in patterns:
        if not any(_matches(each, [pattern]) for each in every):
            names = "; ".join(dict.fromkeys(each.name for each in every))
            raise ValueError(f"{pattern!r} is in none of the names: {names}")
    return [
        each for each in every if not patterns or _matches(each, [UNCOMPRESSED.name, *patterns])
    ]


def _matches(candidate: Candidate, patterns: Sequence[str]) -> bool:
    return any(pattern.lower() in candidate.name.lower() for pattern in patterns)


def _with_each_optimizer(candidate: Candidate) -> list[Candidate]:
    return [candidate, replace(candidate, optimizer="SGD", on_encoder=False)]


def _compressors() -> list[Candidate]:
    return [
        *_with_each_optimizer(UNCOMPRESSED),
        Candidate("fp16", "compression", "fp16"),
        Candidate("bf16", "compression", "bf16"),
        Candidate("minmax()", "compression", "minmax"),
        Candidate("dithering(7)", "compression", "dithering", {"levels": 7}),
        Candidate("randomk(0.1)", "compression", "randomk", {"k": 0.1}, optimizer="SGD"),
        *_with_each_optimizer(Candidate("onebit()", "compression", "onebit")),
        *_with_each_optimizer(Candidate("topk(0.01)", "compression", "topk", {"k": 0.01})),
    ]


def _algorithms() -> list[Candidate]:
    def rule(name: str, period: int = 1, **options: Any) -> Candidate:
        return Candidate(name, "algorithm", name.partition(",")[0], options, period=period)

    every = {"communication_interval": INTERVAL}
    return [
        rule("ByteGrad"),
        rule("QAdam", warmup_steps=2 * INTERVAL),
        rule("Decentralized"),
        rule("Decentralized, shift_one", peer_selection_mode="shift_one"),
        rule("LowPrecisionDecentralized"),
        rule("LocalSGD, plain", INTERVAL, **every, outer_lr=1, outer_momentum=0),
        rule("LocalSGD, DiLoCo", INTERVAL, **every),
        rule("AsyncModelAverage", INTERVAL, sync_interval_ms=10),
    ]


def _peers() -> list[Candidate]:
    ways: dict[str, Kind] = {"DDP on Gloo": "ddp", "DDP, fp16 hook": "fp16"}
    plain = [
        # The digits' model fits into one bucket of either size.
        Candidate(name, kind, "", {"bucket_cap_mb": mb}, f"{mb} MB buckets", on_digits=mb == 25)
        for name, kind in ways.items()
        for mb in (25, 2)
    ]
    low_rank = [
        Candidate(
            "DDP, PowerSGD hook", "powersgd", "", {"matrix_approximation_rank": n}, f"rank {n}"
        )
        for n in (1, 2, 4)
    ]
    averaging = Candidate("PyTorch's model averaging", "averaging", period=INTERVAL)
    return [*plain, *(each for one in [*low_rank, averaging] for each in _with_each_optimizer(one))]
