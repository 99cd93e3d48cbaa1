"""An asyncio loop on virtual time, on which one process's callbacks can be held back."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

PROCESS = contextvars.ContextVar("process", default=None)
_MAX_CALLS_AT_ONCE = 2_000_000


class Call:
    __slots__ = ("arguments", "context", "function")

    def __init__(self, function, arguments, context):
        self.function, self.arguments = function, arguments
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.function = self.arguments = None

    def cancelled(self):
        return self.function is None


class Task(asyncio.Task):
    """Hashed by its number and not its address, so that a set of tasks has one order."""

    def __init__(self, coroutine, loop, context):
        self._number = next(loop.numbers)
        super().__init__(coroutine, loop=loop, context=context)

    def __hash__(self):
        return self._number


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.numbers = itertools.count()
        self.errors = []
        self._now = 0.0
        self._ready = deque()
        self._timers = []

    def run(self, coroutine):
        asyncio._set_running_loop(self)
        try:
            main, calls = self.create_task(coroutine), 0
            while not main.done():
                if not self._ready:
                    calls = 0 if self._advance() else calls
                    continue
                if (calls := calls + 1) > _MAX_CALLS_AT_ONCE:
                    raise RuntimeError("callbacks go on for ever while no time passes")
                self._call(self._ready.popleft())
            return main.result()
        finally:
            asyncio._set_running_loop(None)

    def release(self, calls):
        self._ready.extend(calls)

    def _advance(self):
        if not self._timers:
            raise RuntimeError("everything waits, and nothing will happen")
        before, self._now = self._now, max(self._now, self._timers[0][0])
        while self._timers and self._timers[0][0] <= self._now:
            self._ready.append(heapq.heappop(self._timers)[2])
        return self._now > before

    def _call(self, call):
        if call.function is None:
            return
        process = call.context.get(PROCESS)
        if process and process.held_back is not None:
            process.held_back.append(call)
            return
        try:
            call.context.run(call.function, *call.arguments)
        except Exception as error:
            if process is None or process.is_alive:
                self.errors.append(error)

    def time(self):
        return self._now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(call := Call(callback, arguments, context))
        return call

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        call = Call(callback, arguments, context)
        heapq.heappush(self._timers, (when, next(self.numbers), call))
        return call

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, *, name=None, context=None):
        return Task(coroutine, self, context)

    def call_exception_handler(self, context):
        """Asyncio reports here when the collector finds a task, at no fixed time."""

    def get_debug(self):
        return False

    def is_closed(self):
        return False
