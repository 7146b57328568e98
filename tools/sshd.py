"""A real sshd on each host of a `Cluster`, with keys and configurations of its own.

The hosts get their own /etc/passwd and home folder, so no ~/.ssh or login script is ever read.
"""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from tools import cluster

_SECONDS = 60
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])

# The empty folder that sshd confines itself to is /var/empty, or Debian's /run/sshd.
_PREPARE = """
mount --bind "$1/passwd" /etc/passwd
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd
test -d /var/empty || {
    mkdir /run/var && mount --rbind /var /run/var && mount -t tmpfs -o mode=755 none /var
    ln -s /run/var/* /var && mkdir /var/empty
}
"""


def problem() -> str | None:
    """Return why this machine cannot run ssh in a cluster, or None if it can."""
    for name in ("ssh", "sshd", "ssh-keygen"):
        if not shutil.which(name, path=_PATH):
            return f"jobs on several hosts need {name}, from OpenSSH"
    if not shutil.which("setpriv"):
        return "jobs on several hosts need setpriv, from util-linux"
    return cluster.problem()


class Servers:
    """`command` is an ssh that logs in to any of the hosts with no prompt."""

    def __init__(self, hosts: list[cluster.Host], ports: tuple[int, ...] = (22,)) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="commlib-sshd-")
        self.folder = Path(self._folder.name)
        self.home = self.folder / "home"
        self.key = self.folder / "key"
        self.command = shlex.join(["ssh", "-F", str(self.folder / "ssh_config")])
        self._hosts = hosts
        self._servers: list[subprocess.Popen[bytes]] = []
        try:
            self._configure(ports)
            for host in hosts:
                self._start(host)
            for host, server in zip(hosts, self._servers, strict=True):
                self._await(host, server)
        except BaseException:
            self.close()
            raise

    def leftovers(self) -> list[int]:
        """Return the ids of the processes on the hosts, except for the listening servers."""
        own = {server.pid for server in self._servers}
        return [pid for host in self._hosts for pid in host.processes() if pid not in own]

    def kill_leftovers(self) -> None:
        for pid in self.leftovers():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        for server in self._servers:
            server.kill()
            server.wait(_SECONDS)
        self.kill_leftovers()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _configure(self, ports: tuple[int, ...]) -> None:
        folder = self.folder
        self.home.mkdir()
        for name in ("key", "host_key"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(folder / name)]
            subprocess.run(keygen, check=True, timeout=_SECONDS)
        (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
        (folder / "passwd").write_text(
            f"root:x:0:0::{self.home}:/bin/bash\nsshd:x:65533:65533::/:/bin/false\n"
        )
        (folder / "sshd_config").write_text(
            "".join(f"Port {port}\n" for port in ports)
            + f'HostKey "{folder}/host_key"\nAuthorizedKeysFile "{folder}/key.pub"\n'
            + "StrictModes no\nPermitRootLogin yes\nPermitUserRC no\n"
        )
        (folder / "ssh_config").write_text(
            f'UserKnownHostsFile "{folder}/known_hosts"\nGlobalKnownHostsFile /dev/null\n'
            f'IdentityFile "{self.key}"\nIdentitiesOnly yes\nIdentityAgent none\n'
            "UpdateHostKeys no\nKexAlgorithms curve25519-sha256\n"
        )

    def _start(self, host: cluster.Host) -> None:
        host.run("sh", "-ec", _PREPARE, "sh", self.folder)
        sshd = shutil.which("sshd", path=_PATH) or "sshd"
        options = ["-D", "-e", "-f", str(self.folder / "sshd_config")]
        options += ["-o", f"PidFile={self.folder / host.name}.pid"]
        # It ends with the process that made it, as the namespaces do.
        command = host.command("setpriv", "--pdeathsig", "KILL", sshd, *options, folder="/")
        with (self.folder / f"{host.name}.log").open("wb") as log:
            self._servers.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log))

    def _await(self, host: cluster.Host, server: "subprocess.Popen[bytes]") -> None:
        deadline = time.monotonic() + _SECONDS
        while not (self.folder / f"{host.name}.pid").exists():  # It is written after `listen`.
            if server.poll() is not None or time.monotonic() > deadline:
                log = (self.folder / f"{host.name}.log").read_text()
                raise RuntimeError(f"sshd did not start on {host.name}: {log}")
            time.sleep(0.01)
