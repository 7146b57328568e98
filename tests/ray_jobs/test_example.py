import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pages import blocks, execute

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_digits.py"


@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["torch", "sklearn"])),
    reason="the example needs PyTorch and scikit-learn",
)
@pytest.mark.thorough
def test_the_workers_learn_the_same_model(on_driver, ray_cluster):
    variables = [f"RAY_ADDRESS={ray_cluster.address}", f"RAY_TMPDIR={ray_cluster.folder}"]
    command = ray_cluster.hosts[0].command("env", *variables, sys.executable, EXAMPLE)
    output = subprocess.check_output(command, text=True, timeout=300)
    first, second = re.findall(r"accuracy ([\d.]+)%", output)
    assert first == second
    assert float(first) > 93


def test_the_manuals_examples(on_driver):
    pytest.importorskip("torch")
    first, fixed, elastic = blocks("ray-spark")[:3]

    @on_driver
    def results(_):
        from unittest import mock

        # The driver is connected already.
        with mock.patch("ray.init"):
            sums = execute(first)["results"]
            names = execute(fixed.replace("...", "return device"))
        return names["results"], execute(elastic, **names | {"train": abs})["results"], sums

    assert results[0] == ["cuda:0", "cuda:1"] * 2
    assert set(results[1]) == {0.1}
    assert results[2] == [1, 1]
