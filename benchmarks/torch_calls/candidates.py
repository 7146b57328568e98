"""The ways to make a call that are compared."""

import sys
from dataclasses import replace

from benchmarks import python_path
from commlib.bench.candidates import Candidate, UnavailableError
from commlib.bench.peers import peer
from commlib.bench.plan import Plan
from commlib.bench.workloads.collectives.workload import commlib_candidate

ARRAY, TENSOR, BACKEND = "comm, array", "comm, tensor", "dist on commlib"
EMPTY, GLOO = "dist on nothing", "Gloo"
FUNCTION, OPERATOR = "DeepSpeed's function", "DeepSpeed's operator"


def find(plan: Plan) -> tuple[list[Candidate], list[str]]:
    """Return the candidates, and a line for each that is missing."""
    array = replace(commlib_candidate(plan), name=ARRAY)
    backend = replace(peer("torch:commlib").find(plan, sys.executable), name=BACKEND)
    (setting,) = backend.settings
    empty = Candidate(
        EMPTY,
        "empty:empty",
        "benchmarks.torch_calls.empty_group",
        [replace(setting, env={**setting.env, "PYTHONPATH": python_path()})],
        is_peer=True,
    )
    tensor = replace(array, name=TENSOR, library="commlib-tensors")
    found = [array, tensor, backend, empty, peer("gloo").find(plan, sys.executable)]
    try:
        deepspeed = peer("deepspeed").find(plan, sys.executable)
    except UnavailableError as error:
        return found, [f"DeepSpeed is missing: {error}"]
    for name, each in zip((FUNCTION, OPERATOR), deepspeed.settings, strict=True):
        found.append(replace(deepspeed, name=name, settings=[each]))
    return found, []
