"""The core's includes go down the layers of docs/architecture.md."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# From the bottom. Folders of one layer do not include each other, and "commlib" is the public API.
LAYERS = """commlib, base, kernels memory plugins tls, codecs, control, transport device,
    collectives, shm, engine, api"""
HEIGHT = {name: n for n, layer in enumerate(LAYERS.split(",")) for name in layer.split()}


def included_by(folder):
    """Yield each file's name with a folder of the core that it includes from."""
    for file in folder.glob("*.*"):
        for used in re.findall(r'#include ["<](\w+)/', file.read_text()):
            if used in HEIGHT:
                yield file.name, used


def test_every_folder_has_a_layer():
    folders = {each.name for each in (ROOT / "core").iterdir() if each.is_dir()}
    assert folders - {"include", "cmake"} == HEIGHT.keys() - {"commlib"}


@pytest.mark.parametrize("name", sorted(HEIGHT.keys() - {"commlib"}))
def test_a_layer_includes_only_those_below(name):
    found = list(included_by(ROOT / "core" / name))
    assert found
    assert [each for each in found if each[1] != name and HEIGHT[each[1]] >= HEIGHT[name]] == []


@pytest.mark.parametrize(
    "folder", ["core/plugins/cuda", "core/plugins/cuda/net", "core/plugins/ucx", "bindings"]
)
def test_plugins_and_the_binding_see_only_the_public_headers(folder):
    assert {used for _, used in included_by(ROOT / folder)} == {"commlib"}
