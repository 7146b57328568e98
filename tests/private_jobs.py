"""A job that handles one marker of each kind, for captures under every launcher."""

import os
import socket
from contextlib import contextmanager
from unittest import mock

import numpy as np

import commlib
from commlib.runtime.addresses import JoinToken


class PrivateJob:
    """Run `function` with `args` and `env` on ranks of two hosts or more, and then call `check`."""

    def __init__(self, encryption=None):
        kinds = "function", "argument", "variable", "object", "output", "result", "exception"
        self.markers = {kind: os.urandom(16).hex() for kind in kinds}
        self.args = [self.markers["argument"]]
        self.env = {"PASSWORD": self.markers["variable"]}
        self._is_encrypted = encryption != "off"
        if encryption:
            self.env["COMMLIB_ENCRYPTION"] = encryption
        self._seed = int.from_bytes(os.urandom(8))

    @property
    def function(self):
        """It is local, so that it is pickled by value."""
        seed, constant = self._seed, self.markers["function"]
        # Reversed, so that a marker which shows names the way by which it came.
        backwards = {kind: marker[::-1] for kind, marker in self.markers.items()}

        def function(argument, fail=False):
            own = {kind: marker[::-1] for kind, marker in backwards.items()}
            assert (constant, argument) == (own["function"], own["argument"])
            assert os.environ["PASSWORD"] == own["variable"]
            with commlib.init() as comm:
                tensor = np.frombuffer(np.random.default_rng(seed).bytes(1 << 16), np.uint8)
                assert (comm.broadcast(tensor * (comm.rank == 0)) == tensor).all()
                assert comm.allgather_object(own["object"]) == [own["object"]] * comm.size
            print(own["output"], flush=True)
            if fail:
                raise KeyError(own["exception"])
            return own["result"], socket.gethostname(), os.environ["COMMLIB_SECRET"]

        return function

    def check(self, capture, results, output, secrets=()):
        """`secrets` are those of the driver's other servers, from `recorded_secrets`."""
        returned, hosts, job_secrets = map(set, zip(*results, strict=True))
        assert returned == {self.markers["result"]}
        assert len(hosts) > 1
        assert self.markers["output"] in output
        hidden = dict(self.markers, closure=self.markers["result"][::-1])
        for number, secret in enumerate([*map(bytes.fromhex, job_secrets), *secrets]):
            hidden[f"secret {number}"] = secret
        tensor = np.random.default_rng(self._seed).bytes(1 << 16)[5000:5032]
        if self._is_encrypted:
            hidden["tensor"] = tensor
        else:
            assert capture.shows(tensor)
            del hidden["object"]  # It travels as a tensor does.
        capture.assert_hidden(**hidden)


@contextmanager
def recorded_secrets():
    """Yield a list that gets the secret of each token that is sealed in the block."""
    secrets, seal = [], JoinToken.seal

    def record(token, public_key):
        secrets.append(token.secret)
        return seal(token, public_key)

    with mock.patch.object(JoinToken, "seal", record):
        yield secrets
    assert secrets
