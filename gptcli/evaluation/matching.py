"""Comparing a generated answer with the true one. Only what cannot change the meaning is ignored."""

import json
import re
import unicodedata
from decimal import Decimal
from typing import Any

THINK, END_THINK = "<think>", "</think>"

_JSON_START = re.compile(r"[{\[]")
# The ways to mark a final answer, the surest first: tags, LaTeX, GSM8K's and words.
_MARKED_ANSWERS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"<answer>(.*?)</answer>",
        r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}",
        r"####([^\n]+)",
        r"\banswer(?: is\b:?|:)\s*([^\n]+)",
    )
]
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")


def has_final_answer(reply: str, expected: str) -> bool:
    """Whether two texts give the same final answer. If that is a number, the reply's last number counts."""
    reply, expected = _final_answer(reply), _final_answer(expected)
    if _NUMBER.fullmatch(expected):
        numbers = [Decimal(text.replace(",", "")) for text in (expected, *_NUMBER.findall(reply)[-1:])]
        return numbers[1:] == numbers[:1]
    return reply.casefold() == expected.casefold() or is_same_answer(reply, expected)


def _final_answer(text: str) -> str:
    """The last answer that a text marks as one, or else all of it."""
    text = _normalised(text)
    marked = next((found[-1] for pattern in _MARKED_ANSWERS if (found := pattern.findall(text))), text)
    return marked.strip().removesuffix(".").strip("*$ ")


def is_same_answer(generated: str, expected: str, *, has_tool_calls: bool = False) -> bool:
    """Whether two answers match. Case, punctuation and inner white space count, as they do in code."""
    generated, expected = _normalised(generated), _normalised(expected)
    if generated == expected:
        return True
    parts = _json_and_text(expected)
    is_json = len(parts) == 1 and not isinstance(parts[0], str)
    return (is_json or has_tool_calls) and _json_and_text(generated) == parts


def without_reasoning(text: str) -> str:
    """The text after a reasoning block at its start. A block that is never closed stays."""
    if text.lstrip().startswith(THINK) and END_THINK in text:
        return text.partition(END_THINK)[2]
    return text


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFC", without_reasoning(text)).replace("\r\n", "\n").strip()


def _json_and_text(text: str) -> list[Any]:
    """The JSON objects and arrays in a text, and the stripped stretches of text between them."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_object, parse_float=_number, parse_int=_number, parse_constant=_refuse
    )
    parts: list[Any] = []
    done = place = 0
    while match := _JSON_START.search(text, place):
        try:
            value, place = decoder.raw_decode(text, match.start())
        except (ValueError, ArithmeticError, RecursionError):
            place = match.end()
            continue
        parts += [text[done : match.start()].strip(), value]
        done = place
    return [part for part in [*parts, text[done:].strip()] if part != ""]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a repeated key, of which programs keep different values")
    return dict(pairs)


def _number(digits: str) -> tuple[Decimal]:
    """An exact number, in a tuple because Python holds that 1 equals True."""
    return (Decimal(digits),)


def _refuse(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
