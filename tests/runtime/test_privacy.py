"""What a capture between the hosts shows of a job that was started over ssh."""

import json
import os
import shlex
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from capture import Capture
from private_jobs import PrivateJob
from spawning import COMMLIB, eventually, python

_RUN = """
import json, pickle, commlib
function, args, options = pickle.loads(Path("call").read_bytes())
Path("results").write_text(json.dumps(commlib.run(function, 2, args=args, **options)))
"""


@pytest.mark.parametrize(
    ("encryption", "options"),
    [(None, {}), ("off", {}), (None, {"min_np": 2})],
    ids=["fixed", "unencrypted", "elastic"],
)
def test_a_function_shows_nothing_unless_encryption_is_off(site, ssh_cluster, encryption, options):
    job, folder = PrivateJob(encryption), site.spawn.folder
    options = options | {"hosts": "host1,host2", "env": job.env}
    (folder / "call").write_bytes(cloudpickle.dumps((job.function, job.args, options)))
    with Capture(ssh_cluster[0]) as capture:
        process = site.start(python(_RUN)).finish()
    job.check(capture, json.loads((folder / "results").read_text()), process.out)


def test_a_command_shows_nothing_of_its_words_input_or_failure(site, ssh_cluster):
    markers = {kind: os.urandom(16).hex() for kind in ("word", "variable", "input", "secret")}
    code = """
    import commlib
    with commlib.init() as comm:
        heard = comm.broadcast_object(sys.stdin.read())
        Path(f"ready{rank}").touch()
        wait_for("go")
    if rank == 1:
        raise KeyError(sys.argv[1], os.environ["PASSWORD"], heard)
    """
    folder = site.spawn.folder
    (folder / "input").write_text(markers["input"])
    env = {"PASSWORD": markers["variable"], "COMMLIB_SECRET": markers["secret"]}
    with Capture(ssh_cluster[0]) as capture, (folder / "input").open() as stdin:
        flags = "-n 2 -H host1,host2 -x PASSWORD"
        job = site.run(flags, code, markers["word"], env=env, stdin=stdin)
        eventually(lambda: len(list(folder.glob("ready*"))) == 2)
        command_lines = b"".join(map(_command_line, site.servers.leftovers()))
        # The rank on host1 asks the one on host2.
        status = site.spawn.start(site.hosts[1].command(*COMMLIB, "status")).finish()
        (folder / "go").touch()
        job.finish(1)
    assert "host2" in status.out
    assert all(markers[kind] in job.err for kind in ("word", "variable", "input"))
    capture.assert_hidden(**markers, status='"milliseconds":')
    assert markers["word"].encode() in command_lines
    assert not [kind for kind in ("variable", "secret") if markers[kind].encode() in command_lines]


@pytest.mark.parametrize("encryption", [None, "off"])
def test_parameter_servers_show_no_gradient_unless_encryption_is_off(site, ssh_cluster, encryption):
    code = """
    import numpy as np
    from commlib.training import basics, collectives
    basics.init()
    assert basics.global_process_set.negotiator().servers is not None
    gradient = np.random.default_rng(7).random(100_000, "f4")
    [total] = collectives.allreduce([gradient.copy()], op=basics.Sum).wait()
    assert (total == 2 * gradient).all()
    print(os.environ["COMMLIB_SECRET"])
    """
    flags = ["-n", "2", "-H", "host0,host1", "--servers", "host2"]
    flags += ["-x", f"COMMLIB_ENCRYPTION={encryption}"] if encryption else []
    with Capture(ssh_cluster[0]) as capture:
        job = site.run(shlex.join(flags), code).finish()
    gradient = np.random.default_rng(7).random(100_000, "f4")[500:508]
    assert capture.bytes_between(site.hosts[0], site.hosts[2]) > 100_000
    capture.assert_hidden(secret=bytes.fromhex(job.out.split()[1]))
    shown = [bool(capture.shows(values.tobytes())) for values in (gradient, 2 * gradient)]
    assert shown == [encryption == "off"] * 2


def _command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:  # It has ended.
        return b""
