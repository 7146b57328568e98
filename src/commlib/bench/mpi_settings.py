"""The settings worth trying for each MPI, and how its `mpiexec` starts them."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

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
    if b"Intel(R) MPI" in version:
        return intel_mpi(plan, python, extra)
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
    launcher = [*_hydra(plan, python), "-bind-to", "core"]
    if plan.hosts:
        env["HYDRA_LAUNCHER_EXTRA_ARGS"] = shlex.join(plan.ssh[1:])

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


def intel_mpi(plan: Plan, python: str, extra: Mapping[str, str] | None = None) -> list[Setting]:
    """Return its settings, each with the variables in `extra`."""
    env, launcher = {**_environment(plan), **(extra or {})}, _hydra(plan, python)
    # It finds its tuning files through this variable, which only an active environment sets.
    root = Path(launcher[0]).parents[1]
    common = {"ROOT": str(root), "PIN_DOMAIN": "core"}
    if plan.hosts:
        common["HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"] = shlex.join(plan.ssh[1:])
    elif plan.transport == "tcp":
        # Its collectives would use shared memory whatever the fabric.
        common |= {"FABRICS": "ofi", "SHM": "off", "COLL_INTRANODE": "pt2pt"}
    else:
        common["FABRICS"] = "shm"
    if _is_oversubscribed(plan):
        common["THREAD_YIELD"] = "2"  # With sched_yield.

    def setting(name: str, only: str | None = None, **own: str) -> Setting:
        variables = {f"I_MPI_{key}": value for key, value in (common | own).items()}
        return Setting(name, launcher, env | variables, only=only)

    settings = [setting("default"), setting("Rabenseifner", "allreduce", ADJUST_ALLREDUCE="2")]
    if plan.transport != "tcp":
        # It chooses its copy loops by Intel's models, and gives other processors generic ones.
        model = "icx" if "avx512vbmi" in Path("/proc/cpuinfo").read_text() else "bdw_avx2"
        settings += [
            setting(f"{model}, no single copy", SHM=model, SHM_CMA="0"),
            setting("single copy", SHM_CMA="1", SHM_CMA_THRESHOLD=str(16 << 10)),
        ]
    if _is_oversubscribed(plan):
        settings.append(setting("wait mode, unbound", WAIT_MODE="1", PIN="0"))
    return settings


def mpi4py_variants(settings: Sequence[Setting]) -> list[Setting]:
    """Return each of an MPI's general settings with the choices that an mpi4py program has."""
    general = [each for each in settings if each.only is None]
    packed = {"variant": "packed"}
    return [
        *(
            replace(each, name=f"{each.name}, packed", options=packed, only="halo-columns")
            for each in general
        ),
        *(
            replace(
                each,
                name=f"{each.name}, no mprobe",
                env={**each.env, "MPI4PY_RC_RECV_MPROBE": "0"},
                only="master-objects",
            )
            for each in general
        ),
    ]


def _hydra(plan: Plan, python: str) -> list[str]:
    """Return the command of Hydra, which is the launcher of MPICH and its descendants."""
    command = [mpiexec(python), "-n", str(plan.ranks)]
    if not plan.hosts:
        return [*command, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    return [*command, "-hosts", _host_list(plan), "-launcher", "ssh", "-launcher-exec", plan.ssh[0]]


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
