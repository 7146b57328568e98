"""Training that goes on when ranks fail, join or leave. See docs/elastic.md."""

from commlib.errors import CommError as HorovodInternalError
from commlib.training.elastic.errors import HostsUpdatedInterrupt, StateLostError
from commlib.training.elastic.loop import run
from commlib.training.elastic.objects import ObjectState
from commlib.training.elastic.sampler import ElasticSampler
from commlib.training.elastic.state import State

__all__ = [
    "ElasticSampler",
    "HorovodInternalError",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateLostError",
    "run",
]
