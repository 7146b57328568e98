"""licenses/ has the notices of the nanobind that we build with."""

import importlib.metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def words(text):
    """Without line breaks, or the stars of a C comment."""
    return " ".join(text.replace("*", " ").split())


@pytest.mark.install
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("nanobind.txt", "*.dist-info/licenses/LICENSE"), ("robin-map.txt", "tsl/robin_map.h")],
)
def test_a_licence_is_current(ours, theirs):
    (original,) = [file for file in importlib.metadata.files("nanobind") if file.match(theirs)]
    text = (ROOT / "licenses" / ours).read_text()
    assert "Copyright" in text
    assert words(text) in words(original.read_text())
