"""Reading a conversation's turns and tools into OpenAI's form, and refusing those that are malformed."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from gptcli.data.readers.records import Record, as_text, is_missing
from gptcli.errors import InputError

Turn = dict[str, Any]
Ignore = Callable[[str], None]  # takes the name of a field that is not read

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def structure(value: Any) -> Any:
    """Parse a table's cell that holds a list or object, as JSON or as pandas prints it. Other values stay."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy prints an array with a line break between items, and no comma.
            return json.loads(
                json.dumps(ast.literal_eval(re.sub(r"([}\]])\n (?=[{\[])", r"\1, ", value.strip())))
            )
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def as_turns(value: Any) -> list[Any] | None:
    """The turns that a value holds, as they are spelled, or None if it is something else."""
    if isinstance(value, str) and not re.match(r"""\s*\[?\s*\{\s*["']""", value):
        return None
    parsed = structure(value)
    turns = parsed if isinstance(parsed, list) else [parsed]
    first = turns[0] if turns and isinstance(turns[0], dict) else {}
    role = first.get("role", first.get("from"))
    is_known = role_of(first) is not None
    has_content = not first.keys().isdisjoint(("content", "value", "tool_calls"))
    # An answer may well be JSON such as {"from": "Paris", "to": "Rome"}, and all the more in a string.
    is_turn = is_known and has_content if isinstance(value, str) else is_known or (role and has_content)
    return turns if is_turn else None


def role_of(turn: Any) -> str | None:
    """The usual name of a turn's role, if it has one that we know."""
    return _ROLES.get(str(turn.get("role", turn.get("from"))).lower()) if isinstance(turn, dict) else None


def is_false(flag: Any) -> bool:
    """Whether a flag is false, as JSON and spreadsheets write that."""
    return flag is False or (isinstance(flag, str) and flag.strip().lower() == "false")


def is_off(flag: Any) -> bool:
    return flag in (0, "0") or is_false(flag)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def read_turns(turns: list[Any], place: str, field: str, ignore: Ignore) -> list[Turn]:
    found, ignored = [], set()
    for number, fields in enumerate(turns, 1):
        unread = without_nulls(fields) if isinstance(fields, dict) else {}
        found.append(_read_turn(unread, f"{place}, message {number}"))
        ignored |= {key for key, value in unread.items() if not is_missing(value)}
    for key in sorted(ignored):
        ignore(f"{field}.{key}")
    return found


def read_tools(value: Any, place: str) -> tuple[dict[str, Any], ...]:
    tools = structure(value)
    tools = [structure(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place}: the tools should be a list of JSON objects.")
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tuple(as_json(wrapped, f"{place}: a tool"))


def as_json(value: Any, place: str) -> Any:
    """The value itself, after a check that it can be stored as JSON."""
    try:
        as_text(json.dumps(value, ensure_ascii=False, indent=0), place)
    except (TypeError, RecursionError):
        raise InputError(f"{place} should be JSON of ordinary depth.") from None
    return value


def json_line(value: Any, place: str) -> str:
    return json.dumps(as_json(value, place), ensure_ascii=False)


def _read_turn(unread: dict[str, Any], place: str) -> Turn:
    """One turn in OpenAI's form. The keys that it reads are removed from `unread`."""

    def take(*keys: str) -> Any:
        return next((unread.pop(key) for key in keys if key in unread), None)

    spelled = (
        Record(unread, place).text("from" if "from" in unread and "role" not in unread else "role").strip()
    )
    take("role", "from")
    if (role := _ROLES.get(spelled.lower())) is None:
        raise InputError(f"{place}: the role should be system, user, assistant or tool, not {spelled!r:.40}.")
    content = take("content", "value", "text", "refusal")
    turn: Turn = {"role": role, "content": ""}
    if content is None and role != "assistant":
        raise InputError(f"{place}: its 'content' is missing or null.")
    if spelled.lower() == "function_call":
        turn["tool_calls"] = _tool_calls(content, place)
    elif role == "tool" and isinstance(content, dict):
        turn["content"] = json_line(content, place)
    elif isinstance(content, list):
        turn["content"] = "".join(_part_text(part, place) for part in content)
    elif not is_missing(content):
        turn["content"] = as_text(content, f"{place}: 'content'")

    if role == "tool":
        turn |= {
            key: as_text(unread.pop(key), f"{place}: {key!r}")
            for key in ("name", "tool_call_id")
            if key in unread
        }
    if role != "assistant":
        for key in ("weight", "train", "training"):
            if not unread.get(key):  # only answers are scored anyway
                take(key)
        return turn
    if reasoning := take("reasoning_content", "reasoning", "thinking"):
        turn["reasoning_content"] = as_text(reasoning, f"{place}: the reasoning")
    if calls := take("tool_calls", "function_call"):
        turn["tool_calls"] = _tool_calls(calls, place)
    if detail := take("train_detail"):
        turn["train_detail"] = _scored_ranges(detail, len(turn["content"]), place)
    for key in ("weight", "train", "training"):
        if is_off(unread.get(key)) or turn.get("train_detail") == []:
            turn["weight"] = 0
            take(key)
        elif unread.get(key) == 1:
            take(key)
    return turn


def _part_text(part: Any, place: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, f"{place}: 'content'")
    kind = part.get("type") or "text"
    if kind not in TEXT_PARTS:
        raise InputError(f"{place} has a part of type {kind!r:.40}, and only text can be learned. Remove it.")
    return Record(part, place).text("refusal" if kind == "refusal" else "text")


def _tool_calls(value: Any, place: str) -> list[dict[str, Any]]:
    """Tool calls with their arguments as objects, which templates expect where OpenAI's API has a string."""
    calls = structure(value)
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{place}: a tool call should be a JSON object with a name and arguments.")
        arguments = structure(function.get("arguments") or function.get("parameters") or {})
        identity = {"id": call["id"]} if call.get("id") else {}
        found.append(
            identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return as_json(found, f"{place}: a tool call")


def _scored_ranges(detail: Any, length: int, place: str) -> list[dict[str, int]]:
    """The ranges of characters that axolotl's `train_detail` trains on. Their ends are inclusive."""
    try:
        spans = sorted([part["begin_offset"], part["end_offset"] + 1] for part in detail if part["train"])
        if all(type(start) is type(end) is int and 0 <= start < min(end, length) for start, end in spans):
            return [
                {"begin_offset": start, "end_offset": min(end, length) - 1, "train": True}
                for start, end in spans
            ]
    except (TypeError, KeyError):
        pass
    raise InputError(
        f"{place}: each train_detail needs train, and a begin_offset and end_offset in the content."
    )
