"""The uvicorn server, which starts, watches and stops the models' workers along with the app."""

import asyncio
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from gptcli.serve.models import Models


class Server(uvicorn.Server):
    """The uvicorn server. `run([listener])` serves until a signal, and raises that again unless ignored."""

    def __init__(self, app: ASGIApp, models: Models, on_ready: Callable[[], object]) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)
        self._models = models
        self._on_ready = on_ready
        self.signal = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.signal = sig
        super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._models.start()
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        self._models.watch()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop at once. uvicorn would wait for every reply to end, and for every client to take it."""
        for server in self.servers:
            server.close()
        self._models.stop()
        self._models.watch()
        await asyncio.sleep(0.1)  # for the clients to hear why
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)
