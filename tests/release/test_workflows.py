"""The commands that the workflows run. `make lint` checks their syntax."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

GH = """echo "$*" >>"$WORLD/gh.log"
case "$1 $2" in
"pr list") cat "$WORLD/$(echo "$4" | tr / -)" 2>/dev/null || true ;;
"pr create")
    [ ! -e "$WORLD/forbidden" ] || { echo not permitted >&2; exit 1; }
    cat >"$WORLD/body"
    echo pull/1 | tee "$WORLD/$(echo "${4#--head=}" | tr / -)" ;;
esac"""


def plan(project, base=""):
    return dict(line.split("=", 1) for line in project.run("plan", "--base", base).splitlines())


def test_each_configuration_gets_a_runner_of_its_own_platform(project):
    shutil.rmtree(project.root / ".ci_support")
    shutil.copytree(ROOT / ".ci_support", project.root / ".ci_support")
    platforms = json.loads(plan(project)["platforms"])
    jobs = [(config, each["runner"]) for each in platforms for config in each["configs"]]
    assert [config for config, _ in jobs] == sorted(p.stem for p in ROOT.glob(".ci_support/*.yaml"))
    for config, runner in jobs:
        assert runner.endswith("-arm") == ("aarch64" in config)

    project.write(".ci_support/linux_ppc64le_.yaml", "")
    assert "no runner is known for linux_ppc64le_" in project.refuses("plan")


def test_only_a_platform_that_has_never_been_built_may_fail(project):
    for config in ("linux_64_cuda", "linux_aarch64_", "linux_aarch64_cuda"):
        project.write(f".ci_support/{config}.yaml", "")
    found = {
        each["platform"]: (each["experimental"], each["configs"])
        for each in json.loads(plan(project)["platforms"])
    }
    assert found == {
        "linux_64": (False, ["linux_64_", "linux_64_cuda"]),
        "linux_aarch64": (True, ["linux_aarch64_", "linux_aarch64_cuda"]),
    }


def jobs_of(workflow):
    yaml = pytest.importorskip("yaml")
    return yaml.safe_load((ROOT / ".github/workflows" / workflow).read_text())["jobs"]


@pytest.mark.parametrize(("workflow", "job"), [("build.yml", "conda"), ("release.yml", "wheels")])
def test_a_platform_uploads_without_waiting_for_another(workflow, job):
    jobs = jobs_of(workflow)
    # A job that needed the matrix would wait for every platform.
    assert set(jobs) == {"plan", job}
    assert jobs[job]["strategy"]["fail-fast"] is False
    assert jobs[job]["with"]["experimental"] == "${{ matrix.experimental }}"

    build, upload = jobs_of(Path(jobs[job]["uses"]).name).values()
    assert upload["needs"] == "build"
    assert build["continue-on-error"] == upload["continue-on-error"] == "${{ inputs.experimental }}"
    # The platforms share the run's artifacts, and another's may be incomplete.
    (download,) = (step for step in upload["steps"] if "download-" in step.get("uses", ""))
    assert "${{ inputs.platform }}" in download["with"].get("pattern", download["with"].get("name"))


def test_the_weekly_run_has_every_framework_that_has_an_environment():
    frameworks = jobs_of("newest.yml")["adapters"]["strategy"]["matrix"]["framework"]
    files = {path.stem for path in ROOT.glob("environments/newest-*.txt")}
    assert {f"newest-{name}" for name in frameworks} == files
    command = ["make", "--dry-run", "test-adapters-newest", "ARGS="]
    commands = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60)
    tests = dict(re.findall(r"run (newest-\S+) python -m pytest .*? (tests/.*)", commands))
    assert set(tests) == files
    assert all((ROOT / path).is_dir() for paths in tests.values() for path in paths.split())


def test_only_a_change_of_the_recorded_release_builds_it(project):
    assert plan(project)["source"] == "checkout"
    project.tag("0.1.0")
    project.run("bump", "--url", project.url)
    project.commit()
    assert plan(project, "HEAD~")["source"] == "release"

    project.commit("0.2.0")
    assert plan(project, "HEAD~")["source"] == "checkout"
    # By hand, and after a forced push.
    assert plan(project)["source"] == plan(project, "0" * 40)["source"] == "release"

    project.pin("1.19", "1.20")
    project.run("bump")
    project.commit()
    assert plan(project, "HEAD~")["source"] == "release"


@pytest.fixture
def scheduled_run(project):
    project.script("../bin/gh", GH)
    project.add_origin()

    def scheduled_run(status=0):
        # Each run has a new checkout.
        project.git("switch", "--quiet", "--discard-changes", "main")
        for branch in project.git("branch", "--list", "bump/*").split():
            project.git("branch", "-D", branch)
        return project.run("bump", "--pull-request", status=status)

    return scheduled_run


def test_a_change_is_proposed_once_and_its_build_started(project, scheduled_run):
    log = project.world / "gh.log"
    assert "Up to date" in scheduled_run()
    assert not log.exists()

    project.pin("1.19", "1.20")
    assert "Opened pull/1" in scheduled_run()
    branch = project.git("branch", "--show-current")
    pushed = project.git("diff", "--name-only", f"main..origin/{branch}")
    assert pushed.split() == [".ci_support/linux_64_.yaml", "recipe/meta.yaml"]
    assert "- ucx: 1.19 -> 1.20" in (project.world / "body").read_text()
    for workflow in ("build.yml", "test.yml"):
        assert f"workflow run {workflow} --ref {branch}\n" in log.read_text()

    assert "Proposed before: pull/1" in scheduled_run()
    project.pin("1.20", "1.21")
    assert "Opened" in scheduled_run()
    assert log.read_text().count("pr create --base=main") == 2


def test_a_pull_request_that_was_refused_is_opened_by_the_next_run(project, scheduled_run):
    project.pin("1.19", "1.20")
    (project.world / "forbidden").touch()
    assert "not permitted" in scheduled_run(status=1)
    (project.world / "forbidden").unlink()
    assert "Opened pull/1" in scheduled_run()


def test_the_token_reaches_only_a_job_of_main():
    users = [
        job
        for path in ROOT.glob(".github/workflows/*.yml")
        for job in re.split(r"(?m)^  \w+:$", path.read_text())
        if "secrets." in job
    ]
    (condition,) = (re.search(r"(?m)^    if: (.*)", job)[1] for job in users)
    assert condition.startswith("github.ref == 'refs/heads/main' && ")
    assert "||" not in condition
