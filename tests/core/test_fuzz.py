"""The fuzzers of fuzz/. `make fuzz` runs many more rounds, under AddressSanitizer."""

import os

import pytest

FIRST_SEED = int(os.environ.get("FUZZ_SEED", 0))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 500))

ENDINGS = {
    "handshake": {"proven", "refused", "waiting"},
    "records": {"delivered", "corrupted"},
    "connection_manager": {"proven", "refused", "stranger"},
    "control": {"kept", "dropped", "too-long"},
    "data": {"delivered", "refused", "waiting"},
    "shared": {"delivered", "refused", "changed"},
}


@pytest.mark.parametrize("target", ENDINGS)
def test_a_parser_survives_damage(core, programs, target):
    output = core.run(programs / "fuzz_parsers", target, FIRST_SEED, ROUNDS, seconds=1700)
    assert {line.split()[0] for line in output.splitlines()} == ENDINGS[target]
