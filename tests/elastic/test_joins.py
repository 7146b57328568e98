"""Ranks that join and leave, under the launcher."""

import dataclasses
import os
import queue
import time

import numpy as np
import pytest
from harness import wait_until

import commlib
from commlib import elastic
from commlib.rendezvous.elastic import connection
from commlib.rendezvous.elastic_protocol import Joined
from commlib.training import basics


def until_there_are(size, state):
    while elastic.size() != size:
        state.check_host_updates()
        time.sleep(0.02)


def test_a_newcomer_takes_the_state_and_gives_none(launch, die_if):
    def body():
        pair = elastic.ProcessSet([0, 2])
        elastic.init(process_sets=[pair])
        first, is_newcomer = elastic.rank(), basics.session().is_newcomer
        resets = []
        if is_newcomer:
            assert (pair.rank(), pair.size()) == (1, 2)
            with pytest.raises(commlib.CommError, match="cannot communicate before it is there"):
                elastic.barrier()

        def double():
            state.rate *= 2
            resets.append(elastic.size())

        @elastic.run
        def train(state):
            if not state.step:
                state.step, state.own = 1, first
                state.commit()
                die_if(first == 0)
                elastic.barrier()
            state.uncommitted = state.uncommitted or elastic.size()
            until_there_are(3, state)
            return pair.included() and int(elastic.allreduce(1, elastic.Sum, process_set=pair))

        weights = np.full(100_000, -1 if is_newcomer else 5)
        state = elastic.ObjectState(step=0, own=None, uncommitted=0, rate=1, weights=weights)
        state.register_reset_callbacks([double])
        pairs = train(state)
        assert (state.weights == 5).all()
        assert state.rate == 2 ** len(elastic.broadcast_object(resets))
        return pairs, state.own, state.uncommitted, elastic.local_rank(), resets

    assert launch(body, 3, min_np=2) == [
        (2, 1, 2, 1, [2, 3]),
        (False, 2, 2, 2, [2, 3]),
        (2, 1, 2, 0, []),
    ]


def test_below_the_minimum_no_step_is_taken(launch, die_if):
    def body():
        elastic.init()
        is_victim = elastic.rank() == 0

        @elastic.run
        def train(state):
            while len(state.sizes) < 4:
                die_if(is_victim and len(state.sizes) == 2)
                state.sizes.append(int(elastic.allreduce(1, elastic.Sum)))
                state.commit()
            return state.sizes

        return train(elastic.ObjectState(sizes=[]))

    assert launch(body, 2, min_np=2) == [[2] * 4] * 2


def test_a_newcomer_that_is_left_alone_says_so(launch, die_if):
    def body():
        elastic.init()
        state = elastic.ObjectState(step=0)
        # The last rank with the state dies as it is about to pass it on.
        state.register_reset_callbacks([lambda: die_if(elastic.size() == 2)])

        @elastic.run
        def train(state):
            die_if(elastic.rank() == 1)
            elastic.barrier()
            until_there_are(2, state)

        train(state)

    with pytest.raises((commlib.RankError, commlib.CommError), match="no rank has the training"):
        launch(body, 2, min_np=1)


def test_a_host_that_is_taken_away_costs_no_step(launch, tmp_path):
    script, slots = tmp_path / "discover", tmp_path / "slots"
    script.write_text(f"#!/bin/sh\ncat '{slots}'\n")
    script.chmod(0o755)
    slots.write_text("localhost:3\n")

    def body():
        elastic.init()
        steps = []

        @elastic.run
        def train(state):
            if elastic.size() == 3 and elastic.rank() == 0:
                slots.with_suffix(".new").write_text("localhost:2\n")
                os.replace(slots.with_suffix(".new"), slots)
            while elastic.size() == 3:
                state.step += 1
                steps.append(state.step)
                state.check_host_updates()
                time.sleep(0.02)
            return state.step == len(steps) > 0

        return train(elastic.ObjectState(step=0))

    assert launch(body, 3, min_np=2, host_discovery_script=str(script)) == [True, True]


def test_a_reset_callback_that_communicates_is_an_error_and_no_hang(launch, die_if):
    def body():
        def callback():
            try:
                elastic.barrier()
            except commlib.CommError as error:
                state.errors.append(str(error))

        elastic.init()
        state = elastic.ObjectState(errors=[])
        state.register_reset_callbacks([callback])

        @elastic.run
        def train(state):
            die_if(connection().worker == 1)
            while not state.errors:
                state.check_host_updates()
                time.sleep(0.02)
            return state.errors

        return train(state)

    for (error,) in launch(body, 2, min_np=1):
        assert error.startswith("a reset callback cannot communicate")


def test_a_death_may_be_heard_before_the_survivor_has_joined(launch, die_if, tmp_path):
    def body():
        driver = connection()
        send = driver._send

        def send_after_the_death(message):
            if isinstance(message, Joined) and driver.worker == 0:
                (tmp_path / "connected").touch()
                wait_until(lambda: 1 in driver._dead)
                time.sleep(0.5)
            send(message)

        driver._send = send_after_the_death
        commlib.init()
        wait_until((tmp_path / "connected").exists)
        time.sleep(0.5 * driver.worker)  # so that the driver has read this worker's Joined
        die_if(driver.worker == 1)
        return driver.worker

    assert launch(body, 2, min_np=1) == [0]


def test_a_shrink_may_be_heard_before_the_dropped_worker_has_joined(launch, die_if, tmp_path):
    def body():
        driver, withheld = connection(), []
        send = driver._send
        if driver.worker == 0:
            driver._send = lambda each: (withheld.append if type(each) is Joined else send)(each)
        comm = commlib.init()
        comm.barrier()
        if driver.worker == 0:
            comm.close()
            wait_until((tmp_path / "reported").exists)
            time.sleep(0.5)  # so that the driver has read the report
            send(*withheld)
            time.sleep(0.5)
            die_if(True)
        with pytest.raises(commlib.PeerLostError):
            comm.barrier()
        assert driver.report(comm.shrink().members)
        (tmp_path / "reported").touch()
        wait_until(lambda: 0 in driver._dead)
        return driver.worker

    assert launch(body, 2, min_np=1) == [1]


def test_a_newcomer_is_not_taken_into_another_function(launch, die_if, tmp_path):
    def body():
        elastic.init()
        state = elastic.ObjectState()

        @elastic.run
        def warm(state):
            pass

        @elastic.run
        def main(state):
            die_if(connection().worker == 1)
            while not (tmp_path / "refused").is_symlink():
                state.check_host_updates()
                time.sleep(0.02)

        try:
            warm(state)
        except commlib.CommError as error:
            os.symlink(str(error), tmp_path / "refused")
            raise
        main(state)

    launch(body, 2, min_np=1)
    assert "in warm(), but the others are in main()" in os.readlink(tmp_path / "refused")


@pytest.mark.thorough
def test_the_same_stall_twice_is_the_programs_own(launch):
    def body():
        elastic.init()
        # Only the engine's own limit is short. The variable would also limit the start-up.
        session, negotiator = basics.session(), elastic.global_process_set.negotiator()
        session.options = negotiator.options = dataclasses.replace(session.options, timeout=1)
        stall = elastic.run(lambda _: elastic.allreduce(np.ones(1), name=str(elastic.rank())))
        stall(elastic.ObjectState())

    with pytest.raises(commlib.RankError, match="timed out after 1 s"):
        launch(body, 2, min_np=2, cooldown_range=(600, 600))


def test_the_launcher_confirms_a_death(launch, die_if):
    def body():
        heard = queue.SimpleQueue()
        commlib.Communicator._confirm_death = lambda comm, member: heard.put(member)
        elastic.init()
        die_if(connection().worker == 1)
        return heard.get(timeout=100)

    assert launch(body, 2, min_np=1, cooldown_range=(600, 600)) == [1]
