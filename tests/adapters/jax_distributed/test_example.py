import re
import sys
from pathlib import Path

import pytest
from pages import blocks
from spawning import COMMLIB

for _needed in ("jax", "optax", "sklearn"):
    pytest.importorskip(_needed)

EXAMPLE = Path(__file__).parents[3] / "examples" / "jax_sharded.py"


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.thorough)])
def test_it_trains_the_same_model_as_one_process(spawn, ranks):
    def train(*launcher):
        process = spawn.start([*launcher, sys.executable, str(EXAMPLE)], {"JAX_PLATFORMS": "cpu"})
        assert process.finish().err == ""
        (accuracy,) = re.findall(r"accuracy ([\d.]+)%", process.out)
        return [float(each) for each in re.findall(r"loss ([\d.]+)", process.out)], float(accuracy)

    losses, accuracy = train()
    assert losses[-1] < losses[0] / 2
    assert accuracy > 95
    sharded = train(*COMMLIB, "run", "-n", str(ranks))
    assert sharded[0] == pytest.approx(losses, rel=0.02)
    assert sharded[1] == pytest.approx(accuracy, abs=1)


def test_the_manuals_example(spawn):
    assert spawn.launch(blocks("jax")[0], 2, "--no-tag").finish().lines == ["4", "4"]
