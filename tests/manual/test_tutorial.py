"""Each command of the tutorial, run on the tutorial's files, prints what the page shows."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from pages import blocks
from ssh_jobs import SshCluster

PROGRAMS = {re.match(r"# (\w+\.py)\n", code)[1]: code for code in blocks("tutorial")}
SHOWN = {
    command.removeprefix("$ "): output
    for command, *output in map(str.splitlines, blocks("tutorial", "console"))
}
PATH = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def rank_of(line):
    return line.partition("]")[0]


def test_every_program_is_run():
    assert {command.split()[-1] for command in SHOWN} == PROGRAMS.keys()


@pytest.mark.parametrize("command", SHOWN)
def test_a_command(request, spawn, command):
    words = shlex.split(command)
    if "import torch" in (code := PROGRAMS[words[-1]]):
        pytest.importorskip("torch")
    (spawn.folder / words[-1]).write_text(code)
    starter = SshCluster(*request.getfixturevalue("ssh_cluster"), spawn) if "-H" in words else spawn
    printed = starter.start(words, PATH).finish().out.splitlines()
    assert sorted(printed, key=rank_of) == sorted(SHOWN[command], key=rank_of)
