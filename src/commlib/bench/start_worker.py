"""Starts a worker. It is run by its path, which a Python without commlib can do, on any host.

commlib's folder becomes a package of another name, whose `__init__.py` does not run. That gives the
worker `_rpc` without the compiled core, and leaves the name `commlib` to the library under test.
"""

import importlib
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    package = sys.modules["commlib_worker"] = types.ModuleType("commlib_worker")
    package.__path__ = [str(Path(__file__).parents[1])]
    # This folder's modules must not shadow those of the library under test.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    importlib.import_module("commlib_worker.bench.worker.serving").main()
