"""The interface: Horovod's `RayExecutor`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, TypeVar, cast

import ray

from commlib.errors import CommError
from commlib.ray.actor import Call
from commlib.ray.discovery import NodeDiscovery
from commlib.ray.elastic import ElasticWorkers
from commlib.ray.fixed import FixedWorkers
from commlib.ray.options import RaySettings, WorkerResources
from commlib.ray.placement import WorkerLayout
from commlib.ray.ray_logger import Callback, CallbackDispatcher
from commlib.runtime.elastic import Limits
from commlib.runtime.elastic.limits import DEFAULT_COOLDOWN, DEFAULT_TIMEOUT, check_count
from commlib.runtime.job import DEFAULT_START_TIMEOUT

_T = TypeVar("_T")


class RayExecutor:
    """Runs functions on Ray actors that are the ranks of one job.

    Give `num_workers`, or `num_hosts` with `num_workers_per_host`. With `min_workers` the job is
    elastic, and `num_workers`, if given, is how many it waits for before it starts.
    """

    def __init__(
        self,
        settings: RaySettings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: int | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = DEFAULT_TIMEOUT,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, RaySettings | None):
            raise TypeError(f"settings must come from create_settings, not be {settings!r}")
        self.settings = settings or RaySettings()
        self._resources = WorkerResources.checked(cpus_per_worker, use_gpu, gpus_per_worker)
        self._plan: WorkerLayout | Limits
        if min_workers is None:
            if (max_workers, reset_limit, cooldown_range) != (None, None, None):
                raise ValueError("max_workers, reset_limit and cooldown_range need min_workers")
            self._plan = _layout(num_workers, num_hosts, num_workers_per_host)
        else:
            if (num_hosts, num_workers_per_host) != (None, 1):
                raise ValueError("an elastic job takes no num_hosts or num_workers_per_host")
            least = check_count("min_workers", min_workers)
            first = least if num_workers is None else check_count("num_workers", num_workers, least)
            self._plan = Limits(
                n=first,
                min_np=least,
                max_np=None
                if max_workers is None
                else check_count("max_workers", max_workers, first),
                timeout=elastic_timeout,
                reset_limit=reset_limit,
                cooldown=cast(Any, tuple(cooldown_range or DEFAULT_COOLDOWN)),
                start_timeout=self.settings.timeout_s,
            )
        self._discovery = None if override_discovery else self.settings.discovery
        if not (override_discovery or hasattr(self._discovery, "find_available_hosts_and_slots")):
            raise TypeError(
                "override_discovery=False needs a settings.discovery that has "
                f"find_available_hosts_and_slots(), not {self._discovery!r}"
            )
        # Another's group cannot be made to spread over hosts.
        self._borrow = use_current_placement_group and num_hosts is None
        self._workers: FixedWorkers | ElasticWorkers | None = None

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = DEFAULT_START_TIMEOUT,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float | None = None,
        nics: Collection[str] | None = None,
    ) -> RaySettings:
        """Nothing here uses ssh, so its two arguments have no effect."""
        return RaySettings(timeout_s, placement_group_timeout_s, nics)

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, Any] | None = None,
    ) -> None:
        """Start the workers. Each makes an `executable_cls`, which `execute` passes on.

        An elastic job only waits for room here: each call starts workers of its own.
        """
        if self._workers is not None and self._workers.alive:
            raise CommError("this executor has been started already; call shutdown() first")
        constructor = None
        if executable_cls is not None:
            args, kwargs = _arguments(executable_cls, executable_args, executable_kwargs)
            constructor = Call(executable_cls, args, kwargs, "constructor")
        extra = {name: str(value) for name, value in (extra_env_vars or {}).items()}
        env = self.settings.variables() | extra
        if not ray.is_initialized():
            ray.init()
        if isinstance(self._plan, Limits):
            nodes, seconds = (
                NodeDiscovery(self._resources, self._discovery),
                self.settings.placement_timeout,
            )
            self._workers = ElasticWorkers(
                self._plan, self._resources, nodes, env, constructor, seconds
            )
            return
        self._workers = FixedWorkers(self._plan, self._resources, self.settings, env, self._borrow)
        try:
            if constructor is not None:
                self._call(constructor, None)
        except BaseException:
            self.shutdown()
            raise

    def run(
        self,
        fn: Callable[..., _T],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] | None = None,
    ) -> list[_T]:
        """Call `fn(*args, **kwargs)` on every worker, and return the results in rank order.

        The first failure raises RankError. `callbacks` get what workers give `ray_logger.log`.
        """
        return self._call(Call(fn, *_arguments(fn, args, kwargs), "function"), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Begin what `run` does, and return an ObjectRef for each rank's result."""
        task = Call(fn, *_arguments(fn, args, kwargs), "function")
        return self._fixed("run_remote").submit(task)

    def execute(
        self, fn: Callable[[Any], _T], callbacks: Iterable[Callback] | None = None
    ) -> list[_T]:
        """As `run`, with each worker's executable as the argument."""
        return self._call(Call(fn, *_arguments(fn), "method"), callbacks)

    def execute_single(self, fn: Callable[[Any], _T]) -> _T:
        """As `execute`, on rank 0 alone."""
        task = Call(fn, *_arguments(fn), "method")
        result: _T = self._fixed("execute_single").call(task, lambda: None, first_only=True)[0]
        return result

    def shutdown(self) -> None:
        """End the workers, and give their resources back. Calling it again does nothing."""
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _call(self, task: Call, callbacks: Iterable[Callback] | None) -> list[Any]:
        workers = self._started()
        with closing(CallbackDispatcher(callbacks)) as dispatcher:
            return workers.call(task._replace(log_queue=dispatcher.log_queue), dispatcher.deliver)

    def _fixed(self, method: str) -> FixedWorkers:
        if isinstance(workers := self._started(), ElasticWorkers):
            raise NotImplementedError(f"{method} needs a fixed job; use run or execute")
        return workers

    def _started(self) -> FixedWorkers | ElasticWorkers:
        if self._workers is None or not self._workers.alive:
            raise CommError("this executor has no workers; call start() first")
        return self._workers


def _layout(workers: int | None, hosts: int | None, per_host: int) -> WorkerLayout:
    if (workers is None) == (hosts is None):
        raise ValueError("give one of num_workers, num_hosts and min_workers")
    if hosts is not None:
        each = check_count("num_workers_per_host", per_host)
        return WorkerLayout(check_count("num_hosts", hosts) * each, each)
    if per_host != 1:
        raise ValueError("num_workers_per_host goes with num_hosts")
    return WorkerLayout(check_count("num_workers", workers), None)


def _arguments(
    fn: object, args: Iterable[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not callable(fn):
        raise TypeError(f"the workers need something to call, not {fn!r}")
    return tuple(() if args is None else args), dict(kwargs or {})
