"""A whole comparison between hosts, in one launch."""

from importlib.util import find_spec
from typing import Any

from commlib.bench.peers import KEEP_FREED_MEMORY
from commlib.bench.processes import UnavailableError
from commlib.bench.train.network.plan import Plan
from commlib.bench.train.network.results import Results
from commlib.errors import CommError
from commlib.launch import run


def compare(plan: Plan) -> Results:
    if not (find_spec("torch") and find_spec("sklearn")):
        raise UnavailableError("training between hosts needs PyTorch and scikit-learn")
    from sklearn.datasets import load_digits

    # A variable of the user's would tune some candidates in the middle of their turns.
    env = {**KEEP_FREED_MEMORY, "COMMLIB_TIMEOUT": str(plan.timeout), "COMMLIB_AUTOTUNE": "0"}
    arguments = plan, *load_digits(return_X_y=True)
    try:
        every = run(
            _rank, plan.ranks, args=arguments, env=env, hosts=plan.hosts, forward=["GLOO_*"]
        )
    except CommError as error:
        raise UnavailableError(str(error)) from None
    return every[0]


def _rank(*arguments: Any) -> Results:
    from commlib.bench.train.network import trials  # so that only the ranks load PyTorch

    return trials.run(*arguments)
