"""Parameter servers: processes that only sum. docs/slow-networks.md is the manual.

The workers negotiate an operation among themselves, as usual. Then rank 0 sends the servers a
command, and the tensor goes to them and back in pieces, over a communicator of workers and servers.
"""
