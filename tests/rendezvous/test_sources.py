"""What `join` makes of the environment, in cases that need no second process."""

import os
import socket

import pytest
from spawning import free_port

from commlib._util.text import name_ranks
from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous import join
from commlib.settings import Settings

JOB = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29400"}


@pytest.fixture
def join_with(monkeypatch):
    def join_with(variables, timeout=5.0):
        monkeypatch.setattr(os, "environ", variables)
        return join(Settings(timeout=timeout, secret="test"))

    return join_with


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"WORLD_SIZE": "1"},
        JOB | {"RANK": "0", "WORLD_SIZE": "1"},
        {"OMPI_COMM_WORLD_SIZE": "1"},
        {"OMPI_COMM_WORLD_SIZE": "4", "WORLD_SIZE": "1"},
        {"SLURM_NTASKS": "8"},
    ],
)
def test_a_group_of_one_needs_no_socket(join_with, monkeypatch, variables):
    monkeypatch.delattr(socket, "socket")
    with join_with(variables) as group:
        assert (group.rank, group.size, group.address) == (0, 1, "127.0.0.1")
        assert group.allgather(b"x") == [b"x"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"MASTER_PORT": ""}, "but not MASTER_PORT"),
        ({"RANK": "", "WORLD_SIZE": ""}, "but not RANK, WORLD_SIZE"),
        ({"RANK": "2"}, r"RANK must be an integer from 0 to 1, not '2' \(WORLD_SIZE is 2\)"),
        ({"RANK": "-1"}, "RANK must be"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be"),
        ({"WORLD_SIZE": "1"}, "RANK must be"),
        ({"MASTER_PORT": "65536"}, "MASTER_PORT must be"),
        ({"MASTER_ADDR": "0.0.0.0"}, "wildcard"),
        ({"LOCAL_WORLD_SIZE": "x"}, "LOCAL_WORLD_SIZE must be"),
        ({"COMMLIB_LAUNCHER": "127.0.0.1:1,"}, "COMMLIB_LAUNCHER must be"),
        ({"COMMLIB_LAUNCHER": "yes"}, "COMMLIB_LAUNCHER must be"),
    ],
)
def test_bad_variables_are_named(join_with, change, message):
    with pytest.raises(ValueError, match=message):
        join_with(JOB | change)


def test_an_unknown_host_is_named(join_with, monkeypatch):
    def unknown(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(ValueError, match="MASTER_ADDR is 'nowhere'"):
        join_with(JOB | {"MASTER_ADDR": "nowhere"})


def test_a_taken_port_is_explained(join_with):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = str(holder.getsockname()[1])
        with pytest.raises(CommError, match=r"in use.*RANK=0"):
            join_with(JOB | {"RANK": "0", "MASTER_PORT": port})


def test_a_silent_program_on_the_port_ends_in_a_timeout(join_with):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = str(holder.getsockname()[1])
        with pytest.raises(CommTimeoutError, match=f"{port}: no answer") as caught:
            join_with(JOB | {"MASTER_PORT": port}, timeout=0.2)
    assert caught.value.ranks == [0]


def test_a_launcher_that_has_gone_is_an_error_at_once(join_with):
    first, second = f"127.0.0.1:{free_port()}", f"127.0.0.2:{free_port()}"
    with pytest.raises(CommError, match=f"launcher is gone.*{first}, {second}: Conn"):
        join_with(JOB | {"COMMLIB_LAUNCHER": f"{first},{second}"})


def test_a_torchrun_that_has_gone_is_an_error_at_once(join_with):
    with pytest.raises(CommError, match=r"torchrun .* store is gone"):
        join_with(JOB | {"TORCHELASTIC_RUN_ID": "none", "MASTER_PORT": str(free_port())})


def test_ranks_are_named_in_runs():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([5, 0, 1, 2, 7, 8]) == "ranks 0-2, 5, 7-8"
