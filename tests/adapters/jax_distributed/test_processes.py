"""Whole processes that start, fail and exit. Each test has ranks of its own."""

import json
import re
import signal
import textwrap
from pathlib import Path

import pytest
from mpi_job import LOOPBACK_ONLY, find_mpi
from spawning import ANNOUNCE, COMMLIB, eventually, python

pytest.importorskip("jax")

START = f"""
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
import commlib.jax.distributed as distributed
from sharded_jax import *
"""
INITIALIZED = START + "distributed.initialize()\nones = [np.ones(2)] * jax.device_count()\n"


def script(code, start=INITIALIZED):
    return start + textwrap.dedent(code)


def by_hand(spawn, size, code, start=INITIALIZED, **env):
    """No launcher stops these ranks, so each has to end by itself."""
    return [spawn.by_hand(script(code, start), rank, size, **env) for rank in range(size)]


def one_line(text):
    return " ".join(text.split())


def assert_told(ranks, words):
    """A rank that finds a mismatch has the details. Any other is told which rank that was."""
    errors = [one_line(process.finish(1).err) for process in ranks]
    assert any(words in error for error in errors), errors
    assert all(words in error or re.search(r"rank \d failed", error) for error in errors), errors
    assert not any("communicator" in error for error in errors), errors


def test_a_mismatch_names_the_ranks_and_ends_every_group(spawn):
    ranks = by_hand(
        spawn,
        3,
        """
        try:
            if rank < 2:
                run(psum, [np.ones(4 + rank)] * 2, mesh_of([0, 1]))
            else:
                run(psum, ones)
        except Exception as error:
            print(*str(error).rpartition("commlib: ")[2].split(), flush=True)
        # None exits before all have the error, and a later call must not find a wrong partner.
        Path(f"raised{rank}").touch()
        for each in range(3):
            wait_for(f"raised{each}")
        run(psum, ones)
        """,
    )
    for process in ranks:
        assert process.out.strip() in one_line(process.finish(1).err)
    assert_told(ranks, "rank 0 allreduce(sum) float32[4] rank 1 allreduce(sum) float32[5]")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("run(psum, ones, mesh_of([rank, 1 - rank]))", "rank 1 is in one of other ranks"),
        (
            "run(lambda x: jax.lax.all_gather(x, 'x'), [np.ones(2 + rank)] * 2)",
            "rank 0 allgather float32[1, 2] rank 1 allgather float32[1, 3]",
        ),
        (
            "run(psum if rank else lambda x: jax.lax.all_to_all(x, 'x', 0, 0), ones)",
            "rank 0 alltoall uint8[2, 4] rank 1 allreduce",
        ),
        (
            "run(lambda x: jax.lax.ppermute(x, 'x', [(0, 1)]), [np.ones(2 + rank)] * 2)\n"
            "run(psum, ones)",
            "rank 0 sent 8 elements of uint8",
        ),
    ],
    ids=["mesh", "all_gather", "all_to_all", "ppermute"],
)
def test_other_mismatches(spawn, code, words):
    assert_told(by_hand(spawn, 2, code), words)


@pytest.mark.thorough
def test_a_rank_that_dies_is_named_in_groups_that_it_is_not_in(spawn):
    code = """
        pair = mesh_of([0, 1])
        run(psum, ones)
        if rank == 2:
            wait_for("waiting")
            os.kill(os.getpid(), signal.SIGKILL)
        run(psum, ones[:2], pair)
        if rank == 0:
            run(psum, ones)
        Path("waiting").touch()
        run(psum, ones[:2], pair)
        """
    for process in by_hand(spawn, 3, code, TMPDIR=spawn.folder)[:2]:
        assert "rank 2 died" in process.finish(1).err


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_a_rank_that_is_killed_is_named(spawn, victim):
    """Rank 0 has JAX's coordination service, at whose end JAX would abort the others."""
    code = f"""
        run(psum, ones)
        if rank == {victim}:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1)
        run(psum, ones)
        """
    ranks = by_hand(spawn, 2, code, TMPDIR=spawn.folder)
    ranks[victim].finish(-signal.SIGKILL)
    assert f"rank {victim} died" in ranks[1 - victim].finish(1).err


def test_the_launcher_reports_the_first_cause(spawn):
    code = """
        run(psum, ones)
        if rank == 1:
            import atexit
            atexit.unregister(distributed.lifecycle._at_exit)
            atexit.register(time.sleep, 1)  # So that rank 0 exits first.
            atexit.register(distributed.lifecycle._at_exit)
            raise KeyError("no such batch")
        run(psum, ones)
        """
    launcher = spawn.launch(script(code)).finish(1)
    assert "first failure: rank 1" in launcher.last_error_line
    assert "no such batch" in launcher.last_error_line
    assert "rank 1 failed" in launcher.err
    assert "coordination service" not in launcher.err


def test_queued_programs_finish_before_a_rank_exits(spawn):
    code = """
        program, x = mapped(psum, mesh_of()), put(np.ones(1 << 20), mesh_of())
        if hasattr(jax, "set_mesh"):
            jax.set_mesh(mesh_of())  # It is still set at the exit.
        jax.config.update("jax_transfer_guard_host_to_device", "disallow")
        program(x).block_until_ready()
        if rank == 1:
            time.sleep(1)
        for _ in range(10):
            x = program(x)
        if rank == 1:
            print(local(x)[0])
            local(program(x))
        """
    first, second = by_hand(spawn, 2, code, TMPDIR=spawn.folder)
    assert first.finish().err == ""
    assert second.finish(1).out == "1024.0\n"
    assert "rank 0 exited" in second.err or "rank 0 closed" in second.err, second.err
    assert not list(spawn.folder.glob("commlib-jax-*"))


def test_a_program_that_another_thread_has_queued_finishes_too(spawn):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        def sums(x):  # commlib changes the order of this one, of which XLA must log nothing.
            return jax.lax.fori_loop(0, 3, lambda _, y: y + psum(y), x) + psum(x)
        program, x = mapped(sums, mesh_of()), put(np.ones(1 << 20), mesh_of())
        program(x).block_until_ready()
        if rank:
            time.sleep(1)
            print(local(program(x))[0])
        else:
            ThreadPoolExecutor(1).submit(program, x).result()
        """
    first, second = by_hand(spawn, 2, code)
    assert first.finish().err == ""
    assert second.finish().out == "29.0\n"


@pytest.mark.parametrize(
    "join",
    [
        "import commlib; other = commlib.init()",
        pytest.param("import commlib.jax as other; other.init()", marks=pytest.mark.thorough),
    ],
)
def test_a_rank_that_exits_does_not_keep_its_other_communicators_waiting(spawn, join):
    code = f"""
        {join}
        if rank:
            sys.exit(3)
        other.allreduce(np.ones(2))
        """
    first, second = by_hand(spawn, 2, code, COMMLIB_TIMEOUT=1800)
    assert re.search("rank 1 (exited|closed|has)", first.finish(1).err), first.err
    second.finish(3)


@pytest.mark.thorough
@pytest.mark.parametrize("collective", ["psum", "lambda x: jax.lax.ppermute(x, 'x', [(1, 0)])"])
def test_a_rank_that_never_comes_is_named_at_the_timeout(spawn, collective):
    code = f"""
        wait_for("done") if rank else run({collective}, ones)
        """
    first, second = by_hand(spawn, 2, code, COMMLIB_TIMEOUT=10)
    assert "rank 1" in first.finish(1).err.rpartition("commlib: ")[2]
    (spawn.folder / "done").touch()
    second.finish()


@pytest.mark.parametrize("is_asynchronous", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_ctrl_c_ends_a_wait(spawn, is_asynchronous):
    start = START + f"jax.config.update('jax_cpu_enable_async_dispatch', {is_asynchronous})\n"
    code = f"""
        distributed.initialize()
        program, x = mapped(psum, mesh_of()), put(np.ones(1 << 20), mesh_of())
        program(x).block_until_ready()
        {ANNOUNCE}
        if rank:
            wait_for("interrupted")
        try:
            program(x).block_until_ready()
        finally:
            print("cleaning up", flush=True)
        """
    first, second = by_hand(spawn, 2, code, start, COMMLIB_STALL_WARNING=0.5)
    spawn.pids(2)
    eventually(lambda: "rank 1" in first.err)
    first.send_signal(signal.SIGINT)
    assert first.finish(-signal.SIGINT).last_error_line == "KeyboardInterrupt"
    (spawn.folder / "interrupted").touch()
    assert "rank 0" in second.finish(1).err


@pytest.mark.thorough
def test_collectives_from_two_threads_at_once_are_refused(spawn):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        distributed.initialize()
        program, x = mapped(psum, mesh_of()), put(np.ones(2), mesh_of())
        program(x).block_until_ready()
        if rank:
            wait_for("done")
        else:
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(lambda _: local(program(x)), range(2)))
        """
    first, second = by_hand(spawn, 2, code, START)
    assert "two collectives ran at once" in first.finish(1).err
    (spawn.folder / "done").touch()
    second.finish()


def test_several_devices_in_a_process_are_refused_on_every_rank(spawn):
    code = """
        jax.config.update("jax_num_cpu_devices", 1 + rank)
        distributed.initialize()
        """
    for process in by_hand(spawn, 2, code, START):
        assert "one CPU device in each process" in process.finish(1).err
        assert "more in rank 1" in process.err


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.thorough), 1])
def test_a_rank_that_fails_while_jax_starts_is_named(spawn, victim):
    code = f"""
        if rank == {victim}:
            jax.config.update("jax_platforms", "absent")
        distributed.initialize()
        """
    ranks = by_hand(spawn, 2, code, START)
    assert "absent" in ranks[victim].finish(1).err
    assert f"rank {victim}" in ranks[1 - victim].finish(1).err.rpartition("commlib.errors.")[2]


@pytest.mark.thorough
@pytest.mark.parametrize("library", ["openmpi", "mpich"])
def test_under_mpiexec_and_beside_mpi4py(spawn, library):
    mpiexec, packages = find_mpi(library)
    code = f"""
        sys.path.append({str(packages)!r})
        from mpi4py import MPI
        distributed.initialize()
        assert jax.process_index() == MPI.COMM_WORLD.rank
        print(MPI.COMM_WORLD.allreduce(run(psum, [np.ones(1), np.ones(1)]).item()))
        """
    job = spawn.start([*mpiexec, "-n", "2", *python(script(code, START))], LOOPBACK_ONLY)
    assert job.finish().out.replace("\n", "") == "4.04.0"


@pytest.mark.thorough
def test_between_hosts_jax_uses_only_commlibs_connections(new_cluster, new_job):
    job = new_job(2, hosts=new_cluster(2).hosts)

    def program(rank):
        import jax
        import numpy as np
        from sharded_jax import psum, run

        import commlib.jax.distributed

        jax.config.update("jax_platforms", "cpu")
        commlib.jax.distributed.initialize(ports="21000-21009")
        total = run(psum, [np.full(1 << 18, 1), np.full(1 << 18, 2)])
        tables = [Path(f"/proc/self/net/{name}").read_text() for name in ("tcp", "tcp6")]
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        ports = {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}
        commlib.jax.distributed.shutdown()
        return set(total.tolist()), ports

    for total, listening in job.run(program, connect=False):
        assert total == {3}
        assert listening
        assert listening <= set(range(21000, 21010))


@pytest.mark.thorough
def test_in_a_function_on_ranks(spawn):
    code = """
        import commlib
        def work(failing):
            import jax, commlib.jax.distributed
            commlib.jax.distributed.initialize()
            from jax.experimental.multihost_utils import process_allgather
            if jax.process_index() == failing:
                raise KeyError("no such batch")
            return process_allgather(jax.process_index() + 1).tolist()
        print(commlib.run(work, 2, args=[None]))
        commlib.run(work, 2, args=[1])
        """
    driver = spawn.start(python(code), {"JAX_PLATFORMS": "cpu"}).finish(1)
    assert driver.out == "[[1, 2], [1, 2]]\n"
    assert re.search("RankError: .*rank 1.*no such batch", driver.err), driver.err


def test_a_process_alone(spawn):
    code = """
        import pytest
        distributed.shutdown()
        with pytest.raises(TypeError, match="unknown setting 'coordinator_address'"):
            distributed.initialize(coordinator_address="127.0.0.1:1")
        distributed.initialize()
        print(jax.process_count(), run(lambda x: jax.lax.all_gather(x, "x"), [np.arange(2)]))
        distributed.shutdown()
        distributed.shutdown()
        with pytest.raises(RuntimeError, match="only once"):
            distributed.initialize()
        """
    (process,) = by_hand(spawn, 1, code, START)
    assert (process.finish().out, process.err) == ("1 [[0 1]]\n", "")


def test_it_must_come_before_jax_starts(spawn):
    (process,) = by_hand(spawn, 1, "jax.devices()\ndistributed.initialize()", START)
    assert "before JAX first computes" in process.finish(1).err


def test_an_idle_job_on_one_host_has_no_tcp_socket_and_waits_for_nobody(spawn):
    code = f"""
        run(psum, ones)
        {ANNOUNCE}
        wait_for("done")
        """
    ranks = by_hand(spawn, 2, code, TMPDIR=spawn.folder)
    for pid in spawn.pids(2):
        owned = {link.resolve().name for link in Path(f"/proc/{pid}/fd").iterdir()}
        rows = [
            line.split()
            for table in Path(f"/proc/{pid}/net").glob("tcp*")
            for line in table.read_text().splitlines()[1:]
        ]
        assert any(name.startswith("socket:[") for name in owned)
        assert [row[1] for row in rows if f"socket:[{row[9]}]" in owned] == []
    status = spawn.start([*COMMLIB, "status", "--json"]).finish().out
    (job,) = [
        each for each in json.loads(status)["jobs"] if each["ranks"][0]["pid"] == ranks[0].pid
    ]
    assert [each["state"] for each in job["ranks"]] == ["outside commlib"] * 2
    modes = [folder.stat().st_mode & 0o777 for folder in spawn.folder.glob("commlib-jax-*")]
    assert modes == [0o700, 0o700]
    (spawn.folder / "done").touch()
    for process in ranks:
        assert process.finish().err == ""


@pytest.mark.thorough
def test_programs_from_the_compilation_cache(spawn):
    code = """
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
        def program(x):
            return jax.lax.fori_loop(0, 3, lambda _, y: y + psum(y), x) + psum(x)
        print(run(program, ones, mesh_of([1, 0])), sum("cache_hits" in each for each in hits))
        """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": spawn.folder / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    cold, warm = ([each.finish().out for each in by_hand(spawn, 2, code, **cache)] for _ in "12")
    assert all(out.startswith("[29. 29.]") for out in cold + warm)
    assert int(warm[0].split()[-1]) > int(cold[0].split()[-1])
