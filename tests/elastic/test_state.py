"""States and samplers in a job of one, and the choice of a commit."""

import copy
import json
import threading

import numpy as np
import pytest

from commlib import elastic
from commlib.training.elastic import commits
from commlib.training.elastic.commits import CommitId, HeldCommits


@pytest.fixture(autouse=True)
def single_rank():
    elastic.init()
    yield
    elastic.shutdown()


def test_a_commit_is_a_copy_however_often_it_is_restored():
    state = elastic.ObjectState(tree={"w": np.arange(6.0).reshape(2, 3).T}, rule=lambda x: x + 1)
    state.tree["w"] += 1
    expected = copy.deepcopy(state.tree)
    state.commit()
    for _ in range(2):
        state.tree["w"] *= 7
        state.rule = None
        state.restore()
        np.testing.assert_array_equal(state.tree["w"], expected["w"])
        assert state.rule(1) == 2


def test_an_object_with_a_state_dict_is_restored_in_place():
    sampler = elastic.ElasticSampler(range(10), shuffle=False)
    state = elastic.ObjectState(sampler=sampler)
    sampler.record_batch(0, 4)
    state.commit()
    sampler.record_batch(1, 4)
    state.sampler = None
    state.restore()
    assert state.sampler is sampler
    assert list(sampler) == [4, 5, 6, 7, 8, 9]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="the state's 'lock' cannot be pickled"):
        elastic.ObjectState(lock=threading.Lock())
    with pytest.raises(ValueError, match="has its own 'commit'"):
        elastic.ObjectState(commit=3)
    with pytest.raises(TypeError, match="must be a State"):
        elastic.run(print)({})
    with pytest.raises(TypeError, match="must be callable"):
        elastic.ObjectState().register_reset_callbacks([1])
    with pytest.raises(ValueError, match="batch_size must be at least 0"):
        elastic.ElasticSampler([]).record_batch(0, -1)


def test_set_epoch_starts_again_unless_that_epoch_was_just_restored():
    sampler = elastic.ElasticSampler(range(10))
    whole = list(sampler)
    sampler.record_batch(0, 4)
    sampler.load_state_dict(sampler.state_dict())
    sampler.set_epoch(0)
    assert list(sampler) == whole[4:]
    sampler.set_epoch(0)
    assert list(sampler) == whole


def test_version_1_of_a_samplers_state():
    saved = json.loads('{"version": 1, "epoch": 3, "processed_num": 4, "seed": 7, "length": 10}')
    sampler = elastic.ElasticSampler(range(10))
    sampler.load_state_dict(saved)
    assert list(sampler) == np.random.RandomState([0, 7, 3]).permutation(10)[4:].tolist()
    assert sampler.state_dict() == saved
    sampler.load_state_dict({key: np.array(value) for key, value in saved.items()})  # as np.load's
    assert json.loads(json.dumps(sampler.state_dict())) == saved
    for change, message in [({"version": 2}, "version 2"), ({"length": 11}, "of 11 samples")]:
        with pytest.raises(ValueError, match=message):
            sampler.load_state_dict(saved | change)


def test_a_rank_that_missed_a_completed_commit_is_no_source():
    old, new, torn = CommitId(1, 8), CommitId(2, 7), CommitId(2, 8)
    all_held = [HeldCommits([old], old), HeldCommits([new, torn], new), HeldCommits([], None)]
    assert commits.latest_of_each(all_held) == {1: torn}
    assert commits.next_reset_count(all_held) == 3


def test_what_is_restored_in_place_cannot_hide_in_a_container():
    class Model:
        state_dict = load_state_dict = dict

    with pytest.raises(TypeError, match="'heads' holds a Model"):
        elastic.ObjectState(heads={"left": [1, Model()]})
