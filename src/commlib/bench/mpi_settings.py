"""The settings worth trying for each MPI, and how its `mpiexec` starts them."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping

from commlib.bench import ucx
from commlib.bench.candidates import Setting, UnavailableError, export_flags
from commlib.bench.plan import Plan
from commlib.bench.worker.protocol import VARIABLE

# Open MPI allocates a scratch buffer in every call. glibc would map a large one afresh each time,
# and the page faults would take as long as the sum.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def mpiexec(python: str) -> str:
    found = shutil.which("mpiexec", path=os.path.dirname(python)) or shutil.which("mpiexec")
    if found is None:
        raise UnavailableError(f"there is no mpiexec beside {python} or on PATH")
    return found


def any_mpi(plan: Plan, python: str, extra: Mapping[str, str] | None = None) -> list[Setting]:
    """Return the settings of whichever MPI is beside `python`."""
    try:
        command = [mpiexec(python), "--version"]
        version = subprocess.run(command, capture_output=True, timeout=plan.start_timeout).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(str(error)) from None
    # Most others descend from MPICH.
    return (open_mpi if re.search(b"Open ?(MPI|RTE)", version) else mpich)(plan, python, extra)


def open_mpi(plan: Plan, python: str, extra: Mapping[str, str] | None = None) -> list[Setting]:
    """Return its settings, each with the variables in `extra`."""
    tcp, oversubscribed = plan.transport == "tcp", _is_oversubscribed(plan)
    env = {**_environment(plan), **(extra or {})}
    launcher = [mpiexec(python), "-n", str(plan.ranks), "--allow-run-as-root", "--oversubscribe"]
    common = {"pml": "ob1", "btl": "self,tcp" if tcp else "self,sm", "btl_tcp_if_include": "lo"}
    if plan.hosts:
        launcher += [
            "--host",
            _host_list(plan),
            "--map-by",
            "slot",
            *export_flags([*env, VARIABLE]),
        ]
        launcher += ["--mca", "plm_rsh_agent", " ".join(plan.ssh)]
        common = {"pml": "ob1", "btl": "self,sm,tcp"}
    elif plan.device != "cpu":
        del common["btl"]  # A GPU has components of its own.

    def setting(
        name: str, only: str | None = None, variant: str = "", bind: bool = True, **own: str
    ) -> Setting:
        parameters = {**common, "mpi_yield_when_idle": str(int(oversubscribed)), **own}
        mca = {f"OMPI_MCA_{key}": value for key, value in parameters.items()}
        binding = ["--bind-to", "core:overload-allowed" if bind else "none"]
        return Setting(name, launcher + binding, env | mca, {"variant": variant}, only)

    def allreduce(name: str, algorithm: int, **own: str) -> Setting:
        rules = {
            "coll_tuned_use_dynamic_rules": "1",
            "coll_tuned_allreduce_algorithm": str(algorithm),
        }
        return setting(name, "allreduce", "", True, **own, **rules)

    # Left alone, Open MPI takes UCX only for an RDMA device.
    on_ucx = {"pml": "ucx", "opal_common_ucx_tls": "any", "opal_common_ucx_devices": "any"}
    ucx_setting = setting("ucx", None, "", True, **on_ucx)
    if plan.transport == "ucx":
        return [
            ucx_setting,
            allreduce("ucx, segmented ring", 5, **on_ucx),
            allreduce("ucx, Rabenseifner", 6, **on_ucx),
            setting("ucx, Reduce_scatter", "reducescatter", "counts", True, **on_ucx),
        ]
    settings = [
        setting("ob1"),
        ucx_setting,
        allreduce("ob1, Rabenseifner", 6),
        # Its general call has better algorithms than the one for equal blocks.
        setting("ob1, Reduce_scatter", "reducescatter", "counts"),
    ]
    if not tcp:
        settings.append(setting("ob1, no single copy", smsc="^cma,knem,xpmem"))
    if oversubscribed:
        settings.append(setting("ob1, unbound", bind=False))
    return settings


def mpich(plan: Plan, python: str, extra: Mapping[str, str] | None = None) -> list[Setting]:
    """Return its settings, each with the variables in `extra`."""
    env = {**_environment(plan), **(extra or {})}
    launcher = [mpiexec(python), "-n", str(plan.ranks), "-bind-to", "core"]
    if plan.hosts:
        launcher += ["-hosts", _host_list(plan), "-launcher", "ssh", "-launcher-exec", plan.ssh[0]]
        env["HYDRA_LAUNCHER_EXTRA_ARGS"] = shlex.join(plan.ssh[1:])
    else:
        launcher += ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]

    def setting(name: str, **variables: str) -> Setting:
        variables["NOLOCAL"] = str(int(plan.transport == "tcp" and not plan.hosts))
        cvars = {f"MPIR_CVAR_{key}": value for key, value in variables.items()}
        return Setting(name, launcher, env | cvars)

    if _is_oversubscribed(plan):
        # Most builds poll even so, and each step then costs a time slice: one setting will do.
        return [setting("heavy yield", ENABLE_HEAVY_YIELD="1")]
    if plan.transport == "tcp":
        return [setting("default")]
    return [
        setting("single copy", CH4_CMA_ENABLE="1"),
        setting("no single copy", CH4_CMA_ENABLE="0"),
    ]


def _is_oversubscribed(plan: Plan) -> bool:
    return max([host.slots for host in plan.hosts] or [plan.ranks]) > len(os.sched_getaffinity(0))


def _host_list(plan: Plan) -> str:
    return ",".join(f"{host.name}:{host.slots}" for host in plan.hosts)


def _environment(plan: Plan) -> dict[str, str]:
    tcp = plan.transport == "tcp"
    if plan.hosts or plan.device != "cpu":
        # The site's own choice of network and device memory applies, unless TCP is asked for.
        layers = {"UCX_TLS": "self,sm,tcp", "FI_PROVIDER": "tcp"} if tcp else {}
    else:
        layers = {
            "UCX_TLS": "self,tcp" if tcp else "self,sm",
            "UCX_NET_DEVICES": "lo",
            "FI_PROVIDER": "tcp" if tcp else "shm",
            "FI_TCP_IFACE": "lo",
        }
    return {**KEEP_FREED_MEMORY, **layers, **ucx.variables(plan)}
