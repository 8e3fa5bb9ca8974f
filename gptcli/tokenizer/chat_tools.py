"""Tool calls in chat templates: probing their format, and adding them to a template that has none."""

import json
import re
from typing import Literal, NamedTuple

from gptcli.errors import InputError
from gptcli.tokenizer.base import Tokenizer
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
Notation = Literal["json", "python", "xml"]
_KEYWORD_PROBES: dict[str, Notation] = {
    "probe(a=1)": "python",
    "<function=probe>\n<parameter=a>\n1\n</parameter>\n</function>": "xml",
}
_WRITTEN_PROBE = re.compile(
    r'(\{"name": "probe", "\w+": \{"a": 1\}\}|' + "|".join(map(re.escape, _KEYWORD_PROBES)) + ")"
)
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

# Writes each answer's calls into its content, for a template that lists tools and leaves calls to its caller.
_CALLS_IN_CONTENT = """{% set called = namespace(messages=[], calls=[], arguments=[]) %}
{% for message in messages %}
  {% if message.tool_calls %}
    {% set called.calls = [] %}
    {% for call in message.tool_calls %}
CALL
      {% set called.calls = called.calls + [written] %}
    {% endfor %}
    {% set content = message.content or '' %}
    {% set content = content if content is string else content | map(attribute='text') | join('\\n') %}
    {% set content = content + 'OPENING[' + called.calls | join(', ') + ']CLOSING' %}
    {% set called.messages = called.messages + [{'role': message.role, 'content': content}] %}
  {% else %}
    {% set called.messages = called.messages + [message] %}
  {% endif %}
{% endfor %}
{% set messages = called.messages %}
"""
_PYTHON_CALL = """\
      {% set called.arguments = [] %}
      {% for key, value in call.function.arguments | items %}
        {% set shown = value | string if value is boolean or value is none else value | tojson %}
        {% set called.arguments = called.arguments + [key + '=' + shown] %}
      {% endfor %}
      {% set written = call.function.name + '(' + called.arguments | join(', ') + ')' %}"""
_JSON_CALL = """\
      {% set written = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}"""
# The token that opens a list of calls, the call's form and the closing token: LFM2's, and Granite 3's.
_OWN_CALLS = (("<|tool_call_start|>", _PYTHON_CALL, "<|tool_call_end|>"), ("<|tool_call|>", _JSON_CALL, ""))


class CallFormat(NamedTuple):
    """The format of tool calls: their notation, and the fixed text before, between and after them."""

    opening: str  # a tag and what follows it, or nothing, as in Llama 3
    arguments_key: str
    between: str | None  # None: an answer can hold only one call
    closing: str
    notation: Notation = "json"

    @property
    def tag(self) -> str:
        """The text that announces a call. With none, a call is the whole answer."""
        return match[0] if (match := _TAG.match(self.opening)) else ""

    def head(self, name: str) -> str:
        """The text of a call in JSON, up to its arguments."""
        return f'{{"name": "{name}", "{self.arguments_key}": '


# The format of Hermes, Qwen and our own template.
TAGGED = CallFormat("<tool_call>\n", "arguments", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")


def call_format(chat: ChatFormat) -> CallFormat | None:
    """The template's call format. None if it knows no tools, or writes a call in an unknown notation."""
    one, two = answer_with_calls(chat, 1), answer_with_calls(chat, 2)
    if len(one) != 3 or (one[0] and not _TAG.match(one[0])):
        return None
    opening, call, closing = one
    is_parallel = len(two) == 5 and (two[0], two[4]) == (opening, closing)
    between = two[2] if is_parallel else None
    if notation := _KEYWORD_PROBES.get(call):
        return CallFormat(opening, "", between, closing, notation) if opening else None
    _, key = json.loads(call)
    return CallFormat(opening, key, between, closing)


def answer_with_calls(chat: ChatFormat, count: int) -> list[str]:
    """Render an answer with `count` tool calls, and return them with the text around them."""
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


def with_own_calls(tokenizer: Tokenizer, template: str) -> str:
    """The template, extended to write calls as its model does if it lists tools but drops their calls."""
    for opening, call, closing in _OWN_CALLS:
        if opening in tokenizer.control_names.values() or opening.encode() in tokenizer.pieces:
            prefix = _CALLS_IN_CONTENT.replace("CALL", call).replace("OPENING", opening)
            extended = prefix.replace("CLOSING", closing) + template
            plain, able = (answer_with_calls(ChatFormat(tokenizer, each), 1) for each in (template, extended))
            if able and not plain:
                return extended
    return template


def with_tools_as_text(template: str) -> str:
    """A template that knows no tools, extended to write them, their calls and their results as text."""
    return _TOOLS_AS_TEXT + template
