"""The algorithms by name. Those that come from Bagua have Bagua's names."""

from commlib.training.algorithms.async_model_average import AsyncModelAverage
from commlib.training.algorithms.bytegrad import ByteGrad
from commlib.training.algorithms.decentralized import Decentralized
from commlib.training.algorithms.gradient_allreduce import GradientAllReduce
from commlib.training.algorithms.interface import Algorithm
from commlib.training.algorithms.local_sgd import LocalSGD
from commlib.training.algorithms.low_precision_decentralized import LowPrecisionDecentralized
from commlib.training.algorithms.qadam import QAdam

BY_NAME: dict[str, type[Algorithm]] = {
    "gradient_allreduce": GradientAllReduce,
    "bytegrad": ByteGrad,
    "decentralized": Decentralized,
    "low_precision_decentralized": LowPrecisionDecentralized,
    "qadam": QAdam,
    "async": AsyncModelAverage,
    "local_sgd": LocalSGD,
}


def choose(choice: object) -> Algorithm:
    if isinstance(choice, Algorithm):
        return choice
    wanted = f"algorithm must be one of {', '.join(map(repr, BY_NAME))}, or an Algorithm"
    if isinstance(choice, type) and issubclass(choice, Algorithm):
        raise TypeError(f"{wanted}, not a class: pass {choice.__name__}()")
    if not isinstance(choice, str):
        raise TypeError(f"{wanted}, not {choice!r}")
    if choice not in BY_NAME:
        raise ValueError(f"{wanted}, not {choice!r}")
    return BY_NAME[choice]()
