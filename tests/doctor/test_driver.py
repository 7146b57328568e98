"""Whatever is wrong with the NVIDIA driver gets its cause and its fix, and CPU work goes on."""

import signal

import pytest
from spawning import eventually, state_of

from commlib.doctor.checks.driver import check_driver
from commlib.doctor.facts import GpuDriverFacts


def assert_cpu_work_is_unaffected(report):
    report.expect("self-test.shm", "ok")
    report.expect("self-test.tcp", "ok")
    assert not report.all("self-test.cuda")


@pytest.mark.usefixtures("no_gpu")
def test_no_driver(installation):
    report = installation.add_plugin("cuda").diagnose(self_test=True, CUDA_PROBLEM="its own words")
    report.expect("cuda.driver", "note", "no NVIDIA driver", fix="install the NVIDIA driver")
    report.expect("cuda.plugin", "note", "its own words")
    report.expect("cuda.runtime", "ok", "12.9")
    report.expect("cuda.nccl", "ok", "2.27.3")
    assert_cpu_work_is_unaffected(report)
    assert report.status == 0


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("name", ["libcuda.so", "libcuda.so.1"])
def test_only_the_stub(installation, fakes, name):
    stubs = installation.folder / "stubs"
    stubs.mkdir()
    (stubs / name).symlink_to(fakes.driver())
    installation.add_plugin("cuda").search_path.append(stubs)
    report = installation.diagnose(self_test=True, INIT=34, CUDA_PROBLEM="a stub")
    report.expect("cuda.driver", "warning", "stub", fix=f"take {stubs} out of LD_LIBRARY_PATH")
    assert_cpu_work_is_unaffected(report)
    assert report.status == 0


def test_a_driver_older_than_the_runtime(installation):
    installation.add_driver().add_plugin("cuda")
    report = installation.diagnose(self_test=True, DRIVER=11080, CUDA_PROBLEM="an old driver")
    report.expect("cuda.runtime", "error", "12.9", "11.8", fix="upgrade the driver to 525")
    assert_cpu_work_is_unaffected(report)
    assert report.errors == ["cuda.runtime"]


def test_an_older_driver_is_offered_the_build_that_suits_it(installation, fakes):
    installation.search_path.append(fakes.cudart(13000).parent)
    report = installation.add_driver().add_plugin("cuda").diagnose(DRIVER=12080)
    finding = report.expect("cuda.runtime", "error", "13.0", "12.8", fix="580")
    assert "commlib=*=cuda12*" in finding["fix"]


def test_a_driver_of_the_same_major_version_will_do(installation):
    report = installation.add_driver().add_plugin("cuda").diagnose(DRIVER=12000)
    report.expect("cuda.runtime", "ok", "minor version compatibility")
    assert report.status == 0


def test_no_visible_device(installation):
    installation.add_driver(gpus="").add_plugin("cuda")
    report = installation.diagnose(self_test=True, CUDA_VISIBLE_DEVICES="", CUDA_PROBLEM="none")
    report.expect("cuda.driver", "warning", "no device", fix="unset CUDA_VISIBLE_DEVICES")
    assert_cpu_work_is_unaffected(report)
    assert report.status == 0


@pytest.mark.parametrize(
    ("init", "words", "fix"),
    [
        (802, "a service", "nvidia-fabricmanager"),
        (803, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)", "reboot if the driver was upgraded"),
        (999, "error 999", "nvidia-smi"),
        ("exit", "ended the process with status 0", "nvidia-smi"),
    ],
)
def test_a_driver_that_does_not_start(installation, init, words, fix):
    report = installation.add_driver().diagnose(INIT=init)
    report.expect("cuda.driver", "error", "cuInit", words, fix=fix)
    assert report.errors == ["cuda.driver"]


def test_a_driver_that_crashes(installation, fakes):
    report = installation.add_driver().diagnose(self_test=True, INIT="crash")
    report.expect("cuda.driver", "error", f"cuInit in {fakes.driver()} crashed with SIGSEGV")
    assert_cpu_work_is_unaffected(report)


def test_a_driver_file_that_is_no_library(installation):
    (installation.folder / "libcuda.so.1").touch()
    installation.search_path.append(installation.folder)
    installation.diagnose().expect("cuda.driver", "error", "file too short")


def test_a_driver_that_hangs(installation):
    # The timeout also covers the start of the probe, which load can delay.
    report = installation.add_driver().diagnose("--timeout", "15", INIT="hang")
    report.expect("cuda.driver", "error", "cuInit", "did not finish in 15 s", fix="--timeout")
    assert state_of(*installation.spawner.pids(1)) is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_hung_probe_ends_with_the_doctor(installation, number):
    doctor = installation.add_driver().start(INIT="hang")
    [probe] = installation.spawner.pids(1)
    doctor.send_signal(number)
    assert doctor.finish(130 if number == signal.SIGINT else -number).err == ""
    eventually(lambda: state_of(probe) is None)


def test_a_driver_that_prints_junk(installation):
    report = installation.add_driver().diagnose(INIT="chatter")
    report.expect("cuda.driver", "ok", "CUDA 12.9")
    assert "babble" not in report.text


def test_its_last_output_is_shown_as_text(installation):
    out = installation.add_driver().start(INIT="abort").finish(1).out
    assert "crashed with SIGABRT" in out
    assert "last words \\x1b[2J\ufffd [red]" in out
    assert "\x1b" not in out


def test_gpus_on_the_bus_with_no_driver(host_with):
    # A GPU, its audio function, and another maker's display.
    functions = [("0x10de", "0x030200"), ("0x10de", "0x040300"), ("0x1a03", "0x030000")]
    files = {}
    for slot, (vendor, kind) in enumerate(functions):
        files[f"sys/bus/pci/devices/{slot}/vendor"] = vendor
        files[f"sys/bus/pci/devices/{slot}/class"] = kind
    finding = check_driver(GpuDriverFacts(None, 0, 0, "", []), host_with(files))
    assert finding.status == "warning"
    assert "1 GPU" in finding.summary


def test_a_stub_in_front_of_a_real_driver_is_an_error(host_with):
    host = host_with({"sys/module/nvidia/version": "575.57"})
    finding = check_driver(GpuDriverFacts("/stubs/libcuda.so", 0, 34, "", []), host)
    assert finding.status == "error"
    assert finding.fix == "take /stubs out of LD_LIBRARY_PATH, or remove that file"
