"""What the ranks of a benchmark run: a program for each kind of workload, and `serving`.

A program is a module with a class `Rank`, whose methods the harness calls. `Rank` takes a
`ProgramSpec`. Its `hello` returns a dict with "rank" and "size", and `close` is the last call.
A program for peers also has `load_library(spec)`, which returns the version.

A peer's environment may hold nothing but NumPy and the peer, and Horovod's has Python 3.9. So what
a peer runs must work on 3.9, and import only this package and `_rpc`, both relatively.
"""
