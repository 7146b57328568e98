"""Every way of making a sub-group, and what errors, warnings and `commlib status` say of one."""

import json
import os
import resource
import subprocess
from datetime import timedelta

import pytest
from harness import DEADLINE, SHORT_TIMEOUT, wait_until
from spawning import COMMLIB

from commlib import CommTimeoutError, MismatchError, PeerLostError

torch = pytest.importorskip("torch")
dist = torch.distributed


def assert_joins(group, ranks):
    assert dist.get_process_group_ranks(group) == ranks
    seen = [torch.zeros(1) for _ in ranks]
    dist.all_gather(seen, torch.tensor([float(dist.get_rank())]), group=group)
    assert [x.item() for x in seen] == ranks


def job_of(group):
    return group._sequences.cpu.comm.job


def test_every_kind_of_group_is_part_of_the_job_and_needs_no_store(on_three):
    @on_three
    def _(rank):
        from torch.distributed.device_mesh import init_device_mesh

        store = dist.group.WORLD.get_group_store()
        keys = store.num_keys()
        mesh = init_device_mesh("cpu", (1, 3), mesh_dim_names=("dp", "tp"))
        options = dist.ProcessGroupGloo._Options()
        made = [
            (dist.new_group(), [0, 1, 2]),
            (dist.new_group(use_local_synchronization=True), [0, 1, 2]),
            (mesh.get_group("dp"), [rank]),
            (mesh.get_group("tp"), [0, 1, 2]),
            (dist.new_subgroups(1)[0], [rank]),
            (dist.new_subgroups_by_enumeration([[0, 2], [1]])[0], [1] if rank == 1 else [0, 2]),
            (dist.new_group([2, 0], timedelta(minutes=5), "cpu:commlib"), [0, 2]),
            (dist.new_group([1, 2], pg_options=options, group_desc="last"), [1, 2]),
        ]
        for group, ranks in made:
            if rank in ranks:
                assert_joins(group, ranks)
                assert job_of(group) == job_of(dist.group.WORLD)
        assert store.num_keys() == keys
        for group in {id(group): group for group, _ in made}.values():
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
            assert_joins(dist.group.WORLD, [0, 1, 2])


def test_a_local_group_can_be_made_again_under_the_same_name(on_three):
    @on_three
    def _(rank):
        lasting = dist.new_group([0, 2])
        # Rank 1 is not in `lasting`, so some releases give it other names for the same group.
        for _ in range(3 * (rank > 0)):
            group = dist.new_group([1, 2], use_local_synchronization=True)
            assert_joins(group, [1, 2])
            dist.destroy_process_group(group)
        if rank != 1:
            assert_joins(lasting, [0, 2])
            dist.destroy_process_group(lasting)


def test_a_mismatch_gives_global_ranks_and_the_description_as_text(on_three):
    @on_three
    def messages(rank):
        group = dist.new_group([1, 2], group_desc="t\x1b[0m\np é\0{}")
        if rank == 0:
            return None
        with pytest.raises(MismatchError) as caught:
            dist.broadcast(torch.ones(1), src=rank, group=group)
        dist.destroy_process_group(group)
        return str(caught.value).replace(f"group {group.group_name} ", "group N ")

    for message in messages[1:]:
        title, *rows, _ = message.splitlines()
        assert title.endswith(r" of group N ('t\x1b[0m\np é\x00{}')")
        assert rows == [f"  rank {rank}  broadcast(root={rank}) float32[1]" for rank in (1, 2)]


def test_a_groups_timeout_names_the_global_rank(on_three):
    @on_three
    def _(rank):
        dist.barrier()
        group = dist.new_group([0, 2], timedelta(seconds=SHORT_TIMEOUT), group_desc="slow")
        if rank == 0:
            with pytest.raises(CommTimeoutError, match=r"for rank 2 in .*\('slow'\)") as caught:
                dist.barrier(group)
            assert caught.value.ranks == [2]
        dist.barrier()
        dist.destroy_process_group(group)

    warning = on_three.job.stderr(0).splitlines()[-1]
    assert "(rank 0): still waiting for rank 2 in collective" in warning
    assert "('slow')" in warning


def test_status_follows_a_wait_from_one_group_to_another(on_three, tmp_path):
    def work(rank):
        # More than the flight record has room for.
        idle = [dist.new_group() for _ in range(130)]
        first, second = (
            dist.new_group([0, 1], group_desc="a"),
            dist.new_group([1, 2], group_desc="b"),
        )
        if rank == 2:
            wait_until((tmp_path / "go").exists)
        for group in [[first], [second, first], [second]][rank]:
            dist.all_reduce(torch.ones(1), group=group)
        for group in [first, second, *idle]:
            dist.destroy_process_group(group)

    def status(*words):
        command = [*COMMLIB, "status", job, "--timeout", str(DEADLINE / 2), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def is_stuck():
        [found] = json.loads(status("--json"))["jobs"]
        waits = {wait["call"][:9]: wait["ranks"] for wait in found["waits"]}
        return len(found["waits"]) == 2 and waits.keys() == {"allreduce"}

    job = on_three(lambda rank: job_of(dist.group.WORLD))[0]
    ranks = on_three.start(work)
    try:
        wait_until(is_stuck)
        lines = status().splitlines()
    finally:
        (tmp_path / "go").touch()
        ranks.results()
    assert lines[0] == f"job {job}: 3 ranks on 1 host"
    assert "allreduce(sum) float32[1] of group " in lines[1]
    assert lines[4].endswith(" ('a'): ranks 0-1, waiting for rank 1")
    assert lines[5].endswith(" ('b'): ranks 1-2, waiting for rank 2")
    assert lines[-2:] == ["  and more groups", "Waiting for rank 2."]


@pytest.mark.parametrize("transport", ["tcp", pytest.param("shm", marks=pytest.mark.thorough)])
def test_a_thousand_used_groups_fit_1024_descriptors(on_two, tmp_path, transport):
    def work(rank):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        dist.destroy_process_group()
        os.environ["COMMLIB_TRANSPORT"] = transport
        dist.init_process_group("commlib", f"file://{tmp_path}/store", rank=rank, world_size=2)
        groups = [dist.new_group() for _ in range(1000)]
        most_threads = 0
        for i, group in enumerate(groups):
            dist.all_reduce(x := torch.tensor([i + rank]), group=group)
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
            assert x == 4 * i + 2
            most_threads = max(most_threads, len(os.listdir("/proc/self/task")))
        assert most_threads < 100
        dist.destroy_process_group()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        os.environ["COMMLIB_TRANSPORT"] = "shm"
        dist.init_process_group("commlib", f"file://{tmp_path}/next", rank=rank, world_size=2)

    on_two(work)


def test_a_group_under_another_back_end_names_global_ranks(on_three, tmp_path):
    def make(rank):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
        group = dist.new_group([1, 2], backend="commlib", group_desc="ours")
        if rank:
            assert_joins(group, [1, 2])
        if rank == 1:
            with pytest.raises(PeerLostError, match=r"rank 2 exited.*1 \('ours'\)") as caught:
                dist.all_reduce(torch.ones(1), group=group)
            assert caught.value.ranks == [2]
        dist.destroy_process_group(group)
        # Gloo gets no tensor: on PyTorch 2.7, freeing one as its group ends can deadlock.
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("commlib", f"file://{tmp_path}/next", rank=rank, world_size=3)

    on_three(make)
