"""Horovod's config file: YAML whose entries stand in for flags."""

import argparse
import copy
import difflib
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import yaml

from commlib.cli import run_flags, values
from commlib.runtime.hosts import read_text

_NULL = "tag:yaml.org,2002:null"
_RANGE = "elastic.cooldown_range"
_MOST_MEBIBYTES = 1
_MOST_NODES = 10_000


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "yes", "on", "1")


def _file_name(text: str) -> str:
    return os.fsdecode(text.encode())  # The file's own bytes, even in an ASCII locale.


def _two_times(text: str) -> list[float]:
    if len(words := text.replace(",", " ").split()) != 2:
        raise argparse.ArgumentTypeError(f"must be two numbers of seconds, not {text!r}")
    return [values.positive_seconds(word) for word in words]


# Each entry's flag, as argparse stores it, and the reader of its value.
_ENTRIES: dict[str, tuple[str, Callable[[str], object]]] = {
    "params.fusion_threshold_mb": ("fusion_threshold_mb", run_flags.mebibytes),
    "autotune.enabled": ("autotune", _switch),
    "timeline.filename": ("timeline_filename", _file_name),
    "timeline.mark_cycles": ("timeline_mark_cycles", _switch),
    "stall_check.enabled": ("stall_check", _switch),
    "stall_check.warning_time_seconds": (
        "stall_check_warning_time_seconds",
        values.whole_number,
    ),
    "stall_check.shutdown_time_seconds": (
        "stall_check_shutdown_time_seconds",
        values.whole_number,
    ),
    "logging.level": ("log_level", run_flags.log_level),
    "elastic.min_np": ("min_np", values.count),
    "elastic.max_np": ("max_np", values.count),
    "elastic.host_discovery_script": ("host_discovery_script", _file_name),
    "elastic.slots_per_host": ("slots_per_host", values.count),
    "elastic.timeout": ("elastic_timeout", values.positive_seconds),
    "elastic.reset_limit": ("reset_limit", values.whole_number),
    _RANGE: ("cooldown_range", _two_times),
}
_WITHOUT_EFFECT = (
    "controller", "params.cycle_time_ms", "params.cache_capacity", "params.hierarchical_allreduce",
    "params.hierarchical_allgather", "params.torus_allreduce", "autotune.log_file",
    "autotune.warmup_samples", "autotune.steps_per_sample", "autotune.bayes_opt_max_samples",
    "autotune.gaussian_process_noise", "library_options.mpi_threads_disable",
    "library_options.num_nccl_streams", "library_options.thread_affinity",
    "library_options.ccl_bgt_affinity", "library_options.gloo_timeout_seconds",
    "logging.hide_timestamp", "logging.with_timestamp",
)  # fmt: skip
_KNOWN = (*_ENTRIES, *_WITHOUT_EFFECT)
_SECTIONS = {name.partition(".")[0] for name in _KNOWN if "." in name}


class Config(NamedTuple):
    flags: dict[str, object]
    ignored: list[str]


class _ConfigError(Exception):
    def __init__(self, node: yaml.Node | yaml.Event, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Measures the file as if its aliases were written out: nested ones can mean gigabytes."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._nodes = self._characters = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: object) -> yaml.Node:
        event, before = self.peek_event(), (self._nodes, self._characters)
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self._nodes += 1
            self._characters += len(getattr(event, "value", ""))
            self._sizes[node] = self._nodes - before[0], self._characters - before[1]
        elif node in self._sizes:
            self._nodes += self._sizes[node][0]
            self._characters += self._sizes[node][1]
        else:
            problem = "an alias is inside its own anchor"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        if self._nodes > _MOST_NODES or self._characters > _MOST_MEBIBYTES << 20:
            limit = f"{_MOST_NODES:,} names and values, or {_MOST_MEBIBYTES} MiB"
            raise _ConfigError(
                event, f"with its aliases written out, it is past the limit of {limit}"
            )
        return node


def read_config(path: str) -> Config:
    """A ValueError names the line and the cause."""
    text = read_text(path, "config file", _MOST_MEBIBYTES)
    # Text that was copied from a web page has no-break spaces, which YAML takes for letters.
    text = re.sub(r"(?m)(?:^|(?<=:))[ \xa0]+", lambda run: " " * len(run[0]), text)
    config = Config({}, [])
    try:
        # Nodes know their lines, and keep a value's text for the flag's own reader.
        for name, key, value in _entries(yaml.compose(text, _Loader), ""):
            _take(config, name, key, value)
    except _ConfigError as error:
        raise ValueError(f"{path}, {error}") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem = "it has a tab, where YAML allows only spaces"
        raise ValueError(f"{path}{where}: this is not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
    if not (config.flags or config.ignored):
        config.ignored.append(f"{path} (it sets nothing)")
    return config


def _entries(node: yaml.Node | None, section: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    if node is None or node.tag == _NULL:
        return
    if not isinstance(node, yaml.MappingNode):
        raise _ConfigError(
            node, f"{section[:-1] or 'the file'} must hold entries of the form NAME: VALUE"
        )
    seen = set()
    for key, _ in node.value:
        if (name := f"{section}{key.value}") in seen and key.value != "<<":
            raise _ConfigError(key, f"{name} is given twice")
        seen.add(name)
    merged = copy.deepcopy(node)  # An alias may use the original again.
    yaml.constructor.SafeConstructor().flatten_mapping(merged)
    entries = {f"{section}{key.value}": (key, value) for key, value in merged.value}
    for name, (key, value) in entries.items():
        if name in _SECTIONS:
            yield from _entries(value, f"{name}.")
        else:
            yield name, key, value


def _take(config: Config, name: str, key: yaml.Node, value: yaml.Node) -> None:
    if name == _RANGE and isinstance(value, yaml.SequenceNode):
        text = " ".join(str(each.value) for each in value.value)
        value = yaml.ScalarNode("", text, value.start_mark, value.end_mark)
    if name not in _KNOWN:
        # Horovod passes over what it does not know, so a file that works there may hold anything.
        near = difflib.get_close_matches(name, [*_KNOWN, *_SECTIONS], 1, 0.75)
        near = [known for known in _KNOWN if known.endswith(f".{name}")] or near
        hint = f"; did you mean {near[0]}?" if near else ""
        config.ignored.append(f"{name} (unknown, on line {key.start_mark.line + 1}{hint})")
    elif name in _WITHOUT_EFFECT:
        config.ignored.append(name)
    elif not isinstance(value, yaml.ScalarNode):
        raise _ConfigError(value, f"{name} must be a single value")
    elif value.tag != _NULL:
        flag, read = _ENTRIES[name]
        try:
            config.flags[flag] = read(value.value.strip())
        except argparse.ArgumentTypeError as error:
            raise _ConfigError(value, f"{name} {error}") from None
