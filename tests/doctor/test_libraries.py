"""Several files of libcudart or libnccl, and entries of the search path that lead nowhere."""

import os
import shutil

import pytest


def files_of(report, library, below):
    """Return the finding, and its files apart from those that this host really has."""
    [finding] = (each for each in report.all("cuda.library") if each["data"]["library"] == library)
    return finding, [path for path in finding["data"]["files"] if path.startswith(str(below))]


@pytest.fixture
def base(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def test_links_to_one_file_count_once(installation, fakes, base):
    links = installation.folder / "links"
    links.mkdir()
    (links / "libnccl.so").symlink_to(fakes.nccl())
    (links / "libnccl.so.2.27.3").hardlink_to(fakes.nccl())
    (links / "libnccl.so.1").symlink_to("nowhere")
    (links / "libnccl-net.so").touch()
    (installation.folder / "lib64").symlink_to(fakes.nccl().parent)
    installation.search_path += [links, installation.folder / "lib64"]
    report = installation.add_plugin("cuda").diagnose()
    assert files_of(report, "libnccl", base)[1] == [str(fakes.nccl())]


def test_real_duplicates_are_listed_with_the_one_in_use(installation, fakes, base):
    # It comes first on the path, but not under the name that the plugin asks for.
    other = shutil.copy(fakes.cudart(), installation.folder / "libcudart.so.11.0")
    installation.search_path += [installation.folder, fakes.nccl(22800).parent]
    report = installation.add_plugin("cuda").diagnose()
    for library, used, unused in [
        ("libcudart", fakes.cudart(), other),
        ("libnccl", fakes.nccl(22800), fakes.nccl()),
    ]:
        finding, files = files_of(report, library, base)
        assert files == [str(used), str(unused)]
        assert finding["data"]["in_use"] == str(used)
        assert finding["details"][:2] == [f"{used} (in use by commlib)", str(unused)]
    assert report.status == 0


def test_entries_that_lead_nowhere_are_passed_over(installation, fakes, base):
    folder = installation.folder
    (folder / "libnccl.so.1").touch()  # An empty entry must not be read as the current folder.
    (folder / "loop").symlink_to("loop")
    closed = folder / "closed"
    closed.mkdir()
    (closed / "libnccl.so.1").touch()
    # Or root could read it all the same.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    if prefix and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to be refused a folder")
    installation.search_path += ["", "missing", folder / "loop", folder / "libnccl.so.1", closed]
    installation.add_plugin("cuda").search_path.append("")
    closed.chmod(0)
    try:
        report = installation.diagnose(prefix=prefix)
    finally:
        closed.chmod(0o700)
    assert files_of(report, "libnccl", base)[1] == [str(fakes.nccl())]
    assert report.status == 0
