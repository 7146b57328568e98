"""Launchers that give their tasks no way to find each other. Such a task must not run alone."""

from commlib.rendezvous import variables

ADVICE = (
    "Use commlib run, pass an mpi4py communicator as in commlib.init(mpi=MPI.COMM_WORLD), or set "
    "RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each process. To run alone, set "
    "WORLD_SIZE=1."
)

# Only tasks have these variables: a batch script does not. Each comes with the value that it has
# in a task that is the only one. A launcher comes before those that it may run under.
_LAUNCHERS = {
    "Horovod's launcher": {"HOROVOD_SIZE": 1},
    "MVAPICH's mpirun_rsh": {"MV2_COMM_WORLD_SIZE": 1},
    "Flux": {"FLUX_JOB_SIZE": 1},
    "LSF's jsrun": {"JSM_NAMESPACE_SIZE": 1},
    "Cray's PALS": {"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 1},
    "Cray's aprun": {"ALPS_APP_PE": 0},
    "HTCondor": {"_CONDOR_NPROCS": 1},
    "AWS Batch": {"AWS_BATCH_JOB_NUM_NODES": 1},
}


def evidence_of_peers() -> str | None:
    """Return the launcher and its variable, if that shows this process to be one of several."""
    for launcher, alone in _LAUNCHERS.items():
        if any(map(variables.text, alone)):
            return _evidence(launcher, alone)
    # These two do not say how many tasks they start. By default there is one for each slot.
    if variables.text("LSF_PM_TASKID"):
        return _evidence("LSF's blaunch", {"LSF_PM_TASKID": 1, "LSB_DJOB_NUMPROC": 1})
    if variables.text("PBS_NP") != "1":
        # The batch script is task 1 of node 0. OpenPBS gives other tasks eight hexadecimal digits.
        return _evidence("PBS's pbsdsh", {"PBS_TASKNUM": 1, "PBS_NODENUM": 0, "PBS_VNODENUM": 0})
    return None


def _evidence(launcher: str, alone: dict[str, int]) -> str | None:
    for name, value in alone.items():
        if variables.text(name) not in (None, str(value)):
            return f"{launcher} ({name}={variables.text(name)})"
    return None
