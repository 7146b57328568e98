"""`commlib doctor`. docs/doctor.md is the manual.

The `probes` gather facts, each in a process of its own that may crash or hang. The `checks` turn
facts into findings. `diagnose` runs both, and `report` prints.
"""

FRAMEWORKS = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX"}
"""Each framework's name for people, by its module."""
