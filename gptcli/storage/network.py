"""Failed HTTP requests: naming their cause without the URL, and retrying after HTTP 429."""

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
    return getattr(_response(error), "status_code", None)


def cause_of(error: BaseException) -> str:
    """The cause in a few words. An error's own text may quote the URL, and so its secret."""
    if status := status_of(error):
        phrases = {known.value: known.phrase for known in HTTPStatus}
        return f"HTTP {status} {phrases.get(status, '')}".rstrip()
    cause: BaseException | None = error
    while cause is not None and not getattr(cause, "strerror", None):  # clients wrap the socket's error
        cause = cause.__cause__ or cause.__context__
    return getattr(cause, "strerror", type(error).__name__)


def _response(error: BaseException | None) -> Any:
    """The server's answer. The Hub's client may wrap the error that holds it in another."""
    response = getattr(error, "response", None)
    return _response(error.__cause__) if response is None and error is not None else response


def _seconds_to_wait(headers: Any, otherwise: int) -> int:
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    reset = re.search(r"r=0; *t=(\d+)", headers.get("RateLimit", ""))  # none remain, for t seconds
    return int(reset[1]) if reset else otherwise
