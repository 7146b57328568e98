"""Runs the probes, and hands their facts to the checks."""

import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec

from commlib.doctor import KERAS_BACKENDS
from commlib.doctor.checks import security as security_checks
from commlib.doctor.checks import self_test as self_test_checks
from commlib.doctor.checks.backends import check_backends
from commlib.doctor.checks.core import check_build, check_settings, kernel_setting
from commlib.doctor.checks.cuda import check_cuda, usable_devices
from commlib.doctor.checks.driver import devices_of
from commlib.doctor.checks.frameworks import check_framework, check_jax_distributed
from commlib.doctor.checks.keras import check_keras
from commlib.doctor.checks.libraries import check_libraries
from commlib.doctor.checks.rdma import check_rdma
from commlib.doctor.checks.transports import check_transports, usable_transports
from commlib.doctor.facts import FrameworkFacts, GpuFacts
from commlib.doctor.findings import Finding
from commlib.doctor.host import read_host
from commlib.doctor.probes import (
    backends,
    driver,
    frameworks,
    keras,
    libraries,
    plugins,
    security,
    self_test,
)
from commlib.doctor.runner import ProbeFailure, ProbeRunner, probe_runner


def diagnose(
    names: Sequence[str], with_self_test: bool, timeout: float, hosts: Sequence[str] = ()
) -> list[Finding]:
    """Check this installation, with the frameworks `names`, and then a job on `hosts`.

    Each probe has `timeout` seconds.
    """
    host, settings = read_host(), security_checks.valid_settings()
    # Keras has no tensors of its own, and a probe of its own.
    with_keras, names = "keras" in names, [name for name in names if name != "keras"]
    with probe_runner(_environment(), timeout) as runner:
        importing = {
            name: runner.start(frameworks.probe, name) for name in names if is_installed(name)
        }
        sharded = runner.start(frameworks.jax_distributed) if "jax" in importing else None
        training = runner.start(keras.probe) if with_keras and is_installed("keras") else None
        started = (
            runner.start(driver.probe),
            runner.start(plugins.cuda),
            runner.start(plugins.ucx),
            runner.start(libraries.on_search_path),
        )
        keys = runner.start(security.this_host, settings.encryption)
        mpi = runner.start(backends.mpi) if is_installed("mpi4py") else None
        nvidia, cuda = started[0].result(), started[1].result()
        ucx, files = started[2].result(), started[3].result()
        imported = {name: importing[name].result() if name in importing else None for name in names}

        transports = usable_transports(ucx)
        findings = [
            *check_build(),
            *check_settings(transports),
            *check_transports(ucx, host),
            *check_rdma(ucx, devices_of(nvidia), host),
            *check_cuda(nvidia, cuda, host),
            *check_libraries(files, cuda, imported),
        ]
        for name, framework in imported.items():
            findings += check_framework(name, framework, nvidia, cuda)
        if sharded and isinstance(imported["jax"], FrameworkFacts):
            findings.append(check_jax_distributed(sharded.result()))
        if with_keras:
            installed = list(filter(is_installed, KERAS_BACKENDS))
            findings.append(check_keras(training.result() if training else None, installed))
        findings += check_backends(mpi.result() if mpi else None, imported.get("torch"))
        findings += security_checks.check_security(keys.result(), ucx, settings)
        if hosts:
            variables = security_checks.variables_for_hosts()
            job = runner.start(security.several_hosts, list(hosts), variables, settings.encryption)
            findings += security_checks.check_hosts(hosts, job.result(), settings)
        if with_self_test:
            findings += _test_transports(runner, transports)
            findings += _test_cuda(runner, usable_devices(nvidia, cuda), imported)
    return findings


def is_installed(module: str) -> bool:
    # A mere folder of that name, such as pip may leave behind, has a spec but no origin.
    spec = find_spec(module)
    return spec is not None and spec.origin is not None


def _environment() -> dict[str, str]:
    # With no setting, a bad one is reported once and not by every probe, and no child can print
    # the secret.
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("COMMLIB_")
    }
    return {
        "NCCL_SOCKET_IFNAME": "lo",
        **inherited,
        # A probe is a group of one, even if a launcher started the doctor.
        "WORLD_SIZE": "1",
        "RANK": "0",
        # Or each would take most of every GPU's memory, perhaps beside a running job.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }


def _test_transports(runner: ProbeRunner, transports: Sequence[str]) -> Iterator[Finding]:
    jobs = {
        name: runner.start(self_test.probe, {"transport": name, "kernel": kernel_setting()})
        for name in transports
    }
    for name, job in jobs.items():
        yield self_test_checks.check_transport_test(name, job.result())


def _test_cuda(
    runner: ProbeRunner,
    devices: Sequence[GpuFacts],
    imported: Mapping[str, FrameworkFacts | ProbeFailure | None],
) -> Iterator[Finding]:
    places = self_test_checks.place_ranks(devices)
    with_gpus = [
        name for name, each in imported.items() if isinstance(each, FrameworkFacts) and each.devices
    ]
    if places and with_gpus:
        for name in with_gpus:  # One at a time, since they share the GPUs.
            result = runner.start(self_test.probe, {}, name, places).result()
            yield self_test_checks.check_cuda_test(name, places, result)
    elif devices:
        yield self_test_checks.cuda_not_tried(has_room=bool(places))
