"""The training engine's settings. docs/settings.md describes them."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, Self

from commlib.settings import Settings, variable_name

_LOG_LEVELS = {
    "trace": "debug",
    "debug": "debug",
    "info": "info",
    "warning": "warning",
    "error": "error",
    "fatal": "error",
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    fusion_threshold: int
    autotune: bool
    unpinned: tuple[str, ...]  # the settings that autotuning may choose
    replica_check: bool
    timeline: str | None
    mark_cycles: bool
    stall_warning: float
    timeout: float
    log_level: Any

    @classmethod
    def load(cls) -> Self:
        """Take each from its COMMLIB_* variable, else from Horovod's, else from its default."""
        core = Settings.load(**_horovods_core_settings())
        threshold = _number(_given("FUSION_THRESHOLD"), "bytes")
        tunable = {"fusion_threshold": threshold, "streams": core.streams}
        return cls(
            fusion_threshold=64 << 20 if threshold is None else int(min(threshold, 1 << 62)),
            autotune=bool(_number(_given("AUTOTUNE"), "0 or 1")),
            unpinned=tuple(name for name, value in tunable.items() if value is None),
            replica_check=_number("COMMLIB_REPLICA_CHECK", "0 or 1") != 0,
            timeline=_timeline(),
            mark_cycles=bool(_number(_given("TIMELINE_MARK_CYCLES"), "0 or 1")),
            stall_warning=min(core.stall_warning, core.timeout / 2),
            timeout=core.timeout,
            log_level=core.log_level,
        )

    def agreed_with(self, first: Self) -> Self:
        """Return these options, with rank 0's values for those that all ranks must share."""
        shared = ("fusion_threshold", "autotune", "unpinned", "replica_check")
        return replace(self, **{name: getattr(first, name) for name in shared})


def _given(suffix: str) -> str:
    """Return the name of commlib's variable if that is set, and otherwise Horovod's."""
    return f"COMMLIB_{suffix}" if os.environ.get(f"COMMLIB_{suffix}") else f"HOROVOD_{suffix}"


def _timeline() -> str | None:
    path = os.environ.get(_given("TIMELINE"))
    # Horovod's way to say that start_timeline will be called.
    return path if path and path != "DYNAMIC" else None


def _number(variable: str, unit: str) -> float | None:
    text = os.environ.get(variable)
    if not text:
        return None
    try:
        if (value := float(text)) >= 0:
            return value
    except ValueError:
        pass
    raise ValueError(f"{variable} must be a number ({unit}) that is not negative, not {text!r}")


def _horovods_core_settings() -> dict[str, object]:
    level = os.environ.get("HOROVOD_LOG_LEVEL", "").strip().lower()
    if level and level not in _LOG_LEVELS:
        raise ValueError(
            f"HOROVOD_LOG_LEVEL must be one of {', '.join(_LOG_LEVELS)}, not {level!r}"
        )
    warning = _number("HOROVOD_STALL_CHECK_TIME_SECONDS", "seconds") or None
    timeout = _number("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "seconds")
    if _number("HOROVOD_STALL_CHECK_DISABLE", "0 or 1"):
        warning = timeout = math.inf
    settings = {
        "log_level": _LOG_LEVELS.get(level),
        "stall_warning": warning,
        "timeout": math.inf if timeout == 0 else timeout,
    }
    return {
        name: value for name, value in settings.items() if not os.environ.get(variable_name(name))
    }
