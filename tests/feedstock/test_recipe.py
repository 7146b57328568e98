"""The recipe as conda-smithy, conda-build and conda-forge's bot read it."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

READ_WITH_CONDA_BUILD = """
import json, sys
from conda_build.config import Config
from conda_build.metadata import MetaData
recipe = MetaData(sys.argv[1], config=Config(variant={"cuda_compiler_version": "None"}))
print(json.dumps([recipe.version(), recipe.get_section("source")[0]]))
"""
# Like the bot, conda-smithy's linter renders with stubs that read no file.
READ_WITH_STUBS = """
import json, pathlib, sys
from conda_smithy.utils import get_yaml, render_meta_yaml
recipe = get_yaml().load(render_meta_yaml(pathlib.Path(sys.argv[1], "meta.yaml").read_text()))
print(json.dumps([recipe["package"]["version"], recipe["source"]]))
"""


def copy_of_recipe(folder, release):
    recipe = shutil.copytree(ROOT / "recipe", folder / "recipe")
    shutil.copy(ROOT / "pyproject.toml", folder)
    text = (recipe / "meta.yaml").read_text()
    text = re.sub(r'set version = ".*"', f'set version = "{release}"', text)
    (recipe / "meta.yaml").write_text(text)
    return recipe


# It takes minutes, and fails on unchanged code when conda-forge moves a pin.
@pytest.mark.matrix
def test_a_rerender_changes_nothing(in_feedstock):
    in_feedstock(ROOT / "scripts" / "rerender", "--check")


@pytest.mark.parametrize(("extra", "beside"), [("ray", set()), ("spark", {"openjdk"})])
def test_a_package_has_the_bounds_of_pips_extra(extra, beside):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    recipe = (ROOT / "recipe" / "meta.yaml").read_text()
    requirements = recipe.partition(f"- name: commlib-{extra}\n")[2].partition("test:")[0]
    bounds = dict(re.findall(r"- ([\w-]+?)(?:-core)? (>=\S+)", requirements))
    assert beside <= bounds.keys()
    same = {name + bound for name, bound in bounds.items() if name not in beside}
    assert same == set(project["optional-dependencies"][extra])


def test_the_matrix_is_rendered_for_both_platforms():
    assert {path.stem for path in ROOT.glob(".ci_support/*.yaml")} == {
        f"linux_{machine}_cuda_compiler_version{cuda}"
        for machine in ("64", "aarch64")
        for cuda in ("None", "12.9", "13.0")
    }


@pytest.mark.install
def test_conda_forges_linter_asks_only_for_what_a_publisher_supplies(in_feedstock, tmp_path):
    # Or it would download the schema of the bot's settings.
    (tmp_path / "bot.json").write_text("{}")
    # Without .github/, since a feedstock at conda-forge may have no workflows of its own.
    recipe = copy_of_recipe(tmp_path, "9.8.7")
    shutil.copy(ROOT / "conda-forge.yml", tmp_path)
    shutil.copytree(ROOT / ".ci_support", tmp_path / ".ci_support")
    text = (recipe / "meta.yaml").read_text()
    if "recipe-maintainers:" not in text:
        text = text.replace("\nabout:\n", "\nabout:\n  home: https://example.invalid\n")
        text = text.replace("\nextra:\n", "\nextra:\n  recipe-maintainers:\n    - placeholder\n")
    (recipe / "meta.yaml").write_text(text)
    linter = Path(__file__).with_name("lint_offline.py")
    schema = f"file://{tmp_path}/bot.json"
    done = in_feedstock("python", linter, recipe, CONDA_SMITHY_BOT_SCHEMA_URI=schema)
    assert json.loads(done.stdout.splitlines()[-1]) == {"lints": [], "hints": []}


@pytest.mark.install
@pytest.mark.parametrize(
    ("reader", "source", "version", "keys"),
    [
        (READ_WITH_CONDA_BUILD, "", VERSION, {"path"}),
        (READ_WITH_CONDA_BUILD, "release", "9.8.7", {"url", "sha256"}),
        (READ_WITH_STUBS, "", "9.8.7", {"url", "sha256"}),
    ],
    ids=["checkout", "release", "bot"],
)
def test_the_source(in_feedstock, tmp_path, reader, source, version, keys):
    recipe = copy_of_recipe(tmp_path, "9.8.7")
    done = in_feedstock("python", "-c", reader, recipe, COMMLIB_SOURCE=source)
    read_version, read_source = json.loads(done.stdout.splitlines()[-1])
    assert (read_version, set(read_source)) == (version, keys)


@pytest.mark.install
def test_the_checkout_may_be_elsewhere_as_it_is_in_docker(in_feedstock, tmp_path):
    recipe = shutil.copytree(ROOT / "recipe", tmp_path / "recipe_root")
    done = in_feedstock("python", "-c", READ_WITH_CONDA_BUILD, recipe, COMMLIB_SOURCE=str(ROOT))
    assert json.loads(done.stdout.splitlines()[-1]) == [VERSION, {"path": str(ROOT)}]


@pytest.mark.install
@pytest.mark.parametrize(
    ("source", "message"),
    [("release", "no release is recorded"), ("/no/such/checkout", "is not a checkout")],
)
def test_a_source_that_does_not_exist(in_feedstock, tmp_path, source, message):
    recipe = copy_of_recipe(tmp_path, "0.0.0")
    done = in_feedstock(
        "python", "-c", READ_WITH_CONDA_BUILD, recipe, check=False, COMMLIB_SOURCE=source
    )
    assert done.returncode != 0
    assert message in done.stderr.splitlines()[-1]
