"""`askmesh.Executor`: a `concurrent.futures.Executor` whose calls run on the mesh."""

import concurrent.futures
import operator
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar
from weakref import finalize

from askmesh.client.functions.capture import Capture, kind_of
from askmesh.client.functions.futures import CallFuture
from askmesh.client.functions.maps import MapCalls, MapResults
from askmesh.client.functions.pool import Pool
from askmesh.client.terms import budget_of, callers_fault
from askmesh.client.time_zone import zone_variable
from askmesh.errors import UsageError
from askmesh.limits import DAY_S, DEFAULT_MEMORY_BYTES, MAX_TIMEOUT_S
from askmesh.protocol.bodies import Body
from askmesh.protocol.functions import FunctionTask

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Runs Python functions on the mesh's nodes, as `ProcessPoolExecutor` does on this machine.

    At most `max_workers` calls run at once, and `mp_context` has no effect.
    `budget_msat` is for all calls together. `cpus`, `memory_bytes`, `gpus` and `timeout_s` are
    for each call, and `on` names labels that its node must have. `packages` adds to those that
    the code is seen to use. No variable but `TZ` is sent unless it is in `env`, where None
    does without one. With a `key`, a rerun pays only for the calls that are missing.
    Results must be plain data, unless `trust` lets nodes run code on this machine.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        home: Path | str | None = None,
        budget_msat: int | None = None,
        packages: Sequence[str] = (),
        env: Mapping[str, str | None] | None = None,
        cpus: int = 1,
        memory_bytes: int = DEFAULT_MEMORY_BYTES,
        gpus: int = 0,
        on: str | Sequence[str] = (),
        timeout_s: float | None = None,
        key: str | None = None,
        trust: bool = False,
    ) -> None:
        if timeout_s is not None and not 0 < timeout_s <= MAX_TIMEOUT_S:
            raise UsageError(f"timeout_s is above 0, and at most {MAX_TIMEOUT_S:,}")
        if max_workers is not None and operator.index(max_workers) <= 0:
            raise ValueError("max_workers must be greater than 0")
        if not (initializer is None or callable(initializer)):
            raise TypeError("initializer must be a callable")
        start = None if initializer is None else partial(initializer, *initargs)
        env = {**zone_variable(), **(env or {})}
        capture = Capture(packages, start, env, keyed=key is not None)
        with callers_fault():
            template = FunctionTask(
                pool=self._pool_id(),
                environment=capture.setup.environment,
                calls=Body.inline(b""),
                initializer=capture.initializer.sha256 if capture.initializer else None,
                env={name: value for name, value in env.items() if value is not None},
                cpus=cpus,
                memory_bytes=memory_bytes,
                gpus=gpus,
                labels=(on,) if isinstance(on, str) else tuple(on),
                call_timeout_s=timeout_s or DAY_S,
            )
        budget_msat = budget_of({"budget_msat": budget_msat})
        self._pool = Pool(home, capture, template, budget_msat, key, max_workers, trust=trust)
        finalize(self, self._pool.shutdown, wait=False).atexit = False

    @staticmethod
    def _pool_id() -> str:
        """Calls share warm workers only if they have the same."""
        return secrets.token_hex(16)

    def __call__(self, graph: Any, keys: Any, **_: object) -> Any:
        """Computes a Dask graph, which is what `scheduler=pool` asks for."""
        from askmesh.client.functions.dask_graphs import compute

        return compute(self._pool, self._submit, graph, keys)

    @property
    def id(self) -> str:
        """That of the one job which all its calls make, from the first call on."""
        return self._pool.jobs.record.id

    @property
    def cost_msat(self) -> int:
        """What has been spent so far."""
        return self._pool.jobs.cost_msat

    @property
    def _max_workers(self) -> int:
        """How many calls the mesh can run at once. Libraries read it under this name."""
        return self._pool.capacity()

    def put(self, value: T) -> T:
        """Gives a stand-in for use in arguments. The value is pickled and sent only once."""
        return self._pool.capture.pickler.share(value)  # type: ignore[return-value]

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """A future among the arguments, at any depth, stands for its value.

        It waits while the calls that are yet to end hold too much memory.
        """
        return self._submit(kind_of(fn), fn, args, kwargs)

    def _submit(
        self, kind: str, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CallFuture[Any]:
        self._pool.require_open()
        self._pool.wait_for_room()
        return self._pool.submit(kind, fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """`chunksize` has no effect, since calls are batched by how long they take."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and operator.index(buffersize) < 1:
            raise ValueError("buffersize must be None or > 0")
        self._pool.require_open()
        return MapResults(self, MapCalls(self._pool, fn, iterables, buffersize), timeout)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.shutdown(wait=wait, cancel_futures=cancel_futures)

    def __exit__(self, _: object, error: BaseException | None, /, *__: object) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt):
            self._pool.abort()
        self.shutdown()
        return False
