"""A whole comparison: finds the candidates, and runs them with a progress bar."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec

from commlib.bench.compare import progress_bar
from commlib.bench.processes import UnavailableError
from commlib.bench.train.candidates import NAMES, PEERS, commlib_candidates, find_peer
from commlib.bench.train.plan import Plan
from commlib.bench.train.results import Results
from commlib.bench.train.rounds import run_rounds


def compare(plan: Plan, locations: Mapping[str, str]) -> Results:
    """Time commlib beside the device's peers, each from its entry in `locations` or from here."""
    if not find_spec("torch"):
        raise UnavailableError("training needs PyTorch: install pytorch (conda) or torch (pip)")
    candidates = commlib_candidates(plan)
    missing = []
    for key in PEERS[plan.device]:
        try:
            candidates.append(find_peer(plan, key, locations.get(key, sys.executable)))
        except UnavailableError as error:
            missing.append(f"{NAMES[key]} is missing: {error}")
    with progress_bar() as progress:
        results = run_rounds(plan, candidates, progress)
    results.notes[:0] = missing
    return results
