"""Autotuning: the search, finding the steps, and both at work on ranks."""

import subprocess
import sys

import numpy as np
import pytest
from tuning import rigged_autotuner

from commlib.training.autotune.search import search
from commlib.training.autotune.steps import StepDetector
from commlib.training.options import EngineOptions
from commlib.training.signatures import Signature

DEFAULT, CANDIDATES = {"a": 1, "b": 1}, {"a": (2, 4), "b": (2, 4)}


def outcome(seconds_of):
    trials = search(DEFAULT, CANDIDATES)
    choice = next(trials)
    try:
        for number in range(8):
            choice = trials.send(seconds_of(number, **choice))
    except StopIteration as end:
        return end.value


def test_the_search_finds_each_settings_best():
    assert outcome(lambda _, a, b: 1 + abs(a - 2) + 4 / b) == ({"a": 2, "b": 4}, 2 / 6)


@pytest.mark.parametrize(
    "seconds_of",
    [
        lambda _, a, b: 1 - 0.002 * a * b / 4,
        lambda number, a, b: 0.5 if number == 2 else 1,
        lambda number, a, b: 0.9**number,
    ],
    ids=["a slight gain", "a lucky trial", "a job that warms up"],
)
def test_the_defaults_stay_without_a_real_gain(seconds_of):
    assert outcome(seconds_of) == (DEFAULT, 1)


def operation(*counts, kind="allreduce"):
    return Signature("", 0, kind, "cpu", (), tuple(("", "float32", (n,)) for n in counts))


def seconds_in(operations):
    steps = StepDetector()
    for now, each in enumerate(operations):
        steps.note(each, now)
    return steps.seconds


def test_a_step_is_the_period_of_an_optimizers_group():
    loss, gradients, metrics = operation(1), operation(500, 5), operation(1, 1)
    weights = operation(500, 5, kind="broadcast")
    assert seconds_in([weights] * 2 + [loss, loss, gradients] * 5) == [3, 3, 3]
    assert seconds_in([gradients] * 3 + [metrics] * 50 + [gradients] * 2) == [1, 51, 1]
    # A marker that has gone for good is replaced.
    assert seconds_in([gradients] * 3 + [operation(400, 5), loss] * 23) == [2, 2]
    assert seconds_in([gradients] * 3 + [operation(9, kind="buffer")] + [metrics] * 3) == [1]


def test_the_variables(monkeypatch):
    monkeypatch.setenv("HOROVOD_AUTOTUNE", "1")
    assert EngineOptions.load().autotune
    monkeypatch.setenv("COMMLIB_AUTOTUNE", "0")
    assert not EngineOptions.load().autotune
    monkeypatch.setenv("COMMLIB_AUTOTUNE", "please")
    with pytest.raises(ValueError, match=r"COMMLIB_AUTOTUNE must be .* not 'please'"):
        EngineOptions.load()


@pytest.mark.parametrize(
    ("transport", "pinned", "choice"),
    [
        ("mixed", {}, "COMMLIB_STREAMS=4 COMMLIB_FUSION_THRESHOLD=2097152"),
        ("mixed", {"COMMLIB_STREAMS": "2"}, "COMMLIB_FUSION_THRESHOLD=2097152"),
        ("mixed", {"HOROVOD_FUSION_THRESHOLD": "999"}, "COMMLIB_STREAMS=4"),
        ("shm", {}, "COMMLIB_FUSION_THRESHOLD=2097152"),
    ],
    scope="function",
)
def test_all_ranks_choose_alike_and_no_sum_suffers(pool, transport, pinned, choice):
    @pool.on_ranks(transport, 3, connect=False)
    def results(rank):
        from commlib.training import basics, collectives

        # Rank 0's setting is used.
        with rigged_autotuner(4, 2 << 20, COMMLIB_AUTOTUNE=str(int(rank == 0)), **pinned) as seen:
            basics.init()
            try:
                x = np.arange(100_000, dtype="int32")
                # Rank 2 runs out of data in the middle of the search.
                for step in range(20 if rank == 2 else 70):
                    large, small = collectives.allreduce([x + step, x[:9]], op=basics.Sum).wait()
                    ranks = 3 if step < 20 else 2
                    assert np.array_equal(large, ranks * (x + step))
                    assert np.array_equal(small, ranks * x[:9])
                collectives.join().wait()
                threshold = basics.global_process_set.negotiator().options.fusion_threshold
            finally:
                basics.shutdown()
        return threshold, seen.streams, seen.output.getvalue()

    thresholds, streams, outputs = zip(*results, strict=True)
    assert set(thresholds) == {int(pinned.get("HOROVOD_FUSION_THRESHOLD", 2 << 20))}
    assert streams[0] == streams[1] == streams[2]
    assert streams[0][-1:] == ([4] if "STREAMS" in choice else [])
    assert outputs[0].endswith(f"To pin the choice: {choice}\n")
    assert outputs[1:] == ("", "")


def test_the_launchers_flag():
    script = "from commlib.training import basics; basics.init()"
    flags = ["-n", "2", "--autotune", "--fusion-threshold-mb", "1"]
    command = [sys.executable, "-m", "commlib", "run", *flags, sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, check=True)
    assert done.stderr.count("autotuning on 2 ranks has nothing to choose") == 1
