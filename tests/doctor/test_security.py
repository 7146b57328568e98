"""What protects each path, and the keys, on one host and on several."""

import shlex
import shutil
from pathlib import Path

import pytest
from capture import Capture
from doctor.conftest import Report
from spawning import COMMLIB
from ssh_jobs import SshCluster

LONG_SECRET = "0f1e2d3c4b5a69788796a5b4c3d2e1f0"


def unprotected(report, check="security.path"):
    """Return the summary of each path that is in clear."""
    found = {each["data"]["path"]: each for each in report.all(check)}
    assert found.keys() >= {"rendezvous", "control", "data", "objects", "backends"}
    assert all((each["status"] == "ok") == each["data"]["protected"] for each in found.values())
    return {path: each["summary"] for path, each in found.items() if each["status"] != "ok"}


def test_by_default_every_path_is_protected(installation, tmp_path):
    report = installation.diagnose(XDG_CONFIG_HOME=tmp_path)
    assert unprotected(report) == {}
    report.expect("security.openssl", "ok", "OpenSSL ")
    key_file = tmp_path / "commlib/key"
    report.expect("security.key_file", "ok", str(key_file))
    assert key_file.read_text()[:12] not in report.text
    assert not report.all("security.secret")


@pytest.mark.parametrize(
    ("variable", "value", "paths"),
    [
        ("COMMLIB_ENCRYPTION", "off", {"data", "objects", "backends"}),
        ("COMMLIB_TRANSPORT", "ucx", {"data", "backends"}),
        ("COMMLIB_BACKEND", "torch", {"gpu", "backends"}),
    ],
)
def test_a_choice_that_sends_in_clear_is_reported(installation, variable, value, paths):
    found = unprotected(installation.diagnose(**{variable: value}))
    assert found.keys() == paths
    assert any(f"is {value})" in summary for summary in found.values())


def test_nccls_network(installation):
    (installation.core / "commlib-nccl-net.so").touch()
    assert "'Socket'" in unprotected(installation.diagnose(NCCL_NET="Socket"))["gpu"]
    report = installation.diagnose(NCCL_NET="commlib")
    assert unprotected(report) == {}
    assert "gpu: NCCL uses commlib's network plugin, encrypted" in report.text


@pytest.mark.parametrize(("secret", "status"), [("hunter2", "warning"), (LONG_SECRET, "ok")])
def test_a_secret_that_can_be_guessed(installation, secret, status):
    report = installation.diagnose(COMMLIB_SECRET=secret)
    report.expect("security.secret", status)
    report.expect("security.key_file", "note", "COMMLIB_SECRET takes its place")
    assert secret not in report.text


@pytest.mark.parametrize(
    ("key", "mode", "words"), [("hunter2", 0o600, "guessed"), (LONG_SECRET, 0o644, "chmod 600")]
)
def test_a_weak_key_file(installation, tmp_path, key, mode, words):
    (tmp_path / "commlib").mkdir(mode=0o700)
    (tmp_path / "commlib/key").write_text(key)
    (tmp_path / "commlib/key").chmod(mode)
    report = installation.diagnose(XDG_CONFIG_HOME=tmp_path)
    assert report.expect("security.key_file", "warning", words)["data"]["fingerprint"] is None


def test_hosts_whose_keys_differ(ssh_cluster, spawn):
    cluster, servers = ssh_cluster
    ssh = SshCluster(cluster, servers, spawn)
    doctor = [*COMMLIB, "doctor", "--json", "--frameworks", "none", "--no-self-test"]
    doctor += ["-H", "host1:8,host2:8"]
    key_file = servers.home / ".config/commlib/key"
    with ssh.without(2, servers.home):
        with Capture(cluster) as capture:
            report = Report(ssh.start(doctor))
        differing = report.expect("hosts.keys", "warning")
        assert differing["data"]["groups"] == [["host1"], ["host2"]]
        assert shlex.split(differing["fix"])[2:] == [f"host1:{key_file}", f"host2:{key_file}"]
        assert unprotected(report, "hosts.path") == {}
        fingerprint = differing["details"][0].partition(":")[0]
        capture.assert_hidden(key=key_file.read_text().strip(), fingerprint=fingerprint)
        assert capture.shows("SSH-2.0-OpenSSH")

        shutil.copy(key_file, Path(f"/proc/{cluster.hosts[2].pid}/root{key_file}"))
        Report(ssh.start(doctor)).expect("hosts.keys", "ok")


def test_a_host_that_cannot_be_reached(installation):
    report = installation.diagnose("-H", "absent.invalid", COMMLIB_SSH_COMMAND="false")
    report.expect("hosts.job", "error", "absent.invalid", fix="commlib run")
