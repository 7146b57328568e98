"""A job for a packet capture to watch, under any launcher.

Its ranks make their markers themselves, since a launcher may send commands and variables in clear.
"""

import json

SCRIPT = """
    import json, socket, numpy as np, commlib
    from commlib import _core
    from commlib._rpc import keys

    hidden = {}
    def note(name, value):
        hidden[f"{name} {len(hidden)}"] = bytes(value).hex()
        return value

    # Every key that another is derived from, every one that is wrapped, and the core's secret.
    hmac, wrap, create = keys.hmac, keys.wrap, _core.create
    keys.hmac = lambda key, message: hmac(key and note("key", key), message)
    keys.wrap = lambda key, secret: wrap(key, note("wrapped key", secret))
    def noting_create(**arguments):
        note("core secret", arguments["secret"])
        return create(**arguments)
    _core.create = noting_create
    os.environ["PASSWORD"] = note("environment value", os.urandom(12).hex().encode()).decode()

    with commlib.init() as comm:
        assert comm.local_size < comm.size
        tensor = np.frombuffer(note("tensor", os.urandom(32)) * 4096, np.uint8)
        assert len(comm.allgather(tensor)) == comm.size * len(tensor)
        comm.allgather_object([note("object", os.urandom(32)), os.environ["PASSWORD"]])
    with commlib.init(encryption="off") as comm:
        clear = os.urandom(32)
        comm.allgather(np.frombuffer(clear * 4096, np.uint8))
    Path(f"markers{comm.rank}").write_text(json.dumps([hidden, clear.hex()]))
"""


def check_capture(capture, folder, size):
    """Check that the capture shows only what `SCRIPT` sent with encryption off."""
    for rank in range(size):
        hidden, clear = json.loads((folder / f"markers{rank}").read_text())
        kinds = {name.rpartition(" ")[0] for name in hidden}
        assert kinds >= {"key", "core secret", "environment value", "tensor", "object"}
        names = {value: name for name, value in hidden.items()}
        capture.assert_hidden(**{name: bytes.fromhex(value) for value, name in names.items()})
        assert capture.shows(bytes.fromhex(clear))


# Two tasks of a launcher, with different key files, twice sum their numbers through PyTorch.
TORCH_WITH_OWN_HOMES = """
    import torch, torch.distributed as dist
    task = os.environ[os.environ["PLACE"]]
    os.environ.update(RANK=task, WORLD_SIZE="2", XDG_CONFIG_HOME=os.path.abspath(f"home{task}"))
    for port in ("29001", "29002"):
        os.environ.update(MASTER_ADDR="10.77.0.1", MASTER_PORT=port)
        dist.init_process_group("commlib")
        dist.all_reduce(total := torch.tensor(int(task) + 1.0))
        os.write(1, f"{total.item()}\\n".encode())
        dist.destroy_process_group()
"""
