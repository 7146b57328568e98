"""Keeps the garbage collector away from the frameworks' modules, in every process of the tests.

Scanning them, during the import and again at exit, is a third of the CPU time that a framework
costs a process. Objects that are created after the import are collected as usual.
"""

import gc
import sys
from importlib.machinery import PathFinder

_LARGE = {"jax", "keras", "lightning", "sklearn", "tensorflow", "torch", "torch._dynamo"}


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in _LARGE else None
        if spec is None or spec.origin is None:
            return None
        loader = spec.loader

        def exec_module(module):
            del loader.exec_module
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                loader.exec_module(module)
                gc.freeze()
            finally:
                if was_enabled:
                    gc.enable()

        loader.exec_module = exec_module
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
