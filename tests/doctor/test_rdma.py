"""The UCX plugin, RDMA ports, GPUDirect and the locked-memory limit."""

import json

import pytest

from commlib.doctor.checks.rdma import check_rdma
from commlib.doctor.checks.transports import check_transports
from commlib.doctor.facts import GpuFacts, Port, Ucx, UcxPlugin

ABSENT = UcxPlugin(installed=False, problem="it is not installed", facts=None)
CARD = {"sys/class/infiniband/mlx5_0/node_type": "1: CA"}


def port(number, state, link="InfiniBand"):
    place = {"device": "mlx5_0", "port": number, "numa_node": 1}
    subnet = "fe80:0:0:0 (SM LID 1)" if (state, link) == ("active", "InfiniBand") else None
    return place | {"state": state, "link": link, "gbps": 200.0, "subnet": subnet}


def ucx(*ports, chosen=None):
    return {"ucx": "1.20.0", "ucx_built": "1.20", "ports": ports, "chosen": chosen}


def findings(check, host, facts=None, gpus=()):
    plugin = ABSENT
    if facts:
        ports = [Port(**each) for each in facts["ports"]]
        plugin = UcxPlugin(installed=True, problem=None, facts=Ucx(**facts | {"ports": ports}))
    found = [*check_transports(plugin, host), *check_rdma(plugin, gpus, host)]
    return [each for each in found if each.check == check]


def test_ports_and_gpudirect_through_the_command(installation):
    facts = ucx(port(1, "active"), port(2, "down"), chosen="mlx5_0:1")
    report = installation.add_driver().add_plugin("ucx").diagnose(UCX_FACTS=json.dumps(facts))
    report.expect("transports.ucx", "ok", "UCX 1.20.0")
    active, spare = report.all("rdma.port")
    assert active["summary"] == (
        "mlx5_0:1 is active, InfiniBand, 200 Gbit/s, subnet fe80:0:0:0 (SM LID 1), NUMA node 1, "
        "chosen for this process"
    )
    assert (spare["status"], spare["data"]["chosen"]) == ("note", False)
    assert report.all("rdma.gpudirect")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({}, "loading the UCX plugin crashed with SIGSEGV"),
        ({"UCX_FACTS": "{"}, "JSONDecodeError"),
        ({"UCX_FACTS": '{"ucx": "1.20.0"}'}, "does not report chosen, ports, ucx_built"),
        ({"UCX_FACTS": json.dumps(ucx(chosen=7))}, "malformed"),
        ({"UCX_FACTS": json.dumps(ucx()), "UCX_PROBLEM": "why"}, "cannot work: why"),
    ],
)
def test_a_broken_plugin(installation, env, words):
    report = installation.add_plugin("ucx").diagnose(**env)
    report.expect("transports.ucx", "error", words)


def test_a_transport_that_fails_only_in_a_job(installation):
    report = installation.add_plugin("ucx").diagnose(self_test=True, UCX_FACTS=json.dumps(ucx()))
    report.expect("self-test.ucx", "error", "over ucx", "rank")
    assert report.errors == ["self-test.ucx"]


@pytest.mark.parametrize(
    ("state", "link", "fix"),
    [
        ("down", "InfiniBand", "cable"),
        ("init", "InfiniBand", "subnet manager"),
        ("down", "Ethernet", "network interface"),
    ],
)
def test_no_port_is_active(host_with, state, link, fix):
    [finding] = findings("rdma.port", host_with(CARD), ucx(port(1, state, link)))
    assert finding.status == "warning"
    assert fix in finding.fix


def test_an_active_port_that_may_not_be_used(host_with):
    host, active = host_with(CARD), port(1, "active")
    assert "UCX_NET_DEVICES" in findings("rdma.choice", host, ucx(active))[0].fix
    assert not findings("rdma.choice", host, ucx(active, chosen="mlx5_0:1"))
    assert not findings("rdma.choice", host, ucx(port(1, "down")))


def test_a_card_with_no_plugin(host_with):
    assert findings("transports.ucx", host_with({}))[0].status == "note"
    [finding] = findings("transports.ucx", host_with(CARD))
    assert finding.status == "warning"
    assert "libcommlib-ucx" in finding.fix


def test_a_card_that_verbs_cannot_open(host_with):
    [finding] = findings("rdma.devices", host_with(CARD), ucx())
    assert finding.status == "warning"
    assert "mlx5_0" in finding.summary
    assert "/dev/infiniband" in finding.fix


@pytest.mark.parametrize(
    ("capable", "module", "dma_buf", "kernel", "status", "through"),
    [
        (True, True, False, "4.18.0-553.el8", "ok", "nvidia-peermem"),
        (True, False, True, "5.12-rc1", "ok", "DMA-BUF"),
        (True, False, True, "5.4.0-1-generic", "warning", None),
        (True, False, False, "6.8.0", "warning", None),
        (False, True, True, "6.8.0", "note", None),
    ],
)
def test_gpudirect(host_with, capable, module, dma_buf, kernel, status, through):
    files = CARD | {"proc/sys/kernel/osrelease": kernel}
    if module:
        files["sys/module/nvidia_peermem/version"] = "575.57"
    gpu = GpuFacts(0, "GPU", 80, "default", gpudirect=capable, dma_buf=dma_buf)
    [finding] = findings("rdma.gpudirect", host_with(files), gpus=[gpu])
    assert (finding.status, finding.data["through"]) == (status, through)


@pytest.mark.parametrize(
    ("files", "limit", "status"),
    [
        (CARD, 65536, "warning"),
        (CARD, None, "ok"),
        ({}, 65536, "note"),
        (CARD | {"proc/self/status": "CapEff:\t0000000000004000\nCapBnd:\t0"}, 65536, "ok"),
        (CARD | {"proc/self/status": "CapEff:\t000000000000bfff\nCapBnd:\tffff"}, 0, "warning"),
    ],
)
def test_the_locked_memory_limit(host_with, files, limit, status):
    [finding] = findings("rdma.locked_memory", host_with(files)._replace(locked_memory=limit))
    assert finding.status == status
    assert ("ulimit -l unlimited" in (finding.fix or "")) == (status == "warning")


def test_the_limit_is_the_one_in_force(installation):
    report = installation.diagnose(prefix=["sh", "-c", 'ulimit -S -l 16 && exec "$@"', "sh"])
    assert report.all("rdma.locked_memory")[0]["data"] == {"bytes": 16384}
