import dataclasses
import math
import re
import typing
from pathlib import Path

import pytest

import commlib
from commlib.settings import Settings, variable_name

FIELDS = dataclasses.fields(Settings)


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for field in FIELDS:
        monkeypatch.delenv(variable_name(field.name), raising=False)


def test_an_argument_beats_the_variable_which_beats_the_default(monkeypatch):
    assert Settings.load().timeout == 1800
    monkeypatch.setenv("COMMLIB_TIMEOUT", "7.5")
    assert Settings.load().timeout == 7.5
    assert Settings.load(timeout=None).timeout == 7.5
    assert Settings.load(timeout=3).timeout == 3


def test_an_empty_variable_counts_as_unset(monkeypatch):
    for field in FIELDS:
        monkeypatch.setenv(variable_name(field.name), "")
    assert Settings.load() == Settings()


def test_choices_take_any_case_and_seconds_take_inf(monkeypatch):
    monkeypatch.setenv("COMMLIB_LOG_LEVEL", "INFO")
    monkeypatch.setenv("COMMLIB_TIMEOUT", "inf")
    assert Settings.load() == Settings(log_level="info", timeout=math.inf)


@pytest.mark.parametrize("value", [0, -1, math.nan, True, "soon", [1], 10**400])
def test_a_bad_argument_is_named(value):
    with pytest.raises(ValueError, match=r"^timeout must be a positive number of seconds"):
        Settings.load(timeout=value)


def test_a_bad_variable_is_named_with_its_choices(monkeypatch):
    monkeypatch.setenv("COMMLIB_TRANSPORT", "udp")
    with pytest.raises(ValueError, match="COMMLIB_TRANSPORT must be one of auto, shm, tcp, ucx"):
        Settings.load()
    assert Settings.load(transport="tcp").transport == "tcp"


def test_an_unknown_setting_is_a_type_error():
    with pytest.raises(TypeError, match="'timout'"):
        Settings.load(timout=None)


def test_the_secret_never_shows():
    assert "hunter2" not in repr(Settings.load(secret="hunter2"))
    with pytest.raises(ValueError, match=r"^secret must be") as caught:
        Settings.load(secret=b"hunter2")
    assert "hunter2" not in str(caught.value)


def test_the_page_agrees_with_the_table():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    section = page.split("\n## The communicator\n")[1].split("\n## ")[0]
    rows = [line.split(" | ") for line in section.splitlines() if line.startswith("| `")]
    assert [row[0].strip("| `") for row in rows] == [field.name for field in FIELDS]
    for field, (_, variable, default, values, _) in zip(FIELDS, rows, strict=True):
        assert variable == f"`{variable_name(field.name)}`"
        given = None if default == "unset" else default.strip("`")
        assert (given is None) == (field.default is None)
        assert Settings.load(**{field.name: given}) == Settings()
        if typing.get_origin(field.type) is typing.Literal:
            assert tuple(re.findall(r"`(\w+)`", values)) == typing.get_args(field.type)


def test_init_warns_of_a_variable_that_nearly_names_a_setting(monkeypatch):
    monkeypatch.setenv("COMMLIB_PORT", "7000-7010")
    monkeypatch.setenv("COMMLIB_TIMELINE", "trace.json")
    with pytest.warns(UserWarning, match="no effect") as heard:
        commlib.init().close()
    assert [str(each.message) for each in heard] == [
        "COMMLIB_PORT has no effect: did you mean COMMLIB_PORTS?"
    ]
