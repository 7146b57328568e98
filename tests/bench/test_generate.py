"""`commlib bench generate`: its Llama, its arithmetic, and a run with real processes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from commlib.bench import progress
from commlib.bench.candidates import UnavailableError
from commlib.bench.harness import Harness
from commlib.bench.plan import Plan
from commlib.bench.worker.generation.shape import VOCABULARY, Shape
from commlib.bench.workers import WorkersError
from commlib.bench.workloads.generation.workload import Generation
from commlib.cli import main

SHAPE = Shape(layers=2, width=384)
PROMPTS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 5))
TOKENS = 6


def next_token(model, tokens):
    """A Llama's next token, in float64, a head at a time, and with no cache."""

    def norm(x, weight):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-5) * weight

    def rotate(head):
        angles = np.outer(np.arange(len(head)), 10_000.0 ** (-np.arange(32) / 32))
        even, odd, cos, sin = head[:, 0::2], head[:, 1::2], np.cos(angles), np.sin(angles)
        return np.hstack([even * cos - odd * sin, even * sin + odd * cos])

    x = model.embedding.numpy()[tokens].astype(np.float64)
    for layer in model.layers:
        first_norm, qkv, output, second_norm, gate_up, down = (each.numpy() for each in layer)
        heads = np.split(norm(x, first_norm) @ qkv.T, 12, axis=1)
        queries, keys, values = heads[:6], heads[6:9], heads[9:]
        mixed = []
        for index, query in enumerate(queries):
            weights = np.tril(np.exp(rotate(query) @ rotate(keys[index // 2]).T / 8))
            mixed.append(weights / weights.sum(axis=1, keepdims=True) @ values[index // 2])
        x = x + np.hstack(mixed) @ output.T
        gate, up = np.split(norm(x, second_norm) @ gate_up.T, 2, axis=1)
        x = x + (gate / (1 + np.exp(-gate)) * up) @ down.T
    return int(np.argmax(model.head.numpy() @ norm(x[-1], model.norm.numpy()).astype(np.float32)))


@pytest.fixture(scope="module")
def llama():
    pytest.importorskip("torch")
    from commlib.bench.worker.generation import llama

    return llama


@pytest.fixture(scope="module")
def whole(llama):
    return llama.Llama(SHAPE, llama.Group())


@pytest.fixture(scope="module")
def expected(whole):
    texts = PROMPTS.tolist()
    for _ in range(TOKENS):
        for text in texts:
            text.append(next_token(whole, text))
    return [text[-TOKENS:] for text in texts]


def text_of(model):
    import torch

    return torch.stack(list(model.generate(torch.tensor(PROMPTS), TOKENS)), dim=1).tolist()


@pytest.mark.parametrize("threads", [1, 2])
def test_one_process_generates_what_numpy_does(whole, expected, threads, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    assert text_of(whole) == expected
    # A text that repeats one token would hide a wrong sum.
    assert all(len(set(text)) == TOKENS for text in expected)


def test_the_number_of_parameters(whole):
    weights = [whole.embedding, whole.norm, whole.head, *sum(whole.layers, ())]
    assert SHAPE.parameters == sum(each.numel() for each in weights)


def test_the_text_of_three_ranks_is_the_same_unless_a_sum_is_left_out(llama, expected):
    barrier, parts, left_out = threading.Barrier(3, timeout=300), [None] * 3, []

    class Threads(llama.Group):
        def __init__(self, rank):
            self.rank, self.size, self.sums = rank, 3, 0

        def all_gather(self, x):
            parts[self.rank] = x
            barrier.wait()
            gathered = parts.copy()
            barrier.wait()
            return gathered

        def all_reduce(self, x):
            self.sums += 1
            gathered = self.all_gather(x)
            return gathered[0] if self.sums % (2 * SHAPE.layers) in left_out else sum(gathered)

    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda rank: llama.Llama(SHAPE, Threads(rank)), range(3)))
        assert list(pool.map(text_of, models)) == [expected] * 3
        left_out.append(0)
        assert expected not in list(pool.map(text_of, models))


class Scripted:
    """Two steps take `seconds` on the slower rank. In each, one rank waits 2 ms for the other."""

    def __init__(self, ranks, seconds, last_text=((1, 2, 3),)):
        self.ranks, self.seconds, self.last_text = ranks, seconds, last_text

    def call(self, method, timeout, **arguments):
        if self.seconds is None:
            raise WorkersError("too slow")
        common = {"rank": 0, "size": self.ranks, "version": "1", "prompt_seconds": 0.5}
        first = {"text": ((1, 2, 3),), "seconds": 0.001, "calls": [0.001, 0.003]}
        last = {"text": self.last_text, "seconds": self.seconds, "calls": [0.003, 0.001]}
        return [common | first, common | last][-self.ranks :]

    def pause(self):
        pass

    def close(self, failed):
        return set()


def scripted_report(**changes):
    scripts = {"1 thread": [0.08], "2 threads": [0.05], "commlib": [0.02]}
    scripts |= {"bound": [0.1], "unbound": [0.04], **changes}

    def start(plan, candidate, setting):
        name = candidate.name if candidate.name in scripts else setting.name
        return Scripted(plan.ranks, *scripts[name])

    workload, plan = Generation(batch=4, tokens=2), Plan(rounds=3)
    with Harness(plan, workload.candidates(plan), start_workers=start) as harness:
        return workload.report(workload.measure(harness, progress.hidden))


def lines_of(report, capsys):
    report.show()
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_rate_is_compared_with_gloo_s_best_setting(capsys):
    report = scripted_report()
    assert report.passed
    assert "commlib 400 2.00x 10.0 2.00 1.00 500" in lines_of(report, capsys)


@pytest.mark.parametrize(("key", "label"), [("commlib", "commlib"), ("bound", "Gloo (bound)")])
def test_another_text_on_one_rank_fails_the_run(key, label, capsys):
    report = scripted_report(**{key: [0.02, ((1, 2, 4),)]})
    assert not report.passed
    assert f"{label} WRONG" in lines_of(report, capsys)


def test_only_a_peer_may_fail():
    report = scripted_report(bound=[None], unbound=[None])
    assert report.passed
    assert report.notes == ["Gloo (bound) failed: too slow", "Gloo (unbound) failed: too slow"]
    assert not scripted_report(commlib=[None]).passed
    with pytest.raises(UnavailableError, match=r"one process \(1 thread\) failed: too slow"):
        scripted_report(**{"1 thread": [None]})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--width=200", "width must be a multiple of 128, not 200"),
        ("-n3", "3 ranks cannot share 8 key-value heads equally: make --width a multiple of 384"),
        ("--tokens=0", "tokens must be"),
    ],
)
def test_bad_options(flag, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "generate", flag])
    assert message in capsys.readouterr().err


@pytest.mark.thorough
def test_all_candidates_generate_the_same_text(llama, capsys):
    sizes = ["--layers=2", "--width=256", "--batch=2", "--tokens=3", "--rounds=2"]
    assert main(["bench", "generate", *sizes, "--json=-"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["notes"] == []
    assert np.shape(document["text"]) == (2, 4)
    names = [series["name"] for series in document["series"]]
    assert names == ["one process", "one process", "commlib", "Gloo", "Gloo"]
    for series in document["series"][2:]:
        kinds = "without_waiting", "in_collectives", "step"
        for least, waiting, step in zip(*(series[f"{kind}_rounds"] for kind in kinds), strict=True):
            assert 0 < least <= waiting < step
