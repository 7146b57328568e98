"""Which plugins a build chooses, and what it says."""

import shutil

import pytest


def test_with_nothing_installed_the_core_is_built_and_every_reason_given(machine):
    result = machine.configure()
    assert result.choice("UCX").startswith("no UCX was not found: install libucx-dev")
    assert "rdma-core was not found" in result.choice("UCX")
    assert result.choice("CUDA").startswith("no CUDA 11.8")
    assert "is too old: 12.0 or later" in result.choice("CUDA")
    assert "NCCL was not found" in result.choice("CUDA")


def test_what_is_installed_is_found_until_a_setting_says_otherwise(machine):
    usr = machine.rdma(machine.ucx(machine.usr))
    assert machine.configure().choice("UCX") == f"yes UCX 1.18 in {usr} rdma-core in {usr}"

    other = machine.rdma(machine.ucx(machine.folder / "with a space", minor=19))
    result = machine.configure(UCX_ROOT=other, RDMA_ROOT=other)
    assert result.choice("UCX") == f"yes UCX 1.19 in {other} rdma-core in {other}"

    assert machine.configure(COMMLIB_UCX="off").choice("UCX") == "no COMMLIB_UCX is OFF"


def test_the_environment_is_remembered_and_an_option_overrides_it(machine):
    assert "is OFF" in machine.configure(env={"COMMLIB_UCX": "0"}).choice("UCX")
    assert "is OFF" in machine.configure().choice("UCX")
    result = machine.configure(env={"COMMLIB_UCX": "0"}, COMMLIB_UCX="AUTO")
    assert "was not found" in result.choice("UCX")


def test_a_required_plugin_that_is_missing_stops_the_build(machine):
    machine.ucx(machine.usr)
    error = machine.configure(COMMLIB_UCX="ON").error
    assert "COMMLIB_UCX is ON, but that plugin cannot be built: rdma-core was not found" in error

    error = machine.configure(COMMLIB_UCX="OFF", COMMLIB_CUDA="ON").error
    assert "COMMLIB_CUDA is ON" in error
    assert "NCCL was not found" in error

    assert "AUTO, ON or OFF, not 'maybe'" in machine.configure(COMMLIB_CUDA="maybe").error


@pytest.mark.parametrize("setting", ["UCX_ROOT", "RDMA_ROOT", "NCCL_ROOT", "CUDAToolkit_ROOT"])
def test_a_wrong_location_is_never_replaced_by_an_installed_one(machine, setting):
    machine.nccl(machine.rdma(machine.ucx(machine.usr)))
    wrong = machine.folder / "wrong"
    assert f"there is no folder {wrong}" in machine.configure(env={setting: wrong}).error
    wrong.mkdir()
    error = machine.configure(**{setting: wrong}).error
    assert f"{setting} cannot be used: {wrong} has no " in error


def test_the_locations_of_a_plugin_that_is_off_do_not_matter(machine):
    result = machine.configure(COMMLIB_CUDA="OFF", NCCL_ROOT=machine.folder / "absent")
    assert result.choice("CUDA") == "no COMMLIB_CUDA is OFF"


def test_old_versions_are_refused(machine):
    usr = machine.nccl(machine.ucx(machine.usr, minor=9), minor=9)
    result = machine.configure()
    assert f"UCX 1.9 in {usr} is too old" in result.choice("UCX")
    assert f"NCCL 2.9.5 in {usr} is too old: 2.18 or later" in result.choice("CUDA")
    assert "NCCL_ROOT cannot be used: NCCL 2.9.5" in machine.configure(NCCL_ROOT=usr).error


def test_half_installed_libraries_leave_the_plugin_out(machine):
    usr = machine.rdma(machine.ucx(machine.usr))
    (usr / "lib/libucs.so").unlink()
    (usr / "lib/libibverbs.so").write_bytes(b"\x7fELF cut short")
    choice = machine.configure().choice("UCX")
    assert f"no {usr} has the headers of UCX 1.18, but no libucs.so" in choice
    assert f"cannot build with rdma-core in {usr}" in choice


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("x.h:1: fatal error: nv/target; gone", "cannot build a program: x.h:1: fatal error: nv/"),
        ("x.h:1: error: #error -- unsupported GNU version!", "set CXX or CUDAHOSTCXX"),
    ],
)
def test_a_toolkit_that_cannot_compile_stops_the_build_only_if_it_was_named(machine, error, reason):
    # As in NVIDIA's wheel, which PyTorch installs.
    machine.nccl(machine.usr, file="libnccl.so.2")
    toolkit = machine.toolkit(machine.folder / "cuda", error=error)
    assert reason in machine.configure().choice("CUDA")
    assert reason in machine.configure(CUDAToolkit_ROOT=toolkit).error


def test_a_compiler_from_another_toolkit_than_the_one_named_is_refused(machine):
    named, other = (machine.toolkit(machine.folder / name) for name in ("named", "other"))
    result = machine.configure(env={"CUDACXX": other / "bin/nvcc"}, CUDAToolkit_ROOT=named)
    assert "is outside CUDAToolkit_ROOT" in result.error


def test_a_real_toolkit_compiles_for_the_capabilities_given(machine):
    if not (nvcc := shutil.which("nvcc")):
        pytest.skip("nvcc is not installed")
    machine.nccl(machine.usr)
    del machine.env["CUDA_HOME"]
    choice = machine.configure(env={"CUDAARCHS": "8.0 9.0+PTX"}).choice("CUDA")
    if "refuses this C++ compiler" in choice or "too old" in choice:
        pytest.skip(choice)
    assert choice.startswith("yes CUDA ")
    assert choice.endswith(f"({nvcc}) NCCL 2.20.5 in {machine.usr} architectures 80-real 90")
    commands = machine.run("ninja", "-C", machine.build, "-t", "commands").output
    assert "code=[sm_80]" in commands
    assert "code=[compute_90,sm_90]" in commands

    other = machine.toolkit(machine.folder / "other")
    assert "use a new build folder" in machine.configure(CUDAToolkit_ROOT=other).error


def test_a_build_without_openssl_stops(machine):
    (machine.usr / "include/openssl/ssl.h").unlink()
    error = machine.configure().error
    assert "commlib needs OpenSSL 3 to encrypt its connections" in error
    assert "install libssl-dev, openssl-devel or conda's openssl, or set OPENSSL_ROOT" in error


def test_openssl_1_is_refused_and_another_may_be_named(machine):
    machine.openssl(machine.usr, "# define OPENSSL_VERSION_NUMBER  0x1010117fL\n")
    error = machine.configure().error
    assert "commlib needs OpenSSL 3" in error
    assert "opensslv.h does not give OpenSSL's version: 3.0 or later is needed" in error
    named = machine.openssl(machine.folder / "newer")
    result = machine.configure(OPENSSL_ROOT=named)
    assert result.succeeded
    assert f"commlib uses OpenSSL 3.0.7 in {named}" in result.output


def test_a_compiler_that_is_too_old_is_refused(machine):
    # CMake takes the version from these macros.
    old = "-U__GNUC__ -D__GNUC__=10 -U__clang_major__ -D__clang_major__=13"
    result = machine.configure(env={"CXXFLAGS": old})
    assert "commlib needs GCC 11 or Clang 14, or later" in result.error


def test_a_private_openssl_needs_its_archives(machine):
    assert "but no libssl.a" in machine.configure(COMMLIB_STATIC_OPENSSL="ON").error
