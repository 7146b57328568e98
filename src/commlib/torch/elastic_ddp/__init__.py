"""Keeping `torch.distributed`'s default group, and DDP models, on an elastic job's ranks."""

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

from commlib.rendezvous import variables
from commlib.torch.elastic_ddp import _compat
from commlib.training import basics
from commlib.training.elastic import frameworks
from commlib.training.session import Session

_BACKEND, _PACKAGE = "commlib", "commlib.torch_distributed"

_have_run: "weakref.WeakSet[Session]" = weakref.WeakSet()
_have_started_alone: "weakref.WeakSet[Session]" = weakref.WeakSet()


def register() -> None:
    frameworks.group_finders.append(_default_group)
    if dist.is_available():
        _compat.wrap_env_rendezvous(lambda usual: partial(_rendezvous, usual))


def _rendezvous(usual: Callable[..., Any], url: str, **options: Any) -> Iterator[Any]:
    """A rank that cannot meet the others through its variables is alone until `run`."""
    if basics.is_initialized() and _has_stale_variables(session := basics.session()) and _is_ours():
        _have_started_alone.add(session)
        yield dist.HashStore(), 0, 1
    else:
        yield from usual(url, **options)


def _is_ours() -> bool:
    """Return whether the group that is being started gets commlib, perhaps in place of Gloo."""
    backend = _compat.backend_being_initialized()
    return bool(backend) and (
        _BACKEND in backend
        or _BACKEND in dist.BackendConfig(backend).get_device_backend_map().values()
    )


def _has_stale_variables(session: Session) -> bool:
    if session.driver is None or session in _have_run:
        return False
    first_workers = list(range(variables.integer("WORLD_SIZE", 1)))
    has_changed = session.driver.workers != first_workers or session.size != len(first_workers)
    return session.is_newcomer or has_changed


def _default_group(state: Any) -> frameworks.ProcessGroups | None:
    session = basics.session()
    is_alone = session in _have_started_alone
    _have_started_alone.discard(session)
    _have_run.add(session)
    # Importing it would register the back end, which needs a later PyTorch than this adapter does.
    if _PACKAGE not in sys.modules:
        return None
    from commlib.torch_distributed.recovery import default_group, wrappers

    if not default_group.is_ours() or not (is_alone or dist.get_world_size() == session.size):
        return None

    def models() -> list[Any]:
        found = wrappers.found_in(vars(state).values())
        return [model for model in found if not wrappers.why_unmovable(model)]

    return frameworks.ProcessGroups(
        is_stale=is_alone,
        has_raised=_comes_from_the_back_end,
        close=default_group.close_all,
        reopen=lambda comm: wrappers.move(models(), comm),
    )


def _comes_from_the_back_end(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith(_PACKAGE) for frame in frames)
