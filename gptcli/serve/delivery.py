"""Sending a reply to the client, whole or as a stream. A disconnect cancels the job."""

import asyncio

from fastapi import Response
from starlette.types import Receive, Scope, Send

from gptcli.errors import RunError
from gptcli.serve.errors import ApiError, to_json
from gptcli.serve.replies import Reply
from gptcli.serve.worker import Job, Worker

_WRITE_BYTES = 1 << 16


class Delivery(Response):
    def __init__(self, worker: Worker, reply: Reply) -> None:
        super().__init__()
        self._worker = worker
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = Job(self._reply.sequences, streaming=self._reply.streaming)
        self._worker.submit(job)
        sending = asyncio.create_task((self._stream if job.streaming else self._send_whole)(job, send))
        leaving = asyncio.ensure_future(receive())  # after the body, the only message is that of a disconnect
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            self._worker.cancel(job)
            sending.cancel()
            leaving.cancel()

    async def _send_whole(self, job: Job, send: Send) -> None:
        events, _ = await self._worker.take(job)
        body = (await self._worker.in_thread(lambda: to_json(self._reply.whole(events)))).encode()
        await _start(send, {"content-type": "application/json", "content-length": str(len(body))})
        await _write(send, body, last=True)

    async def _stream(self, job: Job, send: Send) -> None:
        await _start(send, {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"})
        await _write(send, self._reply.opening().encode(), False)
        last = False
        while not last:
            try:
                events, last = await self._worker.take(job)
                text = self._reply.stream(events, last)
            except (ApiError, RunError) as error:  # too late for a status
                failure = error if isinstance(error, ApiError) else ApiError(500, str(error))
                text, last = self._reply.failure(failure), True
            await _write(send, text.encode(), last)


async def _start(send: Send, headers: dict[str, str]) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def _write(send: Send, body: bytes, last: bool) -> None:
    """Send a body in chunks that wait for the client, since one large write would be buffered whole."""
    for start in range(0, len(body), _WRITE_BYTES):
        end = start + _WRITE_BYTES
        more = not last or end < len(body)
        await send({"type": "http.response.body", "body": body[start:end], "more_body": more})
