"""`POST /v1/classify`: labels from a classifier, or from a language model and the request's choices."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import BeforeValidator, Field

from gptcli.api.classifying import Labeller
from gptcli.config.schema import ClassifyingConfig
from gptcli.serve.errors import ApiError, blaming, json_response
from gptcli.serve.fields import Body, JsonObject, Text
from gptcli.serve.service import Service

_NEEDS_CHOICES = 'is a language model. Name the labels, as in "choice": ["yes", "no"].'
_TOKENS_PER_CALL = 1024  # so that a long request does not stall the others


class ClassifyBody(Body):
    model: str | None = None
    input: Annotated[
        list[Text | JsonObject],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    ]
    choice: Annotated[list[Annotated[Text, Field(max_length=256)]], Field(fail_fast=True, default=[])]
    user: str | None = None  # a label for the caller's own records


class ClassifyRoute:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._own = Labeller(service.model, ClassifyingConfig()) if service.model.checkpoint.classes else None
        self._turn = asyncio.Lock()  # choices get a cache of their own, so only one request has one

    async def answer(self, request: Request, body: ClassifyBody) -> Response:
        worker = self._service.worker
        labeller, rows = await worker.in_thread(self._prepare, body)
        count = max(_TOKENS_PER_CALL // (max(map(len, rows)) + len(body.choice)), 1)
        found: list[dict[str, Any]] = []
        async with self._turn if body.choice else asyncio.Lock():
            while len(found) < len(rows) and not await request.is_disconnected():
                batch = partial(labeller.predict, rows[len(found) : len(found) + count], len(found))
                found += map(vars, await worker.call(batch))
        tokens = sum(map(len, rows))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        reply = {"object": "list", "model": self._service.name, "data": found, "usage": usage}
        return await worker.in_thread(json_response, reply)

    def _prepare(self, body: ClassifyBody) -> tuple[Labeller, list[list[int]]]:
        service, limits = self._service, self._service.limits
        for param, most in (("input", limits.texts), ("choice", limits.choices)):
            if len(getattr(body, param)) > most:
                raise ApiError(400, f"{param} may have at most {most:,} items.", param=param)
        if bool(self._own) == bool(body.choice):
            advice = "has labels of its own. Leave out choice." if self._own else _NEEDS_CHOICES
            raise ApiError(400, f"{service.name} {advice}", param="choice")
        with blaming("choice"):
            options = ClassifyingConfig.model_construct(choice=body.choice, system=service.system)
            labeller = self._own or Labeller(service.model, options)
        with blaming("input"):
            rows = [labeller.encode(item, f"input[{index}]") for index, item in enumerate(body.input)]
        if (longest := max(map(len, rows))) > service.capacity:
            message = f"A text has {longest:,} tokens, but at most {service.capacity:,} fit."
            raise ApiError(400, message, param="input", code="context_length_exceeded")
        label_tokens = len(body.choice) * getattr(labeller.classifier, "room", 0)
        if (total := sum(len(row) + label_tokens for row in rows)) > limits.request_tokens:
            message = f"The request has {total:,} tokens, but may have at most {limits.request_tokens:,}."
            raise ApiError(400, message, param="input")
        return labeller, rows
