"""`init()` under real MPI launchers, on hosts in network namespaces. The ranks have no MPI."""

import shlex

import private_job
import pytest
from capture import Capture
from misleading import SCRIPT, check_script, misleading_cluster
from mpi_job import find_mpi, mpi_prefix
from spawning import python

PLACES = {"openmpi": "OMPI_COMM_WORLD_RANK", "mpich": "PMI_RANK", "mpich-port": "PMI_ID"}
WITHIN_HOST = {
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "shm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
}


@pytest.fixture(scope="module")
def cluster():
    with misleading_cluster() as made:
        yield made


@pytest.fixture
def hosts(cluster):
    return cluster.hosts


def remote_shell(hosts, folder):
    """Write what stands in for ssh. Like ssh, it passes on none of our variables."""
    lines = ["#!/bin/sh", 'while [ "${1#-}" != "$1" ]; do shift; done', "host=$1; shift"]
    for host in hosts:
        enter = shlex.join(
            host.command("env", "-i", "PATH=/usr/bin:/bin", f"HOME={folder}", "sh", "-c")
        )
        lines.append(f'[ "$host" = {host.name} ] && exec {enter} "$*"')
    path = folder / "enter"
    path.write_text("\n".join(lines) + "\n")
    path.chmod(0o755)
    return path


def mpirun(spawn, launcher, hosts, slots, code, **env):
    """Start `code` on so many slots of each host, from the first."""
    where = ",".join(f"{host.name}:{count}" for host, count in zip(hosts, slots, strict=False))
    agent = remote_shell(hosts, spawn.folder)
    env |= {"PLACE": PLACES[launcher], "XDG_CONFIG_HOME": spawn.folder / "config"}
    # The launchers themselves need to be told the way.
    if launcher == "openmpi":
        options = ["--allow-run-as-root", "--bind-to", "none", "--host", where]
        options += ["--prtemca", "plm_ssh_agent", agent, "--prtemca", "plm_ssh_no_tree_spawn", "1"]
        options += ["--prtemca", "prte_if_include", "10.77.0.0/24"]
        options += ["-x", "PLACE", "-x", "XDG_CONFIG_HOME"]
    else:
        options = ["-launcher", "ssh", "-launcher-exec", agent, "-hosts", where]
        options += ["-localhost", hosts[0].address] + ["-pmi-port"] * (launcher == "mpich-port")
    program = mpi_prefix(launcher.removesuffix("-port")) / "bin" / "mpirun"
    words = [program, *options, "-n", str(sum(slots)), *python(code)]
    return spawn.start(hosts[0].command(*words), env)


@pytest.mark.parametrize("launcher", PLACES)
def test_init_needs_no_arguments(spawn, hosts, launcher):
    process = mpirun(spawn, launcher, hosts, [2, 1, 1], SCRIPT)
    assert check_script(process, spawn.folder) == ["host0", "host0", "host1", "host2"]
    assert not (spawn.folder / "config").exists(), "the secret came from a key file"


def test_a_secret_that_mpirun_did_not_pass_on_is_explained(spawn, hosts):
    code = "join(Settings.load())"
    process = mpirun(spawn, "openmpi", hosts, [1, 1], code, COMMLIB_SECRET="ours").finish(1)
    assert "rank 0 has COMMLIB_SECRET, and rank 1 on host1 has none. Unset it" in process.err


def mpi4py_of(launcher):
    return str(find_mpi(launcher)[1])


@pytest.mark.parametrize(("launcher", "starts_mpi"), [("openmpi", 0), ("mpich", 0), ("openmpi", 1)])
def test_a_capture_shows_no_data_and_no_secret(spawn, cluster, launcher, starts_mpi):
    start_mpi = f"""
    os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="self,tcp")
    os.environ.update(OMPI_MCA_btl_tcp_if_include="10.77.0.0/24")
    sys.path.append({mpi4py_of(launcher)!r})
    from mpi4py import MPI
    """
    code = start_mpi * starts_mpi + private_job.SCRIPT
    with Capture(cluster) as capture:
        mpirun(spawn, launcher, cluster.hosts, [1, 1], code).finish()
    private_job.check_capture(capture, spawn.folder, 2)
    assert not (spawn.folder / "config").exists(), "the secret came from a key file"


@pytest.mark.parametrize("launcher", ["openmpi", "mpich"])
def test_mpi_may_start_after_init_and_init_after_mpi(spawn, hosts, launcher):
    code = f"""
    sys.path.append({mpi4py_of(launcher)!r})
    join(Settings.load()).close()
    from mpi4py import MPI
    with join(Settings.load()) as group:
        assert (group.rank, group.size) == (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1))
    Path(f"done{{group.rank}}").touch()
    """
    mpirun(spawn, launcher, hosts, [2], code, **WITHIN_HOST).finish()
    assert len(list(spawn.folder.glob("done?"))) == 2


@pytest.mark.parametrize("slow", [0, 1])
def test_mpi_starts_after_init_though_a_rank_is_slow_to_leave_pmix(spawn, hosts, slow):
    code = f"""
    sys.path.append({mpi4py_of("openmpi")!r})
    from commlib.rendezvous.schedulers.pmix import Client
    release = Client.release
    def slowly(client):
        Client.release = release
        time.sleep(1.5 * (client.rank == {slow}))
        release(client)
    Client.release = slowly
    join(Settings.load()).close()
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(1) == 2
    """
    mpirun(spawn, "openmpi", hosts, [2], code, **WITHIN_HOST).finish()


@pytest.mark.parametrize("slow", [0, 1])
@pytest.mark.parametrize("launcher", ["openmpi", "mpich"])
def test_mpi_starts_and_ends_after_a_failed_init(spawn, hosts, launcher, slow):
    code = f"""
    sys.path.append({mpi4py_of(launcher)!r})
    rank = int(os.environ[os.environ["PLACE"]])
    os.environ.update(COMMLIB_SECRET=f"only rank {{rank}} has this", COMMLIB_TIMEOUT="0.5")
    try:
        join(Settings.load())
    except CommError:
        from mpi4py import MPI
        Path(f"sum{{rank}}").write_text(str(MPI.COMM_WORLD.allreduce(1)))
        time.sleep(rank == {slow})
    """
    mpirun(spawn, launcher, hosts, [2], code, **WITHIN_HOST).finish()
    assert [path.read_text() for path in spawn.folder.glob("sum?")] == ["2", "2"]


def test_the_rank_keeps_the_connection_to_pmix_and_may_still_end_abruptly(spawn, hosts):
    code = """
    import socket
    from contextlib import suppress
    join(Settings.load()).close()
    assert not Path(f"/proc/self/task/{os.getpid()}/children").read_text()
    server = int(os.environ["PMIX_SERVER_URI4"].rpartition(":")[2])
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as held:
            if held.family == socket.AF_INET and held.getpeername()[1] == server:
                established = held.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\\1"
                os.write(1, f"{established} {os.get_inheritable(descriptor)}\\n".encode())
    os._exit(0)
    """
    assert mpirun(spawn, "openmpi", hosts, [2], code).finish().lines == ["True False"] * 2


@pytest.mark.parametrize(
    ("launcher", "starts_mpi"),
    [
        ("mpich", False),
        pytest.param("openmpi", False, marks=pytest.mark.thorough),
        pytest.param("openmpi", True, marks=pytest.mark.thorough),
    ],
)
def test_init_process_group_needs_no_shared_home(spawn, hosts, launcher, starts_mpi):
    pytest.importorskip("torch")
    start_mpi = f"""
    os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="self,tcp")
    os.environ.update(OMPI_MCA_btl_tcp_if_include="10.77.0.0/24")
    sys.path.append({mpi4py_of(launcher)!r})
    from mpi4py import MPI
    """
    code = start_mpi * starts_mpi + private_job.TORCH_WITH_OWN_HOMES
    process = mpirun(spawn, launcher, hosts, [1, 1], code).finish()
    assert process.lines == ["3.0"] * 4
    assert len({path.read_text() for path in spawn.folder.glob("home?/commlib/key")}) == 2
