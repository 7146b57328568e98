"""NCCL between hosts: which network carries its tensors, and the variables of its own sockets."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from commlib import _core
from commlib.rendezvous.interfaces import local_addresses

_suggested: dict[str, str] = {}


class Network(NamedTuple):
    is_encrypted: bool
    #: Follows "NCCL uses", and says whether it is encrypted and why it was chosen.
    description: str


def network(encryption: str) -> Network | None:
    """Return what carries this host's CUDA tensors to other hosts; None without the CUDA plugin."""
    if chosen := _core.nccl_network(encryption):
        name, description = chosen
        return Network(name == "commlib" and encryption != "off", description)
    return None


def suggest_network(address: str, streams: int | None) -> None:
    """Set NCCL's variables for the interface of `address`, unless the user has chosen."""
    for name, value in _suggested.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _suggested.clear()
    chosen = {name for name, value in os.environ.items() if value} | _set_in_files()

    def suggest(**variables: str) -> None:
        if not chosen.intersection(variables):
            _suggested.update(variables)

    for local in local_addresses():
        if local.address == address:
            # Without the "=", eth1 would match eth10 too.
            suggest(NCCL_SOCKET_IFNAME=f"={local.interface}")
    # Another interface may have no address of this kind.
    if "NCCL_SOCKET_IFNAME" in _suggested:
        suggest(NCCL_SOCKET_FAMILY="AF_INET6" if ":" in address else "AF_INET")
    if streams:
        suggest(NCCL_SOCKET_NTHREADS=str(streams), NCCL_NSOCKS_PERTHREAD="1")
    # NCCL 2.28 forgets this name when it unloads the plugin, as it would in a shrink.
    if "NCCL_NET_PLUGIN" in chosen:
        suggest(NCCL_NET_PLUGIN_REF_COUNT="1")
    os.environ.update(_suggested)


def _set_in_files() -> set[str]:
    """Return the names in NCCL's own files, which a variable would override."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    names: set[str] = set()
    for path in (own, "/etc/nccl.conf"):
        with suppress(OSError):
            lines = Path(path).read_text(errors="replace").splitlines()
            names.update(line.partition("=")[0].strip() for line in lines)
    return names
