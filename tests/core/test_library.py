"""libcommlib as a C user gets it."""

import os
import re
from pathlib import Path

RUNTIMES = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi)\.so|ld-linux"
OPENSSL = r"lib(ssl|crypto)\.so"
SANITIZER_RUNTIMES = r"lib(a|ub|t)san\.so"


def test_it_exports_its_header_and_nothing_else(core):
    folder = core.prefix / "include/commlib"
    header = (folder / "commlib.h").read_text() + (folder / "tls.h").read_text()
    declared = set(re.findall(r"^COMMLIB_API [^(]*\b(commlib_\w+)\(", header, re.MULTILINE))
    symbols = core.run(os.environ.get("NM", "nm"), "--dynamic", "--defined-only", core.library)
    names = [line.split()[1:] for line in symbols.splitlines()]
    # An absolute symbol is the name of a symbol version.
    exported = {name.partition("@")[0] for kind, name in names if kind != "A"}
    assert "commlib_allreduce" in declared
    assert declared <= exported
    assert {name for name in exported if not name.startswith("commlib_")} == set()


def test_it_links_only_the_c_and_cpp_runtimes_and_openssl(core):
    dynamic = core.run(os.environ.get("READELF", "readelf"), "--dynamic", core.library)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    allowed = f"{RUNTIMES}|{SANITIZER_RUNTIMES}" if core.sanitizer else RUNTIMES
    assert [name for name in needed if not re.match(f"{allowed}|{OPENSSL}", name)] == []
    assert any(re.match(SANITIZER_RUNTIMES if core.sanitizer else RUNTIMES, n) for n in needed)


def test_messages_go_to_stderr_unless_there_is_a_handler(core, programs):
    def create(*prefix):
        return core.run("sh", "-c", '"$@" 2>&1', "sh", programs / "create", "auto", *prefix)

    [message, _] = create().splitlines()
    assert message.startswith("commlib info (rank 0): 1 ranks")
    [message, _] = create("handled").splitlines()
    assert message.startswith("handled 1 0 1 ranks")


def test_the_c_example(core):
    build = core.build(Path(__file__).parents[2] / "examples" / "c")
    lines = sorted(core.run(build / "allreduce").splitlines())
    assert lines == [f"rank {rank}: 1000 of 1000 sums are right" for rank in range(2)]
