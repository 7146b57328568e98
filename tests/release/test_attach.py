"""Attaching wheels to a release, with a stand-in for `gh` that keeps releases as folders."""

import pytest

GH = """mkdir -p "$WORLD/releases"
cd "$WORLD/releases"
case "$1 $2" in
"release list") ls ;;
"release create") mkdir "$3" ;;
"release view") ls "$3" ;;
"release upload") [ ! -e "$WORLD/offline" ] || { echo no connection >&2; exit 1; }; cp "$4" "$3" ;;
*) exit 1 ;;
esac"""

X86 = "commlib-0.1.0-cp312-abi3-manylinux_2_28_x86_64.whl"
ARM = "commlib-0.1.0-cp312-abi3-manylinux_2_28_aarch64.whl"
PURE = "commlib_horovod-0.1.0-py3-none-any.whl"


@pytest.fixture
def project(project):
    project.script("../bin/gh", GH)
    for folder, wheel in (("x86", X86), ("arm", ARM)):
        for name in (wheel, PURE):
            project.write(f"dist/{folder}/{name}", folder)
    return project


def test_each_platform_adds_its_wheels_and_replaces_none(project):
    assert project.run("attach", "v0.1.0", "dist/x86") == f"added {X86}\nadded {PURE}\n"
    assert project.run("attach", "v0.1.0", "dist/arm") == f"added {ARM}\nkept  {PURE}\n"
    assets = {path.name: path.read_text() for path in project.world.glob("releases/v0.1.0/*")}
    assert assets == {X86: "x86", PURE: "x86", ARM: "arm"}


def test_a_failed_upload_can_be_repeated(project):
    (project.world / "offline").touch()
    assert "no connection" in project.refuses("attach", "v0.1.0", "dist/x86")
    (project.world / "offline").unlink()
    assert project.run("attach", "v0.1.0", "dist/x86").count("added") == 2


@pytest.mark.parametrize(
    ("tag", "folder", "error"),
    [
        ("v0.2.0", "dist/x86", "is not of version 0.2.0"),
        ("v0.1.0rc1", "dist/x86", "is not a release's tag"),
        ("v0.1.0", "dist/none", "there are no wheels in dist/none"),
    ],
)
def test_a_mistake_makes_no_release(project, tag, folder, error):
    assert error in project.refuses("attach", tag, folder)
    assert not (project.world / "releases").exists()
