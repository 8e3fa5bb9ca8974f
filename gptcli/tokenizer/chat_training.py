"""Conversations as training sequences, in which each answer follows the prompt that it would have in a chat.

Many templates rewrite the past: they drop the reasoning of earlier answers, or move the system prompt. The
answers that the whole conversation shows faithfully share one sequence, and each other gets its own.
"""

import re
from typing import Any, NamedTuple

from gptcli.tokenizer.chat import (
    MARK,
    OPEN_THINKING,
    ChatFormat,
    Messages,
    Rendered,
    Tools,
    scored_parts,
    shared_length,
)
from gptcli.tokenizer.messages import as_context, exchange_starts, is_scored

Stretches = list[tuple[str, bool]]

_THINK, _END_THINK = "<think>", "</think>"
_INLINE_REASONING = re.compile(rf"(?s)\s*(?:{_THINK})?(.*?){_END_THINK}")
_EXCHANGES_AT_ONCE = 4


class ChatSequence(NamedTuple):
    messages: Messages  # an answer that another sequence scores has `weight` 0
    rendered: Rendered


class ChatTraining(ChatFormat):
    def sequences(
        self, messages: Messages, tools: Tools = (), options: dict[str, Any] | None = None
    ) -> list[ChatSequence]:
        """The training sequences, which together score each answer once, with its reasoning and end token."""
        quoted, variables = self._quoted(messages), self._variables(tools, options)
        text = self._render(quoted, variables)
        if stretches := self._shared_in_blocks(quoted, variables, text):
            return [ChatSequence(messages, Rendered(stretches))]
        stretches, apart = self._shared_sequence(quoted, variables, text)
        found = [
            ChatSequence(
                [*as_context(messages[:index]), messages[index]],
                Rendered(self._own_sequence(quoted[: index + 1], variables)),
            )
            for index in apart
        ]
        if not apart or any(scored for _, scored in stretches):
            rest = [m | {"weight": 0} if index in apart else m for index, m in enumerate(messages)]
            found.append(ChatSequence(rest, Rendered(stretches)))
        return found

    def length(self, messages: Messages, tools: Tools = (), options: dict[str, Any] | None = None) -> int:
        """The number of tokens in the conversation, without the work of finding its answers."""
        return self._append([], self._render(self._quoted(messages), self._variables(tools, options)))

    def _shared_sequence(
        self, messages: Messages, variables: dict[str, Any], text: str
    ) -> tuple[Stretches, list[int]]:
        """The stretches of `text`, with its faithful answers scored, and the indices of the others."""
        stretches, apart, done = [], [], 0
        for index, message in enumerate(messages):
            if not is_scored(message):
                continue
            opened = self._render(messages[:index], variables, ask=True)
            if text.startswith(opened):
                start, end = self._locate_answer(messages, index, variables, text, opened)
                answer = text[max(start, done) : end]
                if _has_reasoning(answer, message) and self._is_ended(answer):
                    stretches += [(text[done:start], False), *scored_parts(answer, message)]
                    done = end
                    continue
            apart.append(index)
        return [*stretches, (text[done:], False)], apart

    def _own_sequence(self, messages: Messages, variables: dict[str, Any]) -> Stretches:
        """The prompt of the last message, and that answer with whatever the template leaves out of it."""
        *before, message = messages
        prompt, text = self._render(before, variables, ask=True), self._render(messages, variables)
        start, end = self._locate_answer(messages, len(before), variables, text, prompt)
        answer, opening = text[start:end], OPEN_THINKING.search(prompt)
        is_open = bool(opening and not opening[1])
        if not _has_reasoning(answer, message):
            block = f"\n{reasoning_of(message)}\n{_END_THINK}"
            answer = (block[1:] if is_open else _THINK + block) + "\n\n" + answer.lstrip("\n")
        elif is_open and _END_THINK not in answer:
            answer = f"\n{_END_THINK}\n\n{answer}"
        if opening and answer.lstrip().startswith(_THINK):  # one block is enough
            if is_open:
                answer = answer.lstrip().removeprefix(_THINK).lstrip("\n")
            else:
                prompt = prompt[: opening.start()]
        if not self._is_ended(answer) and self.tokenizer.end_id is not None:
            answer += self.tokenizer.control_names[self.tokenizer.end_id]
        return [(prompt, False), *scored_parts(answer, message)]

    def _shared_in_blocks(self, messages: Messages, variables: dict[str, Any], text: str) -> Stretches | None:
        """A long conversation's shared sequence, in linear time. None if an answer cannot share `text`.

        Finding an answer takes a rendering of all that precedes it. So a few exchanges at a time follow
        just the first one, which may hold the system prompt and the tools, and the one before them.
        """
        starts = exchange_starts(messages)
        if len(starts) <= 3 * _EXCHANGES_AT_ONCE or messages[-1]["role"] != "assistant":
            return None
        stretches: Stretches = []
        for number in range(0, len(starts), _EXCHANGES_AT_ONCE):
            start = starts[number] if number else 0
            end = min(starts[number + _EXCHANGES_AT_ONCE :][:1], default=len(messages))
            lead = messages[: starts[1]] + messages[starts[number - 1] : start] if number else []
            # A last answer may be written in a way of its own, so a block ends with the next question.
            block = [*as_context(lead), *messages[start : end + 1]]
            rendered = self._render(block, variables)
            found, apart = self._shared_sequence(block, variables, rendered)
            if apart:
                return None
            first = self._start_of(block, len(lead), variables, rendered) if number else 0
            last = self._start_of(block, len(block) - 1, variables, rendered) if messages[end:] else None
            stretches += _between(found, first, len(rendered) if last is None else last)
        return stretches if "".join(part for part, _ in stretches) == text else None

    def _start_of(self, messages: Messages, index: int, variables: dict[str, Any], text: str) -> int:
        """The offset at which a message's content begins in `text`, the rendering of all the messages."""
        marked = messages[index] | {"content": MARK + messages[index]["content"]}
        other = self._render([*messages[:index], marked, *messages[index + 1 :]], variables)
        return shared_length(other, text)

    def _is_ended(self, answer: str) -> bool:
        return any(self._controls[name] in self.stop_ids for name in self._control.findall(answer))


def _between(stretches: Stretches, start: int, end: int) -> Stretches:
    """The stretches of the characters from `start` to `end`."""
    kept = []
    for text, scored in stretches:
        kept.append((text[max(start, 0) : max(end, 0)], scored))
        start, end = start - len(text), end - len(text)
    return kept


def reasoning_of(message: dict[str, Any]) -> str:
    """A message's reasoning: its `reasoning_content`, or a thinking block that opens its content."""
    inline = _END_THINK in message["content"] and _INLINE_REASONING.match(message["content"])
    return (message.get("reasoning_content") or (inline[1] if inline else "")).strip()


def _has_reasoning(answer: str, message: dict[str, Any]) -> bool:
    """Whether a rendered answer has all of the message's reasoning, if there is any."""
    if not (reasoning := reasoning_of(message)):
        return True
    return answer.count(reasoning) >= message["content"].count(reasoning) + ("reasoning_content" in message)
