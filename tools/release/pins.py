"""The pins in .ci_support/, and how they change."""

from collections import defaultdict
from pathlib import Path

from . import ReleaseError
from .programs import ENVIRONMENT, output_of, run

RENDERED = (".ci_support", ".scripts")

# These say where and how a build runs. The packages are the same whatever they hold.
_NOT_PINS = {"channel_targets", "docker_image", "github_actions_labels", "zip_keys"}
# These are part of the file names of the packages that all configurations share.
_TOOLCHAIN = ("c_compiler_version", "cxx_compiler_version", "c_stdlib_version")

Pins = dict[str, dict[str, list[str]]]


def read(root: Path) -> Pins:
    """Each pin's values, by configuration."""
    pins: Pins = defaultdict(dict)
    for path in sorted(root.glob(".ci_support/*.yaml")):
        values: list[str] = []
        # conda-smithy writes one form, which spares us a YAML library.
        for line in path.read_text().splitlines():
            if line.startswith(("-", " ")):
                values.append(line.strip("- '\""))
            elif line:
                name, _, value = line.partition(":")
                values = pins[name][path.stem] = [value.strip(" '\"")] if value else []
    return {name: values for name, values in pins.items() if name not in _NOT_PINS}


def changes(old: Pins, new: Pins) -> list[str]:
    """A line for each pin that differs in some configuration."""
    lines = []
    for name in sorted(old | new):
        before, after = old.get(name, {}), new.get(name, {})
        was, now = _summary(before), _summary(after)
        if was != now:
            lines.append(f"{name}: {was} -> {now}")
            continue
        for config in sorted(before.keys() & after):
            was, now = ", ".join(before[config]), ", ".join(after[config])
            if was != now:
                lines.append(f"{name} in {config}: {was} -> {now}")
    return lines


def require_one_toolchain(pins: Pins) -> None:
    for name in _TOOLCHAIN:
        by_configuration = pins.get(name, {})
        if len({tuple(values) for values in by_configuration.values()}) > 1:
            raise ReleaseError(
                f"the configurations would differ in {name} ({_summary(by_configuration)}), so "
                "they could not share libcommlib: give every CUDA version a row with the same "
                "value in recipe/conda_build_config.yaml"
            )


def _summary(by_configuration: dict[str, list[str]]) -> str:
    distinct = {value for values in by_configuration.values() for value in values}
    return ", ".join(sorted(distinct)) or "none"


def rerender_with_the_newest() -> None:
    # The environment may be months old, and rendering with it would move the pins back.
    prefix = run(ENVIRONMENT, "path", "feedstock", minutes=60, capture=True)
    tool = output_of(ENVIRONMENT, "tool")
    options = ["--yes", "--quiet", "--prefix", prefix, "--override-channels", "-c", "conda-forge"]
    run(tool, "update", *options, "conda-forge-pinning", minutes=30, capture=True)
    run(ENVIRONMENT, "run", "feedstock", "scripts/rerender", minutes=30, capture=True)
