"""Importing this registers the joblib backend "askmesh", which runs tasks on an `Executor`."""

import inspect
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, finalize

from joblib import register_parallel_backend
from joblib._parallel_backends import (
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
    ThreadingBackend,
)

from askmesh.client.functions.capture import kind_of
from askmesh.client.functions.executor import Executor
from askmesh.client.functions.futures import CallbackThread, CallFuture
from askmesh.client.functions.planner import FAR_BATCH_S
from askmesh.client.functions.pool import Pool
from askmesh.errors import UsageError
from askmesh.pickling.calls import SingleUse

_SIGNATURE = inspect.signature(Executor)
_LEAST_JOBS = 2  # with one, joblib would run the tasks on this machine
_LOCK_WAIT_S = 0.5
_GROWTH = 8  # a batch holds at most this many times the tasks of one that has been measured


class _BatchExecutor(Executor):
    @staticmethod
    @cache
    def _pool_id() -> str:
        """One for the process, so that a new backend finds the workers of the last one warm."""
        return secrets.token_hex(16)

    def submit_batch(self, batch: Any, reused: Sequence[object]) -> CallFuture[Any]:
        """Batches are all of one class, so it is their tasks that tell how long they take."""
        try:
            return self._submit(kind_of(batch.items[0][0]), SingleUse(batch, reused), (), {})
        except RuntimeError as error:  # Python is exiting, and joblib would wait for this batch
            failed = CallFuture[Any](self._pool.context)
            failed.end(error)
            return failed


class _Loop:
    """The batches of one `Parallel`. It has a thread, since its inputs may wait for another's."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._open: dict[Any, Future[Any]] = {}
        """By joblib's callback."""
        self._last_values: dict[int, object] = {}
        self._callbacks = CallbackThread()
        finalize(self, self._callbacks.stop).atexit = False

    def reused_in(self, batch: Any) -> list[object]:
        """The objects that the last batch had too, such as a model that each task is given."""
        values: dict[int, object] = {}
        for function, args, kwargs in batch.items:
            for value in (function, getattr(function, "__self__", None), *args, *kwargs.values()):
                values[id(value)] = value
        last, self._last_values = self._last_values or values, values
        return [values[one] for one in values.keys() & last.keys()]

    def follow(self, future: CallFuture[Any], callback: Any) -> None:
        self._open[callback] = future
        future.when_done(partial(self._callbacks.call, partial(self._report, callback)))

    def abort(self, parallel: Any) -> None:
        """If `_report` keeps the lock, as it does while an input blocks, it does the rest."""
        self._pool.stop(set(self._open.copy().values()))
        if parallel._lock.acquire(timeout=_LOCK_WAIT_S):
            try:
                self._forget_failed_run(parallel)
            finally:
                parallel._lock.release()

    def _report(self, callback: Any) -> None:
        with callback.parallel._lock:  # throughout, so that no part of it falls into a later run
            try:
                callback(self._open.pop(callback))
            finally:
                self._forget_failed_run(callback.parallel)
            if not self._open:
                self._last_values = {}

    def _forget_failed_run(self, parallel: Any) -> None:
        """Or the next run of the `Parallel` would get its unsent tasks and its late endings."""
        if not parallel._aborting:
            return
        if parallel._call_id:
            parallel._call_id = None
            self._pool.stop(set(self._open.values()))
        while not parallel._ready_batches.empty():  # each time, since the run may yet add some
            parallel._ready_batches.get()


class AskmeshBackend(ParallelBackendBase):  # type: ignore[misc]
    """Takes `Executor`'s keywords. Each `parallel_config` makes one, which has one budget."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, **keywords: Any) -> None:
        _SIGNATURE.bind(**keywords)
        super().__init__(nesting_level=nesting_level)
        self._keywords = keywords
        self._lock = threading.RLock()  # the collector may close a generator, which aborts it
        self._executor: _BatchExecutor | None = None
        self._batch_size = 1
        self._loops: WeakKeyDictionary[Any, _Loop] = WeakKeyDictionary()
        """By `Parallel`, since several may share a backend."""

    @property
    def executor(self) -> _BatchExecutor:
        """It closes when the backend is dropped, since joblib does not say when a block ends."""
        with self._lock:
            self._executor = self._executor or _BatchExecutor(**self._keywords)
            return self._executor

    def configure(self, n_jobs: int = -1, parallel: Any = None, **options: Any) -> int:
        given = {name: options[name] for name in _SIGNATURE.parameters if name in options}
        keywords = self._keywords | given
        if self._executor and keywords != self._keywords:
            raise UsageError(
                f"{', '.join(given)} cannot change once the backend is in use",
                "Pass it to parallel_config.",
            )
        self._keywords = keywords
        if options.get("prefer") == "threads" and not keywords.get("trust"):
            # Such tasks give live objects, such as a forest's trees, which would not load.
            raise FallbackToBackend(ThreadingBackend(nesting_level=self.nesting_level))
        return self.effective_n_jobs(n_jobs)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0")
        n_jobs = n_jobs or self.default_n_jobs
        return n_jobs if n_jobs > 0 else max(self.executor._max_workers + 1 + n_jobs, _LEAST_JOBS)

    def compute_batch_size(self) -> int:
        """A key or a timeout is for one task, so it cannot depend on how tasks were grouped."""
        is_single = any(self._keywords.get(name) is not None for name in ("key", "timeout_s"))
        return 1 if is_single else self._batch_size

    def submit(self, func: Any, callback: Any = None) -> Future[Any]:
        """joblib holds the `Parallel`'s lock."""
        with self._lock:
            if (loop := self._loops.get(callback.parallel)) is None:
                loop = self._loops[callback.parallel] = _Loop(self.executor._pool)
        future = self.executor.submit_batch(func, loop.reused_in(func))
        loop.follow(future, callback)
        return future

    def retrieve_result_callback(self, out: CallFuture[Any]) -> Any:
        """joblib's own measure of a batch would count its round trip and its wait as work."""
        values = out.result()
        fitting = round(len(values) * FAR_BATCH_S / max(out.seconds, 1e-6))
        self._batch_size = max(1, min(fitting, max(_GROWTH * len(values), self._batch_size)))
        return values

    def abort_everything(self, ensure_ready: bool = True) -> None:
        with self._lock:
            failed = [pair for pair in self._loops.items() if pair[0]._aborting]
        for parallel, loop in failed:
            loop.abort(parallel)

    def terminate(self) -> None:
        self._batch_size = 1

    def get_nested_backend(self) -> tuple[Any, None]:
        """It travels with each batch, and a worker has only the cores that were reserved."""
        return SequentialBackend(nesting_level=(self.nesting_level or 0) + 1), None


register_parallel_backend("askmesh", AskmeshBackend)
