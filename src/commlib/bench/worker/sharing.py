"""Lets NCCL run between ranks that share a GPU."""

import os
import socket


def share_gpu() -> None:
    """Have NCCL take this process for a host of its own. It reads these at its first use.

    NCCL refuses two ranks on one GPU of one host. Between hosts it uses sockets, here on loopback.
    """
    os.environ.update(
        NCCL_HOSTID=f"{os.getpid()}-{socket.gethostname()}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        # A cloud's network plugin would not keep to loopback.
        NCCL_NET="Socket",
        # Or else NCCL joins the hosts of one NVLink domain again.
        NCCL_MNNVL_ENABLE="0",
    )
