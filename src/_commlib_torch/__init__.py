"""What every `import torch` loads of commlib, through the entry point `torch.backends`.

An error here would fail that import in programs that have nothing to do with commlib. So this
package is outside `commlib`, and imports it only when a process group is to run on it.
"""

import functools
import importlib
import os
from collections.abc import Collection
from typing import Any

#: Names the back ends whose groups commlib makes, separated by commas.
REPLACE_VARIABLE = "COMMLIB_TORCH_REPLACE"

_NAME = "commlib"


def install() -> None:
    """Prepare PyTorch for groups that ask for commlib, or for a back end that it replaces."""
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        return
    if torch.__version__ < "2.14":  # Later releases read `torch.distributed.backends` themselves.
        _register_when_named(dist.BackendConfig)
        vars(dist)[f"is_{_NAME}_available"] = lambda: True  # which `is_backend_available` calls
    if replaced := os.environ.get(REPLACE_VARIABLE):
        _replace(dist.BackendConfig, replaced.split(","))


def _register() -> None:
    importlib.import_module("commlib.torch_distributed")


def _register_when_named(config_type: Any) -> None:
    # Registering at once would change other programs: with any third-party back end registered,
    # PyTorch 2.7 gives a "cpu:gloo" group no default back end.
    parse = config_type.__init__

    @functools.wraps(parse)
    def register_and_parse(config: Any, backend: str) -> None:
        if _NAME in str(backend).lower():
            _register()
        parse(config, backend)

    config_type.__init__ = register_and_parse


def _replace(config_type: Any, replaced: Collection[str]) -> None:
    # PyTorch makes every group from this map, but records the string that the program passed. So
    # `get_backend` still answers "gloo", and the checks for it in PyTorch and in programs pass.
    requested = config_type.get_device_backend_map

    @functools.wraps(requested)
    def get_device_backend_map(config: Any) -> dict[str, str]:
        return _with_replacements(requested(config), replaced)

    config_type.get_device_backend_map = get_device_backend_map


def _with_replacements(backends: dict[str, str], replaced: Collection[str]) -> dict[str, str]:
    """Return the back end of each device, with commlib for all of them or for none."""
    import torch

    kept = {device: name for device, name in backends.items() if name not in (*replaced, _NAME)}
    if kept == backends:
        return backends
    # Without a GPU there are no CUDA tensors, and so nothing is taken from their back end.
    if kept and (kept.keys() != {"cuda"} or torch.cuda.device_count()):
        text = ",".join(f"{device}:{name}" for device, name in backends.items())
        option = "Pass --nccl to `python -m commlib.torch_distributed`, or make"
        raise ValueError(
            f"commlib cannot replace only a part of the back end {text!r}, because PyTorch gives "
            "all of a group's tensors to a back end that is written in Python. "
            f"{option if kept == {'cuda': 'nccl'} else 'Make'} a group for each back end."
        )
    _register()
    return dict.fromkeys(backends, _NAME)
