"""The server's error responses, in the JSON that OpenAI's API uses."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi import Response

from gptcli.errors import InputError


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = "rate_limit_error" if status == 429 else "invalid_request_error"
        kind = "server_error" if status >= 500 else kind
        self.details = {"message": message, "type": kind, "param": param, "code": code}
        self.body = {"error": self.details}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def busy(message: str) -> ApiError:
    return ApiError(429, f"{message} Try again soon.", code="queue_full", headers={"Retry-After": "1"})


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turn an `InputError` into a refusal that names this parameter."""
    try:
        yield
    except InputError as error:
        raise ApiError(400, str(error), param=param) from error


# ASCII, so that no character of a token can look like the end of a line to a client.
to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
