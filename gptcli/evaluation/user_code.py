"""Running a function of the user's: loading it, limiting its time, and finding where it failed."""

import asyncio
import functools
import inspect
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from gptcli.config.files import read_small_file
from gptcli.errors import InputError

_LARGEST_FILE = 1 << 24  # bytes
_SECONDS_BETWEEN_CHECKS = 0.1


class Overdue(BaseException):
    """The time is up. It is no `Exception`, so that the function does not catch it by accident."""


class Failure(Exception):
    """The function raised the `__cause__` of this, at `place`."""

    def __init__(self, error: BaseException, file: str | None, otherwise: str) -> None:
        super().__init__(f"{type(error).__name__}: {error!s:.300}".rstrip(": ."))
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        if isinstance(error, SyntaxError) and error.filename == file:
            lines = [error.lineno]
        self.place = f"{file}, line {lines[-1]}" if lines else otherwise


class UserFunction:
    def __init__(self, function: Callable[..., Any], folder: Path | None = None) -> None:
        """`folder` is that of the function's file, from which it may import its neighbours."""
        self._function, self._folder = function, folder
        inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
        code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
        self._file = code and code.co_filename
        self.place = f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(function)

    @classmethod
    def load(cls, name: str) -> "UserFunction":
        """Run the file of `FILE.py:NAME`, and take the function from it."""
        file, _, wanted = name.rpartition(":")
        if not file.endswith(".py"):
            raise InputError(f"The reward {name} is a function of a Python program. Name it as FILE.py:NAME.")
        source, folder = read_small_file(file, "reward file", _LARGEST_FILE), Path(file).resolve().parent
        module = types.ModuleType(f"gptcli_reward_{Path(file).stem}")
        module.__file__, sys.modules[module.__name__] = file, module  # dataclasses and pickle look for it
        try:
            with _as_script(folder):
                exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            failure = Failure(error, file, file)
            raise InputError(f"{failure.place}: the reward's file raised {failure}.") from error
        if not callable(function := getattr(module, wanted, None)):
            own = [n for n, f in vars(module).items() if getattr(f, "__module__", "") == module.__name__]
            raise InputError(f"{file} has no function {wanted}. It has: {', '.join(own) or 'none'}.")
        return cls(function, folder)

    def call(self, arguments: dict[str, Any], seconds: float) -> Any:
        """Call the function with the arguments that it takes, and list its result. Raises `Failure`."""

        def run() -> Any:
            taken = inspect.signature(self._function).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
            result = self._function(**{n: v for n, v in arguments.items() if takes_all or n in taken})
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
            is_list = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
            return list(result) if is_list else result

        try:
            with _as_script(self._folder):
                return _interrupted(run, seconds)
        except (Exception, SystemExit, Overdue) as error:
            raise Failure(error, self._file, self.place) from error


@contextmanager
def _as_script(folder: Path | None) -> Iterator[None]:
    """Let the code import from its own folder, and keep what it prints out of the command's results."""
    path = sys.path.copy()
    sys.path[:0] = [os.fspath(folder)] if folder else []
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path[:] = path


def _interrupted(run: Callable[[], Any], seconds: float) -> Any:
    """Run in the main thread, as checkers that set alarms of their own need to, until a signal ends that.

    A timer of CPU time reaches code that holds the GIL, such as a regex. A thread reaches code that waits.
    """
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return _abandoned(run, seconds)  # no signal can reach it
    deadline, done, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def watch() -> None:
        while not done.wait(max(deadline - time.monotonic(), _SECONDS_BETWEEN_CHECKS)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    def check_while_running(number: int, frame: types.FrameType | None) -> None:
        is_inside = any(each.f_code is run.__code__ for each, _ in traceback.walk_stack(frame))
        if is_inside and time.monotonic() > deadline:
            raise Overdue

    previous = signal.signal(signal.SIGVTALRM, check_while_running)
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _SECONDS_BETWEEN_CHECKS)
    try:
        return run()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)


def _abandoned(run: Callable[[], Any], seconds: float) -> Any:
    """Run in a thread, and stop waiting for it when the time is up."""
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(seconds)
    if not outcome.done():
        raise Overdue
    return outcome.result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a function's clients are bound to the loop that they began in."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
