"""What the probes report. Everything here crosses between processes as JSON."""

from typing import Generic, TypedDict, TypeVar

_F = TypeVar("_F")


class Device(TypedDict):
    index: int
    name: str
    capability: int
    """10 * major + minor, as in sm_120."""
    compute_mode: str
    gpudirect: bool
    dma_buf: bool


class Driver(TypedDict):
    path: str | None
    """None if there is no libcuda."""
    version: int
    """The newest CUDA that it supports, as 1000 * major + 10 * minor."""
    error: int
    """What cuInit returned."""
    error_name: str
    devices: list[Device]


class Cuda(TypedDict):
    runtime: int
    nccl: int
    nccl_built: int
    architectures: list[int]
    ptx: list[int]


class Port(TypedDict):
    device: str
    port: int
    state: str
    link: str
    gbps: float
    numa_node: int


class Ucx(TypedDict):
    ucx: str
    ucx_built: str
    ports: list[Port]
    chosen: str | None


class Plugin(TypedDict, Generic[_F]):
    installed: bool
    facts: _F | None
    """None if it does not load."""
    problem: str | None
    loaded: dict[str, list[str]]
    """The files of libcudart and of libnccl that the process has then mapped."""


class Mpi(TypedDict):
    library: str
    version: str


class TorchBackend(TypedDict):
    device: str
    devices: int
    backend: str | None
    """That of torch.distributed for this kind of device."""


class Framework(TypedDict):
    version: str
    cuda: str | None
    """The CUDA version that it was built for."""
    devices: int
    plugin: Plugin[Cuda] | None
    """The CUDA plugin as it is once the framework has brought in libraries of its own."""
    backends: list[TorchBackend]


class SelfTestFacts(TypedDict):
    transport: str
    kernel: str
