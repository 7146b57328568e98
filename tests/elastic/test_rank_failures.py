"""Jobs with no launcher, which go on after rank failures."""

import logging.handlers
import os
import signal
import warnings
from collections import Counter

import numpy as np
import pytest
from harness import SHORT_TIMEOUT

import commlib
from commlib import elastic
from commlib.training.compression import Lossy
from commlib.training.elastic import state as state_module


@pytest.mark.parametrize(("victim", "transport"), [(0, "shm"), (2, "tcp"), (1, "mixed")])
def test_training_goes_on_from_the_last_commit(survivors, die_if, victim, transport):
    @survivors(4, [victim], transport)
    def results(me):
        elastic.init()
        entries, resets = [], []

        @elastic.run
        def train(state, last, *, every):
            entries.append((state.step, elastic.rank(), elastic.size()))
            while state.step < last:
                die_if(me == victim and state.step == 7)
                state.total += elastic.allreduce(np.full(2, 10.0**me), elastic.Sum)
                state.step += 1
                if state.step % every == 0:
                    state.commit()
            return state.total.tolist()

        state = elastic.ObjectState(total=np.full(2, 0.5 + me), step=0)
        state.register_reset_callbacks([lambda: resets.append(elastic.size())])
        return train(state, 10, every=3), entries, resets, elastic.local_rank()

    left = [rank for rank in range(4) if rank != victim]
    expected = 0.5 + 6 * 1111 + 4 * (1111 - 10**victim)
    for rank, (total, entries, resets, local_rank) in enumerate(results):
        assert total == [expected] * 2
        assert entries == [(0, left[rank], 4), (6, rank, 3)]
        assert resets == [3]
        assert transport == "mixed" or local_rank == left[rank]


@pytest.mark.parametrize(("late", "resumed"), [(None, 3), (2, 2)])
def test_a_torn_commit_counts_if_all_survivors_saved_it(survivors, die_if, late, resumed):
    @survivors(3, [0])
    def results(me):
        elastic.init()
        entries = []

        @elastic.run
        def train(state):
            entries.append(state.step)
            while state.step < 4:
                state.step += 1
                if state.step == 3 and len(entries) == 1:
                    elastic.barrier()
                    die_if(me == 0)
                    if me == late:
                        elastic.barrier()  # which fails before it has saved
                state.commit()

        train(elastic.ObjectState(step=0))
        return entries

    assert results == [[0, resumed]] * 2


@pytest.mark.parametrize("moment", ["shrink", "callback", "commit"])
def test_a_second_death_during_the_recovery(survivors, die_if, moment):
    @survivors(4, [0, 1])
    def results(me):
        elastic.init()

        def die(*_, **__):
            die_if(True)

        @elastic.run
        def train(state):
            while state.step < 5:
                if state.step == 2 and me == 1:
                    if moment == "shrink":
                        commlib.Communicator.shrink = die
                    elif moment == "commit":
                        state_module._have_hosts_changed = die
                    else:
                        state.register_reset_callbacks([die])
                die_if(state.step == 2 and me == 0)
                state.sizes.append(int(elastic.allreduce(1, elastic.Sum)))
                state.step += 1
                state.commit()
            return state.sizes

        return train(elastic.ObjectState(sizes=[], step=0))

    assert results == [[4, 4, 2, 2, 2]] * 2


def test_a_death_before_the_first_synchronization(survivors, die_if):
    @survivors(3, [0])
    def results(me):
        elastic.init()
        elastic.barrier()
        die_if(me == 0)
        return elastic.run(lambda state: (state.owner, elastic.size()))(
            elastic.ObjectState(owner=me)
        )

    assert results == [(1, 2)] * 2


def test_a_recovery_is_logged_unless_the_level_hides_it(survivors, die_if):
    @survivors(3, [2])
    def results(me):
        if me == 1:
            os.environ["HOROVOD_LOG_LEVEL"] = "FATAL"
        logging.getLogger("commlib").addHandler(handler := logging.handlers.BufferingHandler(99))
        elastic.init()
        elastic.barrier()
        die_if(me == 2)
        elastic.run(lambda _: None)(elastic.ObjectState())
        return [(record.rank, record.getMessage()) for record in handler.buffer]

    (failure, resumption), hidden = results
    assert failure[1].startswith("rank 2 died")
    assert resumption == (0, "training goes on from the start, on 2 ranks")
    assert hidden == []


def test_work_that_all_survivors_have_finished_is_not_done_again(survivors, die_if):
    @survivors(3, [1])
    def results(me):
        elastic.init()
        calls = []

        @elastic.run
        def train(state):
            calls.append(elastic.size())
            elastic.barrier()
            die_if(me == 1)
            return me

        return train(elastic.ObjectState()), calls, int(elastic.allreduce(1, elastic.Sum))

    assert results == [(0, [3], 2), (2, [3], 2)]


def test_a_frozen_rank_is_dropped_and_told_so(new_job):
    job = new_job(3)

    def body(me):
        os.environ["COMMLIB_HEARTBEAT_TIMEOUT"] = str(SHORT_TIMEOUT)
        elastic.init()

        @elastic.run
        def train(state):
            if me == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            return int(elastic.allreduce(1, elastic.Sum))

        try:
            return train(elastic.ObjectState())
        except commlib.ExcludedError:
            return "out"

    job.start(body, connect=False)
    assert job.results([0, 2]) == [2, 2]
    os.kill(job.pid(1), signal.SIGCONT)
    assert job.results([1]) == ["out"]
    assert "training goes on from the start, on 2 ranks" in job.stderr(0)


def test_a_programs_own_errors_are_not_swallowed(survivors, die_if):
    @survivors(4, [3])
    def results(me):
        elastic.init()

        @elastic.run
        def disagree(state):
            elastic.allreduce(np.ones(me + 1))

        with pytest.raises(commlib.MismatchError):
            disagree(elastic.ObjectState())

        @elastic.run
        def train(state):
            die_if(me == 3)
            try:
                elastic.barrier()
            except commlib.PeerLostError as error:
                if me == 0:
                    raise KeyError(f"PeerLostError: {error}") from error
            if me == 1:
                raise KeyError("mine")
            return [][0]

        with pytest.raises(LookupError) as caught:
            train(elastic.ObjectState())
        return caught.type

    assert results == [KeyError, KeyError, IndexError]


def test_every_sample_is_used_once_in_each_epoch(survivors, die_if):
    @survivors(4, [1, 3])
    def results(me):
        elastic.init()

        @elastic.run
        def train(state):
            while state.epoch < 3:
                state.sampler.set_epoch(state.epoch)
                mine = list(state.sampler)
                for number, start in enumerate(range(0, len(mine), 4)):
                    batch = elastic.allgather(mine[start : start + 4])
                    die_if((me, state.epoch, number) in [(1, 0, 3), (3, 1, 4)])
                    state.used[state.epoch] += batch.tolist()
                    state.sampler.record_batch(number, 4)
                    if number % 2:
                        state.commit()
                state.epoch += 1
            return state.used

        sampler = elastic.ElasticSampler(range(101), seed=me)
        return train(elastic.ObjectState(sampler=sampler, epoch=0, used=[[], [], []]))

    assert results[0] == results[1]
    for used, size in zip(results[0], [3, 2, 2], strict=True):
        assert set(Counter(used)) == set(range(101))
        assert len(used) - 101 < size
    assert results[0][1][:20] != results[0][2][:20]


def test_a_subclass_with_its_own_methods_gets_rank_0s_commit(survivors, die_if):
    @survivors(3, [1])
    def results(me):
        class Own(elastic.ObjectState):
            extra = saved = 0

            def save(self):
                self.saved = self.extra
                super().save()

            def restore(self):
                self.extra = self.saved
                super().restore()

            def sync(self):
                self.extra = elastic.broadcast_object(self.extra)
                super().sync()

        elastic.init()
        entries = []

        @elastic.run
        def train(state):
            entries.append((state.step, state.extra))
            while state.step < 3:
                state.step, state.extra = state.step + 1, state.extra + 10
                if state.step == 2 and len(entries) == 1:
                    elastic.barrier()
                    die_if(me == 1)
                    if me == 2:
                        elastic.barrier()
                state.commit()

        train(Own(step=0))
        return entries

    assert results == [[(0, 0), (2, 20)]] * 2


def test_process_sets_keep_those_of_their_ranks_that_exist(survivors, die_if):
    @survivors(4, [0])
    def results(me):
        sets = [elastic.ProcessSet(ranks) for ranks in ([0, 2], [1, 2, 3], [3])]
        elastic.init(process_sets=sets)

        @elastic.run
        def train(state):
            inner = elastic.add_process_set([0, 1])
            die_if(me == 0)
            # Ranks 1 and 3 wait here for rank 2, which sees the failure in the first set.
            sums = [
                int(elastic.allreduce(10**me, elastic.Sum, process_set=each))
                for each in [*sets, inner]
                if each.included()
            ]
            elastic.barrier()
            return sums, [(each.process_set_id, each.ranks) for each in [*sets, inner]]

        return train(elastic.ObjectState())

    assert [sums for sums, _ in results] == [[1010, 110], [1100, 110], [1010, 1100]]
    assert results[0][1] == [(1, [0, 2]), (2, [1, 2]), (3, []), (4, [0, 1])]


@pytest.mark.parametrize("op", ["mean", "sum"])
def test_residuals_go_back_with_the_commit_and_outlast_the_change(survivors, die_if, op):
    @survivors(3, [0])
    def results(me):
        from commlib.training import lossy

        warnings.simplefilter("error")
        elastic.init()
        compressor = Lossy.topk(0.25, min_bytes=0)
        owed = []

        def reduce(x):
            how = {"op": elastic.Average if op == "mean" else elastic.Sum, "name": "x"}
            return lossy.allreduce([x], compressor=compressor, keys="x", names="x", **how).wait()[0]

        @elastic.run
        def train(state):
            if elastic.size() == 3:
                rng = np.random.default_rng(me)
                reduce(rng.normal(size=3072).astype(np.float32))
                owed.append(compressor.state_dict())
                state.commit()
                reduce(np.full(3072, 100, np.float32))
                die_if(me == 0)
                elastic.barrier()
            # With no new gradients, all that was held back comes out.
            return sum(reduce(np.zeros(3072, np.float32)) for _ in range(12))

        return train(elastic.ObjectState()), owed[0]

    expected = np.zeros(3072)
    for rank, (_, owed) in enumerate(results, 1):
        expected += owed["residual/x"] / (3 if op == "mean" else 1)
        expected[1024 * rank : 1024 * (rank + 1)] += owed["owned/x"]
    assert np.abs(expected).mean() > 0.1
    np.testing.assert_allclose(results[0][0], expected, atol=1e-5)
