"""Starting jobs on host0 of a cluster whose hosts have a real sshd."""

import shlex
from contextlib import contextmanager

from spawning import COMMLIB, python


class SshCluster:
    def __init__(self, cluster, servers, spawn):
        self.hosts, self.servers, self.spawn = cluster.hosts, servers, spawn

    def start(self, argv, env=None, **options):
        env = {"COMMLIB_SSH_COMMAND": self.servers.command} | (env or {})
        argv = self.hosts[0].command(*argv, folder=self.spawn.folder)
        return self.spawn.start(argv, env, **options)

    def run(self, flags, code, *words, **options):
        return self.start([*COMMLIB, "run", *shlex.split(flags), *python(code), *words], **options)

    @contextmanager
    def without(self, host, folder):
        """Hide what `folder` holds from one host."""
        self.hosts[host].run("/bin/mount", "-t", "tmpfs", "none", folder)
        try:
            yield
        finally:
            self.hosts[host].run("/bin/umount", "--lazy", folder)

    @contextmanager
    def cut_off(self, host):
        self.hosts[host].cut()
        try:
            yield
        finally:
            self.hosts[host].reconnect()
            # An sshd that missed the end of its connection would wait for hours.
            self.servers.kill_leftovers()
            for each in self.hosts:
                each.ip("neighbour flush all")
