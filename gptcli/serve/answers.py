"""Splitting an answer, as it is written, into its reasoning, its content and its tool calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from gptcli.serve.keyword_calls import KeywordCall

THINK, END_THINK = "<think>", "</think>"
Thinking = Literal["begun", "allowed", "off"]  # "begun": the prompt has opened a thinking block
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')


class Delta(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str  # for a call, the function's name; the arguments that follow belong to it


_State = Callable[[], Delta | None]  # parses the held text, and may switch to another state


class AnswerParser:
    """A streaming parser of answers. However the text is cut up, the deltas add up to the same.

    The parser trusts the grammar that the answer is written under, so a call that has begun is well formed.
    """

    def __init__(
        self,
        *,
        thinking: Thinking = "allowed",
        tag: str = "",
        heads: Sequence[str] = (),
        keywords: Mapping[str, KeywordCall] | None = None,
    ) -> None:
        """Calls begin at `tag`, or where the answer starts with one of `heads`, spaces aside.

        Calls are JSON, unless `keywords` has a reader for each tool.
        """
        self._keywords = keywords or {}
        self._head = next((reader.NAME for reader in self._keywords.values()), _NAME)
        self._called = ""
        self._tag = tag
        self._heads = [head.replace(" ", "") for head in heads]
        first = {"begun": self._before_reasoning, "allowed": self._start, "off": self._before_content}
        self._state: _State = first[thinking]
        self._held = ""
        self._is_last = False
        self._depth = 0  # in the arguments' JSON
        self._in_string = self._escaped = False

    @property
    def is_reasoning(self) -> bool:
        return self._state in (self._before_reasoning, self._reasoning)

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and the last one has all its arguments."""
        return self._state == self._after_call

    def push(self, text: str, *, last: bool = False) -> list[Delta]:
        """Parse more text. Text that may yet become a tag is held back, until the `last` push."""
        self._held += text
        self._is_last = last
        deltas: list[Delta] = []
        state = None
        while state != self._state:
            state = self._state
            if (delta := state()) and delta.text:
                deltas.append(delta)
        return deltas

    def _start(self) -> None:
        # To a grammar, a block after white space is content. So what follows it must not pass for a call.
        text = self._held if self._heads else self._held.lstrip()
        if text.startswith(THINK):
            self._held, self._state = text.removeprefix(THINK), self._before_reasoning
        elif self._is_last or not THINK.startswith(text):
            self._state = self._before_content

    def _before_reasoning(self) -> None:
        self._skip_space(self._reasoning)

    def _reasoning(self) -> Delta:
        return Delta("reasoning", self._up_to(END_THINK, self._after_reasoning))

    def _after_reasoning(self) -> None:
        self._skip_space(self._before_content)

    def _before_content(self) -> None:
        text = self._held.replace(" ", "").replace("\n", "")
        if any(map(text.startswith, self._heads)):
            self._state = self._name
        elif self._is_last or not any(head.startswith(text) for head in self._heads):
            self._state = self._content

    def _content(self) -> Delta:
        return Delta("content", self._up_to(self._tag, self._name) if self._tag else self._take())

    def _name(self) -> Delta | None:
        if not (match := self._head.search(self._held)):
            return None
        self._take(match.end())
        self._called, self._state = match[1], self._keyword_arguments if self._keywords else self._arguments
        return Delta("call", match[1])

    def _keyword_arguments(self) -> Delta:
        reader, written = self._keywords[self._called], ""
        while not self._held.startswith(reader.END):
            if not (found := reader.read_argument(self._held)):
                return Delta("arguments", written)
            member, length = found
            written += (", " if self._depth else "{") + member
            self._depth = 1
            self._take(length)
        ending = "}" if self._depth else "{}"
        self._depth, self._state = 0, self._after_call
        return Delta("arguments", written + ending)

    def _arguments(self) -> Delta:
        if not self._depth:
            self._take(len(self._held.partition("{")[0]))
        for place, character in enumerate(self._held):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                continue
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if not self._depth:
                self._state = self._after_call
                return Delta("arguments", self._take(place + 1))
        return Delta("arguments", self._take())

    def _after_call(self) -> Delta | None:
        return self._name()

    def _skip_space(self, following: _State) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._state = following

    def _up_to(self, tag: str, following: _State) -> str:
        """The text that is sure to stand before `tag`. White space just before the tag belongs to it."""
        before, found, after = self._held.partition(tag)
        if found:
            self._held, self._state = after, following
            return before.rstrip()
        if self._is_last:
            return self._take()
        begun = next(size for size in reversed(range(len(tag))) if before.endswith(tag[:size]))
        return self._take(len(before[: len(before) - begun].rstrip()))

    def _take(self, size: int | None = None) -> str:
        taken = self._held[:size]
        self._held = self._held[len(taken) :]
        return taken
