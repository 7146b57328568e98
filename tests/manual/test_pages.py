"""The manual builds, and the commands in it exist."""

import re
import shlex
import subprocess
import sys

import pytest
from pages import PAGES, ROOT, blocks

from commlib import cli

SHELL = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]


def test_it_builds_with_no_warning_and_has_the_reference(tmp_path):
    for needed in "myst_parser", "furo":
        pytest.importorskip(needed)
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "docs", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    for page, name in [("commlib", "Communicator.allreduce"), ("torch", "torch.push_pull")]:
        assert f'id="commlib.{name}"' in (tmp_path / "reference" / f"{page}.html").read_text()
    elastic = (tmp_path / "reference" / "elastic.html").read_text()
    assert "<strong>root_rank</strong>" in elastic  # Google-style sections become field lists
    assert "Args:" not in elastic


def test_every_page_is_within_two_links_of_the_readme():
    def links(page):
        return set(re.findall(r"\]\((?:docs/)?([\w-]+)\.md", PAGES[page].read_text()))

    main = links("README")
    assert PAGES.keys() - main.union(*map(links, main)) == {"README", "index"}


@pytest.mark.parametrize("line", [each for each in SHELL if re.match(r"commlib .*[^\\]$", each)])
def test_a_command_parses(line):
    words = re.split(" [|>&]", line)[0]
    assert cli.parse(shlex.split(words, comments=True)[1:]).handler


def test_the_make_targets_exist():
    text = "".join(page.read_text() for page in PAGES.values())
    named = sorted(set(re.findall(r"(?:`|^)make ([a-z][a-z0-9-]*)", text, re.M)))
    assert len(named) > 20
    done = subprocess.run(["make", "--dry-run", *named], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
