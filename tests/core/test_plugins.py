"""A plugin that cannot be used says why, and only to those who ask for it."""

import shutil

import pytest

from commlib import _core

REASONS = {
    "WRONG_ABI": "4242",
    "NO_ENTRY": "commlib_plugin_entry",
    "NO_TABLE": "libcommlib-ucx.so",
    "FAILING_PROBE": "the stand-in has no network card",
}


@pytest.fixture
def plugin(core):
    """Where the plugin belongs, with the real one put aside."""
    path = core.library.with_name("libcommlib-ucx.so")
    real = path.rename(path.with_suffix(".real")) if path.exists() else None
    yield path
    path.unlink(missing_ok=True)
    if real:
        real.rename(path)


def test_a_missing_plugin(core, programs, plugin):
    outcome = core.run(programs / "create", "ucx")
    assert outcome.startswith("refused")
    assert str(plugin) in outcome


def test_a_file_that_is_no_library(core, programs, plugin):
    plugin.write_text("text " * 100)
    assert "ELF" in core.run(programs / "create", "ucx")


@pytest.mark.parametrize("flaw", REASONS)
def test_a_flawed_plugin(core, programs, plugin, flaw):
    shutil.copy(programs / f"lib{flaw}.so", plugin)
    outcome = core.run(programs / "create", "ucx")
    assert outcome.startswith("refused")
    assert "the ucx plugin" in outcome
    assert REASONS[flaw] in outcome
    for transport in ("auto", "shm", "tcp"):
        assert core.run(programs / "create", transport) == "created\n"


def test_plugins_are_sought_only_beside_the_library(core, programs, plugin, tmp_path):
    shutil.copy(programs / "libFAILING_PROBE.so", tmp_path / "libcommlib-ucx.so")
    outcome = core.run(
        programs / "create", "ucx", cwd=tmp_path, env={"LD_LIBRARY_PATH": str(tmp_path)}
    )
    assert outcome.startswith("refused")
    assert REASONS["FAILING_PROBE"] not in outcome


def test_checking_a_plugin_gives_the_reason_alone():
    facts, problem = _core.check_plugin("absent")
    assert facts is None
    assert problem.startswith("it is not installed")
