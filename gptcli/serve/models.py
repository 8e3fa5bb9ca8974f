"""`Models`: the server's models by name, each loaded when a request first asks for it."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import PurePath
from typing import Any

from gptcli.errors import InputError, RunError, notes
from gptcli.serve.errors import ApiError
from gptcli.serve.limits import Limits
from gptcli.serve.service import Service
from gptcli.serve.worker import SHUTTING_DOWN, Turns


class Models:
    """The models' services. Its methods are for the event loop, and `load` runs on a thread."""

    def __init__(self, names: Sequence[str], load: Callable[[str], Service], limits: Limits) -> None:
        self.names, self.limits = list(names), limits
        self._load = load
        self._created = int(time.time())
        self._services: dict[str, Service] = {}
        self._loads: dict[str, asyncio.Task[Service]] = {}
        self._one_load = asyncio.Lock()  # a load takes every core, and more memory than its model keeps
        self._turns = Turns()

    @classmethod
    def of(cls, service: Service) -> "Models":
        """One model that is loaded already."""
        models = cls([service.name], lambda _: service, service.limits)
        models._services[service.name] = service
        return models

    def name_for(self, asked: str | None) -> str:
        """The model that a request means: by its name, by the last part of its path, or else the first."""
        if asked is None or asked in self.names:
            return asked or self.names[0]
        if len(found := [name for name in self.names if PurePath(name).name == asked]) != 1:
            listed = f"model{'s' * (len(self.names) > 1)} {', '.join(map(repr, self.names))}"
            message = f"This server has the {listed}, not {asked!r:.200}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return found[0]

    def card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "gptcli"}

    async def service(self, asked: str | None) -> Service:
        if (name := self.name_for(asked)) in self._services:
            return self._services[name]
        if name not in self._loads:
            self._loads[name] = asyncio.create_task(self._bring_up(name))
        try:
            return await asyncio.shield(self._loads[name])  # other requests may be waiting for it too
        except asyncio.CancelledError:
            if (request := asyncio.current_task()) and request.cancelling():
                raise
            raise ApiError(503, SHUTTING_DOWN) from None

    def health(self) -> dict[str, Any]:
        """The state of the loaded models together."""
        states = [service.worker.health() for service in self._services.values()]
        status = "ok" if all(state["status"] == "ok" for state in states) else "down"
        return {"status": status} | {key: sum(s[key] for s in states) for key in ("slots", "busy", "queued")}

    def start(self) -> None:
        for service in self._services.values():
            service.worker.start(self._turns)

    def watch(self) -> None:
        for service in self._services.values():
            service.worker.watch()

    def stop(self) -> None:
        for load in self._loads.values():
            load.cancel()
        for service in self._services.values():
            service.worker.stop()

    async def _bring_up(self, name: str) -> Service:
        """Load a model and start its worker. After a failure, the next request tries again."""
        loaded: Future[Service] = Future()

        def load() -> None:
            try:
                loaded.set_result(self._load(name))
            except Exception as error:
                loaded.set_exception(error)

        try:
            async with self._one_load:
                notes.info(f"Loading {name}.")
                loaded.set_running_or_notify_cancel()  # a thread cannot be cancelled
                threading.Thread(target=load, name="gptcli-load", daemon=True).start()  # nor delay the exit
                service = await asyncio.wrap_future(loaded)
        except (InputError, RunError) as error:
            notes.warning(message := f"{name} could not be loaded. {error}")
            raise ApiError(500, message, param="model", code="model_not_loaded") from error
        finally:
            del self._loads[name]
        service.worker.start(self._turns)
        self._services[name] = service
        return service
