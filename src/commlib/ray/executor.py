"""The interface: Horovod's `RayExecutor`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

import ray

from commlib._util import checks
from commlib.errors import CommError
from commlib.ray.actor import Call
from commlib.ray.elastic import ElasticWorkers
from commlib.ray.fixed import FixedWorkers
from commlib.ray.options import RaySettings, WorkerResources
from commlib.ray.placement import WorkerLayout
from commlib.ray.ray_logger import Callback, CallbackDispatcher
from commlib.runtime.environment import cluster_variables
from commlib.runtime.job import DEFAULT_START_TIMEOUT
from commlib.runtime.scaling import DEFAULT_COOLDOWN, DEFAULT_TIMEOUT, Scaling

_T = TypeVar("_T")


class RayExecutor:
    """Runs functions on Ray actors that are the ranks of one job.

    Give `num_workers`, or `num_hosts` with `num_workers_per_host`. With `min_workers` the job is
    elastic. Leaving a `with` block calls `shutdown`.

    Args:
        settings: The result of `create_settings`.
        num_workers: So many workers, on as few nodes as possible. An elastic job waits for room for
            this many before it starts, by default `min_workers`.
        num_hosts: The number of nodes, in place of `num_workers`.
        num_workers_per_host: The workers on each of `num_hosts`.
        cpus_per_worker: The CPUs to reserve for each worker, which may be a fraction.
        use_gpu: Whether to reserve GPUs.
        gpus_per_worker: The GPUs for each worker with `use_gpu`, by default 1.
        use_current_placement_group: With `num_workers`, whether to use the placement group of the
            calling task or actor, if it has one.
        min_workers: Makes the job elastic. With fewer workers than this it waits.
        max_workers: The most workers of an elastic job, by default without limit.
        reset_limit: How often its ranks may change, by default without limit.
        cooldown_range: The first and the longest time, in seconds, for which a node gets no new
            worker after a failure there. The default is (10, 600).
        elastic_timeout: Seconds that an elastic job waits below `min_workers`.
        override_discovery: If False, an elastic job uses only the nodes of `settings.discovery`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is out of range, or the arguments do not go together.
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
        self._plan: WorkerLayout | Scaling
        if min_workers is None:
            if (max_workers, reset_limit, cooldown_range) != (None, None, None):
                raise ValueError("max_workers, reset_limit and cooldown_range need min_workers")
            self._plan = _layout(num_workers, num_hosts, num_workers_per_host)
        else:
            if (num_hosts, num_workers_per_host) != (None, 1):
                raise ValueError("an elastic job takes no num_hosts or num_workers_per_host")
            least = first = checks.integer("min_workers", min_workers, 1)
            if num_workers is not None:
                first = checks.integer("num_workers", num_workers, least)
            if max_workers is not None:
                checks.integer("max_workers", max_workers, first)
            self._plan = Scaling(
                n=first,
                min_np=least,
                max_np=max_workers,
                timeout=elastic_timeout,
                reset_limit=reset_limit,
                cooldown=cast(Any, tuple(cooldown_range or DEFAULT_COOLDOWN)),
            )
        self._discovery = None if override_discovery else self.settings.discovery
        if not (override_discovery or hasattr(self._discovery, "find_available_hosts_and_slots")):
            raise TypeError(
                "override_discovery=False needs a settings.discovery that has "
                f"find_available_hosts_and_slots(), not {self._discovery!r}"
            )
        # An existing group cannot be made to spread over hosts.
        self._share_group = use_current_placement_group and num_hosts is None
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
        """Return the executor's `settings`.

        Args:
            timeout_s: Seconds that the workers may take to start, once they have room.
            ssh_identity_file, ssh_str: Horovod's options, which have no effect.
            placement_group_timeout_s: Seconds to wait for room, by default `timeout_s`.
            nics: The network interfaces to use.

        Raises:
            TypeError: A timeout is not a number.
            ValueError: A timeout is not positive.
        """
        return RaySettings(timeout_s, placement_group_timeout_s, nics)

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, Any] | None = None,
    ) -> None:
        """Start the workers, and call `ray.init()` first if that has not been done.

        An elastic job only waits for room here: each call starts workers of its own.

        Args:
            executable_cls: Each worker makes one instance of it, which `execute` passes on.
            executable_args: Its positional arguments.
            executable_kwargs: Its keyword arguments.
            extra_env_vars: Variables for the workers. The values are converted to strings.

        Raises:
            CommTimeoutError: The cluster had no room, or the workers did not start in time.
            RankError: `executable_cls` raised on a worker.
            CommError: The executor is running already, or a worker could not start.
        """
        if self._workers is not None and self._workers.alive:
            raise CommError("this executor has been started already; call shutdown() first")
        constructor = None
        if executable_cls is not None:
            args, kwargs = _arguments(executable_cls, executable_args, executable_kwargs)
            constructor = Call(executable_cls, args, kwargs, "constructor")
        extra = {name: str(value) for name, value in (extra_env_vars or {}).items()}
        env = cluster_variables(self.settings.variables() | extra)
        if not ray.is_initialized():
            ray.init()
        common = self._resources, self.settings, env
        if isinstance(self._plan, Scaling):
            self._workers = ElasticWorkers(self._plan, *common, self._discovery, constructor)
            return
        self._workers = FixedWorkers(self._plan, *common, self._share_group)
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
        """Call `fn(*args, **kwargs)` on every worker.

        Args:
            fn: The function, which calls `init` itself.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            callbacks: Functions that the driver calls with what workers pass to `ray_logger.log`.

        Returns:
            The results in rank order. Those of an elastic job come from its last ranks.

        Raises:
            RankError: A worker raised, died or froze. It describes the first failure.
            CommTimeoutError: An elastic job had too few workers for `elastic_timeout`.
            CommError: The executor is not running, or an elastic job passed its `reset_limit`.
            TypeError: `fn` or a callback is not callable, or Ray cannot serialize an argument.
        """
        return self._call(Call(fn, *_arguments(fn, args, kwargs), "function"), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Begin what `run` does, and do not wait. After a failure, no worker is killed.

        Args:
            fn: The function.
            args: Its positional arguments.
            kwargs: Its keyword arguments.

        Returns:
            An ObjectRef for each rank. `ray.get` gives its result, or raises its RankError.

        Raises:
            CommError: The executor is not running.
            NotImplementedError: The job is elastic.
        """
        call = Call(fn, *_arguments(fn, args, kwargs), "function")
        return self._fixed("run_remote").submit(call)

    def execute(
        self, fn: Callable[[Any], _T], callbacks: Iterable[Callback] | None = None
    ) -> list[_T]:
        """Call `fn(executable)` on every worker.

        Args:
            fn: A function of the worker's instance of `executable_cls`, or of None without one.
            callbacks: As for `run`.

        Returns:
            The results in rank order.

        Raises:
            CommError: As for `run`, which also lists its subclasses.
        """
        return self._call(Call(fn, *_arguments(fn), "method"), callbacks)

    def execute_single(self, fn: Callable[[Any], _T]) -> _T:
        """Call `fn(executable)` on rank 0 alone.

        Args:
            fn: As for `execute`.

        Returns:
            Its result.

        Raises:
            RankError: The worker raised or died.
            CommError: The executor is not running.
            NotImplementedError: The job is elastic.
        """
        call = Call(fn, *_arguments(fn), "method")
        result: _T = self._fixed("execute_single").call(call, first_only=True)[0]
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

    def _call(self, call: Call, callbacks: Iterable[Callback] | None) -> list[Any]:
        workers, dispatcher = self._started(), CallbackDispatcher(callbacks)
        return workers.call(call._replace(has_callbacks=bool(dispatcher.callbacks)), dispatcher)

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
        each = checks.integer("num_workers_per_host", per_host, 1)
        return WorkerLayout(checks.integer("num_hosts", hosts, 1) * each, each)
    if per_host != 1:
        raise ValueError("num_workers_per_host goes with num_hosts")
    return WorkerLayout(checks.integer("num_workers", workers, 1), None)


def _arguments(
    fn: object, args: Iterable[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not callable(fn):
        raise TypeError(f"the workers need something to call, not {fn!r}")
    return tuple(() if args is None else args), dict(kwargs or {})
