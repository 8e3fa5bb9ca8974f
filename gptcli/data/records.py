"""JSON records, one a line or in one array, and the examples for fine-tuning that they may hold."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

from gptcli.errors import InputError

_ROLES = ("system", "user", "assistant")


class Record(NamedTuple):
    fields: dict[str, Any]
    place: str  # file and line, for messages

    def text(self, name: str) -> str:
        """A field that must be there, and be text."""
        if name not in self.fields:
            raise InputError(f"{self.place}: there is no field {name!r}. {self.found()}")
        return as_text(self.fields[name], f"{self.place}: {name!r}")

    def found(self) -> str:
        return f"The fields found are: {', '.join(list(self.fields)[:20]) or 'none'}."


@dataclass(frozen=True)
class Example:
    """A conversation, or a bare prompt and its completion. Only the answers are scored."""

    messages: tuple[dict[str, str], ...]
    templated: bool = True  # False: one prompt and one completion, joined as they are

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    def to_json(self) -> dict[str, Any]:
        if self.templated:
            return {"messages": list(self.messages)}
        return {"prompt": self.messages[0]["content"], "completion": self.messages[1]["content"]}


def read_records(file: TextIO, name: str) -> Iterator[Record]:
    """JSONL streams. A file that is one JSON value is read whole."""
    start = next((line.strip() for line in file if line.strip()), "")
    file.seek(0)
    if start.startswith("[") or start == "{":
        whole = _parse(file.read(), name, first_line=1)
        items = whole if isinstance(whole, list) else [whole]
        values: Iterator[tuple[Any, str]] = ((item, f"{name}, item {n}") for n, item in enumerate(items, 1))
    else:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        values = ((_parse(line.rstrip(), name, number), f"{name}, line {number}") for number, line in lines)
    for value, place in values:
        yield Record(value if isinstance(value, dict) else {}, place)


def document_of(record: Record, text_field: str) -> str | Example | None:
    """None if the record has none of the fields that we know."""
    fields = record.fields
    # Instruction sets often carry a ready-made `text` as well, in which nothing marks the answer.
    if text_field == "text":
        if isinstance(fields.get("messages"), list):
            return _conversation(record)
        if "instruction" in fields and "output" in fields:
            parts = [record.text("instruction"), record.text("input") if fields.get("input") else ""]
            return Example(_exchange("\n\n".join(filter(None, parts)), record.text("output")))
        if "prompt" in fields and "completion" in fields:
            return Example(_exchange(record.text("prompt"), record.text("completion")), templated=False)
    if text_field not in fields:
        return None
    return "" if fields[text_field] is None else record.text(text_field)


def as_text(value: Any, place: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)  # a spreadsheet's export writes the answer 42 as a number
    if not isinstance(value, str):
        raise InputError(f"{place} should be text, not {json.dumps(value):.60}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds half of a surrogate pair, {value[error.start]!a}.") from None
    return value.replace("\r\n", "\n").replace("\r", "\n")


def _exchange(question: str, answer: str) -> tuple[dict[str, str], ...]:
    return {"role": "user", "content": question}, {"role": "assistant", "content": answer}


def _conversation(record: Record) -> Example:
    messages = []
    for number, fields in enumerate(record.fields["messages"], 1):
        message = Record(fields if isinstance(fields, dict) else {}, f"{record.place}, message {number}")
        role = message.text("role")
        if role not in _ROLES:
            raise InputError(f"{message.place}: the role should be {', '.join(_ROLES)}, not {role!r:.40}.")
        messages.append({"role": role, "content": message.text("content")})
    return Example(tuple(messages))


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)  # a raw tab in a string can only mean a tab
    except json.JSONDecodeError as error:
        place = f"{name}, line {first_line + error.lineno - 1}"
        raise InputError(f"{place}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{name}, line {first_line}: the JSON is nested too deeply, or a number is too long."
        ) from None
