"""The wheels that there are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    project: str = "."
    """The folder of its pyproject.toml."""
    environment: str = "wheels"
    """The environment whose Python builds it."""
    has_cuda: bool = False
    licenses: tuple[str, ...] = ()
    """The third-party code that it links statically, as named in licenses.py."""
    library_path: tuple[str, ...] = ("$ORIGIN",)
    from_other_wheels: tuple[str, ...] = ()
    """Libraries that auditwheel must not copy into it."""


_STATIC = ("gcc", "nanobind", "openssl")

TARGETS = {
    "abi3": Target(licenses=_STATIC),
    "cp311": Target(environment="wheels-cp311", licenses=_STATIC),
    # A process can hold only one NCCL, so the plugin loads the very files that PyTorch does.
    "cuda13": Target(
        project="tools/wheels/cuda",
        has_cuda=True,
        licenses=("gcc", "cuda"),
        library_path=("$ORIGIN", "$ORIGIN/../nvidia/cu13/lib", "$ORIGIN/../nvidia/nccl/lib"),
        from_other_wheels=("libcommlib.so", "libcudart.so.13", "libnccl.so.2"),
    ),
    "horovod": Target(project="horovod-alias"),
}
