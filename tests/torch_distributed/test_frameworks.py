"""The transformers Trainer, Accelerate and Lightning have the losses that they have on Gloo."""

import importlib.util
import re

import pytest
from pages import blocks
from spawning import Spawner
from torch_scripts import REPLACING, assert_on_commlib, launcher, program, run

DEFAULT_GROUP, STRATEGY = blocks("pytorch")[2:]
NEEDS = {
    "with_trainer": ["accelerate", "transformers"],
    "with_accelerate": ["accelerate"],
    "with_lightning": ["lightning"],
}
thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    """`on_gloo(name, *arguments)` gives a program's records without commlib, from one run."""
    known = {}

    def records(name, *arguments):
        for package in NEEDS[name]:
            if importlib.util.find_spec(package) is None:
                pytest.skip(f"{package} is not installed")
        if (key := (name, *arguments)) not in known:
            # Gloo's threads sometimes abort the process while Python shuts down.
            source = program(name) + "import os\nos._exit(0)\n"
            with Spawner(tmp_path_factory.mktemp("gloo")) as spawn:
                known[key] = run(spawn, launcher("commlib run"), source, *arguments)
        assert [each["libraries"] for each in known[key]] == [["gloo"], ["gloo"]]
        return known[key]

    return records


@pytest.fixture(scope="module")
def distilgpt2():
    """The model's folder, so that the ranks need not download it."""
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    try:
        return hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except OSError as error:
        pytest.skip(f"cannot get distilbert/distilgpt2: {error}")


def assert_as_on_gloo(records, expected, backend):
    assert_on_commlib(records, "allreduce")
    for record, reference in zip(records, expected, strict=True):
        assert record["backend"] == backend
        sums = re.findall(r"allreduce\(sum\) float32\[(\d+)]", str(record["commlib_calls"]))
        assert sum(map(int, sums)) >= record["weights"], "commlib did not sum every gradient"
        assert len(reference["losses"]) >= 3
        # A sum of two numbers is the same in either order.
        assert record["losses"] == reference["losses"]


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("with_trainer", "commlib run"),
        pytest.param("with_accelerate", "accelerate launch", marks=thorough),
        pytest.param("with_lightning", "python", marks=thorough),
        pytest.param("with_lightning", "torchrun", marks=thorough),
    ],
)
def test_with_no_changed_line(spawn, on_gloo, name, start):
    expected = on_gloo(name)
    assert_as_on_gloo(run(spawn, [*launcher(start), *REPLACING], program(name)), expected, "gloo")


@thorough
@pytest.mark.parametrize(
    ("name", "start", "example"),
    [
        pytest.param("with_trainer", "torchrun", DEFAULT_GROUP, id="trainer"),
        pytest.param("with_accelerate", "accelerate launch", DEFAULT_GROUP, id="accelerate"),
        pytest.param("with_lightning", "python", STRATEGY, id="lightning"),
    ],
)
def test_by_name_as_the_manual_says(spawn, on_gloo, name, start, example):
    expected = on_gloo(name)
    assert_as_on_gloo(run(spawn, launcher(start), example + program(name)), expected, "commlib")


@thorough
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "inductor"])
def test_the_trainer_on_distilgpt2(spawn, on_gloo, distilgpt2, compiled):
    arguments = ["--model", distilgpt2, *["--compile"] * compiled]
    expected = on_gloo("with_trainer", *arguments)
    command = [*launcher("torchrun"), *REPLACING]
    records = run(spawn, command, program("with_trainer"), *arguments)
    assert_as_on_gloo(records, expected, "gloo")
    assert [record["graphs"] > 0 for record in records] == [compiled, compiled]
