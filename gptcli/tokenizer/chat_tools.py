"""How a chat template writes tool calls, found by having it write some."""

import json
import re
from typing import Any, NamedTuple

from gptcli.errors import InputError
from gptcli.tokenizer.chat import ChatFormat, Messages, Tools

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "One."}}},
    },
}
_PROBE_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
_WRITTEN_PROBE = re.compile(r'\{"name": "probe", "(\w+)": \{"a": 1\}\}')
_TAG = re.compile(r"<[^<>\s]+>|\[\w+\]")


class CallFormat(NamedTuple):
    """An answer's calls are JSON objects, with fixed text before, between and after them."""

    opening: str  # a tag and what follows it, or nothing, as in Llama 3
    arguments_key: str
    between: str | None  # None: an answer can hold only one call
    closing: str

    @property
    def tag(self) -> str:
        """The text that announces a call. With none, a call is the whole answer."""
        return match[0] if (match := _TAG.match(self.opening)) else ""

    def head(self, name: str) -> str:
        """A call up to its arguments."""
        return f'{{"name": "{name}", "{self.arguments_key}": '


# That of Hermes, Qwen and our own template.
TAGGED = CallFormat("<tool_call>\n", "arguments", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")


def call_format(chat: ChatFormat) -> CallFormat | None:
    """None if the template knows no tools, or writes a call as anything but a JSON object."""
    one, two = answer_with_calls(chat, 1), answer_with_calls(chat, 2)
    if len(one) != 3 or (one[0] and not _TAG.match(one[0])):
        return None
    opening, key, closing = one
    is_parallel = len(two) == 5 and (two[0], two[4]) == (opening, closing)
    return CallFormat(opening, key, two[2] if is_parallel else None, closing)


def answer_with_calls(chat: ChatFormat, count: int) -> list[str]:
    """The text around the calls, with the key of their arguments in the place of each."""
    answer = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL] * count}
    try:
        rendered = chat.render([{"role": "user", "content": "a"}, answer], [_PROBE_TOOL])
    except InputError:
        return []
    if rendered.dropped & {"tools", "tool calls"}:
        return []
    text = "".join(text for text, scored in rendered.readable() if scored)
    text = text.rpartition("</think>")[2].strip()  # Qwen3 writes an empty thinking block
    for token in chat.stop_ids:
        text = text.removesuffix(chat.tokenizer.control_names.get(token, ""))
    return _WRITTEN_PROBE.split(text.rstrip())


def tools_as_text(messages: Messages, tools: Tools) -> Messages:
    """The conversation for a template that knows no tools: they, calls and results become plain text."""
    plain: Messages = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif "tool_calls" in message:
            calls = [
                TAGGED.opening + _json(call["function"]) + TAGGED.closing for call in message["tool_calls"]
            ]
            message = {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))}
        if follows_result and message["role"] == "user":  # many templates insist that the roles alternate
            plain[-1]["content"] += "\n" + message["content"]
        else:
            plain.append(dict(message))
        follows_result = is_result
    if tools:
        first = next((message for message in plain if message["role"] == "user"), plain[0])
        first["content"] = "\n".join(["Tools:", *map(_json, tools), "", first["content"]])
    return plain


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
