"""The CUDA plugin against the devices, and against the NCCL that it gets."""

import pytest

from commlib.doctor.checks.devices import check_device
from commlib.doctor.facts import Cuda, GpuFacts


def test_mixed_compute_capabilities(installation):
    report = installation.add_driver("75 80 100 120 90").add_plugin("cuda").diagnose()
    found = [
        (each["data"]["capability"], each["data"]["code"], each["status"])
        for each in report.all("cuda.device")
    ]
    assert found == [
        ("7.5", "sm_75", "ok"),
        ("8.0", "sm_80", "ok"),
        ("10.0", "sm_100", "ok"),
        ("12.0", "sm_120", "ok"),
        ("9.0", None, "error"),
    ]
    assert "GPU 4, Model 90" in report.all("cuda.device")[4]["summary"]
    built = report.expect("cuda.plugin", "ok")["data"]
    assert built["architectures"] == ["7.5", "8.0", "10.0", "12.0"]


@pytest.mark.parametrize(
    ("capability", "machine", "ptx", "driver", "code", "status", "fix"),
    [
        (89, [80, 86, 90], [], 12090, "sm_86", "ok", ""),
        (103, [100], [90], 12000, "sm_100", "ok", ""),
        (80, [86], [], 12090, None, "error", "=80"),
        (120, [100], [], 12090, None, "error", "=120"),
        (75, [100, 120], [100], 12090, None, "error", "=75"),
        (120, [75], [90, 100, 121], 12090, "compute_100", "note", "=120"),
        (120, [75], [90], 13000, "compute_90", "note", "=120"),
        (120, [75], [90], 12080, None, "error", "upgrade the driver to one for CUDA 12.9"),
    ],
)
def test_cudas_rules_of_compatibility(capability, machine, ptx, driver, code, status, fix):
    device = GpuFacts(0, "GPU", capability, "default", gpudirect=False, dma_buf=False)
    finding = check_device(device, Cuda(12090, 22703, 22703, machine, ptx), driver)
    assert (finding.data["code"], finding.status) == (code, status)
    assert fix in (finding.fix or "")


def test_a_cpu_build_on_a_gpu_host(installation):
    report = installation.add_driver("90").diagnose()
    report.expect("cuda.plugin", "warning", "no CUDA plugin", fix='"commlib=*=cuda*"')
    report.expect("cuda.device", "ok", "compute capability 9.0")
    assert report.status == 0


def test_a_plugin_whose_library_is_damaged(installation):
    (installation.folder / "libnccl.so.2").write_text("text " * 100)
    installation.search_path.append(installation.folder)
    report = installation.add_plugin("cuda").diagnose()
    report.expect("cuda.plugin", "error", "does not load", "libnccl.so.2")


def test_a_problem_that_only_the_plugin_knows(installation):
    report = installation.add_driver().add_plugin("cuda").diagnose(CUDA_PROBLEM="its own words")
    report.expect("cuda.plugin", "error", "cannot work here: its own words")


@pytest.mark.parametrize(
    ("version", "text", "status"),
    [(2708, "2.7.8", "error"), (21701, "2.17.1", "error"), (21800, "2.18.0", "note")],
)
def test_an_older_nccl(installation, fakes, version, text, status):
    installation.search_path.append(fakes.nccl(version).parent)
    report = installation.add_driver().add_plugin("cuda").diagnose()
    report.expect("cuda.nccl", status, f"NCCL {text} ", fix="install NCCL 2.27.3")
