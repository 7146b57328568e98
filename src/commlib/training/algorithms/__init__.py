"""Update rules for slow networks, independent of any framework. See docs/slow-networks.md."""

from commlib.training.algorithms.async_model_average import AsyncModelAverage
from commlib.training.algorithms.bytegrad import ByteGrad
from commlib.training.algorithms.decentralized import Decentralized
from commlib.training.algorithms.gradient_allreduce import GradientAllReduce
from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.local_sgd import LocalSGD
from commlib.training.algorithms.low_precision_decentralized import LowPrecisionDecentralized
from commlib.training.algorithms.peers import Peers
from commlib.training.algorithms.qadam import QAdam

__all__ = [
    "Algorithm",
    "AsyncModelAverage",
    "ByteGrad",
    "Decentralized",
    "GradientAllReduce",
    "LocalSGD",
    "LowPrecisionDecentralized",
    "Peers",
    "QAdam",
    "Replica",
]
