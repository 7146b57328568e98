"""The methods of training that are compared, and their settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Kind = Literal["compression", "algorithm", "ddp", "fp16", "powersgd", "averaging"]

#: Steps between the exchanges of the algorithms that skip some.
INTERVAL = 12


@dataclass(frozen=True)
class TrainingMethod:
    #: Methods of one name are the settings of one candidate, of which the best counts.
    name: str
    kind: Kind
    #: The member of `hvd.Compression` or `hvd.algorithms`, where the kind has one.
    member: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    setting: str = ""
    #: On the digits. The candidates that could be the fastest try both.
    optimizer: Literal["SGD", "Adam"] = "Adam"
    #: A setting is left out of a measurement in which it would repeat another.
    on_encoder: bool = True
    on_digits: bool = True
    #: The encoder's timed steps are a multiple of this.
    period: int = 1

    @property
    def is_peer(self) -> bool:
        return self.kind not in ("compression", "algorithm")


UNCOMPRESSED = TrainingMethod("uncompressed", "compression", "none")


def choose(patterns: Sequence[str]) -> list[TrainingMethod]:
    """Return the methods whose names match, or all, and always the uncompressed one."""
    for pattern in patterns:
        if not any(_matches(each, [pattern]) for each in METHODS):
            names = "; ".join(dict.fromkeys(each.name for each in METHODS))
            raise ValueError(f"{pattern!r} is in none of the names: {names}")
    return [
        each for each in METHODS if not patterns or _matches(each, [UNCOMPRESSED.name, *patterns])
    ]


def _matches(method: TrainingMethod, patterns: Sequence[str]) -> bool:
    return any(pattern.lower() in method.name.lower() for pattern in patterns)


def _with_each_optimizer(method: TrainingMethod) -> list[TrainingMethod]:
    return [method, replace(method, optimizer="SGD", on_encoder=False)]


def _compressors() -> list[TrainingMethod]:
    return [
        *_with_each_optimizer(UNCOMPRESSED),
        TrainingMethod("fp16", "compression", "fp16"),
        TrainingMethod("bf16", "compression", "bf16"),
        TrainingMethod("minmax()", "compression", "minmax"),
        TrainingMethod("dithering(7)", "compression", "dithering", {"levels": 7}),
        TrainingMethod("randomk(0.1)", "compression", "randomk", {"k": 0.1}, optimizer="SGD"),
        *_with_each_optimizer(TrainingMethod("onebit()", "compression", "onebit")),
        *_with_each_optimizer(TrainingMethod("topk(0.01)", "compression", "topk", {"k": 0.01})),
    ]


def _algorithms() -> list[TrainingMethod]:
    def algorithm(name: str, period: int = 1, **options: Any) -> TrainingMethod:
        return TrainingMethod(name, "algorithm", name.partition(",")[0], options, period=period)

    every = {"communication_interval": INTERVAL}
    return [
        algorithm("ByteGrad"),
        algorithm("QAdam", warmup_steps=2 * INTERVAL),
        algorithm("Decentralized"),
        algorithm("Decentralized, shift_one", peer_selection_mode="shift_one"),
        algorithm("LowPrecisionDecentralized"),
        algorithm("LocalSGD, plain", INTERVAL, **every, outer_lr=1, outer_momentum=0),
        algorithm("LocalSGD, DiLoCo", INTERVAL, **every),
        algorithm("AsyncModelAverage", INTERVAL, sync_interval_ms=10),
    ]


def _peers() -> list[TrainingMethod]:
    ways: dict[str, Kind] = {"DDP on Gloo": "ddp", "DDP, fp16 hook": "fp16"}
    plain = [
        # The digits' model fits into one bucket of either size.
        TrainingMethod(
            name, kind, "", {"bucket_cap_mb": mb}, f"{mb} MB buckets", on_digits=mb == 25
        )
        for name, kind in ways.items()
        for mb in (25, 2)
    ]
    low_rank = [
        TrainingMethod(
            "DDP, PowerSGD hook", "powersgd", "", {"matrix_approximation_rank": n}, f"rank {n}"
        )
        for n in (1, 2, 4)
    ]
    averaging = TrainingMethod("PyTorch's model averaging", "averaging", period=INTERVAL)
    return [*plain, *(each for one in [*low_rank, averaging] for each in _with_each_optimizer(one))]


#: The harness names a method to its workers by its index here.
METHODS = [*_compressors(), *_algorithms(), *_peers()]
