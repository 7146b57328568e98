"""`bump`, against a local repository."""

import functools
import hashlib
import subprocess
import sys
import time
from http.server import SimpleHTTPRequestHandler

import pytest


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def released(project):
    """The recipe records 0.1.0, with build number 3."""
    project.tag("0.1.0")
    project.run("bump", "--url", project.url)
    project.edit("recipe/meta.yaml", "set build_number = 0", "set build_number = 3")
    project.commit()
    return project


@pytest.fixture
def server(project, serve):
    return serve(functools.partial(SimpleHTTPRequestHandler, directory=project.world))


def test_the_first_release_is_recorded_and_no_other_line_changes(project, server):
    tarball = project.tag("0.1.0")
    assert "Package 0.1.0" in project.run("bump", "--url", f"{server}/v{{version}}.tar.gz")
    assert project.record == ("0.1.0", "0", f"{server}/v{{{{ version }}}}.tar.gz", sha256(tarball))
    assert project.git("diff", "--numstat") == "3\t3\trecipe/meta.yaml"


def test_the_newest_is_by_number_and_resets_the_build_number(released):
    tarball = released.tag("0.10.0")
    released.tag("0.9.0")
    for junk in ("v1.0.0rc1", "v1.0.0-beta", "v2.0", "3.0.0", "v04.0.0", "old/v5.0.0", "vnext"):
        released.git("tag", junk)
    released.pin("1.19", "1.20")
    assert "- ucx: 1.19 -> 1.20" in released.run("bump")
    version, build_number, _, checksum = released.record
    assert (version, build_number, checksum) == ("0.10.0", "0", sha256(tarball))


def test_the_tags_are_those_of_origin_or_of_the_repository_named(released):
    released.add_origin()
    released.tag("0.2.0")
    assert "Up to date" in released.run("bump")
    assert "does not appear to be a git" in released.refuses("bump", "--repository=no such; folder")
    assert "Package 0.2.0" in released.run("bump", "--repository", released.root)


def test_up_to_date_nothing_is_downloaded_or_changed(released):
    (released.world / "v0.1.0.tar.gz").unlink()
    assert "Up to date" in released.run("bump")
    # Nor does a deleted tag take the recipe back.
    released.git("tag", "--delete", "v0.1.0")
    released.git("tag", "v0.0.9")
    assert "Up to date" in released.run("bump")
    assert released.git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("old", "new", "news"),
    [
        ("1.19", "1.20", "ucx: 1.19 -> 1.20"),
        ("- None", "- None\n- '13.1'", "cuda_compiler_version: None -> 13.1, None"),
        ("ucx:", "rdma_core:\n- '60'\nucx:", "rdma_core: none -> 60"),
    ],
)
def test_a_pin_that_moved_raises_the_build_number_once(released, old, new, news):
    version, _, *source = released.record
    released.pin(old, new)
    assert news in released.run("bump")
    assert released.record == (version, "4", *source)
    assert new in (released.root / ".ci_support/linux_64_.yaml").read_text()
    released.commit()
    assert "Up to date" in released.run("bump")


@pytest.mark.parametrize("key", ["c_compiler_version", "cxx_compiler_version", "c_stdlib_version"])
def test_configurations_with_different_toolchains_are_refused(released, key):
    released.write(".ci_support/linux_64_cuda.yaml", f"{key}:\n- '14'\n")
    released.commit()
    released.pin("ucx:", f"{key}:\n- '15'\nucx:")
    assert f"would differ in {key} (14, 15)" in released.refuses("bump")
    released.pin("15", "14")
    released.run("bump")
    assert f"{key}:\n- '14'" in (released.root / ".ci_support/linux_64_.yaml").read_text()


def test_a_new_build_image_is_no_reason_to_rebuild(released):
    released.pin("alma9", "alma10")
    assert "No pin moved" in released.run("bump")
    assert released.git("diff", "--name-only") == ".ci_support/linux_64_.yaml"


def test_the_build_number_stays_below_the_ranks_of_cuda_builds(released):
    released.edit("recipe/meta.yaml", "set build_number = 3", "set build_number = 99")
    released.commit()
    released.pin("1.19", "1.20")
    assert "release a new version" in released.refuses("bump")


def test_a_failed_download_says_why_and_touches_nothing(project, server):
    older, tarball = project.tag("0.1.0").read_bytes(), project.tag("0.2.0")
    whole = tarball.read_bytes()
    project.pin("1.19", "1.20")

    def error():
        return project.refuses("bump", "--url", f"{server}/v{{version}}.tar.gz")

    tarball.unlink()
    assert f"cannot download {server}/v0.2.0.tar.gz: HTTP Error 404" in error()
    for content in (b"<html>Please sign in</html>", whole[: len(whole) // 2], whole[:-4]):
        tarball.write_bytes(content)
        assert "is not a whole tar archive" in error()
    tarball.write_bytes(older)
    assert "holds version 0.1.0, but its tag is v0.2.0" in error()


def test_an_address_that_cannot_go_into_the_recipe_is_refused(project):
    project.tag("0.1.0")
    assert "give one with --url" in project.refuses("bump")
    for url in ("file:///v0.1.0.tar.gz", "v{version}.tar.gz", "file:///{version}/{{ environ }}"):
        assert "with {version} in it" in project.refuses("bump", "--url", url)
    assert "password" in project.refuses("bump", "--url", "http://me:word@127.0.0.1/{version}")


def test_the_address_of_a_hosted_repository(project):
    github = "https://github.com/a/b/archive/refs/tags/v{{ version }}.tar.gz"
    gitlab = "https://gitlab.com/a/b/c/-/archive/v{{ version }}/c-v{{ version }}.tar.gz"
    remotes = {
        "https://github.com/a/b": github,
        "git@github.com:a/b.git": github,
        "https://me:token@github.com/a/b.git/": github,
        "ssh://git@gitlab.com:22/a/b/c.git": gitlab,
    }
    code = "from tools.release import tarball\n"
    code += f"for remote in {list(remotes)}: print(tarball.template_of_repository(remote))"
    out = subprocess.check_output([sys.executable, "-c", code], cwd=project.root, timeout=60)
    assert out.decode().splitlines() == list(remotes.values())


def test_only_uncommitted_work_that_would_be_overwritten_is_in_the_way(released):
    released.write("notes.txt", "mine")
    assert "Up to date" in released.run("bump")
    released.write(".ci_support/mine.yaml", "mine")
    assert "?? .ci_support/mine.yaml" in released.refuses("bump")


def test_a_recipe_that_lacks_one_of_the_lines_is_refused(project):
    project.edit("recipe/meta.yaml", "  sha256: ", "  md5: ")
    project.commit()
    assert "must have one line `  sha256: ...`" in project.refuses("bump")


HALF_A_RERENDER = "rm .ci_support/*; mkdir .scripts; touch .ci_support/new.yaml .scripts/new\n"


def test_a_failed_rerender_is_undone(released):
    released.script("scripts/rerender", HALF_A_RERENDER + "echo no such pin >&2; exit 1")
    released.tag("0.2.0")
    released.write("notes.txt", "mine")
    assert "no such pin" in released.refuses("bump")


def test_an_interrupted_rerender_is_undone(released):
    released.script("scripts/rerender", HALF_A_RERENDER + "exec sleep 60")
    released.commit()
    with released.launch("bump") as process:
        deadline = time.monotonic() + 120
        while not (released.root / ".scripts/new").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        process.terminate()
        assert process.wait(50) == 130
    assert released.git("status", "--porcelain") == ""
