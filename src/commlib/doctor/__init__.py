"""`commlib doctor`. docs/diagnostics.md is the manual.

The `probes` gather facts, each in a process of its own that may crash or hang. The `checks` turn
facts into findings. `diagnose` runs both, and `report` prints.
"""

FRAMEWORKS = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX", "keras": "Keras"}
"""Each framework's name for people, by its module."""

KERAS_BACKENDS = ("tensorflow", "torch", "jax")
"""Those on which `commlib.keras` trains. Each has the name of its framework's module."""
