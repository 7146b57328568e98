"""Operations find each other by name, whatever the order and the thread."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import assert_same, wait_until
from mapped_memory import direct_bytes

import commlib
from commlib.training import basics, collectives
from commlib.training.basics import Max, Min, Product, Sum


def total(value, **options):
    return collectives.allreduce([np.full(3, value)], op=Sum, **options)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_any_order_of_submission(on_engine, size):
    @on_engine(size)
    def _(rank):
        rng = random.Random(rank)
        for _ in range(5):
            operations = {}
            for n in rng.sample(range(30), 30):
                operations[n] = total(n * (rank + 1), name=f"t{n}")
                if rng.random() < 0.5:
                    operations[n].in_background()
            for n, operation in operations.items():
                assert_same(operation.wait()[0], np.full(3, n * size * (size + 1) // 2))


def test_threads_that_wait_in_opposite_orders(on_engine):
    @on_engine(2)
    def _(rank):
        def work(n):
            time.sleep(0.01 * (n if rank else 5 - n))
            return [total(n, name=f"{n}.{step}").wait()[0][0] for step in range(50)]

        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(work, range(6))) == [[2 * n] * 50 for n in range(6)]


def test_an_operation_advances_while_nobody_waits(on_engine):
    @on_engine(2)
    def _(rank):
        operation = total(1).in_background()
        wait_until(lambda: operation.done)
        assert operation.wait()[0][0] == 2


def test_a_barrier_passes_an_unmatched_operation_whose_name_stays_taken(on_engine):
    @on_engine(2)
    def _(rank):
        if rank == 0:
            early = total(1, name="x").in_background()
            with pytest.raises(ValueError, match="allreduce 'x' is still in flight"):
                total(1, name="x")
        basics.barrier()
        assert (early if rank == 0 else total(1, name="x")).wait()[0][0] == 2


def test_ready_operations_run_by_priority(on_engine):
    @on_engine(2)
    def _(rank):
        # A new job has no background thread, which could announce one before the other is made.
        basics.shutdown()
        basics.init()
        x = np.ones(1)
        # In place on one array: (1 + 1) * (1 + 1), or else 1 * 1 + 1 * 1.
        last = collectives.allreduce([x], outs=[x], op=Product, name="a", priority=-1)
        collectives.allreduce([x], outs=[x], op=Sum, name="b", priority=rank)
        last.wait()
        assert x[0] == 4


def test_a_mismatch_names_the_tensor_on_every_rank(on_engine):
    @on_engine(3)
    def _(rank):
        odd = rank == 2
        with pytest.raises(commlib.MismatchError) as caught:
            collectives.allreduce([np.ones(4 + odd, "float32")], name="fc.weight").wait()
        assert str(caught.value).splitlines()[:3] == [
            "the ranks disagree on allreduce 'fc.weight'",
            "  ranks 0-1  allreduce(op=Average) float32[4]",
            "  rank 2     allreduce(op=Average) float32[5]",
        ]
        group = [np.ones(2), np.ones(2, "int8" if odd else "float64")]
        with pytest.raises(commlib.MismatchError, match=r"number 1 is 'b' int8\[2\]"):
            collectives.allreduce(group, names=["a", "b"]).wait()
        with pytest.raises(commlib.MismatchError, match="number 1 is missing"):
            collectives.allgather([np.ones(2)] * (2 - odd)).wait()
        with pytest.raises(commlib.MismatchError, match=r"root_rank=1"):
            collectives.broadcast([np.ones(2)], int(odd)).wait()
        with pytest.raises(commlib.MismatchError, match=r"rank 2 +allgather"):
            (collectives.allgather if odd else collectives.allreduce)([np.ones(2)]).wait()
        with pytest.raises(commlib.MismatchError, match="'w' float32"):
            collectives.buffer("bucket", [("v", (1,)), ("w", (2 + odd,))], "float32").wait()
        assert total(1).wait()[0][0] == 3


def test_a_bad_argument_that_shows_late_keeps_the_ranks_in_step(on_engine):
    @on_engine(2)
    def _(rank):
        with pytest.raises(ValueError, match=r"root_rank must be one of the ranks \[0, 1\]"):
            collectives.broadcast([np.ones(2)], 5).wait()
        with pytest.raises(ValueError if rank else commlib.MismatchError, match="splits"):
            collectives.alltoall(np.ones(4), [2, 2 + rank]).wait()
        with pytest.raises(TypeError if rank else commlib.MismatchError, match="pickled"):
            basics.allgather_object(threading.Lock() if rank else 1)
        assert total(1).wait()[0][0] == 2


def test_joined_ranks_leave_the_result_alone(on_engine):
    @on_engine(3)
    def last_to_join(rank):
        for step in range(2 * rank):
            active = 2 if step < 2 else 1
            assert total(5).wait()[0][0] == 5 * active
            group = [np.full(2, 3.0), np.full(9000, 3.0), np.full(2, 3, "int8")]
            for op, expected in (
                (basics.Average, active),
                (Min, 3),
                (Max, 3),
                (Product, 3**active),
            ):
                assert [x[0] for x in collectives.allreduce(group, op=op).wait()] == [expected] * 3
            flat = np.ones(9000, "float32")
            assert collectives.allreduce([flat], outs=[flat], op=Sum).wait()[0][-1] == active
            with pytest.raises(commlib.MismatchError, match=r"ranks? 0(-1)? called join"):
                collectives.allgather([np.ones(2)]).wait()
        last = collectives.join().wait()
        assert total(1).wait()[0][0] == 3
        return last

    assert last_to_join == [2, 2, 2]


def test_a_fused_group_is_reduced_in_memory_that_peers_map(on_engine):
    @on_engine(3)
    def moved(rank):
        results = []
        for step in range(6):
            before = direct_bytes()
            group = [np.full(500, step + rank + n, ">f4" if n % 2 else "<f4") for n in range(200)]
            results.append(collectives.allreduce(group).wait())
        # The results are views of the fused buffers, none of which may have been used twice.
        for step, group in enumerate(results):
            assert all((x == step + 1 + n).all() for n, x in enumerate(group))
        return direct_bytes() - before

    assert sum(moved) > 0


def test_process_sets_run_side_by_side(on_engine):
    @on_engine(4)
    def _(rank):
        even, odd = basics.add_process_set([2, 0]), basics.add_process_set([1, 3])
        mine, other = (odd, even) if rank % 2 else (even, odd)
        assert (mine.rank(), mine.size(), mine.included()) == (rank // 2, 2, True)
        assert (other.rank(), other.size(), other.included()) == (-1, 2, False)
        everyone = total(1, name="x").in_background()
        assert total(rank, name="x", process_set=mine).wait()[0][0] == sum(mine.ranks)
        assert everyone.wait()[0][0] == 4
        assert basics.broadcast_object(rank, mine.ranks[1], process_set=mine) == mine.ranks[1]
        with pytest.raises(ValueError, match="not in ProcessSet"):
            total(1, process_set=other)
        for ranks, cause in (([0, 2], "already"), ([0, 9], "from 0 to 3"), ([1, 1], "twice")):
            with pytest.raises(ValueError, match=cause):
                basics.add_process_set(ranks)
        with pytest.raises(commlib.MismatchError, match=r"ranks=\(0,\)"):
            basics.add_process_set([rank])

        assert [basics.remove_process_set(s) for s in (even, odd, even)] == [True, True, False]
        assert not basics.remove_process_set(basics.global_process_set)
        with pytest.raises(ValueError, match="has not been added"):
            total(1, process_set=mine)


@pytest.mark.parametrize("name", [None, "loss"])
def test_a_bad_tensor_on_one_rank_fails_the_call_on_all(on_engine, name):
    @on_engine(2)
    def _(rank):
        for call in (collectives.allreduce, collectives.allgather):
            with pytest.raises(
                TypeError if rank else commlib.MismatchError, match="cannot be sent"
            ):
                call([np.array(["a"]) if rank else np.ones(1)], name=name).wait()
            assert (call([np.full(1, 7.0)], name=name).wait()[0] == 7).all()
