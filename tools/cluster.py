"""Several hosts on one machine, for tests and benchmarks: network namespaces on a bridge.

Nothing in them has a route to anywhere else, and they end with the process that made them.
"""

import os
import select
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

_SECONDS = 60
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


def _program(name: str) -> str:
    return shutil.which(name, path=_PATH) or name


def problem() -> str | None:
    """Return why this machine cannot make a cluster, or None if it can."""
    for name in ("ip", "tc", "nsenter", "unshare"):
        if not shutil.which(name, path=_PATH):
            return f"network namespaces need {name}, from iproute2 or util-linux"
    trial = [_program("unshare"), "--net", "--uts", "--mount", "true"]
    if subprocess.run(trial, capture_output=True, timeout=_SECONDS).returncode:
        return "making network namespaces needs root"
    return None


class Namespace:
    """A network, a host name and mounts of its own, held by a process that waits for its input."""

    def __init__(self) -> None:
        self._holder = subprocess.Popen(
            [_program("unshare"), "--net", "--uts", "--mount", "sh", "-c", "echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._holder.pid
        assert self._holder.stdout
        # Before it prints its line, entering it would change the machine's own network.
        ready = select.select([self._holder.stdout], [], [], _SECONDS)[0]
        if not (ready and self._holder.stdout.readline()):
            self.close()
            raise RuntimeError(problem() or "unshare did not make a namespace")

    def command(self, *words: str | Path, folder: str | Path = ".") -> list[str]:
        """Return a command line that executes `words` inside, with the same process id."""
        enter = [f"--target={self.pid}", "--net", "--uts", "--mount", f"--wd={folder}", "--"]
        return [_program("nsenter"), *enter, *map(str, words)]

    def run(self, *words: str | Path, stdin: str = "") -> str:
        """Run a short command inside, and return its output."""
        command = self.command(_program(str(words[0])), *words[1:])
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=_SECONDS
        )
        if done.returncode:
            raise RuntimeError(f"{words} {stdin!r} failed: {done.stderr}")
        return done.stdout

    def ip(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", stdin="".join(f"{line}\n" for line in lines))

    def shape(self, interface: str, megabits: float) -> None:
        """Limit what leaves `interface`, with the burst and the queue of a small switch."""
        limits = f"rate {megabits}mbit burst 128kb latency 20ms"
        self.run("tc", "qdisc", "replace", "dev", interface, "root", "tbf", *limits.split())

    def processes(self) -> list[int]:
        """Return the ids of the processes inside."""
        inside = os.readlink(f"/proc/{self.pid}/ns/net")
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if os.readlink(entry / "ns/net") == inside and int(entry.name) != self.pid:
                    found.append(int(entry.name))
            except OSError:  # It has ended, or is another user's.
                continue
        return found

    def close(self) -> None:
        self._holder.kill()
        self._holder.communicate(timeout=_SECONDS)


class Host(Namespace):
    def __init__(self, number: int, switch: Namespace, interface: str, ipv6: bool) -> None:
        super().__init__()
        self.name, self.interface = f"host{number}", interface
        self.address = f"fd77::{number + 1:x}" if ipv6 else f"10.77.0.{number + 1}"
        self._switch, self._port = switch, f"port{number}"

    def plug_in(self, hosts_file: Path) -> None:
        self._switch.ip(
            f"link add {self._port} type veth peer name {self.interface} netns {self.pid}",
            f"link set {self._port} master switch up",
        )
        network = "/64 nodad" if ":" in self.address else "/24"
        self.ip(
            "link set lo up",
            f"address add {self.address}{network} dev {self.interface}",
            f"link set {self.interface} up",
        )
        script = 'hostname "$1" && mount --bind "$2" /etc/hosts'
        self.run("sh", "-c", script, "sh", self.name, hosts_file)

    def throttle(self, megabits: float) -> None:
        """Give the link this speed each way."""
        self.shape(self.interface, megabits)
        self._switch.shape(self._port, megabits)

    def throttle_towards(self, other: "Host", megabits: float) -> None:
        """Limit what this host sends to one other over IPv4, and nothing else."""
        device = f"dev {self.interface}"
        lines = [
            f"qdisc replace {device} root handle 1: htb",
            f"class add {device} parent 1: classid 1:1 htb rate {megabits}mbit",
            f"filter add {device} parent 1: protocol ip u32 match ip dst {other.address} "
            "flowid 1:1",
        ]
        self.run("tc", "-batch", "-", stdin="".join(f"{line}\n" for line in lines))

    def cut(self) -> None:
        """Drop the link's packets silently: the host's own interface stays up."""
        self._switch.ip(f"link set {self._port} nomaster")

    def reconnect(self) -> None:
        self._switch.ip(f"link set {self._port} master switch")

    def bytes_sent(self) -> int:
        for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == self.interface:
                return int(counters.split()[8])
        raise RuntimeError(f"{self.name} has no {self.interface}")


class Cluster:
    """`host0`, `host1` and so on, which know each other by name, on links with an MTU of 1500."""

    def __init__(
        self,
        size: int,
        *,
        megabits: float | None = None,
        ipv6: bool = False,
        interfaces: Sequence[str] | None = None,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="commlib-cluster-")
        self.switch = Namespace()
        self.hosts: list[Host] = []
        try:
            self.switch.ip("link add switch type bridge mcast_snooping 0", "link set switch up")
            for number in range(size):
                interface = interfaces[number] if interfaces else "eth0"
                self.hosts.append(Host(number, self.switch, interface, ipv6))
            names = "".join(f"{host.address} {host.name}\n" for host in self.hosts)
            for host in self.hosts:
                self.hosts_file(host).write_text(f"127.0.0.1 localhost\n::1 localhost\n{names}")
                host.plug_in(self.hosts_file(host))
                if megabits:
                    host.throttle(megabits)
        except BaseException:
            self.close()
            raise

    def hosts_file(self, host: Host) -> Path:
        """What `host` sees as /etc/hosts. It may be rewritten in place."""
        return Path(self._folder.name, host.name)

    def close(self) -> None:
        for namespace in [*self.hosts, self.switch]:
            namespace.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
