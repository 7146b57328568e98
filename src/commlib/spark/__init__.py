"""Horovod's API for Spark: a function on Spark's tasks. docs/ray-spark.md is its manual.

The estimators are in `commlib.spark.torch` and `commlib.spark.keras`.
"""

from commlib.training.requirements import require

require("pyspark", "4.1", conda="commlib-spark", pip="pyspark")

# ruff: noqa: E402
from commlib.spark.elastic import run_elastic
from commlib.spark.runner import run

__all__ = ["run", "run_elastic"]
