"""The interface between the estimators and a framework, which is imported only when it is used."""

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, cast

from commlib.spark.common.archive import Parts
from commlib.spark.common.arrays import Array
from commlib.spark.common.plan import FitResult

if TYPE_CHECKING:
    from commlib.spark.common.fitting import FitContext

Predict = Callable[[list[Array]], list[Array]]


class Framework(Protocol):
    Compression: Any

    def pack(self, objects: Mapping[str, Any], *, stored: bool = False) -> Parts:
        """`stored` says that a later release must be able to unpack them."""

    def unpack(self, parts: Parts) -> dict[str, Any]: ...

    def variables(self) -> dict[str, str]:
        """Return the variables that make the framework in another process match this one's."""

    def train(self, fit: "FitContext") -> FitResult | None:
        """Run on every rank. Rank 0 has the result."""

    def predictor(self, parts: Parts) -> Predict: ...


def load(name: str) -> Framework:
    return cast(Framework, importlib.import_module(f"commlib.spark.{name}.framework"))
