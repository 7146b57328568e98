"""The variables of mpirun, srun and other launchers, in cases that need none of them."""

import os
import socket

import pytest
from spawning import DEADLINE, eventually, python

from commlib.errors import CommError
from commlib.rendezvous import is_one_of_several, join
from commlib.rendezvous.schedulers import slurm
from commlib.settings import Settings

STEP = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_PROCID": "1",
}


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("node[01-04,7]", "node01"),
        ("node[7,01-04]", "node7"),
        ("login,node[1-2]", "login"),
        ("r[1-2]n[008-016].ib,gpu3", "r1n008.ib"),
        ("gpu-a100-[09]", "gpu-a100-09"),
        ("10.0.0.[5-9]", "10.0.0.5"),
    ],
)
def test_the_first_of_a_host_list(hosts, first):
    assert slurm.first_host(hosts) == first


@pytest.mark.parametrize("hosts", ["", "node[", "node[]", "node[a-b]", "node[1-2", "a,,b", "a b"])
def test_a_malformed_host_list_is_named(hosts):
    with pytest.raises(ValueError, match="SLURM_STEP_NODELIST must be"):
        slurm.first_host(hosts)


@pytest.mark.parametrize("count", [1, 3, 8, 9, 10_000])
def test_a_step_has_distinct_ports_within_the_range(count):
    allowed = range(20000, 20000 + count)
    ports = slurm.step_ports("41.0", allowed)
    assert len(set(ports)) == min(count, 8)
    assert set(ports) <= set(allowed)


@pytest.mark.parametrize(
    ("variables", "several"),
    [
        (STEP, True),
        (STEP | {"WORLD_SIZE": "1"}, False),
        (STEP | {"OMPI_COMM_WORLD_SIZE": "1"}, False),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1", "PMI_PORT": "localhost:1"}, True),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, False),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, several):
    monkeypatch.setattr(os, "environ", variables)
    assert is_one_of_several() == several


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2"}, CommError, "mpirun .* offers it no PMIx"),
        ({"PMI_SIZE": "2"}, CommError, "neither PMI_FD nor PMI_PORT"),
        ({"PMI_SIZE": "2", "PMI_RANK": "1", "PMI_FD": "987"}, CommError, "PMI_FD=987 is not"),
        ({"PMI_PORT": "here"}, ValueError, "PMI_PORT must be"),
        (STEP | {"SLURM_PROCID": "2"}, ValueError, "SLURM_PROCID must be"),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1", "RANK": "3"}, ValueError, "but not WORLD_SIZE"),
        (STEP | {"WORLD_SIZE": "4"}, ValueError, "has WORLD_SIZE but not RANK"),
    ],
)
def test_a_process_that_cannot_find_its_peers_does_not_run_alone(
    monkeypatch, variables, error, message
):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(error, match=message):
        join(Settings(secret="test"))


PBS_SCRIPT = {"PBS_JOBID": "7.head", "PBS_TASKNUM": "1", "PBS_NODENUM": "0"}
TORQUE_SCRIPT = PBS_SCRIPT | {"PBS_VNODENUM": "0", "PBS_NP": "4"}
LSF_SCRIPT = {"LSB_JOBID": "7", "LSB_DJOB_NUMPROC": "4"}


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        (PBS_SCRIPT | {"PBS_TASKNUM": "00000002"}, "pbsdsh"),
        (PBS_SCRIPT | {"PBS_TASKNUM": "0800000A", "PBS_NODENUM": "1"}, "pbsdsh"),
        (TORQUE_SCRIPT | {"PBS_TASKNUM": "2"}, "pbsdsh"),
        (TORQUE_SCRIPT | {"PBS_VNODENUM": "3"}, "pbsdsh"),
        (LSF_SCRIPT | {"LSF_PM_TASKID": "1"}, "blaunch"),
        ({"LSF_PM_TASKID": "2"}, "blaunch"),
        (LSF_SCRIPT | {"JSM_NAMESPACE_SIZE": "2"}, "jsrun"),
        ({"FLUX_JOB_SIZE": "2", "FLUX_TASK_RANK": "0"}, "Flux"),
        (PBS_SCRIPT | {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"}, "PALS"),
        (PBS_SCRIPT | {"PALS_RANKID": "1", "PALS_LOCAL_SIZE": "1"}, "PALS"),
        ({"ALPS_APP_PE": "1"}, "aprun"),
        ({"_CONDOR_NPROCS": "2", "_CONDOR_PROCNO": "0"}, "HTCondor"),
        ({"AWS_BATCH_JOB_NUM_NODES": "2"}, "AWS Batch"),
        ({"MV2_COMM_WORLD_SIZE": "2"}, "mpirun_rsh"),
        ({"HOROVOD_SIZE": "2", "HOROVOD_RANK": "0"}, "Horovod"),
    ],
)
def test_a_task_of_another_launcher_runs_alone_only_if_told_to(monkeypatch, variables, launcher):
    monkeypatch.setattr(os, "environ", variables)
    assert is_one_of_several()
    with pytest.raises(CommError, match=f"{launcher}.* one of several tasks.* WORLD_SIZE=1"):
        join(Settings())
    monkeypatch.setattr(os, "environ", variables | {"WORLD_SIZE": "1"})
    assert not is_one_of_several()
    assert join(Settings()).size == 1


@pytest.mark.parametrize(
    "variables",
    [
        PBS_SCRIPT,
        TORQUE_SCRIPT,
        LSF_SCRIPT,
        {"FLUX_URI": "local:///run/flux/local"},
        TORQUE_SCRIPT | {"PBS_NP": "1", "PBS_TASKNUM": "2"},
        {"LSB_DJOB_NUMPROC": "1", "LSF_PM_TASKID": "1"},
        LSF_SCRIPT | {"LSF_PM_TASKID": "3", "FLUX_JOB_SIZE": "1"},
        TORQUE_SCRIPT | {"PBS_TASKNUM": "5", "OMPI_COMM_WORLD_SIZE": "1"},
    ],
)
def test_a_batch_script_or_an_only_task_is_a_group_of_one(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", variables)
    assert not is_one_of_several()
    assert join(Settings()).size == 1


def test_the_tasks_of_another_launcher_join_by_hand_or_under_ours(spawn):
    code = "with join(Settings.load()) as group: print(group.size)"
    task = LSF_SCRIPT | {"LSF_PM_TASKID": "2"}
    for rank in [spawn.by_hand(code, rank, 2, **task) for rank in range(2)]:
        assert rank.finish().out == "2\n"
    assert spawn.launch(code, env=task).finish().lines == ["[0] 2", "[1] 2"]


def test_a_pmi_server_without_names_is_not_waited_for(spawn):
    """Flux's answers so, to rank 0 and to the others."""
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rwb", 0) as server:
        ours.settimeout(DEADLINE)
        place = {"PMI_SIZE": 2, "PMI_RANK": 1, "PMI_FD": theirs.fileno()}
        task = spawn.start(python("join(Settings.load())"), place, pass_fds=[theirs.fileno()])
        for answer in (
            b"response_to_init rc=0",
            b"my_kvsname rc=0 kvsname=job",
            b"publish_result rc=-1 msg=command not implemented",
            b"finalize_ack rc=0",
        ):
            server.readline()
            server.write(b"cmd=%s\n" % answer)
        assert (
            "cannot tell the tasks where rank 0 is. Use commlib" in task.finish(1).last_error_line
        )


@pytest.mark.parametrize("hint", ["MASTER_ADDR", "SLURM_JOB_NODELIST_HET_GROUP_0", None])
def test_task_0_is_found_wherever_a_variable_points_to_it(spawn, new_cluster, hint):
    first, second = new_cluster(2).hosts
    step = STEP | {"SLURM_STEP_NUM_NODES": 2, "COMMLIB_TIMEOUT": 20}
    if hint:
        step |= {"SLURM_STEP_NODELIST": f"{second.address},{first.address}", hint: first.address}
    else:  # A batch script has set MASTER_ADDR for the whole job.
        step |= {"SLURM_STEP_NODELIST": first.address, "MASTER_ADDR": second.address}
    code = python("with join(Settings.load()) as group: print(group.rank)")
    tasks = [
        spawn.start(host.command(*code), step | {"SLURM_PROCID": rank})
        for rank, host in enumerate((first, second))
    ]
    assert [task.finish().out for task in tasks] == ["0\n", "1\n"]


def test_a_socket_of_the_program_is_not_taken_for_pmi(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        variables = {"PMI_SIZE": "2", "PMI_RANK": "1", "PMI_FD": str(ours.fileno())}
        monkeypatch.setattr(os, "environ", variables)
        with pytest.raises(CommError, match="is not a connection to the launcher"):
            join(Settings())


NO_SERVER = {"PMIX_NAMESPACE": "gone", "PMIX_RANK": 1}


def test_without_pmix_mpirun_is_an_error_and_srun_does_without(spawn, new_cluster):
    (host,) = new_cluster(1).hosts
    command = host.command(*python("with join(Settings.load()) as group: print(group.size)"))
    refused = spawn.start(command, NO_SERVER | {"OMPI_COMM_WORLD_SIZE": 2})
    for task in [spawn.start(command, STEP | NO_SERVER | {"SLURM_PROCID": r}) for r in range(2)]:
        assert task.finish().out == "2\n"
    assert "cannot use the launcher's PMIx server" in refused.finish(1).last_error_line
    assert "commlib.init(mpi=MPI.COMM_WORLD)" in refused.last_error_line


def test_steps_with_one_key_file_and_the_same_ports_stay_apart(spawn, new_cluster):
    (host,) = new_cluster(1).hosts
    code = """
    with join(Settings.load()) as group:
        print(*map(bytes.decode, group.allgather(os.environ["SLURM_STEP_ID"].encode())))
    """

    def task(step, rank):
        place = {"SLURM_STEP_ID": step, "SLURM_PROCID": rank, "WORLD_SIZE": 2}
        env = STEP | place | {"COMMLIB_PORTS": "21000-21001", "COMMLIB_STALL_WARNING": 0.3}
        return spawn.start(host.command(*python(code)), env)

    # Step 1's rank 1 finds only step 0's server, which waits for a rank 1.
    early = [task(0, 0)]
    eventually(lambda: "for rank 1" in early[0].err)
    early.append(task(1, 1))
    eventually(lambda: "for rank 0" in early[1].err)
    late = [task(1, 0)]
    assert [early[1].finish().out, late[0].finish().out] == ["1 1\n"] * 2
    assert [task(0, 1).finish().out, early[0].finish().out] == ["0 0\n"] * 2
