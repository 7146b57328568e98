"""The scenarios of devices.cpp."""

import shutil

import pytest


@pytest.fixture(scope="module")
def plugin(core, programs):
    if not (programs / "double").exists():
        pytest.skip("the double of CUDA needs _Float16, which came with GCC 12 and Clang 15")
    path = core.library.with_name("libcommlib-cuda.so")
    shutil.copy(programs / "double" / path.name, path)
    yield
    path.unlink()


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "scenario", ["own_devices", "one_device", "two_groups", "aborted", "bad_tensors"]
)
def test_devices(core, programs, scenario, transport, size):
    assert core.run(programs / "device_scenarios", scenario, transport, size) == "passed\n"
