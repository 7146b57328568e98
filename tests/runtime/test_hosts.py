"""Lists of hosts, and the ranks that each host gets."""

import resource
import socket

import pytest
from spawning import COMMLIB

from commlib.runtime.hosts import Host, parse_hosts, read_hostfile
from commlib.runtime.layout import first_slots, slots_of
from commlib.runtime.ssh import Ssh, was_dropped

CLEAN = "a slots=2\nb slots=1\nfd00::1 slots=4\n"
HOSTS = [("a", 2), ("b", 1), ("fd00::1", 4)]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "hosts").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_hostfile(tmp_path / "hosts")

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.strip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("=", " = "),
        CLEAN.replace("\n", "  # GPUs: 8\n\n  "),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# café\n" + CLEAN).encode("latin-1"),
        "a:2\nb\n[fd00::1]:4",
        "a\nb\nA\nfd00::1\n[FD00:0::1]\n[fd00::1] slots=2",
        "a slots=2 max-slots=8\nb SLOTS=01\nfd00::1 max_slots=4",
    ],
)
def test_every_form_gives_the_same_job(read, data):
    assert read(data) == HOSTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a slots=0", "must be a positive integer, not '0'"),
        ("a slots=four", "must be a positive integer, not 'four'"),
        ("a:", "must be a positive integer, not ''"),
        ("a:2 slots=2", "slots is given twice"),
        ("a slots=4 max_slots=2", "more than max_slots"),
        ("a 4", "'4' is not understood"),
        ("a gpus=4", "'gpus=4' is not understood"),
        ("slots=4", "not a host's name"),
        ("a,b", "not a host's name"),
        ("$(id)", "not a host's name"),
        ("-oProxyCommand=id", "cannot start with '-'"),
        ("me@-x", "not a host's name"),
        ("m$e@a", "not a user's name"),
        ("a:2:3", "not an IPv6 address"),
        ("[a]:2", "not an IPv6 address"),
        ("fe80::1%$(id)", "not an IPv6 address"),
    ],
)
def test_anything_else_gets_its_line_and_cause(read, line, cause):
    with pytest.raises(ValueError, match="hosts, line 3: ") as caught:
        read(f"# hosts\r\nb\r\n{line}\r\n")
    assert cause in str(caught.value)


def test_a_file_with_no_host(read):
    with pytest.raises(ValueError, match="names no host"):
        read("# none yet\n")


@pytest.mark.parametrize(
    "hosts", ["a:2, b,[fd00::1]:4,", dict(HOSTS), HOSTS, ["a", "b", "a", "[fd00::1]:4"]]
)
def test_hosts_as_an_argument(hosts):
    assert parse_hosts(hosts) == HOSTS


def test_the_names_of_this_host_are_one_host_without_ssh():
    hosts = [Host("localhost", 1), Host("me@far", 2), Host("127.0.0.2", 2), Host("me@spare", 1)]
    slots = first_slots(slots_of(hosts), 4)
    assert list(slots.items()) == [(socket.gethostname(), 3), ("me@far", 1)]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("./hosts true", "use --hostfile ./hosts"),
        ("localhost:2 localhost:2 true", "join hosts with commas"),
        ("localhost:2, localhost:2,localhost true", "join hosts with commas"),
    ],
)
def test_common_slips_with_the_flag(spawn, words, advice):
    assert advice in spawn.start([*COMMLIB, "run", "-H", *words.split()]).finish(2).last_error_line


@pytest.mark.parametrize(
    ("said", "again"),
    [
        ("Connection reset by 10.0.0.1 port 22\r\nConnection closed by UNKNOWN port 65535", True),
        ("Connection closed by fd00::1 port 22", True),
        ("Access denied: you have no job here\nConnection closed by 10.0.0.1 port 22", False),
        ("Connection closed by UNKNOWN port 65535", True),
        ("channel 0: open failed: connect failed\nConnection closed by UNKNOWN port 65535", False),
        ("ssh: connect to host a port 22: Connection refused", False),
    ],
)
def test_only_a_login_that_was_dropped_is_repeated(said, again):
    assert was_dropped(said.encode()) == again


def test_ssh_reads_no_option_after_the_host():
    assert Ssh(command="ssh").argv("-x")[-3:-1] == ["--", "-x"]


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\n" + "#" * 2**22, "larger than the limit of 4 MiB"),
        ("a\n" * 200_001, "line 200001: the limit is 200,000 lines"),
        ("a" + " " * 10**6 + "b", "line 1: a host's entry is limited to 1,000 characters"),
    ],
    ids=["bytes", "lines", "one line"],
)
def test_a_hostfile_past_a_limit_is_refused(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data)


@pytest.mark.parametrize("flag", ["--hostfile", "--config-file"])
def test_a_file_without_end_is_not_read_to_its_end(spawn, flag):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    job = spawn.start([*COMMLIB, "run", "-n1", flag, "/dev/zero", "true"], preexec_fn=limit)
    assert "/dev/zero: it is larger than the limit of" in job.finish(2).last_error_line


def test_a_port_is_not_taken_for_a_number_of_ranks(spawn):
    def run(*flags):
        return spawn.start([*COMMLIB, "run", "-H", "localhost:8080", *flags, "/no/such/program"])

    for flags in [], ["-n2", "--min-np=1"]:
        assert "-H gave localhost 8080 slots" in run(*flags).finish(2).last_error_line
    assert "command not found" in run("-n2").finish(127).last_error_line
