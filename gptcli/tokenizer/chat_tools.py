"""Tool calls in chat templates: probing their format, and adding them to a template that has none."""

import re
from typing import NamedTuple

from gptcli.errors import InputError
from gptcli.tokenizer.chat import ChatFormat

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

# Rewrites `messages` for the template that follows. It is Jinja, so that it goes with the model into exports.
# Results in a row share one user turn with the next question, as many templates insist that roles alternate.
_TOOLS_AS_TEXT = r"""{% set plain = namespace(messages=[], text='', listing='') %}
{% set first_role = 'user' if messages | selectattr('role', 'eq', 'user') | list else messages[0].role %}
{% for tool in tools or [] %}
  {% set plain.listing = (plain.listing or 'Tools:\n') + (tool | tojson) + '\n' %}
{% endfor %}
{% for message in messages %}
  {% if plain.listing and message.role == first_role %}
    {% set plain.text = plain.text + plain.listing + '\n' %}
    {% set plain.listing = '' %}
  {% endif %}
  {% if plain.text or message.role == 'tool' or message.tool_calls %}
    {% set content = message.content or '' %}
    {% set content = content if content is string else content | map(attribute='text') | join('\n') %}
    {% if message.role == 'tool' %}
      {% set plain.text = plain.text + '<tool_response>\n' + content + '\n</tool_response>' %}
    {% else %}
      {% set plain.text = plain.text + content %}
    {% endif %}
    {% for call in message.tool_calls or [] %}
      {% set written = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
      {% set plain.text = (plain.text and plain.text + '\n') + '<tool_call>\n' + written + '\n</tool_call>' %}
    {% endfor %}
    {% if message.role == 'tool' and not loop.last and messages[loop.index].role in ['tool', 'user'] %}
      {% set plain.text = plain.text + '\n' %}
    {% else %}
      {% set role = 'user' if message.role == 'tool' else message.role %}
      {% set plain.messages = plain.messages + [{'role': role, 'content': plain.text}] %}
      {% set plain.text = '' %}
    {% endif %}
  {% else %}
    {% set plain.messages = plain.messages + [message] %}
  {% endif %}
{% endfor %}
{% set messages = plain.messages %}
{% set tools = none %}
"""


class CallFormat(NamedTuple):
    """The format of tool calls: JSON objects, with fixed text before, between and after them."""

    opening: str  # a tag and what follows it, or nothing, as in Llama 3
    arguments_key: str
    between: str | None  # None: an answer can hold only one call
    closing: str

    @property
    def tag(self) -> str:
        """The text that announces a call. With none, a call is the whole answer."""
        return match[0] if (match := _TAG.match(self.opening)) else ""

    def head(self, name: str) -> str:
        """The text of a call up to its arguments."""
        return f'{{"name": "{name}", "{self.arguments_key}": '


# The format of Hermes, Qwen and our own template.
TAGGED = CallFormat("<tool_call>\n", "arguments", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")


def call_format(chat: ChatFormat) -> CallFormat | None:
    """The template's call format. None if it knows no tools, or writes a call as anything but JSON."""
    one, two = answer_with_calls(chat, 1), answer_with_calls(chat, 2)
    if len(one) != 3 or (one[0] and not _TAG.match(one[0])):
        return None
    opening, key, closing = one
    is_parallel = len(two) == 5 and (two[0], two[4]) == (opening, closing)
    return CallFormat(opening, key, two[2] if is_parallel else None, closing)


def answer_with_calls(chat: ChatFormat, count: int) -> list[str]:
    """Render an answer with `count` tool calls, and return the text around them and each arguments key."""
    answer = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL] * count}
    try:
        rendered = chat.render([{"role": "user", "content": "a"}, answer], [_PROBE_TOOL])
    except InputError:
        return []
    if rendered.drops_tools:
        return []
    text = "".join(text for text, scored in rendered.readable() if scored)
    text = text.rpartition("</think>")[2].strip()  # Qwen3 writes an empty thinking block
    for token in chat.stop_ids:
        text = text.removesuffix(chat.tokenizer.control_names.get(token, ""))
    return _WRITTEN_PROBE.split(text.rstrip())


def with_tools_as_text(template: str) -> str:
    """A template that knows no tools, extended to write them, their calls and their results as text."""
    return _TOOLS_AS_TEXT + template
