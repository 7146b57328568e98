"""What a test needs to know about a rank: its results, and which library carried its tensors."""

import json
import sys
from pathlib import Path

import torch.distributed as dist


def record(**results):
    """Write the results to a file of this rank's, in the current folder."""
    results["backend"] = dist.get_backend()
    results["libraries"] = list({group.name() for group in dist.distributed_c10d._world.pg_map})
    results["commlib_calls"] = _commlib_calls() if "commlib" in sys.modules else []
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))


def _commlib_calls():
    from commlib.status import flight_record

    return [call["call"] for each in flight_record()["communicators"] for call in each["calls"]]
