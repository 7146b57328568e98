"""A job of two barrier tasks on a Spark that this script starts, on loopback."""

import os

import numpy as np
from pyspark.sql import SparkSession

import commlib
import commlib.spark


def total():
    with commlib.init() as comm:
        return int(comm.allreduce(np.array(comm.rank + 1)))


os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
os.environ["COMMLIB_INTERFACE"] = "lo"
# The optimizing compiler would take a core for longer than the job lasts.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
with SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate():
    assert commlib.spark.run(total, num_proc=2) == [3, 3]
print("two Spark tasks agreed on their sum")
