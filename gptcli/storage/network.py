"""Failed requests: their true cause, and trying again after HTTP 429, Too Many Requests."""

import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

from gptcli.errors import notes

_RETRIES = 4
_LONGEST_WAIT = 300  # seconds; the Hub counts requests over five minutes

Result = TypeVar("Result")


def retrying(request: Callable[[], Result], name: str) -> Result:
    """Make a request. After a 429, wait as long as the server asks, or else twice as long each time."""
    for attempt in range(_RETRIES):
        try:
            return request()
        except Exception as error:
            if status_of(error) != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            if (seconds := _seconds_to_wait(_response(error).headers, 2**attempt)) > _LONGEST_WAIT:
                raise
        notes.info(f"The server of {name} has had too many requests (HTTP 429). Trying again in {seconds} s.")
        time.sleep(seconds)
    return request()


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error. None if no server answered."""
    response = _response(error)
    return getattr(response, "status_code", None) or getattr(response, "code", None)


def cause_of(error: BaseException) -> str:
    """The cause in a few words. An error's own text may quote the URL, and so its secret."""
    if status := status_of(error):
        phrases = {known.value: known.phrase for known in HTTPStatus}
        return f"HTTP {status} {phrases.get(status, '')}".rstrip()
    cause = getattr(error, "reason", None)  # urllib's errors wrap the socket's
    cause = cause if isinstance(cause, OSError) else error
    return getattr(cause, "strerror", None) or type(cause).__name__


def _response(error: BaseException | None) -> Any:
    """The server's answer. urllib raises it as the error, and the Hub's client may wrap it in another."""
    if error is None or hasattr(error, "headers"):
        return error
    response = getattr(error, "response", None)
    return _response(error.__cause__) if response is None else response


def _seconds_to_wait(headers: Any, otherwise: int) -> int:
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    reset = re.search(r"r=0; *t=(\d+)", headers.get("RateLimit", ""))  # none remain, for t seconds
    return int(reset[1]) if reset else otherwise
