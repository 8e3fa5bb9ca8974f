"""The server's work outside the event loop: the thread that runs the scheduler, and threads for text.

A thread cannot be killed, so all of that work has a deadline. While any is overdue the server is stuck:
it fails its requests and its health check, and it can still shut down.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

from gptcli.errors import RunError, notes
from gptcli.generation.events import Event, Failed, Finished
from gptcli.generation.grammars import ConstraintError
from gptcli.generation.scheduler import Scheduler
from gptcli.generation.sequence import Sequence
from gptcli.runtime import out_of_memory_advice
from gptcli.serve.errors import ApiError, busy
from gptcli.serve.limits import Limits

T = TypeVar("T")
# Sending takes a core from the engine, so streams get their tokens only about as often as an eye can tell.
_HANDOVER_SECONDS = 0.04
_MEMORY_ADVICE = "Start the server with a lower generate.batch_size, or with --quantize int8."
_STUCK = "The server is stuck on work that does not end. If that lasts, start it again."
SHUTTING_DOWN = "The server is shutting down."


class Turns:
    """A lock for the workers' steps, as an engine takes every core. One that waits goes before the last."""

    def __init__(self) -> None:
        self._next, self._current = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._current.acquire()

    def __exit__(self, *error: object) -> None:
        self._current.release()


class Job:
    """The sequences of one request, and the events that it has not yet taken."""

    def __init__(self, sequences: list[Sequence], *, streaming: bool) -> None:
        self.sequences = sequences
        self.streaming = streaming
        self.unfinished = len(sequences)
        self.events: list[Event] = []
        self.error: ApiError | None = None
        self.news = asyncio.Event()


class Worker:
    """Runs the scheduler on a thread of its own. The public methods are for the event loop."""

    def __init__(
        self, scheduler: Scheduler, computing: Callable[[str], AbstractContextManager[None]], limits: Limits
    ) -> None:
        self._scheduler = scheduler
        self._computing = computing
        self._slots = scheduler.free
        self._limits = limits
        # Not the event loop's own pool, since the loop waits for that one when it closes.
        self._pool = ThreadPoolExecutor(thread_name_prefix="gptcli-text")
        self._was_stuck = False
        self._jobs_to_wake: set[Job] = set()
        self._next_handover = 0.0
        self._lock = threading.Condition()  # over all that follows, and over the jobs
        self._waiting: dict[Sequence, Job] = {}
        self._running: dict[Sequence, Job] = {}
        self._dropped: list[Sequence] = []
        self._calls: deque[tuple[Callable[[], Any], Future]] = deque()
        self._deadlines: dict[int, float] = {}  # of each thread that is at work
        self._ended: str | None = None  # the reason, once it has stopped
        self._thread = threading.Thread(target=self._work, name="gptcli-worker", daemon=True)

    def start(self, turns: Turns) -> None:
        self._turns = turns
        self._loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[str] = self._loop.create_future()
        self._thread.start()

    def stop(self, reason: str = SHUTTING_DOWN) -> None:
        """Fail whatever is under way, and all that comes later."""
        with self._lock:
            self._ended = self._ended or reason
            self._fail({*self._running.values(), *self._waiting.values()}, ApiError(503, reason))
            while self._calls:
                if (future := self._calls.pop()[1]).set_running_or_notify_cancel():
                    future.set_exception(ApiError(503, reason))
            self._lock.notify()

    def watch(self) -> None:
        """Fail all requests if the server is stuck or has ended. It is called many times a second."""
        with self._lock:
            stuck = self._is_stuck()
            if reason := self._ended or (_STUCK if stuck else None):
                self._fail({*self._running.values(), *self._waiting.values()}, ApiError(503, reason))
                self._failure.set_result(reason)
                self._failure = self._loop.create_future()
        if stuck and not self._was_stuck:
            notes.warning(_STUCK)
        self._was_stuck = stuck

    def health(self) -> dict[str, Any]:
        with self._lock:
            is_well = self._thread.is_alive() and not self._ended and not self._is_stuck()
            return {
                "status": "ok" if is_well else "down",
                "slots": self._slots,
                "busy": len(self._running),
                "queued": len(self._waiting),
            }

    def submit(self, job: Job) -> None:
        with self._lock:
            self._check_alive()
            queue = self._limits.queue
            if len(self._running) + len(self._waiting) + len(job.sequences) > self._slots + queue:
                raise busy(f"The queue holds at most {queue:,} choices, and has no room.")
            self._waiting |= dict.fromkeys(job.sequences, job)
            self._lock.notify()

    async def take(self, job: Job) -> tuple[list[Event], bool]:
        """The events since the last call, and whether they are the last."""
        await job.news.wait()
        job.news.clear()
        with self._lock:
            if job.error is not None:
                raise job.error
            events, job.events = job.events, []
            return events, not job.unfinished

    def cancel(self, job: Job) -> None:
        with self._lock:
            for sequence in job.sequences:
                self._waiting.pop(sequence, None)
                if self._running.pop(sequence, None):
                    self._dropped.append(sequence)

    async def call(self, function: Callable[[], T]) -> T:
        """Run something that needs the engine, between two steps."""
        return await self._result(self.submit_call(function))

    def submit_call(self, function: Callable[[], T]) -> Future[T]:
        """Queue a function that needs the engine. Unlike `call`, any thread may use it."""
        future: Future[T] = Future()
        with self._lock:
            self._check_alive()
            self._calls.append((function, future))
            self._lock.notify()
        return future

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run something slow that needs no engine, so that it does not hold up the streams."""

        def run() -> T:
            with self._deadline(self._limits.text_seconds):
                return function(*arguments)

        with self._lock:
            self._check_alive()
        return await self._result(self._pool.submit(run))

    async def _result(self, future: Future[T]) -> T:
        result, failure = asyncio.wrap_future(future), self._failure
        try:
            await asyncio.wait(list[asyncio.Future]([result, failure]), return_when=asyncio.FIRST_COMPLETED)
            if result.done():
                return result.result()
            raise ApiError(503, failure.result())
        finally:
            result.cancel()

    @contextmanager
    def _deadline(self, seconds: float) -> Iterator[None]:
        with self._lock:
            self._deadlines[threading.get_ident()] = time.monotonic() + seconds
        try:
            yield
        finally:
            with self._lock:
                del self._deadlines[threading.get_ident()]

    def _is_stuck(self) -> bool:
        return any(deadline < time.monotonic() for deadline in self._deadlines.values())

    def _check_alive(self) -> None:
        if self._ended or self._is_stuck():
            raise ApiError(503, self._ended or _STUCK)

    def _work(self) -> None:
        try:
            with self._computing(_MEMORY_ADVICE):
                while self._admit():
                    with self._deadline(self._limits.step_seconds), self._turns:
                        self._answer_call()
                        self._step()
        except BaseException as error:
            notes.error(f"The worker has died, so every request will fail: {error!r}")
            self.stop("The server's worker has died. Start the server again.")
            raise

    def _admit(self) -> bool:
        """Wait for work, and fill the free slots."""
        with self._lock:
            self._lock.wait_for(lambda: self._running or self._waiting or self._calls or self._ended)
            while self._dropped:
                self._scheduler.cancel(self._dropped.pop())
            while self._waiting and self._scheduler.free:
                sequence = next(iter(self._waiting))
                self._running[sequence] = self._waiting.pop(sequence)
                self._scheduler.add(sequence)
            return not self._ended

    def _answer_call(self) -> None:
        with self._lock:
            if not self._calls:
                return
            function, future = self._calls.popleft()
        if future.set_running_or_notify_cancel():
            try:
                with out_of_memory_advice(_MEMORY_ADVICE):
                    future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    def _step(self) -> None:
        try:
            with out_of_memory_advice(_MEMORY_ADVICE):
                events = self._scheduler.step()
        except RunError as error:
            notes.warning(str(error))
            with self._lock:
                self._fail(set(self._running.values()), ApiError(500, str(error)))
            return
        with self._lock:
            for event in events:
                if (job := self._running.get(event.sequence)) is None:  # dropped during the step
                    continue
                if isinstance(event, Failed):
                    status = 400 if isinstance(event.error, ConstraintError) else 500
                    self._fail({job}, ApiError(status, str(event.error)))
                    continue
                job.events.append(event)
                if isinstance(event, Finished):
                    del self._running[event.sequence]
                    job.unfinished -= 1
                if job.streaming or not job.unfinished:
                    self._jobs_to_wake.add(job)
        now = time.monotonic()
        if now >= self._next_handover or not all(job.unfinished for job in self._jobs_to_wake):
            jobs, self._jobs_to_wake = self._jobs_to_wake, set()
            self._next_handover = now + _HANDOVER_SECONDS * bool(jobs)
            self._wake(jobs)

    def _fail(self, jobs: set[Job], error: ApiError) -> None:
        for job in jobs:
            job.error = error
            self.cancel(job)
        self._wake(jobs)

    def _wake(self, jobs: set[Job]) -> None:
        """Wake the jobs' requests in one call, since each call takes the GIL from this thread."""

        def wake() -> None:
            for job in jobs:
                job.news.set()

        if jobs:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(wake)
