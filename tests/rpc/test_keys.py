"""Derived keys, and keys that are sealed for a channel that others can read."""

import hmac
import os
import pickle

import pytest

from commlib._rpc import keys
from commlib.errors import CommError


@pytest.mark.parametrize("key", [b"", b"\0key\0", bytes(range(200))])
@pytest.mark.parametrize("message", [b"", b"a\0b", bytes(range(256))], ids=len)
def test_hmac_is_that_of_sha_256(key, message):
    assert keys.hmac(key, message) == hmac.digest(key, message, "sha256")


def test_parts_cannot_be_moved_across_their_bounds():
    cuts = [(b"ab", b"c"), (b"a", b"bc"), (b"abc",), (b"abc", b""), (b"a", b"b", b"c")]
    assert len({keys.derive(b"key", *cut) for cut in cuts}) == len(cuts)


def test_only_the_receiver_unseals_and_only_as_from_the_sender():
    sender, receiver, other = (keys.KeyPair() for _ in range(3))
    secret = os.urandom(keys.KEY_SIZE)
    sealed = sender.seal(secret, receiver.public)
    assert receiver.unseal(sealed, sender.public) == secret
    assert secret not in sealed
    for pair, data, claimed in [
        (other, sealed, sender),
        (sender, sealed, receiver),
        (receiver, other.seal(secret, receiver.public), sender),
        (receiver, sealed[:-1], sender),
        (receiver, bytes([sealed[0] ^ 1]) + sealed[1:], sender),
    ]:
        with pytest.raises(CommError, match="altered on its way"):
            pair.unseal(data, claimed.public)


def test_bad_input_is_refused():
    pair = keys.KeyPair()
    for public in (b"short", bytes(keys.KEY_SIZE)):
        with pytest.raises(CommError, match="key"):
            pair.shared_key(public)
    with pytest.raises(ValueError, match="must have 32 bytes, not 5"):
        pair.seal(b"short", pair.public)
    with pytest.raises(TypeError, match="send its public key"):
        pickle.dumps(pair)


def test_a_pair_in_a_file_is_made_once_and_is_private(tmp_path):
    path, sender = tmp_path / "pair", keys.KeyPair()
    path.touch(0o600)
    path.write_bytes(b"cut short")
    first, again = (keys.KeyPair.kept_in(str(path)) for _ in range(2))
    assert again.unseal(sender.seal(bytes(32), first.public), sender.public) == bytes(32)
    assert keys.KeyPair.kept_in(str(tmp_path / "other")).public != first.public
    assert (tmp_path / "other").stat().st_mode & 0o777 == 0o600
