"""`gptcli serve` in a process of its own, and a client light enough to share its cores."""

import asyncio
import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
from measuring import GPTCLI, LONGEST_SECONDS, CommandError


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes

    @property
    def objects(self) -> list[dict[str, Any]]:
        """The one object of a whole reply, or those of a stream."""
        lines = [line.removeprefix(b"data: ") for line in self.body.splitlines()]
        return [json.loads(line) for line in lines if line.startswith(b"{")]


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int

    async def send(self, path: str, body: bytes | None) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1", "Host: localhost"]
        lines += ["Content-Type: application/json", f"Content-Length: {len(body or b'')}"]
        writer.write("\r\n".join([*lines, "", ""]).encode() + (body or b""))
        return reader, writer

    async def ask(self, path: str, body: dict[str, Any] | bytes | None = None) -> Answer:
        reader, writer = await self.send(path, json.dumps(body).encode() if isinstance(body, dict) else body)
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if b"content-length:" in head:
                parts = [await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))]
            else:
                parts = []
                while size := int(await reader.readline(), 16):
                    parts.append((await reader.readexactly(size + 2))[:-2])
            return Answer(int(head.split()[1]), b"".join(parts))
        finally:
            writer.close()

    def timed(self, path: str, requests: list[dict[str, Any]], clients: int = 1) -> tuple[float, list[Any]]:
        """The seconds in which so many clients get through the requests, and each answer's last object."""
        waiting, objects = iter(requests), []

        async def client() -> None:
            for request in waiting:
                if (answer := await self.ask(path, request)).status != 200:
                    raise CommandError(f"{path} answered {answer.status}: {answer.body[:300]!r}")
                objects.append(answer.objects[-1])

        async def crowd() -> float:
            begun = time.perf_counter()
            await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), LONGEST_SECONDS)
            return time.perf_counter() - begun

        return asyncio.run(crowd()), objects


@contextmanager
def serving(model: object, quantize: str = "none", threads: int | None = None) -> Iterator[Server]:
    command = [*GPTCLI, "serve", "--model", str(model), "--port", "0", "--json"]
    command += ["--quantize", quantize] * (quantize != "none") + ["--threads", str(threads)] * bool(threads)
    environment = {name: value for name, value in os.environ.items() if name != "GPTCLI_API_KEY"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            if not (line := process.stdout.readline()):
                raise CommandError("The server did not start.")
            yield Server(psutil.Process(process.pid), json.loads(line)["port"])
        finally:
            process.terminate()
