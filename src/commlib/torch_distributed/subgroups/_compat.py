"""Every use of PyTorch's private names by this package."""

from commlib.torch_distributed._compat import _callers_variable


def description_of_new_group() -> object:
    """Return the `group_desc` of the group that is being made, which PyTorch sets only later."""
    return _callers_variable("_new_process_group_helper", "group_desc")
