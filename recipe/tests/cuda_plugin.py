"""The CUDA plugin loads with only its declared dependencies: cuda_plugin.py CUDA_VERSION."""

import ctypes
import json
import sys

from commlib._core import check_plugin

described, problem = check_plugin("cuda")
assert described is not None, problem
print(described, problem, sep="\n")
facts = json.loads(described)

major, minor = map(int, sys.argv[1].split("."))
assert 1000 * major + 10 * minor <= facts["runtime"] < 1000 * (major + 1)
assert facts["nccl"] >= facts["nccl_built"] >= 20000
assert {80, 90, 100} <= set(facts["architectures"])
assert facts["ptx"]
if facts["driver"] == 0:
    assert problem is not None
    assert "no NVIDIA driver" in problem

# NCCL finds the network plugin by this name, once the core has loaded its file.
ctypes.CDLL(f"{sys.prefix}/lib/commlib-nccl-net.so")
assert ctypes.c_char_p.in_dll(ctypes.CDLL("libnccl-net.so"), "ncclNetPlugin_v6").value == b"commlib"
