"""The project's own measurements, each with a target in the Makefile. They are not shipped."""

import os
from pathlib import Path


def python_path() -> str:
    """Return the `PYTHONPATH` with which a worker can import its program from this package."""
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, folders))
