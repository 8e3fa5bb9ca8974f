"""The normalising step, which respells a record as one of the `SHAPES` before it is parsed.

It keeps one rule: a record is never read as a poorer shape while a field that carries its meaning is dropped.
So a pair does not lose its prompt or its rejected answer, nor a question its context or its choices.
"""

import json
import os
import re
import string
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from gptcli.config.schema import DataConfig
from gptcli.data.examples import CONTEXT_FIELDS, SHAPES, Document, LeftOut, Shape, ShapeParser
from gptcli.data.readers.records import UNREAD, Layout, Record, as_text, is_missing
from gptcli.data.readers.report import Report
from gptcli.data.turns import TEXT_PARTS, as_json, as_turns, is_false, role_of, structure
from gptcli.errors import InputError

Fields = dict[str, Any]

_CONVERSATIONS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem")  # in the order that they are joined
_ANSWERS = ("answer", "response", "completion", "output")
_REASONING = ("reasoning_content", "reasoning", "thinking", "cot")
_LETTERS = tuple(string.ascii_lowercase[:5])


def _spellings(*adjectives: str) -> list[str]:
    nouns = (*_ANSWERS, *_CONVERSATIONS, "reply", "text")
    pairs = [(adjective, noun) for adjective in adjectives for noun in nouns]
    return [*adjectives, *(f"{a}_{noun}" for a, noun in pairs), *(f"{noun}_{a}" for a, noun in pairs)]


_SYNONYMS = {
    **dict.fromkeys(_spellings("chosen", "preferred", "accepted"), "chosen"),
    **dict.fromkeys(_spellings("rejected", "dispreferred", "non_preferred"), "rejected"),
    "options": "choices",
    "answerkey": "answer",
    "system_message": "system",
}
# What a column beside `text` may hold, if the text is to be answered or labelled and not continued.
_LABELS = {*_ANSWERS, "label", "labels", "category", "class", "intent", "sentiment", "target", "summary"}
_METADATA = re.compile(
    r"|.*(\b|_)(id|idx|index|uuid|url|source|meta|metadata|title|date|time|timestamp|lang|language)|unnamed.*"
)
_OTHER_PARTS = re.compile(r"(?i).*(image|audio|video|file|document|tool|thinking|reasoning).*")
_TURN_SYNONYMS = {"parts": "content", "function_calls": "tool_calls", "tool_call": "tool_calls"}
_ROLE_SYNONYMS = {"tool_call": "function_call", "tool_response": "tool", "environment": "tool"}
_LOSS_FLAGS = ("loss", "loss_weight", "loss_mask", "trainable")


class RecordParser:
    """Turns records into documents, and counts in `report` the fields that it does not read."""

    def __init__(self, options: DataConfig, report: Report, *, need_answers: bool = True) -> None:
        self._report, self._text_field = report, options.text_field
        # One field that is named alone stands for the usual name, in any shape.
        prompt, answer = options.prompt_field, options.answer_field
        self._both = (prompt, answer) if prompt and (answer or not need_answers) else None
        named = [] if self._both else [(prompt, "question"), (answer, "answer")]
        self._alone = {name: usual for name, usual in named if name}
        if self._alone:
            options = options.model_copy(update={"prompt_field": None, "answer_field": None})
        self._shapes = ShapeParser(options, report, need_answers=need_answers)
        self._is_by_name = options.text_field == "text" and not self._both  # the fields' names pick the shape
        inner = self._shapes.layout
        self._known = (
            inner.names | {*_QUESTIONS, *_REASONING, *_LETTERS, *_SYNONYMS}
            if self._is_by_name
            else inner.names
        )
        self._names = lru_cache(maxsize=64)(self._usual_names)
        self.layout = Layout(self._known | frozenset(self._alone), self._fits, inner.list_field)

    def document(self, record: Record) -> Document | None:
        """None if it has no shape that we know. Raises `LeftOut`."""
        if not self._alone.keys() <= record.fields.keys():
            return None
        fields = dict(zip(self._names(tuple(record.fields)), record.fields.values(), strict=True))
        if self._both:
            _named_answer_as_json(fields, self._both[1], record.place)
        elif self._is_by_name and not _is_plain_text(fields):
            _normalise(fields, record.place)
        document = self._shapes.document(record._replace(fields=fields))
        is_row_of_text = isinstance(document, str) and len(fields) > 1 and self._is_by_name
        if is_row_of_text and not self._report.label_field:
            self._report.label_field = _label_field(fields, record)
        return None if self._alone and isinstance(document, str) else document

    def is_surely_data(self, record: Record) -> bool:
        """Whether its fields have names that no file of settings would, as `input` and `output` might be."""
        names = self._names(tuple(record.fields))
        return self._text_field in names or self._fits([name for name in names if name != "input"])

    def unknown_shape(self, record: Record) -> str:
        if missing := [name for name in self._alone if name not in record.fields]:
            return f"{record.place}: there is no field {missing[0]!r}. {record.found()}"
        if self._alone:
            return (
                f"{record.place}: {next(iter(self._alone))!r} has no field of a known name to go with it. "
                f"{record.found()} Set both data.prompt_field and data.answer_field."
            )
        return self._shapes.unknown_shape(record)

    def _fits(self, names: Collection[str]) -> bool:
        usual = self._names(tuple(names))
        if self._is_by_name and "rejected" in usual and not {*_ANSWERS, *_CONVERSATIONS}.isdisjoint(usual):
            return True
        asked = ["question" if name in ("query", "problem") else name for name in usual] * self._is_by_name
        return self._shapes.layout.fits(usual) or self._shapes.layout.fits(asked)

    def _usual_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Each name in its usual spelling, unless another field has that."""
        usual = list(names)
        for at, name in enumerate(names):
            folded = re.sub(r"[\s-]+", "_", name.strip().lower())
            wanted = _SYNONYMS.get(folded, folded) if self._is_by_name and folded in self._known else name
            if name in self._alone:
                wanted = name if name in (*_QUESTIONS, *_ANSWERS) else self._alone[name]
                usual = [f"{each} (not named)" if each == wanted != name else each for each in usual]
            if wanted not in usual:
                usual[at] = wanted
        return tuple(usual)


def _is_plain_text(fields: Fields) -> bool:
    """The usual record of a large corpus, which needs nothing."""
    text = fields.get("text")
    return len(fields) == 1 and isinstance(text, str) and not text.lstrip().startswith(("{", "["))


def _normalise(fields: Fields, place: str) -> None:
    _unwrap_conversations(fields, place)
    if "question" not in fields and (asked := _first_of(fields, "query", "problem")):
        fields["question"] = fields.pop(asked)
    _join_conversation(fields)
    if "rejected" in fields:
        _complete_pair(fields, place)
    elif "text" in fields:
        _text_as_context(fields)
    shape = next((shape for shape in SHAPES if _is_filled(shape, fields)), None)
    is_read = shape and (shape.beats_text or "text" not in fields)
    if shape and is_read and shape.answer and shape.prompt and _is_text(fields[shape.prompt]):
        _spell_out_choice(fields, shape, place)
        _complete_question(fields, shape)
        _attach_reasoning(fields, shape)


def _unwrap_conversations(fields: Fields, place: str) -> None:
    """Conversations become lists of usual turns, from JSON in a text or from an object around them."""
    for name in (*_CONVERSATIONS, "chosen", "rejected", "prompt", "completion", "input", "history", "text"):
        if is_missing(value := fields.get(name)) or (name in ("input", "completion") and _is_text(value)):
            continue
        parsed = structure(value)
        inside = isinstance(parsed, dict) and _first_of(parsed, *_CONVERSATIONS)
        if inside and (turns := as_turns(parsed[inside])):
            beside = {key: parsed[key] for key in ("tools", "system") if not is_missing(parsed.get(key))}
            fields |= {key: item for key, item in beside.items() if is_missing(fields.get(key))}
        elif name in _CONVERSATIONS and isinstance(parsed, list):
            turns = parsed
        elif not (turns := as_turns(value)) or (name == "text" and len(turns) < 2):
            continue
        if name == "text" and not _first_of(fields, *_CONVERSATIONS):
            del fields[name]
            name = "messages"
        fields[name] = [_usual_turn(turn, fields, f"{place}: {name!r}") for turn in turns]


def _usual_turn(turn: Any, fields: Fields, place: str) -> Any:
    """Tools that the turn holds go to the record's `fields`."""
    if not isinstance(turn, dict):
        return turn
    turn = {key: value for key, value in turn.items() if value is not None}
    for other, usual in _TURN_SYNONYMS.items():
        if other in turn and is_missing(turn.get(usual)):
            turn[usual] = turn.pop(other)
    speaker = "role" if "role" in turn else "from"
    if isinstance(role := turn.get(speaker), str):
        turn[speaker] = _ROLE_SYNONYMS.get(role, role)
    if (tools := _first_of(turn, "tools", "functions")) and not _first_of(fields, "tools", "functions"):
        fields["tools"] = turn.pop(tools)
    for flag in _LOSS_FLAGS:
        if turn.get(flag) in (0, "0") or is_false(turn.get(flag)):
            turn["weight"] = 0
        if flag in turn and (turn[flag] == 1 or turn.get("weight") == 0):
            del turn[flag]
    if turn.get("masked") is True:
        turn["weight"] = 0
    key = "content" if "content" in turn else "value"
    if isinstance(turn.get(key), list | dict) and turn[key] and turn.get(speaker) != "function_call":
        turn[key] = _usual_content(turn[key], place)
    return turn


def _usual_content(content: list[Any] | Fields, place: str) -> Any:
    """The parts of a message, or else the list or object as one line of JSON."""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        keys = {key for key, value in part.items() if value is not None} if isinstance(part, dict) else set()
        kind = part["type"] if "type" in keys else None
        if kind in TEXT_PARTS or (keys == {"text"} and isinstance(content, list)):
            text = _first_of(part, "value", "content")
            parts.append({"text": part[text]} | {key: part[key] for key in keys} if text else part)
        elif isinstance(content, list) and isinstance(kind, str) and _OTHER_PARTS.fullmatch(kind):
            return content  # to be refused by its type
        elif isinstance(part, str) and sum(isinstance(each, str) for each in content) < max(len(content), 2):
            parts.append(part)  # several texts and nothing else are a list, such as of names
        else:
            return _json(content, place)
    return parts


def _join_conversation(fields: Fields) -> None:
    """A conversation takes in the question that it lacks at its start, and the answer at its end."""
    name = _first_of(fields, *_CONVERSATIONS)
    if not name or not (turns := as_turns(fields[name])):
        return
    del fields[name]
    spoken = [role_of(turn) for turn in turns]
    opening = spoken[:1] == ["system"]
    if "user" not in spoken[: opening + 1] and (asked := _first_of(fields, *_QUESTIONS, "input")):
        question = as_turns(fields[asked]) or [{"role": "user", "content": fields[asked]}]
        turns = [*turns[:opening], *question, *turns[opening:]]
        del fields[asked]
    if spoken[-1] != "assistant" and "chosen" not in fields and (answer := _first_of(fields, *_ANSWERS)):
        value = fields.pop(answer)
        turns = [*turns, *(as_turns(value) or [{"role": "assistant", "content": value}])]
    fields["messages" if "rejected" in fields else name] = turns


def _complete_pair(fields: Fields, place: str) -> None:
    """Find the chosen answer and the prompt that go with a rejected one."""
    if "chosen" not in fields:
        turns = as_turns(fields.get("messages"))
        if is_missing(fields["rejected"]):  # an ordinary example, in a table that has a column for pairs
            del fields["rejected"]
            return
        if answer := _first_of(fields, *_ANSWERS):
            fields["chosen"] = fields.pop(answer)
        elif turns and role_of(turns[-1]) == "assistant":
            fields["messages"], fields["chosen"] = turns[:-1], turns[-1:]
        else:
            return
    sides = fields["chosen"], fields["rejected"]
    text = fields.pop("text", None)
    names = [name for name in (*_QUESTIONS, "input", "messages", *CONTEXT_FIELDS) if name in fields]
    if asked := _first_of(fields, *names):
        for blank in names[: names.index(asked)]:
            del fields[blank]
        if asked in CONTEXT_FIELDS[1:]:
            fields["question"] = fields.pop(asked)
    elif not is_missing(text):
        fields["question"] = text
    elif _begin_with_prompt(sides):
        for blank in names:
            del fields[blank]
    elif names and fields.get("prompt") != "":  # a bare prompt may be empty
        raise LeftOut("with a blank question")
    elif other := _likely_prompt(fields, sides):
        raise InputError(
            f"{place}: the pair has no prompt under a known name. If it is {other!r}, add "
            f"--set data.prompt_field={other:.60}. If there is none, remove that field."
        )


def _begin_with_prompt(sides: tuple[Any, Any]) -> bool:
    """Whether the two sides are conversations that hold their own question."""
    return all(any(role_of(turn) == "user" for turn in as_turns(side) or ()) for side in sides)


def _likely_prompt(fields: Fields, sides: tuple[Any, Any]) -> str | None:
    """A field that says more than the common beginning of a pair's texts, which is all the prompt it has."""
    shared = os.path.commonprefix(sides).strip() if all(map(_is_text, sides)) else ""  # noqa: RUF071
    for name, value in fields.items():
        if name in ("chosen", "rejected", "system", "tools") or _METADATA.fullmatch(name.lower()):
            continue
        is_sentence = isinstance(value, str) and len(value) > len(shared) and (" " in value or not shared)
        if (
            (is_sentence and any(map(str.isalpha, value)))
            or as_turns(value)
            or (value is UNREAD and not shared)
        ):
            return name
    return None


def _text_as_context(fields: Fields) -> None:
    """A `text` beside a question and its answer is ready-made only if it holds that question."""
    shape = next((shape for shape in SHAPES if _is_filled(shape, fields)), None)
    if shape is None or shape.beats_text or not shape.prompt or not isinstance(text := fields["text"], str):
        return
    turns = as_turns(fields[shape.prompt])
    asked = [turn.get("content", turn.get("value")) for turn in turns] if turns else [fields[shape.prompt]]
    if text.strip() and all(_squeezed(part) in _squeezed(text) for part in asked):
        return
    if turns or "context" in fields:
        fields["text (beside an example)"] = fields.pop("text")
    else:
        fields["context"] = fields.pop("text")


def _spell_out_choice(fields: Fields, shape: Shape, place: str) -> None:
    """An answer that is the number or the letter of a choice becomes the choice, which the prompt shows."""
    letters = [letter for letter in _LETTERS if not is_missing(fields.get(letter))]
    if "choices" not in fields and letters[:2] == ["a", "b"]:
        fields["choices"] = [fields.pop(letter) for letter in letters]
    choices, labels = structure(fields.get("choices")), None
    if isinstance(choices, dict):  # {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        labels = choices.get("label") if "text" in choices else list(choices)
        choices = fields["choices"] = choices["text"] if "text" in choices else list(choices.values())
    assert shape.answer is not None
    answer = fields[shape.answer]
    if not isinstance(choices, list) or shape.rejected or isinstance(answer, list | dict | bool):
        return
    key = as_text(answer, place).strip().removesuffix(".0")
    if shape.answer != "answer" and key.islower():  # a word, and no letter of a choice
        return
    if answer in choices or any(re.match(rf"\W?{re.escape(key)}[.):\]]\s", str(each)) for each in choices):
        return
    if not isinstance(labels, list) or len(labels) != len(choices):
        labels = [*range(len(choices))] if key.isdecimal() else [*string.ascii_uppercase[: len(choices)]]
    if key.upper() in (keys := [str(label).upper() for label in labels]):
        fields[shape.answer] = choices[keys.index(key.upper())]
    elif key.isdecimal():
        raise InputError(
            f"{place}: the answer {key:.20} is none of the {len(choices)} choices, which count from 0. "
            "Number them so, or give the choice's text."
        )


def _complete_question(fields: Fields, shape: Shape) -> None:
    """The question takes in any other question or context of the record, unless it holds that already."""
    assert shape.prompt is not None
    question = fields[shape.prompt]
    for name in (*_QUESTIONS, *CONTEXT_FIELDS):
        if name in (*shape.required, *shape.extras) or is_missing(value := fields.get(name)):
            continue
        items = structure(value) if name == "choices" else value
        items = items if isinstance(items, list) else [items]
        if not all(isinstance(item, str | int | float) for item in items) or as_turns(value):
            continue
        more = "\n".join(map(str, items))
        if not all(_squeezed(item) in _squeezed(question) for item in items) and question.strip() not in more:
            # A bare prompt ends where its completion begins.
            is_first = not shape.templated or name in ("instruction", "prompt")
            question = "\n\n".join([more, question] if is_first else [question, more])
            del fields[name]
    fields[shape.prompt] = question


def _attach_reasoning(fields: Fields, shape: Shape) -> None:
    name, answer = _first_of(fields, *_REASONING), shape.answer or ""
    is_plain = isinstance(fields[answer], str | int | float) and not as_turns(fields[answer])
    if name and _is_text(fields[name]) and is_plain and shape.templated and not shape.rejected:
        turn = {"role": "assistant", "content": str(fields[answer]), "reasoning_content": fields.pop(name)}
        fields[answer] = [turn]


def _named_answer_as_json(fields: Fields, name: str | None, place: str) -> None:
    """A named answer that is an object or a list is JSON to write, unless it is the assistant's own turn."""
    if isinstance(value := fields.get(name or ""), list | dict) and value:
        turns = as_turns(value)
        if (
            turns
            and role_of(turns[-1]) == "assistant"
            and _first_of(turns[-1], "content", "value", "tool_calls")
        ):
            fields[name or ""] = [_usual_turn(turn, fields, place) for turn in turns]
        else:
            fields[name or ""] = [{"role": "assistant", "content": _json(value, f"{place}: {name!r}")}]


def _label_field(fields: Fields, record: Record) -> str | None:
    """A field beside the text that may hold its label: by its name, or as the table's one other column."""
    others = [n for n in record.fields if n.lower() != "text" and not _METADATA.fullmatch(n.strip().lower())]
    for name in others:
        value = record.fields[name]
        is_short = value is UNREAD or (isinstance(value, str | int) and len(str(value).split()) <= 3)
        is_label = name.strip().lower() in _LABELS or (len(others) == 1 and is_short)
        if is_label and not is_missing(value) and not _first_of(fields, *_QUESTIONS):
            return name
    return None


def _is_filled(shape: Shape, fields: Fields) -> bool:
    return all(not is_missing(fields.get(name)) for name in shape.required)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not as_turns(value)


def _first_of(fields: Fields, *names: str) -> str | None:
    """The first of these fields that holds something."""
    return next((name for name in names if not is_missing(fields.get(name))), None)


def _squeezed(text: Any) -> str:
    """Without its white space, which formatting may have changed."""
    return "".join(str(text).split())


def _json(value: Any, place: str) -> str:
    return json.dumps(as_json(value, place), ensure_ascii=False)
