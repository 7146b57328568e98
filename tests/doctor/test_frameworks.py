"""Frameworks on a host with GPUs: their builds, the NCCL that they bring, and the self-test."""

import pytest


@pytest.fixture
def gpu_host(installation):
    return installation.add_driver().add_plugin("cuda").add_torch()


def test_a_cpu_only_framework(gpu_host):
    report = gpu_host.diagnose(self_test=True, TORCH_CUDA="")
    report.expect("frameworks.torch", "warning", "built without CUDA", "1 GPU", fix="install")
    report.expect("self-test.cuda", "note", "no framework")
    assert report.status == 0


def test_a_cuda_framework_that_sees_no_device(gpu_host):
    report = gpu_host.diagnose(TORCH_CUDA="13.0", TORCH_GPUS=0)
    report.expect("frameworks.torch", "warning", "CUDA 13.0", fix="that the driver supports")


@pytest.mark.parametrize(
    ("version", "text", "status"), [(22105, "2.21.5", "warning"), (21403, "2.14.3", "error")]
)
def test_an_older_nccl_that_it_has_already_loaded(gpu_host, fakes, version, text, status):
    theirs, ours = fakes.nccl(version), fakes.nccl()
    report = gpu_host.diagnose(TORCH_NCCL=theirs)
    report.expect("cuda.nccl", "ok", "NCCL 2.27.3")
    report.expect("frameworks.nccl", status, f"PyTorch loads NCCL {text}", fix=f"LD_PRELOAD={ours}")
    listed = [line for each in report.all("cuda.library") for line in each["details"]]
    assert f"{theirs} (in use by a process that imports PyTorch)" in listed


def test_a_newer_nccl_is_accepted(gpu_host, fakes):
    report = gpu_host.diagnose(TORCH_NCCL=fakes.nccl(22800))
    report.expect("frameworks.torch", "ok", "for CUDA 12.9, sees 1 GPU")
    assert not report.all("frameworks.nccl")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", "importing torch crashed with SIGSEGV"),
        ("import absent", "importing torch failed: ModuleNotFoundError: No module named 'absent'"),
    ],
)
def test_a_broken_framework(installation, source, words):
    report = installation.add_torch(source).diagnose()
    report.expect("frameworks.torch", "error", words)
    assert report.errors == ["frameworks.torch"]


@pytest.mark.parametrize(("gpus", "chosen"), [("80", [0, 0]), ("70 80 120 75", [1, 2])])
def test_the_self_test_takes_usable_devices(gpu_host, gpus, chosen):
    finding = gpu_host.diagnose(self_test=True, GPUS=gpus).expect("self-test.cuda", "ok", "PyTorch")
    used = [(gpu_host.folder / f"device{rank}").read_text() for rank in range(2)]
    assert used == [f"cuda:{index}" for index in chosen]
    assert ("NCCL was not tried" in str(finding["details"])) == (gpus == "80")


def test_the_self_test_finds_wrong_sums(gpu_host):
    report = gpu_host.diagnose(self_test=True, GPUS="80 80", FAULTY_DEVICE="cuda:1")
    report.expect("self-test.cuda", "error", "GPUs 0 and 1", "allreduce", "wrong result")
    assert report.errors == ["self-test.cuda"]


def test_two_ranks_are_not_put_on_an_exclusive_device(gpu_host):
    gpu_host.diagnose(self_test=True, MODE=3).expect("self-test.cuda", "note", "one process")


def test_a_prohibited_device(gpu_host):
    gpu_host.diagnose(MODE=2).expect("cuda.device", "warning", fix="--compute-mode")
