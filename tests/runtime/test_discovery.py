"""What a host discovery script may print and do."""

from contextlib import closing

import pytest

from commlib.runtime import discovery
from commlib.runtime.cooldown import HostCooldown
from commlib.runtime.discovery import DiscoveryError, DiscoveryScript
from commlib.runtime.watchdog import Watchdog


@pytest.fixture(scope="module")
def watchdog():
    watchdog = Watchdog()
    yield watchdog
    watchdog.dismiss()


@pytest.fixture
def discover(watchdog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def discover(printed=b"", command="cat hosts", slots=None):
        (tmp_path / "hosts").write_bytes(printed)
        with closing(DiscoveryScript(command, slots, watchdog)) as script:
            return script()

    return discover


@pytest.mark.parametrize(
    ("printed", "slots"),
    [
        (b"a:2\nb:3\n", None),
        (b"a:2\nb", 3),
        (b"a:2\nb\nA:2\nb\n", 3),
        (b"a\nb\na\nb\nb\n", None),
        (b"# spot\r\n\r\n  a\tslots=2 \r\nb:3", 8),
        ("a:2\nb:3\n".encode("utf-8-sig"), None),
        ("a:2\r\nb:3\r\n".encode("utf-16"), None),
    ],
)
def test_each_spelling_gives_the_same_hosts(discover, printed, slots):
    assert discover(printed, slots=slots) == [("a", 2), ("b", 3)]


@pytest.mark.parametrize(
    ("printed", "why"),
    [
        (b"", "named no host"),
        (b"# none today\n", "named no host"),
        (b"a:2\nb:two\n", "line 2: the number of slots must be a positive integer, not 'two'"),
        (b"a:-1\n", "line 1: the number of slots must be a positive integer"),
        (b"a:2\nb:", "line 2: the number of slots"),
        (b"a:8080\n", "gave a 8080 slots"),
        (b"-v\n", "cannot start with '-'"),
        (b'["a:2", "b:2"]', "nonsense in line 1"),
        (b"Unable to locate credentials", "nonsense in line 1"),
        (bytes(range(256)), "nonsense in line 1"),
        pytest.param(b"?" * 100_000, "nonsense in line 1", id="long"),
    ],
)
def test_nonsense_is_explained_in_one_short_line(discover, printed, why):
    with pytest.raises(DiscoveryError, match=why) as caught:
        discover(printed)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("echo a:2; echo throttled >&2; exit 3", r"ended with status 3 \(throttled\)"),
        ("yes a:2", "printed more than 4 MiB"),
    ],
)
def test_the_hosts_of_a_script_that_fails_do_not_count(discover, command, why):
    with pytest.raises(DiscoveryError, match=why):
        discover(command=command)


def test_a_script_that_hangs_is_given_up(discover, monkeypatch):
    monkeypatch.setattr(discovery, "_SECONDS_TO_ANSWER", 0.1)
    with pytest.raises(DiscoveryError, match=r"did not end within 0\.1 s"):
        discover(command="echo a:2; sleep 99")


def test_a_child_that_keeps_the_pipe_does_not_hold_up_the_answer(discover):
    assert discover(command="sleep 99 & echo a:2") == [("a", 2)]


def test_a_hosts_cooldown_doubles_until_it_has_worked_for_the_longest():
    cooldown = HostCooldown(10, 30)
    assert [cooldown.begin("a", now) for now in (0, 5, 11, 32, 63, 124)] == [
        10,
        None,
        20,
        30,
        30,
        10,
    ]
    assert [cooldown.is_active("a", 133), cooldown.is_active("a", 134)] == [True, False]
    assert not cooldown.is_active("b", 133)
