"""The flight record: each communicator's latest calls, for finding out why a job failed.

Save `flight_record()` on each rank, and pass the records to `divergence`. For a running job, use
the command `commlib status`. docs/diagnostics.md describes both.
"""

from commlib.status.divergence import divergence
from commlib.status.record import flight_record

__all__ = ["divergence", "flight_record"]
