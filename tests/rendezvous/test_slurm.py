"""`init()` under a real Slurm, whose daemons run only on hosts in network namespaces."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import private_job
import pytest
from capture import Capture
from misleading import SCRIPT, check_script, misleading_cluster
from mpi_job import mpi_prefix
from spawning import DEADLINE, Spawner, eventually, python

pytestmark = pytest.mark.slurm

NODES = ["node01", "node02", "node7"]
_SEARCH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])

CONFIGURATION = """\
ClusterName=commlib
SlurmctldHost=host0({controller})
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
TmpFS={folder}/spool-%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MpiDefault=none
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def program(name):
    return shutil.which(name, path=_SEARCH) or pytest.fail(
        f"{name} is missing: apt-get install slurmd slurmctld slurm-client munge libpmix-dev"
    )


class Slurm:
    def __init__(self, cluster, folder):
        hosts = cluster.hosts
        self.cluster, self.hosts, self.folder = cluster, hosts, folder
        self.env = {"SLURM_CONF": folder / "slurm.conf"}
        nodes = "".join(
            f"NodeName={node} NodeHostname={host.name} NodeAddr={host.address} CPUs=8\n"
            for node, host in zip(NODES, hosts, strict=True)
        )
        text = CONFIGURATION.format(controller=hosts[0].address, folder=folder)
        self.env["SLURM_CONF"].write_text(nodes + text)
        # Nothing here uses cgroups, but the plugin for version 2 would ask systemd for a scope.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")

    def start(self, daemons):
        key, socket = self.folder / "munge.key", self.folder / "munge.socket.2"
        for host in self.hosts:  # Each has mounts of its own, and finds MUNGE in the usual place.
            host.run("sh", "-c", 'mount -t tmpfs run /run && ln -s "$0" /run/munge', self.folder)
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemons.start(self.hosts[0].command(program("munged"), "-F", f"--socket={socket}", *files))
        eventually(socket.exists)
        daemons.start(self.hosts[0].command(program("slurmctld"), "-D"), self.env)
        for node, host in zip(NODES, self.hosts, strict=True):
            daemons.start(host.command(program("slurmd"), "-D", "-N", node), self.env)
        eventually(lambda: self.ask("sinfo", "-h", "-N", "-o", "%t").split() == ["idle"] * 3, 120)

    def stop(self):
        """A step's own daemon outlives slurmd. All that is on these hosts descends from us."""
        for pid in [pid for host in self.hosts for pid in host.processes()]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def ask(self, name, *words):
        command, env = self.hosts[0].command(program(name), *words), os.environ | self.env
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=DEADLINE)
        return done.stdout

    def run(self, spawn, name, *words, **env):
        return spawn.start(self.hosts[0].command(program(name), *words), self.env | env)


@pytest.fixture(scope="module")
def slurm():
    with ExitStack() as stack:
        # Not pytest's: the path of a socket must be short, and munged wants it open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="commlib-slurm-")))
        folder.chmod(0o755)
        slurm = Slurm(stack.enter_context(misleading_cluster(aliases=NODES)), folder)
        stack.callback(slurm.stop)
        slurm.start(stack.enter_context(Spawner(folder)))
        yield slurm


@pytest.mark.parametrize("mpi", ["none", "pmi2", "pmix"])
def test_init_needs_no_arguments(slurm, spawn, mpi):
    code = SCRIPT + '    Path("nodes").write_text(os.environ["SLURM_STEP_NODELIST"])'
    options = [f"--mpi={mpi}", "-N3", "-n4"]
    process = slurm.run(spawn, "srun", *options, *python(code), PLACE="SLURM_PROCID")
    assert sorted(set(check_script(process, spawn.folder))) == ["host0", "host1", "host2"]
    assert "01-02" in (spawn.folder / "nodes").read_text()
    assert (spawn.folder / "config" / "commlib" / "key").exists() == (mpi == "none")


OWN_HOME = """
    import socket
    os.environ["XDG_CONFIG_HOME"] = os.path.abspath(socket.gethostname())
"""


@pytest.mark.parametrize("mpi", ["none", "pmi2", "pmix"])
def test_hosts_need_no_shared_home_and_a_capture_shows_no_secret(slurm, spawn, mpi):
    code = python(OWN_HOME + private_job.SCRIPT)
    with Capture(slurm.cluster) as capture:
        slurm.run(spawn, "srun", f"--mpi={mpi}", "-N3", "-n3", *code).finish()
    private_job.check_capture(capture, spawn.folder, 3)


@pytest.mark.parametrize("mpi", ["none", "pmi2", "pmix"])
def test_init_process_group_needs_no_shared_home(slurm, spawn, mpi):
    pytest.importorskip("torch")
    words = [f"--mpi={mpi}", "-w", "node01,node02", *python(private_job.TORCH_WITH_OWN_HOMES)]
    assert slurm.run(spawn, "srun", *words, PLACE="SLURM_PROCID").finish().lines == ["3.0"] * 4


def test_a_task_that_cannot_reach_munge_is_told_to_copy_the_key_file(slurm, spawn):
    code = python(OWN_HOME + "    os.environ['PATH'] = '/absent'; join(Settings.load())")
    # Once it ends the step, srun drops the output that it has yet to relay.
    words = ["--kill-on-bad-exit", f"--error={spawn.folder}/task%t.err", "-w", "node01,node02"]
    assert slurm.run(spawn, "srun", *words, *code).wait(DEADLINE) != 0
    assert re.search(r"wrong secret.* scp -p \S+ host1:", (spawn.folder / "task1.err").read_text())


def test_only_a_credential_of_this_user_and_step_gives_a_key(slurm, spawn):
    code = """
    import subprocess
    from commlib.rendezvous.schedulers.step_keys import StepKeys

    def is_taken(*options, step="7.0"):
        key = os.urandom(32)
        made = subprocess.check_output(["munge", "-s", f"commlib {step} {key.hex()}", *options])
        time.sleep(2.1 * ("--ttl=1" in options))
        decode = StepKeys("7.0", Settings())._decode
        return [decode(made.decode()) == key for _ in range(2)]

    assert is_taken() == is_taken("--ttl=1") == [True, True]
    assert is_taken("--uid=1") == is_taken(step="7.1") == [False, False]
    """
    slurm.run(spawn, "srun", "-n1", *python(code)).finish()


def test_an_arbitrary_distribution_needs_a_channel_or_master_addr(slurm, spawn):
    code = """
    import socket
    with join(Settings.load()) as group:
        os.write(1, f"{group.rank} {socket.gethostname()}\\n".encode())
    """
    order = ["-n3", "--distribution=arbitrary", "--nodelist=node02,node7,node01"]
    refused = slurm.run(spawn, "srun", *order, *python(code)).finish(1)
    assert refused.err.count("does not say where rank 0 is") >= 3
    for mpi, env in [("pmi2", {}), ("none", {"MASTER_ADDR": "node02"})]:
        process = slurm.run(spawn, "srun", f"--mpi={mpi}", *order, *python(code), **env)
        assert process.finish().lines == ["0 host1", "1 host2", "2 host0"]


def test_a_heterogeneous_job_is_one_group(slurm, spawn):
    code = python("with join(Settings.load()) as group: os.write(1, b'%d\\n' % group.size)")
    parts = ["-n1", "-w", "node7", *code, ":", "-N2", "-n2", "-w", "node01,node02", *code]
    process = slurm.run(spawn, "srun", "--mpi=none", *parts)
    assert process.wait(120) == 0, process.err  # Only the backfill scheduler starts such a job.
    assert process.lines == ["3"] * 3


@pytest.mark.parametrize("mpi", ["none", "pmi2", "pmix"])
def test_steps_and_jobs_that_share_hosts_and_ports_stay_apart(slurm, spawn, mpi):
    # Each rank 0 holds its port until all three do, and every step may have any of the eight.
    (spawn.folder / "rank.py").write_text(
        python(
            """
            import commlib
            name, rank = sys.argv[1], int(os.environ["SLURM_PROCID"])
            if rank:
                wait_for("go")
            with commlib.init(stall_warning=0.1) as comm:
                assert comm.allgather_object(name) == [name] * 2
            """
        )[-1]
    )
    step = f"srun --mpi={mpi} --overlap -N2 -n2 -w node01,node02 {sys.executable} rank.py"
    both = f"{step} a & {step} b || exit; wait $!"
    job = ["-N2", "-n2", "-w", "node01,node02", "sh", "-c"]
    jobs = [
        slurm.run(spawn, "salloc", *job, script, COMMLIB_PORTS="21000-21007")
        for script in (both, f"{step} c")
    ]
    eventually(lambda: sum(job.err.count("for rank 1") for job in jobs) >= 3)
    (spawn.folder / "go").touch()
    for job in jobs:
        job.finish()


def test_a_lone_process_of_a_batch_script_is_a_group_of_one(slurm, spawn):
    (spawn.folder / "alone.py").write_text(python("print(join(Settings.load()).size)")[-1])
    script = f"--wrap={sys.executable} alone.py"
    slurm.run(spawn, "sbatch", "--wait", "-N2", "-n4", "--output=out", script).finish()
    assert (spawn.folder / "out").read_text() == "1\n"


@pytest.mark.parametrize("library", ["OPENMPI", "MPICH"])
def test_mpirun_within_an_allocation_places_the_ranks(slurm, spawn, library):
    options = {
        "OPENMPI": "--allow-run-as-root --bind-to none --prtemca prte_if_include 10.77.0.0/24",
        "MPICH": f"-localhost {slurm.hosts[0].address}",
    }[library].split()
    mpirun = [mpi_prefix(library) / "bin" / "mpirun", *options, "-n", "4"]
    code = (
        "import commlib; comm = commlib.init(); os.write(1, b'%d\\n' % comm.allreduce(comm.rank))"
    )
    process = slurm.run(spawn, "salloc", "-N2", "--ntasks-per-node=2", *mpirun, *python(code))
    assert process.finish().lines == ["6"] * 4


def test_the_script_in_the_manual(slurm, spawn):
    page = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    (spawn.folder / "job.sh").write_text(re.search(r"```sh\n(#!.*?)```", page, re.DOTALL)[1])
    (spawn.folder / "train.py").write_text(
        "import commlib\nwith commlib.init() as comm:\n"
        "    print(comm.size, comm.local_size, comm.allreduce(comm.rank))\n"
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm.run(spawn, "sbatch", "--wait", "--output=out", "job.sh", PATH=path).finish()
    assert (spawn.folder / "out").read_text().splitlines() == ["8 4 28"] * 8
