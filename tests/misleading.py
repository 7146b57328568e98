"""Hosts in network namespaces, on which every simple way to choose an address chooses wrongly."""

import pytest
from harness import DEADLINE

from tools import cluster

BRIDGE = "172.17.0.1"
INTERFACES = ("bond0", "enp5s0", "ib0")


def misleading_cluster(size=3, aliases=None, **options):
    """Each host's first address is a container bridge's, and the same as everyone's. Its real
    interface has a name of its own, and it knows its own name, and its alias, as loopback."""
    if problem := cluster.problem():
        pytest.skip(problem)
    made = cluster.Cluster(size, **options)
    try:
        for number, host in enumerate(made.hosts):
            real = INTERFACES[number % len(INTERFACES)]
            network = "/64 nodad" if ":" in host.address else "/24"
            host.ip(
                "link add docker0 type bridge",
                f"address add {BRIDGE}/16 dev docker0",
                "link set docker0 up",
                f"address flush dev {host.interface}",
                f"link add {real} type bridge mcast_snooping 0",
                f"link set {host.interface} master {real}",
                f"address add {host.address}{network} dev {real}",
                f"link set {real} up",
            )
            names = "".join(
                f"{'127.0.1.1' if other is host else other.address} {other.name} {alias}\n"
                for other, alias in zip(made.hosts, aliases or [""] * size, strict=True)
            )
            made.hosts_file(host).write_text(f"127.0.0.1 localhost\n::1 localhost\n{names}")
    except BaseException:
        made.close()
        raise
    return made


# For four ranks on three hosts, under any launcher that gives its ranks' numbers in `PLACE`.
SCRIPT = """
    import socket, commlib
    rank = int(os.environ[os.environ["PLACE"]])

    def failure(**settings):
        try:
            commlib.init(**settings)
        except CommError as error:
            return f"{type(error).__name__} {getattr(error, 'ranks', '')} {error}"

    def wait_for(name):  # Every rank must have started first, which takes long on a busy host.
        deadline = time.monotonic() + 120
        while not Path(name).exists():
            assert time.monotonic() < deadline, name
            time.sleep(0.01)

    def report(name, text):
        Path(f"{name}.part").write_text(str(text))
        os.rename(f"{name}.part", name)

    if rank == 3:
        report("without_first", failure(timeout=0.2))
    if rank == 0:
        wait_for("without_first")
        report("without_others", failure(timeout=0.2))
    wait_for("without_others")
    if rank == 2:
        report("odd_secret", failure(secret="odd"))
    with commlib.init() as first, commlib.init(transport="tcp") as second:
        assert (first.rank, first.size, second.rank) == (rank, 4, rank)
        assert first.allreduce(rank) == second.allreduce(rank) == 6
        hosts = first.allgather_object(socket.gethostname())
        assert first.local_size == hosts.count(socket.gethostname())
    if rank == 0:
        report("hosts", " ".join(hosts))
"""


def check_script(process, folder):
    """Check what `SCRIPT` did, and return the host of each rank."""
    assert process.wait(DEADLINE) == 0, process.err
    without_first = (folder / "without_first").read_text()
    assert without_first.startswith("CommTimeoutError [0] rank 0 did not")
    assert (folder / "without_others").read_text() == (
        "CommTimeoutError [1, 2, 3] ranks 1-3 did not reach init within 0.2 s"
    )
    assert "warning: rank 3 has waited" in process.err
    assert "warning: rank 0 has waited" in process.err
    assert "CommError  wrong secret" in (folder / "odd_secret").read_text()
    return (folder / "hosts").read_text().split()
