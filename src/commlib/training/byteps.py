"""The part of BytePS's API that needs no tensor, and its ways to ask for compression."""

import os
from collections.abc import Mapping
from typing import Any

from commlib._util import checks
from commlib.rendezvous import variables
from commlib.training import basics
from commlib.training.compression import Lossy, LossyCompressor

_KEYS = ("compressor", "k", "scaling", "ef", "momentum", "seed", "partition", "normalize", "fp16")
# What `declare` calls them. Its values may all be text.
_DECLARED_KEYS = {
    "byteps_compressor_type": "compressor",
    "byteps_compressor_k": "k",
    "byteps_compressor_onebit_scaling": "scaling",
    "byteps_ef_type": "ef",
    "byteps_momentum_type": "momentum",
    "byteps_momentum_mu": "mu",
    "byteps_seed": "seed",
    "byteps_dithering_partition": "partition",
    "byteps_dithering_normalize": "normalize",
}
_NUMBERED = {"partition": {"0": "linear", "1": "natural"}, "normalize": {"0": "max", "1": "l2"}}

_declared: dict[str, LossyCompressor] = {}


def declare(name: str, **options: Any) -> None:
    """Choose a lossy compressor for the `push_pull` calls with this name.

    A name that is not compressed needs no declaring. Declaring the same compressor again keeps its
    residuals.

    Args:
        name: The `name` of those calls.
        **options: BytePS's settings, such as `byteps_compressor_type="topk"` and
            `byteps_compressor_k=0.01`. The values may be strings.

    Raises:
        TypeError: An option is unknown, or has the wrong type.
        ValueError: An option's value is not valid.
    """
    if unknown := sorted(options.keys() - _DECLARED_KEYS.keys()):
        raise TypeError(f"declare() takes {', '.join(_DECLARED_KEYS)}, but not {unknown[0]}")
    params = {_DECLARED_KEYS[key]: _read(_DECLARED_KEYS[key], v) for key, v in options.items()}
    momentum = params.pop("mu", None)
    compressor, earlier = compressor_from(params, momentum), _declared.get(name)
    # Scripts declare in every step, which must not reset the residuals.
    if compressor and not (earlier and earlier.method == compressor.method):
        _declared[name] = compressor


def suspend() -> None:
    """Leave the job, until `resume`."""
    basics.shutdown()


def resume(
    num_workers: int, num_servers: int, global_rank: int | None = None, context: object = None
) -> None:
    """Join the job again after `suspend`, through BytePS's scheduler.

    Args:
        num_workers: The new number of worker hosts.
        num_servers: The new number of servers.
        global_rank: This process's new rank, or None to keep its host's id.
        context: Has no effect.

    Raises:
        CommError: The other ranks did not join in time.
    """
    os.environ.update(DMLC_NUM_WORKER=str(num_workers), DMLC_NUM_SERVER=str(num_servers))
    if global_rank is not None and global_rank >= 0:
        per_host = int(variables.text("BYTEPS_LOCAL_SIZE") or 1)
        os.environ["DMLC_WORKER_ID"] = str(global_rank // per_host)
    basics.init()


def declared_compressor(name: str | None) -> LossyCompressor | None:
    """Return the compressor that `declare` has given to `name`, if any."""
    return _declared.get(name or "")


def compressor_from(params: Mapping[str, Any], momentum: float | None) -> LossyCompressor | None:
    """Read `compression_params`, in which an empty value counts as none. fp16 is the caller's."""
    if unknown := sorted(params.keys() - set(_KEYS)):
        raise ValueError(f"compression_params takes {', '.join(_KEYS)}, but not {unknown[0]!r}")
    given = {key: value for key, value in params.items() if value not in (None, "")}
    if "compressor" not in given:
        return None
    kind = checks.one_of(
        "compressor", given["compressor"], "onebit", "topk", "randomk", "dithering"
    )
    options: dict[str, Any] = {"error_feedback": "ef" in given, "seed": given.get("seed", 0)}
    checks.one_of("ef", given.get("ef", "vanilla"), "vanilla")
    if "momentum" in given:
        checks.one_of("momentum", given["momentum"], "nesterov")
        if momentum is None:
            raise ValueError("momentum='nesterov' needs the optimizer's momentum, and it has none")
        options["momentum"] = momentum
    if variables.text("BYTEPS_MIN_COMPRESS_BYTES"):
        options["min_bytes"] = variables.integer("BYTEPS_MIN_COMPRESS_BYTES", 0)
    if kind == "onebit":
        return Lossy.onebit(given.get("scaling", False), **options)
    if "k" not in given:
        raise ValueError(f"the compressor {kind} needs k")
    k = given["k"]
    if kind == "dithering":
        levels = int(k) if isinstance(k, float) and k.is_integer() else k
        how = given.get("partition", "linear"), given.get("normalize", "max")
        return Lossy.dithering(levels, *how, **options)
    return (Lossy.topk if kind == "topk" else Lossy.randomk)(k, **options)


def _read(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if key == "scaling":
        return checks.one_of(key, value.lower(), "true", "false") == "true"
    if key not in ("k", "mu", "seed"):
        return _NUMBERED.get(key, {}).get(value, value)
    try:
        return int(value) if value.isdecimal() else float(value)
    except ValueError:
        raise ValueError(f"{key} must be a number, not {value!r}") from None
