"""Parsing a record: its fields get their usual names, are normalised, and are read as one of the shapes."""

import re
from collections.abc import Collection
from functools import lru_cache

from gptcli.config.schema import DataConfig
from gptcli.data.choices import CHOICE_COLUMNS
from gptcli.data.dialects import Fields, first_of
from gptcli.data.examples import Document, Example, LeftOut
from gptcli.data.field_names import (
    ANSWERS,
    CONVERSATIONS,
    MAY_BE_CONVERSATIONS,
    QUESTIONS,
    REASONING,
    SYNONYMS,
    label_names,
)
from gptcli.data.normalising import Normaliser, squeezed
from gptcli.data.readers.records import Record, RecordLayout, folded, is_missing
from gptcli.data.readers.report import Report
from gptcli.data.shapes import CONTEXT_FIELDS, SHAPES, ShapeParser
from gptcli.data.turns import role_of
from gptcli.shell import quoted

_SHAPE_ANSWERS = {shape.answer for shape in SHAPES if not shape.rejected}
_OTHER_NAMES = {*QUESTIONS, *REASONING, *MAY_BE_CONVERSATIONS, *SYNONYMS, *CHOICE_COLUMNS, "answers"}
# The fields that are still read when the prompt's and the answer's are both named.
_BESIDE_NAMED = {*CONTEXT_FIELDS, *CHOICE_COLUMNS, *REASONING, "system", "system_prompt"}
_PLACEHOLDER = re.compile("<(image|video|audio)>")


class RecordParser:
    """Turns records into documents, and counts in `report` the fields that it does not read."""

    def __init__(self, options: DataConfig, report: Report, *, need_answers: bool = True) -> None:
        self._report, self._text_field, self._need_answers = report, options.text_field, need_answers
        prompt, answer = options.prompt_field, options.answer_field
        self._named_pair = (prompt, answer) if prompt and (answer or not need_answers) else None
        # One field that is named alone stands for the usual name, in any shape.
        named = [] if self._named_pair or not need_answers else [(prompt, "question"), (answer, "answer")]
        self._named_alone = {name: usual for name, usual in named if name}
        both = self._named_pair or (None, None)
        options = options.updated(prompt_field=both[0], answer_field=both[1] if need_answers else None)
        self._shapes = ShapeParser(options, self._ignore, need_answers=need_answers)
        self._spellings: dict[str, str] = {}  # the file's own names of the fields, by their usual names
        self._is_by_name = options.text_field == "text" and not self._named_pair  # names pick the shape
        inner = self._shapes.layout
        self._known = inner.names | _OTHER_NAMES if self._is_by_name else frozenset[str]()
        if self._named_pair:
            self._known = frozenset(_BESIDE_NAMED | {n for n in SYNONYMS if SYNONYMS[n] in _BESIDE_NAMED})
            self._known -= {str(name).lower() for name in self._named_pair}.intersection(REASONING)
        self._names = lru_cache(maxsize=64)(self._usual_names)
        self._normaliser = Normaliser(
            need_answers=need_answers, answer_is_named="answer" in self._named_alone.values()
        )
        self._has_pairs = False
        capitals = {name.upper() for name in self._known if len(name) == 1}  # or a table's A would become a
        self.layout = RecordLayout(
            inner.names | self._known | capitals | {*self._named_alone}, self._fits, inner.list_field
        )

    def document(self, record: Record) -> Document | None:
        """The record's text or example, or None if it has no known shape. Raises `LeftOut`."""
        if not self._named_alone.keys() <= record.fields.keys():
            return None
        names = self._names(tuple(record.fields))
        fields = dict(zip(names, record.fields.values(), strict=True))
        if self._named_pair:
            self._normaliser.normalise_named(fields, *self._named_pair, record.place)
        elif self._is_by_name and not self._is_plain_text(fields):
            self._normaliser.normalise(fields, record.place, among_pairs=self._has_pairs)
        document = self._shapes.document(record._replace(fields=fields))
        if isinstance(document, Example) and self._need_answers:
            self._has_pairs |= bool(document.rejected)
            _check_has_question(document, fields)
        if isinstance(document, str) and len(fields) > 1 and self._is_by_name and not self._report.doubt:
            self._report.doubt = _doubt_about_text(document, fields, self._spellings)
        return None if self._named_alone and isinstance(document, str) else document

    def is_surely_data(self, record: Record) -> bool:
        """Whether a record has fields that no file of settings would. `input` and `output` are not enough."""
        names = self._names(tuple(record.fields))
        return self._text_field in names or self._fits([name for name in names if name != "input"])

    def unknown_shape(self, record: Record) -> str:
        """The message for a record that `document` could not read."""
        named = self._named_alone or (self._named_pair or ())[: 1 + self._need_answers]
        if missing := [name for name in named if name not in record.fields]:
            return f"{record.place}: there is no field {missing[0]!r}. {record.found()}"
        if named:
            return f"{record.place}: {record.found()} Set both data.prompt_field and data.answer_field."
        wanted, key = (self._text_field, "text") if self._need_answers else ("prompt", "prompt")
        alone = " To learn from prompts alone, add --reward FILE.py:NAME or --teacher MODEL."
        is_prompt = not {*QUESTIONS}.isdisjoint(record.fields)
        advice = alone if is_prompt else " To train a classifier, add --label COLUMN."
        return (
            f"{record.place}: there is no field {wanted!r}. {record.found()} Name the one to read with "
            f"--set data.{key}_field=NAME, or a question and its answer with data.prompt_field and "
            "data.answer_field."
        ) + advice * self._need_answers

    def _ignore(self, name: str) -> None:
        name = name.removesuffix(" (not read)")
        self._report.ignore(self._spellings.get(name, name))

    def _fits(self, names: Collection[str]) -> bool:
        usual = self._names(tuple(names))
        if self._is_by_name and "rejected" in usual and not {*ANSWERS, *CONVERSATIONS}.isdisjoint(usual):
            return True
        others = {"query": "question", "problem": "question", "answers": "answer"} if self._is_by_name else {}
        return self._shapes.layout.fits(usual) or self._shapes.layout.fits([others.get(n, n) for n in usual])

    def _usual_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Each name in its usual spelling, unless another field has that."""
        usual = list(names)
        for at, name in enumerate(names):
            is_known = (plain := folded(name)) in self._known and name not in (self._named_pair or ())
            wanted = SYNONYMS.get(plain, plain) if is_known and name not in self._named_alone else name
            if wanted not in usual:
                usual[at] = wanted
        for name in self._named_alone.keys() & names:  # it beats any field that a shape would take
            wanted = name if name in (*QUESTIONS, *ANSWERS) else self._named_alone[name]
            rivals = _SHAPE_ANSWERS if self._named_alone[name] == "answer" else {wanted}
            usual = [wanted if n == name else f"{n} (not named)" if n in rivals else n for n in usual]
        self._spellings |= {new: old for new, old in zip(usual, names, strict=True) if new != old}
        return tuple(usual)

    def _is_plain_text(self, fields: Fields) -> bool:
        """Whether the record is just a text, as most of a large corpus are, and needs no normalising."""
        text = fields.get("text")
        is_prose = isinstance(text, str) and not text.lstrip().startswith(("{", "["))
        return is_prose and len(self._known.intersection(fields)) == 1


def _check_has_question(example: Example, fields: Fields) -> None:
    asked = [turn["content"] for turn in example.prompt if turn["role"] != "system"]
    if example.templated and asked and not "".join(asked).strip() and not first_of(fields, *CONVERSATIONS):
        raise LeftOut("with a blank question")
    # Two texts with nothing in common, or choices under an empty cell. A bare prompt may be empty.
    is_unasked = example.rejected and asked == [""] and fields.get("prompt") != ""
    if is_unasked or (
        "question" in fields and first_of(fields, *QUESTIONS, *CONVERSATIONS, "choices") == "choices"
    ):
        raise LeftOut("with a blank question")
    for kind in _PLACEHOLDER.findall("".join(asked)):
        if first_of(fields, kind, kind + "s"):
            raise LeftOut("about a picture or a sound")


def _doubt_about_text(text: str, fields: Fields, spellings: dict[str, str]) -> str | None:
    """A warning, with the flags to use, if a record read as plain text also has a role, question or label."""
    if role_of(fields):
        return "has a message in each record. To learn conversations, put each one's in a list, `messages`."
    asked = first_of(fields, *QUESTIONS, "input")
    if asked and squeezed(fields[asked]) in squeezed(text):
        return None  # a ready-made text
    candidates = label_names(tuple(fields))
    label = next(
        (n for n in candidates if not is_missing(fields[n]) and not isinstance(fields[n], dict)), None
    )
    if not (name := asked or label):
        return None
    name = spellings.get(name, name)
    what, prompt, answer = ("answers", name, "text") if asked else ("labels", "text", name)
    prompt, answer = (spellings.get(each, each) if each == "text" else each for each in (prompt, answer))
    classify = "" if asked else f"--label {quoted(name)} for a classifier. To write them as text, add "
    return (
        f"has the field {name!r} beside 'text', so it may hold {what} to learn or text to continue. To learn "
        f"the {what}, add {classify}--set {quoted('data.prompt_field=' + prompt)} "
        f"--set {quoted('data.answer_field=' + answer)}."
    )
