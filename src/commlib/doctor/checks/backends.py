"""The external back ends, and what would select each."""

from collections.abc import Iterator
from dataclasses import asdict

from commlib.doctor.facts import FrameworkFacts, MpiFacts
from commlib.doctor.findings import Finding, Status
from commlib.doctor.runner import ProbeFailure


def check_backends(
    mpi: MpiFacts | ProbeFailure | None, torch: FrameworkFacts | ProbeFailure | None
) -> Iterator[Finding]:
    yield _check_mpi(mpi)
    for each in torch.backends if isinstance(torch, FrameworkFacts) else ():
        kind, backend, data = each.device, each.backend, asdict(each)
        if backend is None:
            status = Status.WARNING if kind != "cpu" and each.devices else Status.NOTE
            summary = f"PyTorch has no torch.distributed back end for {kind}"
            fix = "install the vendor's PyTorch, with its collective library"
            yield Finding("borrowed.torch", status, summary, fix=fix, data=data)
        elif kind == "cpu":
            summary = f"with COMMLIB_BACKEND=torch, CPU tensors go to PyTorch's {backend}"
            yield Finding("borrowed.torch", Status.OK, summary, data=data)
        else:
            name = "RCCL" if kind == "cuda" else backend
            summary = f"tensors on {kind} ({each.devices} device(s)) go to PyTorch's {name}"
            yield Finding("borrowed.torch", Status.OK, summary, data=data)


def _check_mpi(mpi: MpiFacts | ProbeFailure | None) -> Finding:
    check, data = "borrowed.mpi", {"installed": mpi is not None}
    if mpi is None:
        return Finding(check, Status.NOTE, "mpi4py is not installed", data=data)
    if isinstance(mpi, ProbeFailure):
        # Not an error, since only a job that asks for MPI needs it.
        fix = "load the site's MPI module, or install an mpi4py that was built for it"
        return Finding(
            check, Status.WARNING, mpi.description, details=mpi.output, fix=fix, data=data
        )
    summary = f"with COMMLIB_BACKEND=mpi, CPU tensors go to {mpi.library} {mpi.version}"
    return Finding(check, Status.OK, summary, data={**data, **asdict(mpi)})
