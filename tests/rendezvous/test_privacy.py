"""What a capture shows, and hosts that share no key. mpirun and srun have their own tests."""

import os
import re
import shlex
import shutil
import sys

import pytest
from capture import Capture
from private_job import SCRIPT, check_capture
from spawning import eventually, python

REPORT_ERROR = """
    try:
        with join(Settings.load()) as group:
            for _ in range(10):
                group.allgather(bytes(1000))
    except CommError as error:
        Path(f"error{rank}").write_text(str(error))
        raise
"""

# It passes on one connection to rank 0, and changes one byte that comes after the handshake.
FAULTY_LINK = """
    import select, socket
    listener = socket.create_server(("host0", 29401))
    Path("listening").touch()
    rank_1 = listener.accept()[0]
    for _ in range(2000):
        rank_0 = socket.socket()
        if not rank_0.connect_ex(("host0", 29400)):
            break
        time.sleep(0.01)
    damaged, left = (rank_0, rank_1)[int(sys.argv[1])], 5000
    while ready := select.select([rank_0, rank_1], [], [], 200)[0]:
        if not (data := bytearray(ready[0].recv(4096))):
            break
        if ready[0] is damaged:
            if 0 <= left < len(data):
                data[-1] ^= 1
            left -= len(data)
        (rank_1 if ready[0] is rank_0 else rank_0).sendall(data)
"""


def by_hand(spawn, hosts, rank, code, **env):
    place = {"RANK": rank, "WORLD_SIZE": len(hosts), "MASTER_ADDR": "host0", "MASTER_PORT": 29400}
    return spawn.start(hosts[rank].command(*python(code)), place | env)


def torchrun(spawn, hosts, rank, code, **env):
    pytest.importorskip("torch")
    options = [f"--nnodes={len(hosts)}", f"--node-rank={rank}", "--master-addr=host0"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--no-python"]
    return spawn.start(hosts[rank].command(*command, *python(code)), env)


def run_advice(error):
    """Do what the `scp` at the end of a message does. All hosts have one file system."""
    program, flag, source, target = shlex.split(error.rpartition(": ")[2])
    assert (program, flag, target) == ("scp", "-p", f"host1:{source}")
    shutil.copy2(source.replace("home1", "home0"), source)


@pytest.mark.parametrize(
    ("start", "env"),
    [(by_hand, {}), (by_hand, {"COMMLIB_SECRET": os.urandom(16).hex()}), (torchrun, {})],
    ids=["key file", "variable", "torchrun"],
)
def test_a_capture_shows_no_data_and_no_secret(spawn, new_cluster, start, env):
    cluster = new_cluster(2)
    with Capture(cluster) as capture:
        for process in [start(spawn, cluster.hosts, rank, SCRIPT, **env) for rank in range(2)]:
            process.finish()
    check_capture(capture, spawn.folder, 2)


def test_workers_of_dmlc_roles_show_nothing_either(spawn, new_cluster):
    cluster = new_cluster(2)
    env = {"DMLC_NUM_WORKER": 2, "DMLC_PS_ROOT_URI": "host0", "DMLC_PS_ROOT_PORT": 29400}
    scheduler = cluster.hosts[0].command(sys.executable, "-m", "commlib", "server")
    with Capture(cluster) as capture:
        processes = [spawn.start(scheduler, env | {"DMLC_ROLE": "scheduler"})]
        for rank, host in enumerate(cluster.hosts):
            place = {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": rank}
            processes.append(spawn.start(host.command(*python(SCRIPT)), env | place))
        for process in processes:
            process.finish()
    check_capture(capture, spawn.folder, 2)


@pytest.mark.parametrize("sender", ["0", "1"])
def test_an_altered_byte_ends_init_on_both_ranks_and_the_link_is_named(spawn, new_cluster, sender):
    hosts = new_cluster(2).hosts
    first = by_hand(spawn, hosts, 0, REPORT_ERROR)
    spawn.start(hosts[0].command(*python(FAULTY_LINK), sender))
    eventually((spawn.folder / "listening").exists)
    for process in (first, by_hand(spawn, hosts, 1, REPORT_ERROR, MASTER_PORT=29401)):
        error = process.finish(1).last_error_line
        assert re.search(
            r"CommError: rank 1 .* altered.* between host\d .* and 10\.77\.0\.1:", error
        )


def test_by_hand_a_host_with_another_key_file_is_told_the_command(spawn, new_cluster):
    hosts = new_cluster(2).hosts

    def start(rank):
        home = spawn.folder / f"home{rank}"
        return by_hand(spawn, hosts, rank, REPORT_ERROR, XDG_CONFIG_HOME=home)

    first = start(0)
    start(1).finish(1)
    run_advice((spawn.folder / "error1").read_text())
    start(1).finish()
    first.finish()


@pytest.mark.thorough
def test_under_torchrun_hosts_that_share_no_key_all_fail_with_the_command(spawn, new_cluster):
    hosts = new_cluster(2).hosts

    def run(status):
        homes = [spawn.folder / f"home{rank}" for rank in range(2)]
        nodes = [
            torchrun(spawn, hosts, r, REPORT_ERROR, XDG_CONFIG_HOME=homes[r]) for r in range(2)
        ]
        for node in nodes:
            node.finish(status)

    run(1)
    errors = [(spawn.folder / f"error{rank}").read_text() for rank in range(2)]
    assert all(each.startswith("wrong secret: that of rank 1 ") for each in errors)
    assert "scp -p" in errors[0]
    run_advice(errors[1])
    run(0)
