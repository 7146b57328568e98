"""What the probes report to the doctor."""

from commlib._rpc import Message


class GpuFacts(Message):
    index: int
    name: str
    capability: int
    """10 * major + minor, as in sm_120."""
    compute_mode: str
    gpudirect: bool
    dma_buf: bool


class GpuDriverFacts(Message):
    path: str | None
    """None if there is no libcuda."""
    version: int
    """The newest CUDA that it supports, as 1000 * major + 10 * minor."""
    error: int
    """What cuInit returned."""
    error_name: str
    devices: list[GpuFacts]


class Cuda(Message):
    runtime: int
    nccl: int
    nccl_built: int
    architectures: list[int]
    ptx: list[int]


class Port(Message):
    device: str
    port: int
    state: str
    link: str
    gbps: float
    numa_node: int
    subnet: str | None
    """That of an active InfiniBand port."""


class Ucx(Message):
    ucx: str
    ucx_built: str
    ports: list[Port]
    chosen: str | None


class Plugin(Message):
    installed: bool
    problem: str | None


class UcxPlugin(Plugin):
    facts: Ucx | None
    """None if it does not load."""


class CudaPlugin(Plugin):
    facts: Cuda | None
    """None if it does not load."""
    loaded: dict[str, list[str]]
    """The files of libcudart and of libnccl that the process has then mapped."""


class LibraryFiles(Message):
    paths: dict[str, list[str]]
    """The files of libcudart and of libnccl that are on the search path."""


class MpiFacts(Message):
    library: str
    version: str


class TorchBackendFacts(Message):
    device: str
    devices: int
    backend: str | None
    """That of torch.distributed for this kind of device."""


class FrameworkFacts(Message):
    version: str
    cuda: str | None
    """The CUDA version that it was built for."""
    devices: int
    plugin: CudaPlugin | None
    """The CUDA plugin as it is once the framework has brought in libraries of its own."""
    backends: list[TorchBackendFacts]


class KerasFacts(Message):
    version: str | None
    backend: str | None
    """Like `version`, None if Keras cannot be imported."""
    missing: str | None
    """The framework that its back end needs, if that is not installed."""
    problem: str | None
    """Why `commlib.keras` cannot use this version of Keras, or of its back end."""


class JaxDistributedFacts(Message):
    problem: str | None
    """Why `commlib.jax.distributed` cannot use this JAX."""


class SelfTestFacts(Message):
    transport: str
    kernel: str


class KeyFileFacts(Message):
    path: str | None
    problem: str | None
    fingerprint: str | None
    """None if it cannot be used, or is short."""


class SecurityFacts(Message):
    openssl: str
    key_file: KeyFileFacts
    nccl: str | None
    """What carries CUDA tensors to other hosts. None without the CUDA plugin."""
    is_nccl_encrypted: bool
    transport: str | None
    """That of this host's rank, in a job on several hosts."""


class HostsFacts(Message):
    hosts: list[SecurityFacts]
