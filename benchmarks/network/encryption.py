"""What encryption costs between two hosts on a link with no limit, beside `openssl speed`.

Both settings alternate in the same two processes, because this link's speed varies between runs.
"""

import json
import statistics
import subprocess
import sys

from benchmarks.network import encryption_rank, ranks
from commlib.bench.report import Table
from commlib.bench.sizes import format_size
from tools.cluster import Cluster

_RECORD_BYTES = 16384


def compare() -> None:
    with Cluster(2) as cluster:
        program = [sys.executable, encryption_rank.__file__]
        found = json.loads(ranks.output_of([*ranks.launcher(cluster.hosts), *program], 600))

    table = Table("size", "off", "encrypted", "added")
    for size, rounds in zip(encryption_rank.SIZES, found, strict=True):
        off, encrypted = (statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = statistics.median(encrypted / off for off, encrypted in rounds)
        times = (f"{seconds * 1e6:,.1f}" for seconds in (off, encrypted))
        table.add_row(format_size(size), *times, f"{ratio - 1:.0%}")
    print("\nTwo hosts on a link with no limit, microseconds a call")
    table.show()

    # Between two ranks, each sends the tensor's size and receives it, on one core.
    gigabytes = 2 * size / 1e9
    version, cipher_rate = _openssl_speed()
    print(
        f"At {format_size(size)}, a core sends and receives {gigabytes / encrypted:.2f} GB/s "
        f"encrypted and {gigabytes / off:.2f} GB/s in clear, with the sum and the kernel's TCP.\n"
        f"`openssl speed` gives {cipher_rate / 1e9:.2f} GB/s for AES-128-GCM on one core "
        f"({version})."
    )


def _openssl_speed() -> tuple[str, float]:
    version = subprocess.check_output(["openssl", "version"], text=True, timeout=60)
    options = f"-mr -elapsed -seconds 2 -bytes {_RECORD_BYTES} -evp aes-128-gcm".split()
    output = subprocess.check_output(
        ["openssl", "speed", *options], stderr=subprocess.DEVNULL, text=True, timeout=60
    )
    [result] = (line for line in output.splitlines() if line.startswith("+F:"))
    return " ".join(version.split()[:2]), float(result.rpartition(":")[2])
