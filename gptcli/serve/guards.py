"""Middleware that checks a request's host, origin, API key and size before it reaches any route."""

import asyncio
import hashlib
import hmac
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gptcli.serve.address import is_loopback
from gptcli.serve.errors import ApiError, busy
from gptcli.serve.limits import Limits


@dataclass(eq=False, repr=False)
class Guards:
    """The checks as ASGI middleware."""

    app: ASGIApp
    limits: Limits
    local_name: str | None  # the host name, if that is a loopback address
    api_key: str | None
    public_paths: Collection[str]
    _open: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_host(headers)
            if scope["path"] not in self.public_paths:
                _check_origin(headers)
                self._check_key(headers)
                self._check_load(headers)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        self._open += 1
        try:
            with suppress(ClientDisconnect):
                await self.app(scope, self._bounded(receive), self._with_timeout(send))
        finally:
            self._open -= 1

    def _check_host(self, headers: Headers) -> None:
        """Guard against DNS rebinding: a page that points its name at 127.0.0.1 still sends that Host."""
        if self.local_name is None:
            return
        name = re.sub(r":\d*$", "", headers.get("host", "")).lower()
        if name not in ("localhost", self.local_name.lower()) and not is_loopback(name.strip("[]")):
            message = f"This server answers to localhost, not to the Host {name!r:.80}."
            raise ApiError(403, message, code="invalid_host")

    def _check_key(self, headers: Headers) -> None:
        if self.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time taken does not even tell that of the key.
        given = hashlib.sha256(key.strip().encode("latin-1")).digest()
        expected = hashlib.sha256(os.fsencode(self.api_key)).digest()
        if not hmac.compare_digest(given, expected) or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _check_load(self, headers: Headers) -> None:
        self._check_size(int(headers.get("content-length", 0)))
        if self._open >= self.limits.open_requests:
            raise busy(f"{self.limits.open_requests:,} requests are open already.")

    def _check_size(self, size: int) -> None:
        if size > self.limits.body_bytes:
            message = f"The body is larger than the limit of {self.limits.body_bytes:,} bytes."
            raise ApiError(413, message, code="body_too_large")

    def _bounded(self, receive: Receive) -> Receive:
        """Limit the body's size and time as it arrives, since a chunked one announces no size."""
        size = 0
        deadline: float | None = asyncio.get_running_loop().time() + self.limits.patience_seconds

        async def bounded() -> Message:
            nonlocal size, deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                problem = f"The body did not arrive within {self.limits.patience_seconds:g} seconds."
                raise ApiError(408, problem, headers={"Connection": "close"}) from None
            size += len(message.get("body", b""))
            self._check_size(size)
            if not message.get("more_body"):
                deadline = None
            return message

        return bounded

    def _with_timeout(self, send: Send) -> Send:
        """Time out sends, so that a client that has stopped reading counts as disconnected."""

        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(self.limits.patience_seconds):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        return send_in_time


def _check_origin(headers: Headers) -> None:
    """Check the origin of a request by the headers that a browser sets, and that no page can forge."""
    origin = headers.get("origin")
    if origin is None or headers.get("sec-fetch-site") == "same-origin":
        return
    if origin.partition("://")[2].lower() != headers.get("host", "?").lower():
        raise ApiError(403, "Other web pages may not use this server.", code="invalid_origin")
