"""Our declarations of XLA's FFI, against the header that jaxlib ships."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

jax = pytest.importorskip("jax")

FOLDER = Path(__file__).parents[3] / "bindings" / "xla_ffi"

_HEADER = "header.struct_size=struct_size header.extensions=extension_start"
# Our structure and XLA's, with their fields. A name alone is the same in both.
STRUCTURES = [
    ("Version", "Api_Version", f"{_HEADER} major=major_version minor=minor_version"),
    ("Metadata", "Metadata", "struct_size version=api_version traits"),
    (
        "MetadataExtension",
        "Metadata_Extension",
        "extension.type=extension_base.type extension.next=extension_base.next metadata",
    ),
    ("Buffer", "Buffer", "dtype data ndim=rank shape=dims"),
    ("Buffers", "Args", "count=size items=args"),
    ("Buffers", "Rets", "count=size items=rets"),
    ("Scalar", "Scalar", "dtype value"),
    ("Attributes", "Attrs", "count=size items=attrs"),
    ("CreateError", "Error_Create_Args", f"{_HEADER} message code=errc"),
    ("DestroyError", "Error_Destroy_Args", f"{_HEADER} error"),
    ("GetStream", "Stream_Get_Args", f"{_HEADER} context=ctx stream"),
    ("Allocate", "DeviceMemory_Allocate_Args", f"{_HEADER} context=ctx size alignment data"),
    ("Free", "DeviceMemory_Free_Args", f"{_HEADER} context=ctx size data"),
    (
        "Api",
        "Api",
        "create_error=XLA_FFI_Error_Create destroy_error=XLA_FFI_Error_Destroy "
        "get_stream=XLA_FFI_Stream_Get allocate=XLA_FFI_DeviceMemory_Allocate "
        "free=XLA_FFI_DeviceMemory_Free",
    ),
    (
        "CallFrame",
        "CallFrame",
        f"{_HEADER} api context=ctx operands=args results=rets attributes=attrs",
    ),
]


def claims():
    yield "kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR"
    yield "kMetadataExtension == XLA_FFI_Extension_Metadata"
    yield "kUnknownError == XLA_FFI_Error_Code_UNKNOWN"
    for ours, theirs, fields in STRUCTURES:
        if theirs.endswith("_Args"):  # XLA refuses one that is too short
            yield f"sizeof({ours}) >= XLA_FFI_{theirs}_STRUCT_SIZE"
        for pair in fields.split():
            mine, other = pair.partition("=")[0], pair.rpartition("=")[2]
            yield f"offsetof({ours}, {mine}) == offsetof(XLA_FFI_{theirs}, {other})"
            yield f"sizeof({ours}{{}}.{mine}) == sizeof(XLA_FFI_{theirs}{{}}.{other})"


def test_every_field_is_where_xla_has_it():
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        pytest.skip("there is no C++ compiler")
    lines = ['#include "abi.h"', '#include "xla/ffi/api/c_api.h"', "using namespace commlib::xla;"]
    source = "\n".join(lines + [f"static_assert({claim});" for claim in claims()])
    command = [compiler, "-std=c++20", "-fsyntax-only", "-fpermissive", "-xc++", "-"]
    command += [f"-I{FOLDER}", f"-I{jax.ffi.include_dir()}"]
    result = subprocess.run(command, input=source, text=True, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr
