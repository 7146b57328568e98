"""The control protocol: typed messages and one server, over TLS and over pipes.

The package imports only the standard library of Python 3.9, and its imports are relative. So a
benchmark's worker can load it under another name, in a peer's environment that has no commlib. Only
a handshake and `keys` need libcommlib.
"""

from .channel import Channel
from .client import dial
from .endpoint import Endpoint
from .message import Message, ProtocolError
from .server import Server

__all__ = ["Channel", "Endpoint", "Message", "ProtocolError", "Server", "dial"]
