import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commlib.runtime.placement import place
from commlib.runtime.topology import Topology, read_topology

# Two nodes of two cores, numbered as Intel's are: all first threads, then all siblings.
NODES = [[(0, 4), (1, 5)], [(2, 6), (3, 7)]]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def layout(topology, n):
    return [(sorted(slot.cpus), slot.threads) for slot in place(topology, n)]


def test_reading_nodes_and_siblings(tmp_path):
    system = tmp_path / "sys/devices/system"
    write(system, {"node/node0/cpulist": "0-1,4-5", "node/node1/cpulist": "2-3,6-7"})
    write(system, {"node/node2/cpulist": ""})
    for cpu in range(8):
        write(system, {f"cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"})
    assert read_topology(range(8), tmp_path) == Topology(NODES)
    assert read_topology({1, 5, 6}, tmp_path) == Topology([[(1, 5)], [(6,)]])


def test_a_host_that_tells_nothing_is_flat(tmp_path):
    assert read_topology({0, 1}, tmp_path) == Topology([[(0,), (1,)]])


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/outside/view", {"cpu.max": "200000 100000"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "300", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            3,
        ),
    ],
)
def test_reading_the_quota(tmp_path, membership, files, quota):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    assert read_topology({0}, tmp_path).quota == quota


def test_ranks_get_whole_cores_within_a_node():
    host = Topology(NODES)
    assert layout(host, 1) == [(list(range(8)), 4)]
    assert layout(host, 2) == [([0, 1, 4, 5], 2), ([2, 3, 6, 7], 2)]
    assert layout(host, 3) == [([0, 4], 1), ([1, 5], 1), ([2, 3, 6, 7], 2)]


def test_more_ranks_than_cores_go_round_robin():
    assert layout(Topology(NODES), 10) == [([cpu], 1) for cpu in (0, 1, 2, 3, 4, 5, 6, 7, 0, 1)]


def test_a_quota_lowers_the_thread_counts():
    assert [threads for _, threads in layout(Topology(NODES, 2.5), 1)] == [2]
    assert [threads for _, threads in layout(Topology(NODES, 0.5), 2)] == [1, 1]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.data())
def test_cores_are_shared_out_exactly(sizes, data):
    nodes = [[(100 * node + core,) for core in range(size)] for node, size in enumerate(sizes)]
    n = data.draw(st.integers(1, sum(sizes)))
    slots = place(Topology(nodes), n)
    assert len(slots) == n
    assert all(slot.cpus for slot in slots)
    assert sorted(cpu for slot in slots for cpu in slot.cpus) == [
        cpu for node in nodes for (cpu,) in node
    ]
    if n >= len(nodes):
        assert all(len({cpu // 100 for cpu in slot.cpus}) == 1 for slot in slots)
