"""Files that an earlier release wrote still open, and training goes on from them."""

import importlib.util
import json
import pickle

import numpy as np
import pytest
from stored import write
from stored.write import FOLDER

import commlib
from commlib.communicator import tuning
from commlib.status import divergence, flight_record

_TO_TENSOR = {
    "torch": lambda torch, x: torch.tensor(x),
    "keras": lambda keras, x: keras.ops.convert_to_tensor(x),
    "tensorflow": lambda tf, x: tf.constant(x),
    "jax": lambda jax, x: jax.numpy.asarray(x),
}


def read_json(name):
    return json.loads((FOLDER / name).read_text())


def read_pickle(name):
    return pickle.loads((FOLDER / name).read_bytes())


@pytest.fixture
def on_two_ranks(pool):
    return lambda **settings: pool.on_ranks("shm", 2, **settings)


def test_flight_records_show_where_the_ranks_diverged():
    records = {rank: read_json(f"flight-record/rank{rank}.json") for rank in range(2)}
    headline, first, second = divergence(records)
    assert "diverged at collective #2" in headline
    assert first.split()[:2] == ["rank", "0"]
    assert first.endswith("#2 allreduce(max) int32[4]")
    assert second.endswith("#2 allreduce(max) int32[5]")


def test_a_new_flight_record_has_the_stored_keys(on_two_ranks):
    @on_two_ranks()
    def records(comm):
        comm.barrier()
        return flight_record()

    old, new = read_json("flight-record/rank0.json"), records[0]
    assert new["version"] == old["version"]
    for key in "communicators", "calls":
        old, new = old[key][-1], new[key][-1]
        assert new.keys() >= old.keys()


def test_a_tuning_file_keeps_its_thresholds():
    assert tuning.read(str(FOLDER / "tuning.json")) == write.THRESHOLDS
    commlib.init(tuning=FOLDER / "tuning.json").close()


@pytest.mark.parametrize("codec", write.COMPRESSORS)
def test_a_compressor_goes_on_from_its_pickle_and_its_state(on_two_ranks, codec):
    @on_two_ranks()
    def results(comm):
        compressor = read_pickle(f"compressors/{codec}.pkl")
        with np.load(FOLDER / f"compressors/{codec}-{comm.rank}.npz") as state:
            compressor.load_state_dict(state)
            np.testing.assert_equal(compressor.state_dict(), dict(state))
        return repr(compressor), compressor.allreduce(comm, write.gradient(3, comm.rank), name="w")

    with np.load(FOLDER / f"compressors/{codec}-next.npz") as expected:
        for shown, result in results:
            assert shown.startswith(f"Compression.{codec}(")
            assert all(f"{k}={v!r}" in shown for k, v in write.COMPRESSORS[codec].items())
            np.testing.assert_allclose(result, expected["result"], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("adapter", _TO_TENSOR)
def test_pickled_casts_still_cast(pool, adapter):
    if importlib.util.find_spec(adapter) is None:
        pytest.skip(f"{adapter} is not installed")

    # On a rank, so that pytest's own process gets none of the frameworks' threads.
    @pool.on_ranks("shm", 1, connect=False)
    def _(_):
        x = _TO_TENSOR[adapter](importlib.import_module(adapter), np.float32([1.5, -2.0]))
        casts = read_pickle(f"compressors/casts-{adapter}.pkl")
        for name, dtype in ("none", "float32"), ("fp16", "float16"), ("bf16", "bfloat16"):
            sent, context = casts[name].compress(x)
            assert str(getattr(sent.dtype, "name", sent.dtype)).removeprefix("torch.") == dtype
            restored = casts[name].decompress(sent, context)
            assert (restored.dtype, list(map(float, restored))) == (x.dtype, [1.5, -2.0])


def test_pickled_algorithms_keep_their_options():
    algorithms = importlib.import_module("commlib.training.algorithms")
    expected = {name: getattr(algorithms, name)(**each) for name, each in write.ALGORITHMS.items()}
    assert read_pickle("algorithms/objects.pkl") == expected


@pytest.mark.parametrize("name", write.ALGORITHMS)
def test_an_algorithm_goes_on_from_its_checkpoint(on_two_ranks, name):
    pytest.importorskip("torch")

    @on_two_ranks(connect=False)
    def weights(rank):
        import commlib.torch as hvd

        hvd.init()
        found = write.resume(read_pickle("algorithms/objects.pkl")[name], rank)
        hvd.shutdown()
        return found

    np.testing.assert_allclose(weights, [read_json("algorithms/next.json")[name]] * 2, atol=1e-5)


def test_a_sampler_yields_the_rest_of_its_epoch(on_two_ranks):
    stored = read_json("sampler.json")

    @on_two_ranks(connect=False)
    def rest(_):
        from commlib import elastic

        elastic.init()
        sampler = elastic.ElasticSampler(range(20))
        sampler.load_state_dict(stored["state"])
        assert sampler.state_dict() == stored["state"]
        sampler.set_epoch(3)
        indices = list(sampler)
        elastic.shutdown()
        return indices

    assert sorted(np.concatenate([*stored["used_by_rank"], *rest])) == list(range(20))


def test_a_whole_module_with_sync_batch_norm_loads():
    torch = pytest.importorskip("torch")
    layer = torch.load(FOLDER / "sync-batch-norm.pt", weights_only=False)
    assert type(layer) is importlib.import_module("commlib.torch").SyncBatchNorm
    assert layer.momentum == 0.25
    assert layer.eval()(torch.tensor([[1.0, 2.0]])).tolist() == [[0.0, 0.0]]
