"""The table of dataset shapes, such as Alpaca and ShareGPT, and the parser that reads a record as one."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from gptcli.config.schema import DataConfig
from gptcli.data.examples import Document, Example, LeftOut, plain_turn
from gptcli.data.readers.records import Record, RecordLayout, as_text, is_missing
from gptcli.data.turns import (
    Ignore,
    Turn,
    as_json,
    as_turns,
    is_false,
    is_off,
    json_line,
    read_tools,
    read_turns,
    structure,
)
from gptcli.errors import InputError
from gptcli.tokenizer.messages import as_context, is_scored


@dataclass(frozen=True)
class Shape:
    """The fields of one kind of record. Each may hold text, or turns."""

    prompt: str | None  # None: the answers begin with it
    answer: str | None = None  # None: `prompt` is a whole conversation
    rejected: str | None = None
    extras: tuple[str, ...] = ()  # those that are there follow the prompt, each after a blank line
    templated: bool = True  # False: a prompt and an answer that are plain texts are joined as they are
    beats_text: bool = False  # whether it is read where the record has a ready-made `text` as well

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.prompt, self.answer, self.rejected)))


CONTEXT_FIELDS = ("input", "context", "article", "passage", "choices")
_PAIR_FIELDS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("preferred_completion", "non_preferred_completion"),
)
# The first that fits a record is taken.
SHAPES = (
    # Preference pairs
    *(Shape("prompt", *pair, templated=False) for pair in _PAIR_FIELDS),
    *(
        Shape(prompt, *pair, extras=CONTEXT_FIELDS)
        for prompt in ("instruction", "question", "input", "conversations", "messages", None)
        for pair in _PAIR_FIELDS
    ),
    # Conversations, and a prompt with its answer
    Shape("messages", beats_text=True),  # OpenAI, TRL
    Shape("instruction", "output", extras=("input",), beats_text=True),  # Alpaca
    Shape("prompt", "completion", templated=False, beats_text=True),  # TRL
    Shape("conversations"),  # ShareGPT
    Shape("conversation"),
    *(
        Shape("instruction", answer, extras=CONTEXT_FIELDS) for answer in ("response", "completion", "answer")
    ),  # Dolly
    *(
        Shape("question", answer, extras=CONTEXT_FIELDS)
        for answer in ("answer", "response", "completion", "output", "solution", "explanation")
    ),
    *(Shape("prompt", answer, extras=CONTEXT_FIELDS) for answer in ("response", "answer", "output")),
    *(Shape("input", answer) for answer in ("output", "completion")),
    Shape("query", "response"),
    Shape("problem", "solution"),
    Shape("article", "summary"),
    Shape("message_1", "message_2"),  # CAMEL
    Shape("prompt", "generation", templated=False),  # Metharme
    Shape("prompt", "completions", templated=False),  # TRL's steps, with `labels`
    Shape("segments", templated=False),  # axolotl's template-free texts
)
# For `generate`, which needs no answer.
_PROMPT_ONLY_SHAPES = (
    Shape("prompt", "", templated=False),
    *(Shape(name, "", extras=CONTEXT_FIELDS) for name in ("instruction", "question")),
)
_OPTIONAL_FIELDS = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
_LABEL_FIELDS = ("label", "labels", "kto_tag")
# The answer fields on which a `label` is a verdict. Beside an `answer`, it may be that answer as a class.
_JUDGED_ANSWERS = (None, "completion", "response", "output", "generation")


def shapes_with(shapes: tuple[Shape, ...], names: tuple[str, ...]) -> list[Shape]:
    """The shapes whose required fields are all among `names`."""
    return [shape for shape in shapes if all(name in names for name in shape.required)]


class ShapeParser:
    """Reads records as the first of the `SHAPES` that fits, and passes `ignore` each unread field's name.

    Other spellings belong in `normalising`. Runs that 0.1.0 began are read by this class alone.
    """

    def __init__(self, options: DataConfig, ignore: Ignore, *, need_answers: bool = True) -> None:
        self._text_field, self._ignore, self._need_answers = options.text_field, ignore, need_answers
        self._shapes = SHAPES if options.text_field == "text" else ()
        if not need_answers:
            self._shapes = _PROMPT_ONLY_SHAPES[:1] + SHAPES + _PROMPT_ONLY_SHAPES[1:]  # a bare prompt wins
        self._named = options.prompt_field is not None
        if self._named:
            self._shapes = (Shape(options.prompt_field, options.answer_field or "", beats_text=True),)
        names = {name for shape in self._shapes for name in (*shape.required, *shape.extras)}
        names |= {*_OPTIONAL_FIELDS, *_LABEL_FIELDS} if self._shapes else set()
        self.layout = RecordLayout(frozenset({options.text_field, *names}), self._fits, options.list_field)
        self.candidates = lru_cache(maxsize=64)(partial(shapes_with, self._shapes))

    def document(self, record: Record) -> Document | None:
        """The record's text or example, or None if it has no known shape. Raises `LeftOut`."""
        names = tuple(record.fields)
        shapes = self.candidates(names)
        has_text = self._text_field in record.fields and self._need_answers and not self._named
        if not shapes and not has_text:  # some sets capitalise their names
            record = record._replace(fields={name.lower(): value for name, value in record.fields.items()})
            shapes = self.candidates(tuple(record.fields))
        fields = record.fields
        if has_text and not is_missing(fields[self._text_field]):
            shapes = [
                shape for shape in shapes if shape.beats_text and _has_answer(shape, fields, blank=True)
            ]

        unread = dict(fields)
        document: Document
        if shape := next((shape for shape in shapes if _has_answer(shape, fields)), None):
            document = self._example(shape, unread, record.place)
        elif shapes and not self._need_answers:
            document = self._example(shapes[-1], unread, record.place)
        elif shapes:
            raise LeftOut("with a blank answer")
        elif not has_text:
            return None
        elif (
            is_missing(unread.pop(self._text_field)) or (document := record.text(self._text_field)).isspace()
        ):
            raise LeftOut("with a blank text")
        for name, value in unread.items():
            if not is_missing(value):
                self._ignore(name)
        return document

    def _fits(self, names: Collection[str]) -> bool:
        if self._text_field in names and not self._named:
            return True
        return bool(self.candidates(tuple(names)) or self.candidates(tuple(map(str.lower, names))))

    def _example(self, shape: Shape, unread: dict[str, Any], place: str) -> Example:
        """The example in a record of this shape. The fields that it reads are removed from `unread`."""
        if self._labelled_false(shape, unread) and self._need_answers:
            raise LeftOut("labelled false")
        if shape.prompt == "segments" and not self._named:
            return self._checked(Example(_segments(unread.pop("segments"), place), templated=False))
        if (
            shape.prompt == "input"
            and isinstance(request := structure(unread["input"]), dict)
            and "messages" in request
        ):
            unread |= request  # OpenAI's pairs hold the tools beside the messages
            unread["input"] = unread.pop("messages")
        is_plain = not shape.templated and not as_turns(unread[shape.required[0]])
        if is_plain and shape.answer and as_turns(answer_field := unread[shape.answer]):
            is_plain = isinstance(answer_field, str) and not shape.rejected  # a completion may well be JSON

        prompt = self._prompt(shape, unread, place)
        answer, rejected = (
            self._answer(name, unread.pop(name), place, is_plain) if name else []
            for name in (shape.answer, shape.rejected)
        )
        if shape.rejected:
            prompt, answer, rejected, is_plain = _pair(prompt, answer, rejected, is_plain)
        elif answer and answer[0]["role"] != "assistant" and not self._named:  # it repeats the prompt
            prompt = []
        if shape.answer is not None:
            prompt = as_context(prompt)
        opening = self._opening(unread, place, has_system=any(t["role"] == "system" for t in prompt + answer))
        tools = _take(unread, "tools", "functions")
        options = structure(_take(unread, "chat_template_kwargs")) or {}
        if not isinstance(options, dict):
            raise InputError(f"{place}: 'chat_template_kwargs' should be a JSON object.")
        example = Example(
            (*opening, *prompt, *answer),
            templated=bool(opening or tools or options) or not is_plain,
            tools=read_tools(tools, place) if tools else (),
            rejected=tuple(rejected),
            options=options and as_json(options, f"{place}: 'chat_template_kwargs'"),
        )
        return self._checked(example)

    def _checked(self, example: Example) -> Example:
        if not self._need_answers:
            return example
        answers = [turn for turn in example.messages + example.rejected if is_scored(turn)]
        blank = [not (turn["content"].strip() or turn.get("tool_calls")) for turn in answers]
        if blank and (any(blank) if example.templated or example.rejected else all(blank)):
            raise LeftOut("with a blank answer")
        if not answers and any(turn["role"] == "assistant" for turn in example.messages):
            raise LeftOut("with no answer marked for training")
        if example.templated and [turn["content"].strip() for turn in example.prompt] == [""]:
            raise LeftOut("with a blank question")
        return example

    def _labelled_false(self, shape: Shape, unread: dict[str, Any]) -> bool:
        """Whether the answer is labelled as a bad one, as for KTO. Any other `label` is a class."""
        flags = []
        if shape.answer == "completions" and isinstance(labels := structure(unread.get("labels")), list):
            flags += labels
            del unread["labels"]
        is_verdict = shape.answer in _JUDGED_ANSWERS and shape.prompt != "label"
        if is_verdict and str(unread.get("label")).strip().lower() in ("true", "false"):
            flags.append(unread.pop("label"))
        if "kto_tag" in unread:
            flags.append(unread.pop("kto_tag"))
        return any(map(is_off, flags))

    def _prompt(self, shape: Shape, unread: dict[str, Any], place: str) -> list[Turn]:
        if shape.prompt is None:
            return []
        value = unread.pop(shape.prompt)
        if shape.answer is None or shape.prompt in ("messages", "conversations"):
            if not isinstance(turns := structure(value), list):
                raise InputError(
                    f"{place}: {shape.prompt!r} should be a list of messages, not {value!r:.60}."
                )
            return read_turns(turns, place, shape.prompt, self._ignore)
        if turns := as_turns(value) if shape.prompt != "instruction" else None:
            return read_turns(turns, place, shape.prompt, self._ignore)
        parts = [_field_text(value, f"{place}: {shape.prompt!r}")]
        parts += [
            _field_text(structure(extra) if name == "choices" else extra, f"{place}: {name!r}")
            for name in shape.extras
            if (extra := _take(unread, name)) is not None
        ]
        return [plain_turn("\n\n".join(filter(None, parts)), False)]

    def _answer(self, name: str, value: Any, place: str, is_plain: bool) -> list[Turn]:
        if not is_plain and not (name == "output" and isinstance(value, str)) and (turns := as_turns(value)):
            return read_turns(turns, f"{place}, {name!r}", name, self._ignore)
        if name == "completions":
            value = structure(value)
        elif isinstance(value, list | dict) and self._named:
            value = json_line(value, f"{place}: {name!r}")
        elif isinstance(value, list | dict):  # it may as well hold steps, or several right answers
            raise InputError(
                f"{place}: {name!r} should be text, not {value!r:.60}. To have the model write it as JSON, "
                "name the two fields with --set data.prompt_field=NAME --set data.answer_field=NAME."
            )
        return [plain_turn("" if is_missing(value) else _field_text(value, f"{place}: {name!r}"), True)]

    def _opening(self, unread: dict[str, Any], place: str, *, has_system: bool) -> list[Turn]:
        """The turns from the record's `system` and `history` fields. Earlier answers are not scored."""
        turns = []
        if not has_system and (system := _take(unread, "system", "system_prompt")) is not None:
            turns.append({"role": "system", "content": as_text(system, f"{place}: the system prompt")})
        history = structure(_take(unread, "history")) or []
        if not as_turns(history):
            if not isinstance(history, list) or not all(isinstance(p, list) and len(p) == 2 for p in history):
                raise InputError(f"{place}: 'history' should be a list of [question, answer] pairs.")
            history = [plain_turn(text, bool(side)) for pair in history for side, text in enumerate(pair)]
        return turns + as_context(read_turns(as_turns(history) or [], place, "history", self._ignore))


def _take(unread: dict[str, Any], *names: str) -> Any:
    """Remove and return the first of these fields that is not missing."""
    return next((unread.pop(name) for name in names if not is_missing(unread.get(name))), None)


def _has_answer(shape: Shape, fields: dict[str, Any], *, blank: bool = False) -> bool:
    """Whether the record has the shape's answer. With `blank`, an empty one will do."""
    if shape.answer == "":
        return True
    if shape.answer is None and blank:
        return isinstance(fields[shape.required[0]], list)
    values = [fields[name] for name in shape.required[bool(shape.prompt and shape.answer) :]]
    if shape.rejected and shape.prompt and fields[shape.prompt] is None:
        return False
    return all(value is not None if blank else not is_missing(value) for value in values)


def _field_text(value: Any, place: str) -> str:
    """A field's value as text. A list, such as the choices of a question, has an item a line."""
    if isinstance(value, list):
        return "\n".join(as_text(item, place) for item in value)
    if value is None or (isinstance(value, float) and is_missing(value)):
        return ""
    return json.dumps(value) if isinstance(value, bool) else as_text(value, place)


def _segments(value: Any, place: str) -> tuple[Turn, ...]:
    parts = structure(value)
    if not isinstance(parts, list) or not all(isinstance(part, dict) and "label" in part for part in parts):
        raise InputError(f"{place}: 'segments' should be a list of objects with a label and a text.")
    return tuple(
        plain_turn(Record(part, place).text("text"), bool(part["label"]) and not is_false(part["label"]))
        for part in parts
    )


def _pair(
    prompt: list[Turn], chosen: list[Turn], rejected: list[Turn], is_plain: bool
) -> tuple[list[Turn], list[Turn], list[Turn], bool]:
    """The prompt, the two answers, and whether they are plain. The answers may begin with the prompt."""
    if chosen == rejected:
        raise LeftOut("whose two answers are the same")
    if len(chosen) == len(rejected) == 1 and not prompt:  # two whole texts, which part at a word's start
        shared = os.path.commonprefix([chosen[0]["content"], rejected[0]["content"]])  # noqa: RUF071
        cut = len(re.sub(r"(?<!\s)\s+\S{0,200}\Z", "", shared[-1000:])) + len(shared[:-1000])
        chosen, rejected = ([plain_turn(side[0]["content"][cut:], True)] for side in (chosen, rejected))
        return [plain_turn(shared[:cut], False)], chosen, rejected, True
    count = 0
    while count < min(len(chosen), len(rejected)) - 1 and chosen[count] == rejected[count]:
        count += 1
    if not is_scored(chosen[count]) or not is_scored(rejected[count]):
        raise LeftOut("whose two conversations differ before the answer")
    repeats_prompt = chosen[0]["role"] != "assistant"
    return (
        (chosen[:count] if repeats_prompt else prompt + chosen[:count]),
        chosen[count:],
        rejected[count:],
        is_plain,
    )
