"""A chat's answer in the shapes of OpenAI's Responses API: output items, and events that build them."""

import itertools
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any

from gptcli.generation.events import Event
from gptcli.serve.answers import Delta
from gptcli.serve.bodies import ChatBody, validated
from gptcli.serve.errors import ApiError, to_json
from gptcli.serve.fields import without_nulls
from gptcli.serve.replies import ChatReply, ChoicePart, Json, call_id
from gptcli.serve.responses_body import ResponsesBody
from gptcli.serve.service import Service

_PARAM_NAMES = {
    r"messages.*": "input",
    r"response_format.*": "text.format",
    r"(tools\[\d+\])\.function": r"\1",
}


class ResponseReply(ChatReply):
    """A reply of the Responses API. The whole response is the one in the last event of its stream."""

    id_prefix = "resp_"

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        try:
            super().__init__(service, validated(body.as_chat(), ChatBody))
        except ApiError as error:
            raise _renamed(error) from None
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._logprobs: list[Json] = []  # of tokens whose text is still held back
        options = self.sequences[0].options
        self._response = {
            "id": self._head["id"],
            "object": "response",
            "created_at": self._head["created"],
            "model": self._head["model"],
            "status": "in_progress",
            "output": self._items,
            "max_output_tokens": options.max_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "metadata": body.metadata or {},
            "text": {"format": without_nulls(body.text.format or {"type": "text"})},
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "previous_response_id", "usage")),
            **body.model_dump(
                include={"instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "user"}
            ),
        }

    def whole(self, events: list[Event]) -> Json:
        *_, (_, last) = self._events(events)
        return last["response"]

    def opening(self) -> str:
        names = ("response.created", "response.in_progress")
        return "".join(self._frame(name, {"response": self._response}) for name in names)

    def stream(self, events: list[Event], last: bool) -> str:
        return "".join(self._frame(name, fields) for name, fields in self._events(events))

    def failure(self, error: ApiError) -> str:
        details = {"code": "server_error", "message": str(error)}
        failed = {"response": self._response | {"status": "failed", "error": details}}
        return self._frame("error", details | {"param": None}) + self._frame("response.failed", failed)

    def _frame(self, name: str, fields: Json) -> str:
        event = {"type": name, "sequence_number": next(self._numbers)} | fields
        return f"event: {name}\ndata: {to_json(event)}\n\n"

    def _events(self, events: list[Event]) -> Iterator[tuple[str, Json]]:
        """The stream's events. They share items that change, so write each before taking the next."""
        for part in self._parts(events):
            self._logprobs += part.logprobs
            for delta in part.deltas:
                yield from self._extend(delta)
            if part.finish_reason:
                yield from self._finish(part)

    def _extend(self, delta: Delta) -> Iterator[tuple[str, Json]]:
        kind = {"reasoning": "reasoning", "content": "message"}.get(delta.kind, "function_call")
        if delta.kind == "call" or not self._items or self._items[-1]["type"] != kind:
            yield from self._close("completed")
            yield from self._open(kind, delta.text)
        item, logprobs, self._logprobs = self._items[-1], self._logprobs, []
        fields = self._place() | {"delta": delta.text}
        if delta.kind == "arguments":
            item["arguments"] += delta.text
            yield "response.function_call_arguments.delta", fields
        elif delta.kind != "call":
            (content,) = item["content"]
            content["text"] += delta.text
            if kind == "message":
                content["logprobs"] += logprobs
                fields["logprobs"] = logprobs
            yield f"response.{content['type']}.delta", fields

    def _open(self, kind: str, name: str = "") -> Iterator[tuple[str, Json]]:
        fields: dict[str, Any]
        content: Json | None = None
        if kind == "function_call":
            prefix, fields = "fc", {"call_id": call_id(), "name": name, "arguments": ""}
        elif kind == "reasoning":
            prefix, fields = "rs", {"summary": [], "content": []}
            content = {"type": "reasoning_text", "text": ""}
        else:
            prefix, fields = "msg", {"role": "assistant", "content": []}
            content = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        item = {"id": f"{prefix}_{secrets.token_hex(12)}", "type": kind, "status": "in_progress"} | fields
        self._items.append(item)
        yield "response.output_item.added", {"output_index": len(self._items) - 1, "item": item}
        if content:
            fields["content"].append(content)
            yield "response.content_part.added", self._place() | {"part": content}

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if not self._items:
            return
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "function_call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield "response.function_call_arguments.done", self._place() | call
        else:
            (content,) = item["content"]
            text = {key: content[key] for key in ("text", "logprobs") if key in content}
            yield f"response.{content['type']}.done", self._place() | text
            yield "response.content_part.done", self._place() | {"part": content}
        yield "response.output_item.done", {"output_index": len(self._items) - 1, "item": item}

    def _finish(self, part: ChoicePart) -> Iterator[tuple[str, Json]]:
        status = "incomplete" if part.finish_reason == "length" else "completed"
        if not self._items and status == "completed":  # an empty answer is still a message
            yield from self._open("message")
        is_call = bool(self._items) and self._items[-1]["type"] == "function_call"
        is_whole = self._parsers[0].has_whole_calls if is_call else status == "completed"
        yield from self._close("completed" if is_whole else "incomplete")
        counts = self._usage()
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": counts["total_tokens"],
        }
        ending: Json = {"status": status, "usage": usage}
        if status == "completed":
            ending["completed_at"] = int(time.time())
        else:
            ending["incomplete_details"] = {"reason": "max_output_tokens"}
        yield f"response.{status}", {"response": self._response | ending}

    def _place(self) -> Json:
        item = self._items[-1]
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return place | ({"content_index": 0} if "content" in item else {})


def _renamed(error: ApiError) -> ApiError:
    """The error, with its parameter renamed from the chat API's name to the Responses API's."""
    param = theirs = error.details["param"] or ""
    if not param:
        return error
    for pattern, own in _PARAM_NAMES.items():
        param = re.sub(f"^{pattern}", own, param)
    message = re.sub(rf"^{re.escape(theirs)}(?= )", lambda _: param, str(error))
    return ApiError(error.status, message, param=param, code=error.details["code"])
