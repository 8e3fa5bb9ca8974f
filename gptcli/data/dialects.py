"""Converting other programs' chat formats, such as Anthropic's and Gemini's, for `turns.read_turns`."""

import itertools
import re
from typing import Any

from gptcli.data.readers.records import as_text, is_missing
from gptcli.data.turns import TEXT_PARTS, Turn, as_turns, is_off, json_line, role_of, structure, without_nulls

Fields = dict[str, Any]

_KEYS = {
    **dict.fromkeys(("function_calls", "tool_call"), "tool_calls"),
    "parts": "content",
    "functions": "tools",
}
_SPEAKERS = ("role", "from", "author", "speaker", "type")
_ROLES = {
    **dict.fromkeys(("ai", "chatbot", "bard", "bing", "tool_call"), "assistant"),
    **dict.fromkeys(("tool_response", "environment"), "tool"),
}
_LOSS_FLAGS = ("loss", "loss_weight", "loss_mask", "trainable")
_EXCHANGES = (("input", "output"), ("user", "assistant"), ("human", "assistant"), ("question", "answer"))
# Parts that are not text: by their `type`, or in Gemini's and Bedrock's form by their one key.
_MEDIA = re.compile(
    r"(?i)(\w+_)?(image|audio|video|file|document|inline|thinking|reasoning|tool)(_\w+|data)?"
)
_PART_KEYS = {"type", "text", "value", "content", "refusal", "train", "weight"}
_PART_KEYS |= {"annotations", "cache_control", "citations", "index", "logprobs"}  # which APIs add
_CALLS = ("tool_use", "toolUse", "functionCall", "function_call")
_RESULTS = ("tool_result", "toolResult", "functionResponse", "function_response")


def usual_turns(turns: list[Any], fields: Fields, place: str) -> list[Any]:
    """The turns in their usual spelling. Tools that a turn holds go to the record's `fields`."""
    if all(isinstance(turn, str) for turn in turns):  # the two sides take turns, as in LIMA
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    if not all(isinstance(turn, dict) for turn in turns):
        return turns  # to be refused by its place
    turns = [each for turn in turns for each in _split_exchange(without_nulls(turn))]
    uses_parts = any(
        role_of(turn) == "user" and isinstance(turn.get("content", turn.get("parts")), list) for turn in turns
    )
    found: list[Turn] = []
    for turn in turns:
        is_call = turn.get("role") == "tool_call"
        _respell(turn, fields)
        if is_call and "content" in turn:  # ms-swift has a message for each call of one answer
            earlier = found.pop() if found and role_of(found[-1]) == "assistant" else {}
            calls = [*earlier.get("tool_calls", ()), structure(turn.pop("content"))]
            turn = earlier | turn | {"tool_calls": calls}
        found += _with_usual_content(turn, uses_parts, place)
    return found


def usual_tools(value: Any) -> Any:
    """The tools as a flat list, without Gemini's groups and Anthropic's name for the parameters."""
    if not isinstance(tools := structure(value), list) or not all(isinstance(tool, dict) for tool in tools):
        return value
    groups = (
        tool.get("functionDeclarations") or tool.get("function_declarations") or [tool] for tool in tools
    )
    return [_renamed(tool, "parameters", "input_schema") for group in groups for tool in _as_list(group)]


def system_text(value: Any) -> Any:
    """The text of a system prompt that is given as parts, or as a message."""
    parsed = structure(value)
    parts = parsed.get("parts") if isinstance(parsed, dict) else parsed
    if parts and isinstance(parts, list) and all(_text_of(part) is not None for part in parts):
        return "".join(_text_of(part) or "" for part in parts)
    return value


def is_answer_turns(value: Any) -> bool:
    """Whether a value ends with the assistant's turn, and is not just JSON with a `role` or a `from`."""
    last = (as_turns(value) or [{}])[-1]
    return role_of(last) == "assistant" and bool(first_of(last, "content", "value", "parts", "tool_calls"))


def holds_reasoning(answer: Any, reasoning: Any) -> bool:
    """Whether the answer's <think> block has this reasoning already, so that it would be learned twice."""
    if not isinstance(answer, str) or not isinstance(reasoning, str):
        return False
    block, end, _ = answer.partition("</think>")
    return bool(end) and reasoning.strip() in block + end


def first_of(fields: Fields, *names: str) -> str | None:
    """The name of the first of these fields that is not missing."""
    return next((name for name in names if not is_missing(fields.get(name))), None)


def _split_exchange(turn: Turn) -> list[Turn]:
    """Split an item that has both a question and its answer into two turns."""
    for asked, answer in _EXCHANGES:
        if turn.keys() == {asked, answer}:
            return [{"role": "user", "content": turn[asked]}, {"role": "assistant", "content": turn[answer]}]
    return [turn]


def _respell(turn: Turn, fields: Fields) -> None:
    for other, usual in _KEYS.items():
        if other in turn and is_missing(turn.get(usual)):
            turn[usual] = turn.pop(other)
    if (speaker := first_of(turn, *_SPEAKERS)) and isinstance(role := turn[speaker], str):
        del turn[speaker]
        turn["role"] = _ROLES.get(role.strip().lower(), role)
    if first_of(turn, "tools") and not first_of(fields, "tools", "functions"):
        fields["tools"] = turn.pop("tools")
    for key in ("reasoning_content", "reasoning", "thinking"):
        if key in turn and holds_reasoning(turn.get("content", turn.get("value")), turn[key]):
            del turn[key]
    if isinstance(turn.get("masked"), bool):
        turn["loss"] = not turn.pop("masked")
    for flag in _LOSS_FLAGS:
        if is_off(turn.get(flag)):
            turn["weight"] = 0
        if flag in turn and (turn[flag] == 1 or turn.get("weight") == 0):
            del turn[flag]
    if calls := first_of(turn, "tool_calls", "function_call"):
        turn[calls] = [_usual_call(call) for call in _as_list(structure(turn[calls]))]


def _usual_call(call: Any) -> Any:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        return call | {"function": _usual_call(call["function"])}
    return _renamed(call, "arguments", "args", "input")


def _with_usual_content(turn: Turn, uses_parts: bool, place: str) -> list[Turn]:
    """The turn with its parts joined, after a turn for each tool result. Other lists and objects are JSON."""
    key = "content" if "content" in turn else "value"
    content = turn.get(key)
    if not isinstance(content, list | dict) or str(turn.get("role")).lower() == "function_call":
        return [turn]
    as_value = [turn | {key: json_line(content, place)}]
    parts = _as_list(content)
    if not content:
        is_written = role_of(turn) == "tool" or not (uses_parts or first_of(turn, "tool_calls"))
        return as_value if is_written and role_of(turn) in ("assistant", "tool") else [turn]
    if all(isinstance(part, str) for part in parts):  # such as names, unless the questions are parts too
        return [turn] if uses_parts and len(parts) == 1 else as_value
    # Beside questions in plain text, a list with a `text` in each item is more likely JSON to write.
    needs_type = not uses_parts and role_of(turn) in ("assistant", "tool")
    texts, results = [], []
    for part in parts:
        if not isinstance(part, dict | str):
            return as_value
        part = without_nulls(part) if isinstance(part, dict) else {"text": part}
        is_keyed = len(part) == 1 and isinstance(content, list)
        kind = str(part.get("type") or (next(iter(part)) if is_keyed else ""))
        inner = part if "type" in part else part.get(kind)
        if part.get("thought") is True or (kind == "thinking" and "type" in part):
            turn["reasoning_content"] = part.get("thinking", part.get("text"))
        elif kind in TEXT_PARTS and (text := _text_of(part)) is not None:
            if needs_type and not {"type"} <= part.keys() <= _PART_KEYS:
                return as_value
            texts.append((as_text(text, place), not any(is_off(part.get(f)) for f in ("train", "weight"))))
        elif kind in _CALLS and isinstance(inner, dict):
            turn["tool_calls"] = [*turn.get("tool_calls", ()), _usual_call(inner)]
        elif kind in _RESULTS and isinstance(inner, dict):
            result = _renamed(_renamed(inner, "content", "response"), "tool_call_id", "tool_use_id")
            result = {name: result[name] for name in ("content", "name", "tool_call_id") if name in result}
            results += _with_usual_content({"role": "tool", "content": ""} | result, is_keyed, place)
        elif isinstance(content, list) and _MEDIA.fullmatch(kind) and isinstance(inner, dict):
            return [turn | {key: [{"type": kind}]}]  # to be refused by its type
        else:
            return as_value
    if role_of(turn) == "assistant" and not all(is_scored for _, is_scored in texts):  # as in axolotl
        ends = itertools.accumulate(len(text) for text, _ in texts)
        turn["train_detail"] = [
            {"begin_offset": end - len(text), "end_offset": end - 1, "train": is_scored and bool(text)}
            for (text, is_scored), end in zip(texts, ends, strict=True)
        ]
    return results + [turn | {key: "".join(text for text, _ in texts)}] * bool(texts or not results)


def _text_of(part: Any) -> str | None:
    keys = ("text", "value", "content", "refusal") if isinstance(part, dict) else ()
    texts = (part[key] for key in keys if type(part.get(key)) in (str, int, float))
    return next(map(str, texts), None)


def _renamed(value: Any, usual: str, *others: str) -> Any:
    if not isinstance(value, dict) or usual in value:
        return value
    return {usual if key in others else key: item for key, item in value.items()}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
