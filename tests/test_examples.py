import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("sklearn", reason="the example's data comes with scikit-learn")

DIGITS = Path(__file__).parents[1] / "examples" / "digits.py"


def train(*launcher):
    """Return the example's losses and accuracy."""
    command = [*launcher, sys.executable, DIGITS]
    output = subprocess.check_output(command, text=True, timeout=300)
    (accuracy,) = re.findall(r"accuracy ([\d.]+)%", output)
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)], float(accuracy)


@pytest.fixture(scope="module")
def alone():
    return train()


def test_digits_learns_with_no_launcher(alone):
    losses, accuracy = alone
    assert losses[-1] < losses[0] / 2
    assert accuracy > 95


@pytest.mark.parametrize("ranks", [2, 3])
def test_digits_trains_the_same_model_on_any_number_of_ranks(alone, ranks):
    losses, accuracy = train(sys.executable, "-m", "commlib", "run", "-n", str(ranks))
    assert losses == pytest.approx(alone[0], rel=0.02)
    assert accuracy == pytest.approx(alone[1], abs=1)
