"""External back ends: collectives that MPI or torch.distributed runs. See docs/gpus.md.

The core still checks that the ranks agree, and detects failed ranks. The back end moves the data.
"""
