"""Chat templates: encoding a conversation with the Jinja template that a model was trained with."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gptcli.errors import InputError
from gptcli.tokenizer.base import END_OF_TEXT, Tokenizer
from gptcli.tokenizer.chat_sandbox import compile_template, render
from gptcli.tokenizer.huggingface import HubTokenizer, without_surrogates
from gptcli.tokenizer.messages import is_scored

# In OpenAI's form: `role` and `content`, and perhaps `reasoning_content` and `tool_calls`. An answer with
# `weight` 0 is not scored, and one with `train_detail` only in those ranges of its content.
Messages = list[dict[str, Any]]
Tools = Sequence[dict[str, Any]]

# For a base model: plain text, and the end token that it knows already. Reasoning and tool calls have the
# tags that Qwen and Hermes use, which servers know how to parse.
DEFAULT_TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}"
    "{{ 'Tools:\\n' }}{% for tool in tools %}{{ (tool | tojson) + '\\n' }}{% endfor %}{{ '\\n' }}"
    "{% endif %}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}"
    "{% if message['reasoning_content'] %}"
    "{{ '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}"
    "{% endif %}"
    "{{ message['content'] }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>\\n' }}"
    "{{ {'name': call['function']['name'], 'arguments': call['function']['arguments']} | tojson }}"
    "{{ '\\n</tool_call>' }}"
    "{% endfor %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

# Follows the first character of a control token that a message spells out. No valid text holds a lone
# surrogate. Inside the spelling it keeps that apart even if the template escapes it, as JSON or `repr` may.
_QUOTED = "\ud800"
MARK = "\ud801"  # added to a message, to see where the template puts it
# Some templates open a thinking block when they ask for an answer, and leave it out of past answers.
OPEN_THINKING = re.compile(r"<think>\s*(</think>\s*)?\Z")


class Rendered(NamedTuple):
    """A conversation as the template writes it."""

    stretches: list[tuple[str, bool]]  # the text, and whether it is scored; for `ChatFormat.encode`
    drops_tools: bool = False  # whether the template left out the tools or a call

    def readable(self) -> list[tuple[str, bool]]:
        return [(text.replace(_QUOTED, ""), scored) for text, scored in self.stretches if text]


class ChatFormat:
    """A chat template and its tokenizer. Its control tokens become ids, but stay text inside a message.

    With `control_tokens`, they become ids inside a message too. That is for trusted data only.
    """

    def __init__(self, tokenizer: Tokenizer, template: str, *, control_tokens: bool = False) -> None:
        self.tokenizer = tokenizer
        self._template = template
        compile_template(template)
        if isinstance(tokenizer, HubTokenizer):
            self._roles, self._controls = tokenizer.roles, tokenizer.control_tokens
            self._prefixes_every_text = tokenizer.space_prefix == "always"
            self._added_tokens = tokenizer.added_tokens
        else:
            assert tokenizer.end_id is not None
            self._roles = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
            self._controls = {END_OF_TEXT: tokenizer.end_id}
            self._prefixes_every_text, self._added_tokens = False, {}
        if template == DEFAULT_TEMPLATE and tokenizer.end_id is None:
            raise InputError("This model's tokenizer has no end token, so it could not end an answer.")
        spellings = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"
        self._control_start = re.compile("(?!)" if control_tokens else f"(?={spellings})(?s:.)")
        self._control = re.compile(f"(?:{spellings})(?!{_QUOTED})")

    def prompt(
        self, messages: Messages, tools: Tools = (), options: dict[str, Any] | None = None
    ) -> list[int]:
        """The ids of the conversation so far, and of the opening of the next answer.

        `options` are further variables for the template, such as `enable_thinking`.
        """
        ids: list[int] = []
        self._append(ids, self._render(self._quoted(messages), self._variables(tools, options), ask=True))
        return ids

    def continuation(
        self, messages: Messages, tools: Tools = (), options: dict[str, Any] | None = None
    ) -> list[int]:
        """The conversation with its last message left open, as transformers' `continue_final_message`."""
        *before, last = self._quoted(messages)
        marked = last | {"content": last["content"] + MARK + " "}
        text, mark, rest = self._render([*before, marked], self._variables(tools, options)).rpartition(MARK)
        if not mark:
            raise InputError("The chat template does not write the last message, so it cannot be continued.")
        ids: list[int] = []
        self._append(ids, text if rest.startswith(" ") else text.rstrip())  # some templates trim a message
        return ids

    def render(
        self, messages: Messages, tools: Tools = (), options: dict[str, Any] | None = None
    ) -> Rendered:
        """The conversation as text. The assistant's answers are scored, each up to its end token."""
        messages, variables = self._quoted(messages), self._variables(tools, options)
        text = self._render(messages, variables)
        drops_tools = bool(tools) and text == self._render(messages, variables | {"tools": None})
        stretches, done = [], 0
        for index, message in enumerate(messages):
            if not is_scored(message):
                continue
            opened = self._render(messages[:index], variables, ask=True)
            start, end = self._locate_answer(messages, index, variables, text, opened)
            answer = text[max(start, done) : end]
            if any(call["function"]["name"] not in answer for call in message.get("tool_calls") or ()):
                drops_tools = True
                if not message["content"].strip():  # all that is left would teach the model to say nothing
                    continue
            stretches += [(text[done:start], False), *scored_parts(answer, message)]
            done = end
        return Rendered([*stretches, (text[done:], False)], drops_tools)

    def encode(self, stretches: list[tuple[str, bool]]) -> tuple[list[int], list[bool]]:
        """The ids of the whole text, as in transformers. A token that reaches into an answer is scored."""
        ids: list[int] = []
        scored: list[bool] = []
        settled, tail = 0, ""  # no token spans a control token, so only the text after the last may change
        for text, is_answer in stretches:
            start, before, text = settled, ids[settled:], tail + text
            cut = max((match.end() for match in self._control.finditer(text)), default=0)
            del ids[start:]
            settled, tail = start + self._append(ids, text[:cut]), text[cut:]
            self._append(ids, tail)

            same = len(os.path.commonprefix([before, ids[start:]]))  # noqa: RUF071 (these are ids)
            sizes = self.tokenizer.byte_counts
            answer_bytes = sum(sizes[token] for token in before[same:]) * any(scored[start + same :])
            del scored[start + same :]
            for token in ids[start + same :]:
                scored.append(is_answer or answer_bytes > 0)
                answer_bytes -= sizes[token]
        return ids, scored

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer. A base model's own list may lack the one that its template uses."""
        return self.tokenizer.stop_ids | (set() if self.ending_id is None else {self.ending_id})

    @cached_property
    def ending_id(self) -> int | None:
        """The token that the template puts at the end of an answer."""
        probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
        try:
            prompt, whole = self._render(probe[:1], {}, ask=True), self._render(probe, {})
            ending = self._ending(whole[shared_length(prompt, whole) :])
        except InputError:  # the template demands more of a conversation
            ending = None
        return self._controls[ending] if ending else None

    def _locate_answer(
        self, messages: Messages, index: int, variables: dict[str, Any], text: str, opened: str
    ) -> tuple[int, int]:
        """The start and end of an answer in `text`, the whole conversation. `opened` is its prompt."""

        def end_of(count: int, number: int, rendered: str, ask: bool = False) -> int:
            """The offset at which message `number` ends, in the rendering of the first `count` messages."""
            marked = messages[:count]
            marked[number] = marked[number] | {"content": marked[number]["content"] + MARK}
            return shared_length(self._render(marked, variables, ask=ask), rendered)

        unlearnable = InputError(
            f"The chat template writes the conversation before message {index + 1} in one way when it "
            "asks for that answer and in another afterwards, so the answer cannot be learned from it."
        )
        is_last = index + 1 == len(messages)
        closed = text if is_last else self._render(messages[: index + 1], variables)
        start = len(opened)
        if not text.startswith(opened):  # earlier turns were rewritten, so go by the message before this one
            if not index:
                raise unlearnable
            header = opened[end_of(index, index - 1, opened, ask=True) :]
            start = end_of(len(messages), index - 1, text)
            if not text.startswith(header, start):
                header = OPEN_THINKING.sub("", header)
            if not text.startswith(header, start) or start == len(text):
                raise unlearnable
            start += len(header)

        ending = self._ending(closed[shared_length(opened, closed) :])
        if ending is None and text.startswith(closed):
            following = self._control.match(text, len(closed))  # in GLM, the next turn's role ends an answer
            stops = following and self._controls[following[0]] in self.tokenizer.stop_ids
            return start, following.end() if following and stops else len(closed)
        for match in self._control.finditer(text, start):
            # An ending that only the last answer has would take in the turns between.
            if match[0] == ending and (
                text[start : match.end()] in closed or match.end() <= end_of(len(messages), index + 1, text)
            ):
                return start, match.end()
        if not is_last:  # gpt-oss and OLMo end an earlier answer with another token than the last
            after = self._control.search(text, max(start, end_of(len(messages), index, text)))
            if after and after.end() <= end_of(len(messages), index + 1, text):
                return start, after.end()
        raise unlearnable

    def _ending(self, answer: str) -> str | None:
        """The control token that closes a rendered answer."""
        controls = self._control.findall(answer)
        stops = [spelling for spelling in controls if self._controls[spelling] in self.tokenizer.stop_ids]
        return next(iter(stops or controls), None)

    def _quoted(self, messages: Messages) -> Messages:
        for number, message in enumerate(messages, 1):
            if not (
                isinstance(message, dict)
                and all(isinstance(message.get(key), str) for key in ("role", "content"))
            ):
                raise InputError(f"Message {number} needs a role and a content, both as text.")
        # Some templates know the reasoning as `thinking`, so transformers gives them both names.
        return self._quote(
            [{"thinking": m["reasoning_content"]} | m if "reasoning_content" in m else m for m in messages]
        )

    def _quote(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._quote(item) for item in value]
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<0>{_QUOTED}", without_surrogates(value))
        return value

    def _variables(self, tools: Tools, options: dict[str, Any] | None) -> dict[str, Any]:
        return self._quote((options or {}) | {"tools": tools or None})

    def _render(self, messages: Messages, variables: dict[str, Any], *, ask: bool = False) -> str:
        fixed = {"messages": messages, "add_generation_prompt": ask, **self._roles}
        text = render(self._template, {"tools": None, "documents": None} | variables | fixed)
        if "\\ud800" in text:  # the template has escaped the mark, which the model should not see
            escaped = (
                rf"(?<={re.escape(each[0])})\\+ud800(?={re.escape(each[1:])})" for each in self._controls
            )
            text = re.sub("|".join(escaped) or "(?!)", _QUOTED, text)
        return text

    def _append(self, ids: list[int], text: str) -> int:
        """Encode `text` as the continuation of `ids`, and count the new ones."""
        before, done = len(ids), 0
        for match in self._control.finditer(text):
            token = self._controls[match[0]]
            plain = text[done : match.start()]
            self._append_plain(ids, plain.rstrip() if self._strips_space(token, "lstrip") else plain)
            ids.append(token)
            done = match.end()
        self._append_plain(ids, text[done:])
        return len(ids) - before

    def _append_plain(self, ids: list[int], text: str) -> None:
        after_control = bool(ids) and self.tokenizer.pieces[ids[-1]] == b""
        if after_control and self._strips_space(ids[-1], "rstrip"):
            text = text.lstrip()
        first = not ids or (after_control and self._prefixes_every_text)
        for segment in self.tokenizer.segments([text.replace(_QUOTED, "")]):
            ids += self.tokenizer.encode_segment(segment, first=first)
            first = False

    def _strips_space(self, token: int, side: str) -> bool:
        """Whether a control token absorbs the white space on this side of it."""
        return getattr(self._added_tokens.get(token), side, False)


def shared_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are texts)


def scored_parts(answer: str, message: dict[str, Any]) -> list[tuple[str, bool]]:
    """An answer's stretches. With `train_detail`, only its ranges and the answer's ending are scored."""
    if "train_detail" not in message:
        return [(answer, True)]
    content = message["content"]
    offset = answer.rfind(content.strip()) - (len(content) - len(content.lstrip()))
    if content.strip() not in answer or _QUOTED in content:
        raise InputError("The chat template changes an answer's text, so its train_detail cannot be applied.")
    parts: list[tuple[str, bool]] = []
    done = 0
    spans = [(part["begin_offset"], part["end_offset"] + 1) for part in message["train_detail"]]
    for span in [*spans, (len(content.rstrip()), len(answer) - offset)]:
        start, end = (max(offset + position, done) for position in span)
        if start > done or not parts:
            parts += [(answer[done:start], False), ("", True)]
        parts[-1], done = (parts[-1][0] + answer[start:end], True), end
    return parts
