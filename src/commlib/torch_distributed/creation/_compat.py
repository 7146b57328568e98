"""Every use of PyTorch's private names by this package."""

import torch.distributed as dist

from commlib.torch_distributed._compat import _callers_variable


def description_of_new_group() -> object:
    """Return the `group_desc` of the group that is being made, which PyTorch sets only later."""
    return _callers_variable("_new_process_group_helper", "group_desc")


def requested_backend() -> object:
    """Return the back-end string that the program has passed for the group that is being made."""
    return _callers_variable("_new_process_group_helper", "backend")


def init_method() -> str | None:
    """Return the URL of the store that `init_process_group` has made, unless it was given one."""
    url: str | None = _callers_variable("init_process_group", "init_method")
    return url


def with_prefixes(store: dist.Store, group_name: str, device: str) -> dist.Store:
    """Return the part of such a store that PyTorch gives the default group's back end."""
    for prefix in ("default_pg", f"{group_name}/", f"{device}/"):
        store = dist.PrefixStore(prefix, store)
    return store
