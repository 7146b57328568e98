"""Horovod's config file."""

import pytest

from commlib.cli import main
from commlib.cli.run_config import read_config

CLEAN = """\
params:
  fusion_threshold_mb: 8
  cycle_time_ms: 2.5
timeline:
  filename: 2024.10
  mark_cycles: true
stall_check:
  enabled: false
logging:
  level: debug
"""
FLAGS = {
    "fusion_threshold_mb": 8 * 1024 * 1024,
    "timeline_filename": "2024.10",
    "timeline_mark_cycles": True,
    "stall_check": False,
    "log_level": "DEBUG",
}


@pytest.fixture
def write(tmp_path):
    def write(data):
        (tmp_path / "c.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
        return str(tmp_path / "c.yaml")

    return write


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("8", "'8.0'").replace("true", "Yes").replace("false", '"off"'),
        CLEAN.replace("  enabled: false", "  enabled: false\n  <<: {enabled: true}"),
        f"---\n{CLEAN}autotune:\n...\n",
    ],
)
def test_every_form_gives_the_same_flags(write, data):
    assert read_config(write(data)) == (FLAGS, ["params.cycle_time_ms"])


def test_merges_follow_yaml(write):
    text = """
    a: &a {level: info, <<: {level: error}}
    b: &b {level: debug}
    logging: {<<: [*a, *b]}
    timeline: {mark_cycles: true}
    <<: {timeline: {filename: replaced}, autotune: {enabled: true}}
    """
    flags = {"log_level": "INFO", "timeline_mark_cycles": True, "autotune": True}
    assert read_config(write(text)).flags == flags


def test_an_empty_file_is_pointed_out(write):
    assert read_config(path := write("")) == ({}, [f"{path} (it sets nothing)"])


def test_an_unknown_entry_is_pointed_out(write):
    assert read_config(write("params:\n  fusion_treshold_mb: 1")).ignored == [
        "params.fusion_treshold_mb (unknown, on line 2; did you mean params.fusion_threshold_mb?)"
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params:\n  fusion_threshold_mb: 1,5", "line 2: params.fusion_threshold_mb must be zero"),
        ("timeline:\n  mark_cycles: maybe", "line 2: timeline.mark_cycles must be true or false"),
        ("logging:\n  level: [a]", "line 2: logging.level must be a single value"),
        ("logging:\nlogging:", "line 2: logging is given twice"),
        ("params: 3", "line 1: params must hold entries"),
        ("- a", "line 1: the file must hold entries"),
        ("params:\n\tcycle_time_ms: 1", "line 2: this is not valid YAML: it has a tab"),
        ("a: b\x01", "is not valid YAML"),
        ("&a {<<: *a}", "is not valid YAML"),
        ("autotune:\n  enabled: 7", "line 2: autotune.enabled"),
    ],
)
def test_a_mistake_is_named(write, capsys, text, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "-n", "1", "--config-file", write(text), "true"])
    assert message in capsys.readouterr().err


def nested(first, each):
    """Return a kilobyte in which each line holds the one before nine times."""
    lines = [f"a{i}: &a{i} " + each % ", ".join([f"*a{i - 1}"] * 9) for i in range(1, 20)]
    return "\n".join([f"a0: &a0 {first}", *lines, ""])


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nested("{x: 1}", "{<<: [%s]}") + "params: *a19", "line 5: .* limit of 10,000 names"),
        (nested("{}", "{<<: [%s]}") + "<<: *a19", "limit of 10,000 names"),
        (nested("[1]", "[%s]") + "elastic: {cooldown_range: *a19}", "limit of 10,000 names"),
        (nested("[1]", "[%s]") + "*a19 : 1", "limit of 10,000 names"),
        (nested("x" * 50_000, "[%s]"), "line 3: .* or 1 MiB"),
        ("".join(f"k{i}: 1\n" for i in range(90_000)), "line 5001: .* limit of 10,000 names"),
        (CLEAN + "#" * 2**20, "larger than the limit of 1 MiB"),
    ],
    ids=["merges", "empty merges", "a range", "a name", "long values", "entries", "bytes"],
)
def test_a_file_past_a_limit_is_refused(write, text, message):
    with pytest.raises(ValueError, match=message):
        read_config(write(text))
