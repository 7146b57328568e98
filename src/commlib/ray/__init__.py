"""commlib on a Ray cluster, with Horovod's interface.

    with RayExecutor(num_workers=4, use_gpu=True) as executor:
        executor.start()
        results = executor.run(train)

docs/ray-spark.md is the manual.
"""

from commlib.training.requirements import require

require("ray", "2.50", conda="commlib-ray", pip="ray")

from commlib.ray import ray_logger  # noqa: E402
from commlib.ray.executor import RayExecutor  # noqa: E402
from commlib.ray.options import RaySettings  # noqa: E402

__all__ = ["RayExecutor", "RaySettings", "ray_logger"]
