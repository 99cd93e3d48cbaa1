"""The future of one call, and the thread that runs futures' callbacks."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from concurrent.futures._base import RUNNING
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from askmesh.client.functions.connection import Connection
from askmesh.client.functions.values import Value, fetch
from askmesh.errors import AskmeshError
from askmesh.pickling.definitions import Definition
from askmesh.pickling.values import load_value

T = TypeVar("T")

log = logging.getLogger("concurrent.futures")

_LINGER_S = 5.0
_UNREAD: Any = object()


class CallbackThread:
    """Futures end on the event loop, where a callback that waited would stop every call."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="askmesh-callbacks", daemon=True)
        self.thread.start()

    def call(self, callback: Callable[[], object]) -> None:
        self._queue.put(callback)

    def stop(self) -> None:
        """After the callbacks that wait by now."""
        self._queue.put(None)

    def close(self) -> None:
        self.stop()
        self.thread.join()

    def _run(self) -> None:
        while callback := self._queue.get():
            try:
                callback()
            except BaseException:
                log.exception("exception calling callback %r", callback)
            del callback  # or its future would live until the next one ends


@dataclass(frozen=True, slots=True)
class FutureContext:
    """What the futures of one pool share. It does not keep the `Executor` alive."""

    connection: Connection
    trust: bool
    callbacks: CallbackThread
    loop_ident: int
    abort: Callable[[], None]
    """Cancels all of the pool's calls."""

    def load(self, value: Value, timeout_s: float | None = None) -> Any:
        if isinstance(data := value.pickle, bytes):
            return load_value(data, self.trust)
        with self.connection.use(_LINGER_S) as (thread, client):
            data = thread.wait(fetch(client.trader, value), timeout_s)
        return load_value(data, self.trust)


class CallFuture(Future[T]):
    """It ends with a `Value`, which is fetched and decoded when `result` first asks."""

    def __init__(self, context: FutureContext) -> None:
        super().__init__()
        self.imports: frozenset[str] = frozenset()
        """The modules that its value may need, when it is another call's argument."""
        self.definitions: frozenset[Definition] = frozenset()
        self.digest = ""
        """The stable hash of its call, if the pool has a key."""
        self.seconds = 0.0
        """How long its call ran, as the worker tells it."""
        self._context = context
        self._is_claimed = False
        self._has_callbacks = False
        self._decoded = _UNREAD

    def result(self, timeout: float | None = None) -> T:
        began_at = time.monotonic()
        try:
            value = self.value(timeout)
            if self._decoded is _UNREAD:
                # A future that is done never times out, however large its value.
                left_s = timeout and timeout - (time.monotonic() - began_at)
                decoded = self._context.load(value, left_s if left_s and left_s > 0 else None)
                with self._condition:
                    if self._decoded is _UNREAD:
                        self._decoded = decoded
            return self._decoded  # type: ignore[no-any-return]
        except KeyboardInterrupt:
            self._context.abort()
            raise
        finally:
            del self  # the exception's traceback would hold the future that holds it

    def take_result(self, timeout: float | None) -> T:
        """For a future with one reader. The pool may hold the future a moment longer."""
        try:
            return self.result(timeout)
        finally:
            self._decoded = _UNREAD

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """A value that cannot be decoded counts, unless it would have to be fetched to know."""
        if error := super().exception(timeout):
            return error
        if isinstance(self.value().pickle, bytes) or self._is_awaited():
            try:
                self.result()
            except Exception as error:
                return error
        return None

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self.claim()  # which is what wakes `wait` and `as_completed`
        return is_cancelled

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        self._has_callbacks = True
        super().add_done_callback(partial(_call_off_the_loop, self._context, fn))

    def when_done(self, callback: Callable[[], object]) -> None:
        """For the pool's own callbacks, which never wait."""
        super().add_done_callback(lambda _: callback())

    def value(self, timeout: float | None = None) -> Value:
        try:
            return super().result(timeout)  # type: ignore[return-value]
        finally:
            del self

    def failure(self) -> BaseException | None:
        """Why a future that is done has no `Value`."""
        if self.cancelled():
            return CancelledError("a future among the call's arguments was cancelled")
        return super().exception()

    def claim(self) -> bool:
        """Mark it as running, if this is the first time. Says whether it is still to be run."""
        if self._state == RUNNING:  # the common case, which needs no lock
            return True
        with self._condition:
            if self._is_claimed:
                return not self.done()
            self._is_claimed = True
            return self.set_running_or_notify_cancel()

    def end(self, outcome: Value | BaseException) -> None:
        """Only the first ending counts."""
        if not self.claim():
            return
        if isinstance(outcome, Value):
            self.set_result(outcome)  # type: ignore[arg-type]
            return
        if isinstance(outcome, AskmeshError) and outcome.advice:
            vars(outcome).setdefault("__notes__", [outcome.advice])
        self.set_exception(outcome)

    def _is_awaited(self) -> bool:
        """asyncio's wrapper never ends if `result` raises after `exception` gave None."""
        with suppress(RuntimeError):
            return self._has_callbacks and bool(asyncio.get_running_loop())
        return False


def _call_off_the_loop(
    context: FutureContext, callback: Callable[[Future[T]], object], future: Future[T]
) -> None:
    if threading.get_ident() == context.loop_ident and context.callbacks.thread.is_alive():
        context.callbacks.call(partial(callback, future))
    else:
        callback(future)
