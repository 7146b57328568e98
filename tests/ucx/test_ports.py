"""Which RDMA ports are listed, and which one a rank gets."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ucx.machine import Card

from commlib import _core

PORTS = Path(__file__).parents[2] / "core/plugins/ucx/ports.cpp"


def facts(job):
    return json.loads(job.run(lambda _: _core.check_plugin("ucx")[0], connect=False)[0])


def test_ports_are_listed_by_name(new_job, machine):
    job = new_job(1)
    active = Card("a", 0, gbps=400, subnet=0x1B, sm_lid=7)
    machine.install(job, [Card('b"1', 1, "down", "Ethernet", 25), active, Card("c", -1, "init")])
    found = facts(job)
    keys = ("device", "port", "state", "link", "gbps", "numa_node", "subnet")
    assert found["ports"] == [
        dict(zip(keys, values, strict=True))
        for values in [
            ("a", 1, "active", "InfiniBand", 400, 0, "fe80:0:0:1b (SM LID 7)"),
            ('b"1', 1, "down", "Ethernet", 25, 1, None),
            ("c", 1, "init", "InfiniBand", 200, -1, None),
        ]
    ]
    assert found["chosen"] == "a:1"
    assert re.fullmatch(r"\d+\.\d+\.\d+", found["ucx"])
    assert re.fullmatch(r"\d+\.\d+", found["ucx_built"])


@pytest.fixture
def verbs_header():
    for prefix in (sys.base_prefix, "/usr"):
        if (header := Path(prefix, "include/infiniband/verbs.h")).exists():
            return header
    pytest.skip("needs rdma-core's headers")


def test_a_rate_beyond_the_old_speed_field(new_job, machine, verbs_header):
    if "active_speed_ex" not in verbs_header.read_text():
        pytest.skip("this rdma-core has no active_speed_ex")
    job = new_job(1)
    machine.install(job, [Card("a", gbps=400), Card("b", gbps=800)])
    assert [port["gbps"] for port in facts(job)["ports"]] == [400, 800]
    assert facts(job)["chosen"] == "b:1"


def test_the_rate_under_a_kernel_with_only_the_old_field(new_job, machine):
    job = new_job(1)
    machine.install(job, [Card("a", gbps=100, has_speed_ex=False)])
    assert facts(job)["ports"][0]["gbps"] == 100


def test_it_compiles_with_a_header_that_has_only_the_old_field(verbs_header, tmp_path):
    (tmp_path / "infiniband").mkdir()
    older = re.sub(r".*\bactive_speed_ex;.*", "", verbs_header.read_text())
    (tmp_path / "infiniband/verbs.h").write_text(older)
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-fsyntax-only", PORTS]
    command += [f"-I{tmp_path}", "-idirafter", verbs_header.parents[1]]
    try:
        subprocess.run(command, check=True, timeout=300)
    except FileNotFoundError:
        pytest.skip("needs a C++ compiler")


# The rank runs on node 2, from which node 5 is nearer than node 0.
CHOICES = {
    "its own node": ([Card("a", 0), Card("b", 2), Card("c", 5)], {}, "b:1"),
    "the next nearest": ([Card("a", 0), Card("b", 2, "down"), Card("c", 5)], {}, "c:1"),
    "a known place": ([Card("a"), Card("b", 0)], {}, "b:1"),
    "the fast fabric": ([Card("a", 2, gbps=25), Card("b", 0)], {}, "b:1"),
    "InfiniBand in a tie": ([Card("a", 2, link="Ethernet"), Card("b", 0)], {}, "b:1"),
    "RoCE before iWARP": ([Card("a", 2, link="iWARP"), Card("b", 0, link="Ethernet")], {}, "b:1"),
    "the subnet with more ports": ([Card("a", 2, subnet=1), Card("b", 0), Card("c", 5)], {}, "c:1"),
    "what the user allows": ([Card("a", 2), Card("b", 0)], {"UCX_NET_DEVICES": "x,b:1"}, "b:1"),
    "not what the user bars": ([Card("a", 2), Card("b", 0)], {"UCX_NET_DEVICES": "^a:1"}, "b:1"),
    "none active": ([Card("a", 2, "down"), Card("b", 2, "forbidden")], {}, None),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_a_rank_gets(new_job, machine, choice):
    cards, variables, expected = CHOICES[choice]
    core = max(os.sched_getaffinity(0))
    machine.set_nodes(
        {
            0: (f"{core + 3}-{core + 5}", [10, 32, 32]),
            2: (f"{core + 9},0-{core + 1}", [32, 10, 12]),
            5: ("", [32, 12, 10]),
        }
    )
    job = new_job(1)
    machine.install(job, cards, **variables)
    assert facts(job)["chosen"] == expected


def ports_taken(job):
    job.run(lambda comm: None, transport="ucx", log_level="info")
    return [ports_opened(job, rank)[-1] for rank in range(job.size)]


def ports_opened(job, rank):
    return re.findall(r"UCX [\d.]+ on (\S+)", job.stderr(rank))


def test_the_ranks_of_a_host_spread_over_equal_ports(new_job, machine):
    job = new_job(4, "shm+ucx")
    machine.install(job, [Card("a"), Card("b")])
    assert ports_taken(job) == ["a:1,lo", "a:1,lo", "b:1,lo", "a:1,lo"]


def test_each_rank_takes_the_port_by_its_own_cores(new_job, machine):
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores")
    machine.set_nodes({0: (str(cores[1]), [10, 20]), 1: (str(cores[0]), [20, 10])})
    job = new_job(2, "shm+ucx")
    machine.install(job, [Card("a", 0), Card("b", 1)])
    job.run(lambda rank: os.sched_setaffinity(0, {cores[rank]}), connect=False)
    assert ports_taken(job) == ["b:1,lo", "a:1,lo"]


def roce(name, **more):
    return Card(name, link="Ethernet", **more)


# The cards of the host of ranks 0 and 2, and of that of rank 1. Then the three ranks' ports in each
# trial. No trial passes, since the cards lead nowhere.
TRIALS = {
    "one port is tried once": ([Card("a")], [Card("b")], ["aba"]),
    "a subnet is not mixed with another": (
        [Card("a"), Card("b", subnet=1)],
        [Card("a"), Card("b", subnet=1)],
        ["aaa", "bbb", "aab"],
    ),
    "subnets of one prefix have their own managers": (
        [Card("a"), Card("b", sm_lid=9)],
        [Card("a"), Card("b", sm_lid=9)],
        ["aaa", "bbb", "aab"],
    ),
    "the hosts are cabled crosswise": (
        [Card("a"), Card("b", subnet=1)],
        [Card("a", subnet=1), Card("b")],
        ["aba", "bab", "aab", "aaa"],
    ),
    "only the second subnet is shared": (
        [Card("a"), Card("b", subnet=1)],
        [Card("c", subnet=1)],
        ["bcb", "acb"],
    ),
    "a router may join subnets": ([Card("a")], [Card("b", subnet=1)], ["aba"]),
    "InfiniBand is not mixed with RoCE": (
        [roce("a"), Card("b")],
        [Card("a"), roce("b")],
        ["bab", "aba"],
    ),
    "only RoCE is shared": ([Card("a"), roce("b")], [roce("c")], ["bcb"]),
    "iWARP is not mixed with RoCE": (
        [Card("a", link="iWARP"), roce("b")],
        [roce("c")],
        ["bcb"],
    ),
    "the slowest host decides": (
        [Card("a", gbps=400), roce("b", gbps=100)],
        [Card("a", gbps=25), roce("b", gbps=100)],
        ["bbb", "aaa"],
    ),
    "equal ports may be on separate networks": (
        [roce("a"), roce("b"), roce("c")],
        [roce("a"), roce("b"), roce("c")],
        ["aab", "aaa"],
    ),
    "there are four trials at most": (
        [Card(name, subnet=ord(name)) for name in "abcdef"],
        [Card(name, subnet=ord(name)) for name in "abcdef"],
        ["aaa", "bbb", "ccc", "ddd"],
    ),
}


def on_two_hosts(new_job, machine, first, second):
    job = new_job(3, "shm+ucx")
    machine.install(job, first, [0, 2])
    machine.install(job, second, [1])
    return job


@pytest.mark.parametrize("case", TRIALS)
def test_all_ranks_try_the_same_fabrics(new_job, machine, case):
    *cards, expected = TRIALS[case]
    job = on_two_hosts(new_job, machine, *cards)
    assert job.run(lambda comm: comm.transport, log_level="info") == ["shm+tcp", "tcp", "shm+tcp"]
    trials = zip(*(ports_opened(job, rank) for rank in range(3)), strict=True)
    assert ["".join(ports).replace(":1", "") for ports in trials] == expected


def test_ucx_by_name_takes_the_subnet_that_the_hosts_share(new_job, machine):
    job = on_two_hosts(new_job, machine, *TRIALS["only the second subnet is shared"][:2])
    assert ports_taken(job) == ["b:1,lo", "c:1,lo", "b:1,lo"]
    assert "first choice" not in job.stderr(0)
    assert re.search(r"taking InfiniBand subnet .*, although no trial passed: on ", job.stderr(0))


def test_a_host_that_keeps_the_job_off_the_faster_fabric_is_named(new_job, machine):
    slow = roce("b", gbps=25)
    job = on_two_hosts(new_job, machine, [Card("a"), slow], [Card("a", state="down"), slow])
    assert ports_taken(job) == ["b:1,lo"] * 3
    assert (
        "using RDMA on Ethernet, which is not the first choice: the fabrics differ: "
        "rank 1: Ethernet; ranks 0, 2: InfiniBand subnet fe80:0:0:0 (SM LID 1)"
    ) in job.stderr(0)
