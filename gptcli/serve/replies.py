"""Completion and chat replies, built from the scheduler's events. A whole reply is its chunks, joined."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gptcli.errors import RunError
from gptcli.generation.events import Event, Finished, PromptScores, Scored, TokenDrawn
from gptcli.generation.prompts import Prompt
from gptcli.generation.sequence import Sequence
from gptcli.serve.answers import Delta
from gptcli.serve.bodies import ChatBody, CompletionBody
from gptcli.serve.errors import ApiError, to_json
from gptcli.serve.service import Service, TokenNames
from gptcli.tokenizer.base import utf8_decoder

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # what OpenAI writes for -inf, which JSON lacks


@dataclass
class ChoicePart:
    """A part of one choice, as one chunk of a stream carries it."""

    index: int
    deltas: list[Delta] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)  # an entry for each token, if they are wanted
    finish_reason: str | None = None

    def text(self, kind: str = "content") -> str:
        return "".join(delta.text for delta in self.deltas if delta.kind == kind)


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, service: Service, body: CompletionBody | ChatBody, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.streaming = body.stream
        self._body = body
        self._names = service.names
        self._head = {
            "id": f"{self.id_prefix}{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.name,
        }

    def whole(self, events: list[Event]) -> Json:
        wholes = [ChoicePart(sequence.index) for sequence in self.sequences]
        for part in self._parts(events):
            whole = wholes[part.index]
            whole.deltas += part.deltas
            whole.logprobs += part.logprobs
            whole.finish_reason = part.finish_reason
        choices = [self._choice(whole) for whole in wholes]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> str:
        """The server-sent events that start a stream, before any token."""
        return ""

    def stream(self, events: list[Event], last: bool) -> str:
        messages = [*map(to_json, self._chunks(events, last)), *["[DONE]"] * last]
        return "".join(f"data: {message}\n\n" for message in messages)

    def failure(self, error: ApiError) -> str:
        return f"data: {to_json(error.body)}\n\n"

    def _chunks(self, events: list[Event], last: bool) -> Iterator[Json]:
        with_usage = self._body.stream_options.include_usage
        head = self._head | {"object": self.chunk_kind} | ({"usage": None} if with_usage else {})
        for part in self._parts(events):
            if part.deltas or part.logprobs or part.finish_reason:
                yield head | {"choices": [self._choice(part)]}
        if last and with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _parts(self, events: list[Event]) -> Iterator[ChoicePart]: ...

    @abstractmethod
    def _choice(self, part: ChoicePart) -> Json: ...

    def _usage(self) -> Json:
        """Token counts. A prompt counts once whatever n is, and includes the tokens that only heal it."""
        written = [each.options.max_tokens - each.remaining for each in self.sequences]
        prompt = sum(
            len(each.prompt.tokens) + len(each.token_ids) - written[each.index]
            for each in self.sequences[:: self._body.n]
        )
        completion = sum(written)
        cached = sum(each.cached_tokens or 0 for each in self.sequences[:: self._body.n])
        return {
            "prompt_tokens": prompt,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body, service.for_completion(body))
        self._with_logprobs = body.logprobs is not None
        self._to_echo = set(self.sequences if body.echo else ())
        scored = self.sequences if self._with_logprobs else []
        self._offsets = [_TextOffsets(each.prompt, self._names, body.echo) for each in scored]

    def _parts(self, events: list[Event]) -> Iterator[ChoicePart]:
        for event in events:
            index, prompt = event.sequence.index, event.sequence.prompt
            if event.sequence in self._to_echo:
                self._to_echo.remove(event.sequence)
                part = ChoicePart(index, _content(prompt.text))
                if isinstance(event, PromptScores):
                    first = prompt.tokens[0]  # nothing predicts it
                    offset = self._offsets[index].advance(first)
                    part.logprobs = [(self._names.name(first), None, None, offset)]
                    part.logprobs += (self._entry(index, each) for each in event.tokens)
                yield part
            if isinstance(event, TokenDrawn):
                entries = [self._entry(index, event)] if self._with_logprobs else []
                yield ChoicePart(index, _content(event.text), entries)
            elif isinstance(event, Finished):
                yield _ending(event)

    def _entry(self, index: int, token: TokenDrawn | Scored) -> tuple[Any, ...]:
        """One token's `logprobs` entry. The token itself is always among its alternatives."""
        logprobs = dict([*token.top, (token.id, token.logprob)])
        names = self._names.distinct([token.id, *logprobs])
        top = {names[other]: _finite(logprob) for other, logprob in logprobs.items()}
        return names[token.id], _finite(token.logprob), top, self._offsets[index].advance(token.id)

    def _choice(self, part: ChoicePart) -> Json:
        keys = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        columns = {key: [entry[place] for entry in part.logprobs] for place, key in enumerate(keys)}
        return {
            "index": part.index,
            "text": part.text(),
            "logprobs": columns if self._with_logprobs else None,
            "finish_reason": part.finish_reason,
        }


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        sequences, form = service.for_chat(body)
        super().__init__(service, body, sequences)
        self._with_logprobs = body.logprobs
        self._tags = form.tags
        self._parsers = [form.parser() for _ in sequences]
        self._reasoning_tokens = 0
        self._calls: dict[int, int] = {}  # how many have been sent, in each choice that has begun

    def _parts(self, events: list[Event]) -> Iterator[ChoicePart]:
        for event in events:
            parser = self._parsers[event.sequence.index]
            if isinstance(event, TokenDrawn):
                was_reasoning = parser.is_reasoning
                deltas = parser.push(event.text + self._tags.get(event.id, ""))
                part = ChoicePart(event.sequence.index, deltas)
                self._reasoning_tokens += was_reasoning or parser.is_reasoning
                if self._with_logprobs and event.id not in event.sequence.prompt.end_ids:
                    top = [self._entry(*other) for other in event.top]
                    part.logprobs.append(self._entry(event.id, event.logprob) | {"top_logprobs": top})
                yield part
            elif isinstance(event, Finished):
                part = _ending(event)
                part.deltas = parser.push("", last=True)
                if part.finish_reason == "stop" and parser.has_whole_calls:
                    part.finish_reason = "tool_calls"
                yield part

    def _entry(self, token: int, logprob: float) -> Json:
        piece = list(self._names.piece(token)) or None
        return {"token": self._names.name(token), "logprob": _finite(logprob), "bytes": piece}

    def _choice(self, part: ChoicePart) -> Json:
        message: Json = {} if part.index in self._calls else {"role": "assistant", "refusal": None}
        if reasoning := part.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := self._tool_calls(part):
            message["tool_calls"] = calls
        message["content"] = part.text() or (None if self._calls[part.index] else "")
        return {
            "index": part.index,
            "delta" if self.streaming else "message": message,
            "logprobs": {"content": part.logprobs, "refusal": None} if self._with_logprobs else None,
            "finish_reason": part.finish_reason,
        }

    def _tool_calls(self, part: ChoicePart) -> list[Json]:
        """The part's tool calls. A stream sends a call's id and name once, and its index each time."""
        calls: dict[int, Json] = {}
        count = self._calls.get(part.index, 0)
        for kind, text in part.deltas:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls[count] = {"id": call_id(), "type": "function", "function": function}
                count += 1
            elif kind == "arguments":
                calls.setdefault(count - 1, {"function": {"arguments": ""}})["function"]["arguments"] += text
        self._calls[part.index] = count
        return [({"index": index} if self.streaming else {}) | call for index, call in calls.items()]

    def _usage(self) -> Json:
        details = {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}
        return super()._usage() | (details if self._reasoning_tokens else {})


def call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class _TextOffsets:
    """The character offset of each token in the prompt and its continuation."""

    def __init__(self, prompt: Prompt, names: TokenNames, echo: bool) -> None:
        self._names = names
        self._decoder = utf8_decoder()
        self._written = {token: name for token, name in names.controls.items() if name in prompt.text}
        self._in_prompt = len(prompt.tokens) if echo else 0  # the tokens still to come
        spelled = b"".join(map(self._as_written, prompt.tokens))
        # Below 0 where a tokenizer puts a space of its own before the text.
        self._offset = len(prompt.text) - len((spelled + prompt.unfinished).decode(errors="replace"))
        if not echo:
            self._offset += len(self._decoder.decode(spelled))

    def advance(self, token: int) -> int:
        piece = self._as_written(token) if self._in_prompt > 0 else self._names.piece(token)
        self._in_prompt -= 1
        if piece and not 0x80 <= piece[0] < 0xC0:  # it starts a character, so an unfinished one is over
            self._offset += len(self._decoder.decode(b"", final=True))
        start = max(self._offset, 0)
        self._offset += len(self._decoder.decode(piece))
        return start

    def _as_written(self, token: int) -> bytes:
        """A prompt token's bytes. A prompt may spell out a marker, which a sample's text would hide."""
        return self._written.get(token, "").encode() or self._names.piece(token)


def _content(text: str) -> list[Delta]:
    return [Delta("content", text)] if text else []


def _ending(event: Finished) -> ChoicePart:
    reason = "length" if event.sample.finish_reason == "length" else "stop"
    return ChoicePart(event.sequence.index, finish_reason=reason)


def _finite(logprob: float) -> float:
    if math.isnan(logprob):
        raise RunError("The logits hold NaN. The weights are broken.")
    return max(logprob, _LOWEST_LOGPROB)
