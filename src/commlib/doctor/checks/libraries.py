"""Which files of each CUDA library there are, and which one is in use."""

from collections.abc import Iterator, Mapping

from commlib.doctor import FRAMEWORKS
from commlib.doctor.facts import CudaPlugin, FrameworkFacts, LibraryFiles
from commlib.doctor.findings import Finding, Status
from commlib.doctor.probes.libraries import distinct
from commlib.doctor.runner import ProbeFailure


def check_libraries(
    found: LibraryFiles | ProbeFailure,
    plugin: CudaPlugin | ProbeFailure,
    frameworks: Mapping[str, FrameworkFacts | ProbeFailure | None],
) -> Iterator[Finding]:
    if isinstance(found, ProbeFailure):
        fix = "take folders that do not respond out of LD_LIBRARY_PATH"
        yield Finding("cuda.library", Status.WARNING, found.description, fix=fix)
        return
    # Only the loader knows which file it picks, so ask the processes that have loaded one.
    users = {} if isinstance(plugin, ProbeFailure) else {"commlib": plugin.loaded}
    for name, framework in frameworks.items():
        if isinstance(framework, FrameworkFacts) and framework.plugin:
            users[f"a process that imports {FRAMEWORKS[name]}"] = framework.plugin.loaded
    for library, paths in found.paths.items():
        loaded = {user: files[library] for user, files in users.items()}
        files = distinct([*(path for each in loaded.values() for path in each), *paths])
        if files:
            yield _describe(library, files, loaded)


def _describe(library: str, files: list[str], loaded: Mapping[str, list[str]]) -> Finding:
    lines = []
    for path in files:
        users = [user for user, theirs in loaded.items() if _among(path, theirs)]
        lines.append(f"{path} (in use by {' and by '.join(users)})" if users else path)
    in_use = next(iter(loaded.get("commlib", [])), None)
    data = {"library": library, "files": files, "in_use": in_use}
    if len(files) == 1:
        return Finding("cuda.library", Status.OK, f"one {library}: {lines[0]}", data=data)
    summary = f"{len(files)} different files of {library}"
    fix = "if the wrong one is in use, remove it or take its folder out of LD_LIBRARY_PATH"
    return Finding(
        "cuda.library", Status.NOTE, summary, details=lines, fix=fix if in_use else None, data=data
    )


def _among(path: str, others: list[str]) -> bool:
    return any(distinct([other, path]) == [other] for other in others)
