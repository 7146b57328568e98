"""Which tests each stage runs, and how many at once."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stage:
    name: str
    #: Patterns for its test files. A file belongs to the last stage that has a pattern for it.
    patterns: tuple[str, ...] = ()
    #: Tests that run at once. Starting ranks takes most of their time, and that overlaps well.
    #: More would not help, since processes time-share a GPU, and each holds about 1 GB of it.
    workers: int = 1
    #: Modules to compile during the build, so that no test spends its minute on that.
    imports: tuple[str, ...] = ()
    #: Whether to show what its tests print.
    prints: bool = False


_TORCH = ("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint")

STAGES = (
    Stage("build"),
    Stage("core", ("cuda/test_*.py", "doctor/test_command.py"), 4, ("torch", "jax")),
    Stage(
        "torch",
        ("cuda/test_torch*.py", "torch_distributed/test_*.py", "adapters/pytorch/test_*.py"),
        4,
        (*_TORCH, "torch._inductor.compile_fx"),
    ),
    Stage(
        "frameworks",
        (
            "cuda/test_frameworks.py",
            "adapters/jax_adapter/test_*.py",
            "adapters/keras_adapter/test_keras.py",
            "adapters/tensorflow_adapter/test_gpu.py",
        ),
        3,
        ("torch", "jax", "optax", "cupy"),
    ),
    Stage("network", ("cuda/test_nccl_network*.py",), imports=("torch",), prints=True),
    Stage("bench", ("bench/test_beside_torch.py",), imports=_TORCH, prints=True),
)


def files_of(stage: Stage, tests: Path) -> list[Path]:
    def matches(each: Stage) -> list[Path]:
        return [path for pattern in each.patterns for path in sorted(tests.glob(pattern))]

    owners = {path: each.name for each in STAGES for path in matches(each)}
    return [path for path in matches(stage) if owners[path] == stage.name]
