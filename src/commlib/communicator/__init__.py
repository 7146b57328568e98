"""The public API of a rank. docs/api.md is the manual."""

from commlib.communicator.group import Communicator
from commlib.communicator.messages import MessageInfo
from commlib.communicator.start import init
from commlib.communicator.waiting import wait_all, wait_any

__all__ = ["Communicator", "MessageInfo", "init", "wait_all", "wait_any"]
