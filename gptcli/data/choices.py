"""Normalising multiple-choice records: listing the choices, and resolving an answer's letter or number."""

import re
import string
from typing import Any

from gptcli.data.dialects import Fields
from gptcli.data.examples import LeftOut
from gptcli.data.readers.records import as_text, is_missing
from gptcli.data.turns import structure
from gptcli.errors import InputError

# The names of the columns of a table that has one for each choice, with the keys that answers give for them.
_COLUMNS = [
    {f"{stem}{key.lower()}": key for key in keys}
    for stem in ("", "option", "option_", "choice", "choice_")
    for keys in ("ABCDEFGHIJ", "123456789")
    if stem or keys.isalpha()
]
CHOICE_COLUMNS = frozenset(name for columns in _COLUMNS for name in columns)
_KEY = re.compile(r"[(\[]?([A-Za-z]|\d+)(?:\.0|[.):\]])?")
_LETTER = re.compile(r"(?a)(?<![\w/-])(?!A (?!and |or |is )[a-z])[A-Z](?![\w/'-])")  # but not the article


def gather_choices(fields: Fields, question: str, answer: Any) -> list[str] | None:
    """Make `choices` a list of texts, however the record has them. Returns their keys, if it gives any."""
    choices = structure(fields.get("choices"))
    if is_missing(choices) and not CHOICE_COLUMNS.isdisjoint(fields):
        columns = next((each for each in _COLUMNS if all(name in fields for name in [*each][:2])), {})
        columns = {name: key for name, key in columns.items() if not is_missing(fields.get(name))}
        is_shown = all(str(fields[name]) in question for name in columns)
        if "a" in columns and is_shown and str(answer).strip().upper() not in columns.values():
            return None  # such as the two numbers of a sum
        choices = {key: fields.pop(name) for name, key in columns.items()}
    if choices and isinstance(choices, list) and all(isinstance(c, dict) and "text" in c for c in choices):
        choices = {"text": [c["text"] for c in choices], "label": [c.get("label") for c in choices]}
    if not choices or not isinstance(choices, dict):
        return None
    is_keyed = "text" in choices or all(map(_KEY.fullmatch, choices))
    if not is_keyed and not all(isinstance(each, str) or each is None for each in choices.values()):
        fields["choices (not read)"] = fields.pop("choices")  # a request's `options`, such as a temperature
        return None
    texts, keys = (
        (choices["text"], choices.get("label")) if "text" in choices else ([*choices.values()], [*choices])
    )
    fields["choices"] = texts
    if isinstance(keys, list) and isinstance(texts, list) and len(keys) == len(texts) and None not in keys:
        return [str(key).upper() for key in keys]
    return None


def with_named_keys(choices: Any, keys: list[str] | None, question: str, answer: Any) -> Any:
    """Prefix each choice with its letter, if the answer cites one in a sentence, as `It is B.` does."""
    listed = structure(choices)
    if not isinstance(listed, list) or not isinstance(answer, str) or _KEY.fullmatch(answer.strip()):
        return choices
    texts = [str(choice).strip() for choice in listed]
    by_key = dict(zip(keys or string.ascii_uppercase, texts, strict=False))
    used = by_key.keys() & _LETTER.findall(answer)
    if not used or answer.strip() in texts or any(_is_named(key, texts, question) for key in used):
        return choices
    return [f"{key}. {text}" for key, text in by_key.items()] if len(by_key) == len(texts) else choices


class AnswerSpeller:
    """Turns the number or letter of a choice into its text. One is made for each file."""

    def __init__(self) -> None:
        # Whether the file's earlier answers were keys. That settles a 2 where one of the choices is "2".
        self._are_keys: bool | None = None

    def spelled(self, answer: Any, choices: Any, keys: list[str] | None, question: str, place: str) -> Any:
        choices = structure(choices)
        if not choices or not isinstance(choices, list) or type(answer) not in (str, int, float):
            return answer
        if is_missing(answer):
            return answer  # to be counted as blank
        texts, given = [str(choice).strip() for choice in choices], as_text(answer, place).strip()
        key = match[1].upper() if (match := _KEY.fullmatch(given)) else ""
        usual = map(str, range(len(texts))) if key.isdecimal() else string.ascii_uppercase
        by_key = dict(zip(keys or usual, choices, strict=False))
        is_text = given in texts or answer in choices
        is_stray = len(given.split()) == 1 and not any(
            text.lower() in given.lower() or given.lower() in re.findall(r"\w+", text.lower())
            for text in texts
        )
        if is_stray and not (key or is_text or _is_named(re.escape(given[0]), texts, question)):
            raise LeftOut("whose answer is none of the choices")  # such as a spreadsheet's #N/A
        if key in by_key and is_text:
            looks_like_key = bool(keys) or answer not in choices
            is_key = looks_like_key if self._are_keys is None else self._are_keys
        else:
            is_key = self._are_keys = bool(key) and not is_text
        if not is_key or _is_named(key, texts, question):
            return answer
        if key not in by_key:
            raise InputError(
                f"{place}: the answer {given:.20} is none of the {len(texts)} choices, which count from "
                f"{next(iter(by_key))}. Number them so, or give the choice's text."
            )
        space = answer[: -len(answer.lstrip())] if isinstance(answer, str) else ""  # of a bare completion
        return f"{space}{by_key[key]}" if space else by_key[key]


def _is_named(key: str, texts: list[str], question: str) -> bool:
    """Whether a choice is already labelled with this key, in its own text or in the question."""
    label = rf"(?i)(?<![\w.]){key}(?:[):\]]|\.(?!\d))\s*"
    after = [question[match.end() :] for match in re.finditer(label, question)]
    return any(
        re.match(label, text.lstrip("([")) or any(rest.startswith(text) for rest in after) for text in texts
    )
