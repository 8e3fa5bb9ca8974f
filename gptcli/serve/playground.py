"""The playground's routes: its static files, its settings, and the next token's probabilities."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from gptcli.data.tables import Template
from gptcli.engines.slots import SlotInput, Slots
from gptcli.errors import notes
from gptcli.generation.logits import TokenChooser, sampler_settings
from gptcli.generation.scheduler import PROMPT_TOKENS_PER_STEP
from gptcli.generation.sequence import Sequence
from gptcli.sampling.processors import process
from gptcli.sampling.sampler import Sampler, top_ids
from gptcli.serve.bodies import ChatBody, ChatMessage, ResponseFormat, SamplerBody, read_body, validated
from gptcli.serve.errors import blaming, json_response
from gptcli.serve.fields import Text
from gptcli.serve.models import Models
from gptcli.serve.service import Service

FILES = {
    "/" if path.name == "index.html" else f"/playground/{path.name}": path
    for path in (Path(__file__).parent / "static").glob("[a-z]*")
}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MOST_SHOWN = 10


class NextBody(SamplerBody):
    model: str | None = None
    prompt: Text = ""
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)] | None = None
    response_format: ResponseFormat | None = None


def routes(models: Models) -> APIRouter:
    router = APIRouter()
    lister = cache(CandidateLister)
    instance = secrets.token_hex(8)  # tells the page that the server was started again
    for url, path in FILES.items():
        router.add_route(url, partial(_static_file, path), methods=["GET"], name=path.name)

    @router.get("/playground/settings")
    async def settings(request: Request) -> Response:
        service = await models.service(request.query_params.get("model"))
        model, classes = service.model, service.model.checkpoint.classes
        shown = {"max_tokens", "seed", *sampler_settings(service.defaults)}
        return json_response(
            {
                "model": service.name,
                "engine": " ".join(filter(None, [model.engine.name, model.checkpoint.quantization])),
                "context": service.capacity,
                "max_tokens": service.limits.max_tokens,
                "defaults": service.defaults.model_dump(include=shown),
                "chat": model.checkpoint.chat_template is not None,
                "columns": classes and Template(classes.template).columns,
                "system": service.system,
                "constraint": next(iter(service.defaults.constraints), None),
                "instance": f"{instance} {service.name}",
            }
        )

    @router.post("/playground/next")
    async def candidates(request: Request) -> Response:
        body = await read_body(request, NextBody)
        service = await models.service(body.model)
        service.check_generates()
        return json_response(await lister(service).describe(body))

    return router


async def _static_file(path: Path, request: Request) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES.get(path.suffix))


class CandidateLister:
    """Lists the next token's candidates. The logits are cached, so a slider needs no forward pass."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._chooser = TokenChooser(service.model.tokenizer, service.model.engine.arch.vocab_size)
        self._lock = asyncio.Lock()
        self._slots: Slots | None = None
        self._tokens: list[int] = []
        self._logits = np.empty(0)

    async def describe(self, body: NextBody) -> dict[str, Any]:
        worker = self._service.worker
        sequence, logged = await worker.in_thread(self._prepare, body)
        tokens = sequence.prompt.tokens
        async with self._lock:
            while self._tokens != tokens:
                await worker.call(lambda: self._prefill_chunk(tokens))
            return await worker.call(lambda: self._candidates(self._logits, sequence)) | {"notes": logged}

    def _prepare(self, body: NextBody) -> tuple[Sequence, list[str]]:
        """The sequence that the request would begin, and the notes about its prompt."""
        service = self._service
        with _NOTES.caught() as logged:
            if body.messages is not None:  # a chat refuses a prompt beside them
                given = body.model_dump(exclude_unset=True, by_alias=True)
                (sequence,), _ = service.for_chat(validated(given | {"max_tokens": 1}, ChatBody))
                return sequence, logged
            options = body.options(service.defaults).model_copy(update={"max_tokens": 0})
            if body.response_format:
                options = body.response_format.applied_to(options)
            prompt = service.prompt(body.prompt, options)
            with blaming("response_format"):
                return next(service.model.decoder.sequences([prompt], options)), logged

    def _prefill_chunk(self, tokens: list[int]) -> None:
        """Prefill one chunk of the prompt, so that a long one does not stall the replies under way."""
        self._slots = self._slots or Slots(self._service.model.engine, 1, self._service.capacity)
        part = tokens[: self._slots.cached(0, tokens) + PROMPT_TOKENS_PER_STEP]
        self._logits = self._slots.forward({0: SlotInput(part)})[0]
        self._tokens = part

    def _candidates(self, logits: np.ndarray, sequence: Sequence) -> dict[str, Any]:
        free = process(logits, self._chooser.processors(sequence, constrained=False))
        if forced := sequence.forced:  # it is not drawn, though other tokens could spell its start
            allowed = np.where(np.arange(len(logits)) == forced[0], logits, -np.inf)
        else:
            allowed = process(logits, self._chooser.processors(sequence))
        own = Sampler().distribution(logits).astype(np.float64)
        final = sequence.sampler.distribution(allowed).astype(np.float64)
        # Where a constraint allows only a few tokens, the likeliest that it rules out fill the list.
        shown = list(dict.fromkeys(_likeliest(allowed) + _likeliest(free)))[:_MOST_SHOWN]
        kept = final[final > 0]
        name = self._service.names.name
        return {
            "candidates": [
                {"token": name(token), "model": own[token], "sampler": final[token]} for token in shown
            ],
            "rest": {"model": np.delete(own, shown).sum(), "sampler": np.delete(final, shown).sum()},
            "kept": len(kept),
            "vocabulary": self._service.model.tokenizer.vocab_size,
            "entropy_bits": (kept * np.log2(1 / kept)).sum(),
            "unfinished": sequence.unfinished.decode(errors="replace"),
        }


def _likeliest(logits: np.ndarray) -> list[int]:
    ids = top_ids(logits, min(_MOST_SHOWN, int(np.isfinite(logits).sum())))
    return sorted(ids.tolist(), key=lambda token: -logits[token])


class _NoteCatcher(threading.local):
    """A log filter that diverts one thread's notes to the page. They would flood the terminal."""

    _caught: list[str] | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if self._caught is not None:
            self._caught.append(record.getMessage())
        return self._caught is None

    @contextmanager
    def caught(self) -> Iterator[list[str]]:
        self._caught = []
        try:
            yield self._caught
        finally:
            self._caught = None


_NOTES = _NoteCatcher()
notes.addFilter(_NOTES)
