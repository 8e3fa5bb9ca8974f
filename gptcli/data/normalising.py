"""The normalising step, which respells a record as one of the `SHAPES` before it is parsed.

It keeps one rule: a record is never read as a poorer shape while a field that carries its meaning is dropped.
So a pair does not lose its prompt or its rejected answer, nor a question its context or its choices.
"""

import os
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from gptcli.config.schema import DataConfig
from gptcli.data.choices import CHOICE_COLUMNS, AnswerSpeller, gather_choices, with_named_keys
from gptcli.data.dialects import (
    Fields,
    first_of,
    holds_reasoning,
    is_answer_turns,
    json_line,
    system_text,
    usual_tools,
    usual_turns,
)
from gptcli.data.examples import CONTEXT_FIELDS, SHAPES, Document, Example, LeftOut, Shape, ShapeParser
from gptcli.data.readers.records import UNREAD, Layout, Record, folded, is_missing
from gptcli.data.readers.report import Report
from gptcli.data.turns import as_turns, role_of, structure
from gptcli.errors import InputError
from gptcli.shell import quoted

_CONVERSATIONS = ("messages", "conversations", "conversation")
_MAY_BE_CONVERSATIONS = ("contents", "chat", "dialog", "dialogue", "thread", "turns", "text")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem")  # in the order that they are joined
_ANSWERS = ("answer", "response", "completion", "output")
_SHAPE_ANSWERS = {shape.answer for shape in SHAPES if not shape.rejected}
_REASONING = ("reasoning_content", "reasoning", "thinking", "cot", "complex_cot", "chain_of_thought")
_FLAGS = ("true", "false", "0", "1", "on", "off")


def _spellings(*adjectives: str) -> list[str]:
    nouns = (*_ANSWERS, *_CONVERSATIONS, "reply", "text")
    pairs = [(adjective, noun) for adjective in adjectives for noun in nouns]
    return [*(f"{a}_{noun}" for a, noun in pairs), *(f"{noun}_{a}" for a, noun in pairs)]


_CHOSEN, _REJECTED = ("chosen", "preferred", "accepted"), ("rejected", "dispreferred", "non_preferred")
_SYNONYMS = {
    **dict.fromkeys([*_CHOSEN, *_spellings(*_CHOSEN, "good", "better")], "chosen"),
    **dict.fromkeys([*_REJECTED, *_spellings(*_REJECTED, "bad", "worse")], "rejected"),
    **dict.fromkeys(("contexts", "documents", "passages"), "context"),
    **dict.fromkeys(("system_message", "system_instruction"), "system"),
    **dict.fromkeys(("answer_key", "answerkey"), "answer"),
    "options": "choices",
}
_OTHER_NAMES = {*_QUESTIONS, *_REASONING, *_MAY_BE_CONVERSATIONS, *_SYNONYMS, *CHOICE_COLUMNS, "answers"}
# What is still read when both fields are named.
_BESIDE_NAMED = {*CONTEXT_FIELDS, *CHOICE_COLUMNS, "system", "system_prompt"}
# What a column beside `text` may hold, if the text is to be answered or labelled and not continued.
_LABEL = re.compile(
    rf"(.*_)?({'|'.join(_ANSWERS)}|labels?|category|class|intent|sentiment|emotion|target|summary|rejected)"
    "(_id|_text|_name)?"
)
_METADATA = re.compile(
    r"|unnamed.*|(.*_)?(id|idx|index|uuid|url|source|meta|metadata|title|author|date|time|timestamp|year|"
    r"lang|language|file|filename|path|page|chapter|count|length|tokens|license|split)"
)
_SETTING = re.compile("[A-Za-z_-]{2,}|[01]")  # under a name of reasoning: `yes`, `high` or `multi-hop`
_PLACEHOLDER = re.compile("<(image|video|audio)>")


class RecordParser:
    """Turns records into documents, and counts in `report` the fields that it does not read."""

    def __init__(self, options: DataConfig, report: Report, *, need_answers: bool = True) -> None:
        self._report, self._text_field, self._need_answers = report, options.text_field, need_answers
        prompt, answer = options.prompt_field, options.answer_field
        self._both = (prompt, answer) if prompt and (answer or not need_answers) else None
        # One field that is named alone stands for the usual name, in any shape.
        named = [] if self._both or not need_answers else [(prompt, "question"), (answer, "answer")]
        self._alone = {name: usual for name, usual in named if name}
        both = {"prompt_field": self._both and prompt, "answer_field": self._both and need_answers and answer}
        options = options.model_copy(update={key: name or None for key, name in both.items()})
        self._unread = _AsSpelled(report)
        self._shapes = ShapeParser(options, self._unread, need_answers=need_answers)
        self._is_by_name = options.text_field == "text" and not self._both  # the fields' names pick the shape
        inner = self._shapes.layout
        self._known = inner.names | _OTHER_NAMES if self._is_by_name else frozenset[str]()
        if self._both:
            self._known = frozenset(_BESIDE_NAMED | {n for n in _SYNONYMS if _SYNONYMS[n] in _BESIDE_NAMED})
        self._names = lru_cache(maxsize=64)(self._usual_names)
        self._speller, self._has_pairs = AnswerSpeller(), False
        capitals = {name.upper() for name in self._known if len(name) == 1}  # or a table's A would become a
        self.layout = Layout(
            inner.names | self._known | capitals | {*self._alone}, self._fits, inner.list_field
        )

    def document(self, record: Record) -> Document | None:
        """None if it has no shape that we know. Raises `LeftOut`."""
        if not self._alone.keys() <= record.fields.keys():
            return None
        names = self._names(tuple(record.fields))
        fields = dict(zip(names, record.fields.values(), strict=True))
        if self._both:
            self._normalise_named(fields, *self._both, record.place)
        elif self._is_by_name and not self._is_plain_text(fields):
            self._normalise(fields, record.place)
        document = self._shapes.document(record._replace(fields=fields))
        if isinstance(document, Example) and self._need_answers:
            self._has_pairs |= bool(document.rejected)
            _check_has_question(document, fields)
        if isinstance(document, str) and len(fields) > 1 and self._is_by_name and not self._report.doubt:
            self._report.doubt = _doubt_of_text(document, fields, self._unread.spellings)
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
        others = {"query": "question", "problem": "question", "answers": "answer"} if self._is_by_name else {}
        return self._shapes.layout.fits(usual) or self._shapes.layout.fits([others.get(n, n) for n in usual])

    def _usual_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Each name in its usual spelling, unless another field has that."""
        usual = list(names)
        for at, name in enumerate(names):
            is_known = (plain := folded(name)) in self._known and name not in (self._both or ())
            wanted = _SYNONYMS.get(plain, plain) if is_known and name not in self._alone else name
            if wanted not in usual:
                usual[at] = wanted
        for name in self._alone.keys() & names:  # it goes before any field that a shape would take instead
            wanted = name if name in (*_QUESTIONS, *_ANSWERS) else self._alone[name]
            rivals = _SHAPE_ANSWERS if self._alone[name] == "answer" else {wanted}
            usual = [wanted if n == name else f"{n} (not named)" if n in rivals else n for n in usual]
        self._unread.spellings |= {new: old for new, old in zip(usual, names, strict=True) if new != old}
        return tuple(usual)

    def _is_plain_text(self, fields: Fields) -> bool:
        """The usual record of a large corpus, which needs nothing."""
        text = fields.get("text")
        is_prose = isinstance(text, str) and not text.lstrip().startswith(("{", "["))
        return is_prose and len(self._known.intersection(fields)) == 1

    def _normalise(self, fields: Fields, place: str) -> None:
        _unwrap_conversations(fields, place)
        _unwrap_question_and_answer(fields)
        if _shape_of(fields) is None or "rejected" in fields:
            asked: str | None = next((name for name in ("query", "problem") if name in fields), None)
            is_labelled = "answer" in self._alone.values() and "text" in fields
            asked = asked or ("text" if is_labelled and not first_of(fields, *_QUESTIONS) else None)
            if asked and "question" not in fields:
                fields["question"] = fields.pop(asked)
        _join_conversation(fields)
        if "rejected" in fields:
            _complete_pair(fields, place, among_pairs=self._has_pairs)
        if fields.get("prompt", "") is None and "completion" in fields and self._need_answers:
            del fields["prompt"]
            if _shape_of(fields) is None and not first_of(fields, "text"):
                raise LeftOut("with a blank question")
        shape = _shape_of(fields)
        if shape is None and not self._need_answers and (asked := first_of(fields, *_QUESTIONS[::2])):
            shape = Shape(asked, extras=CONTEXT_FIELDS)
        if shape and shape.prompt and _is_text(fields[shape.prompt]):
            self._spell_out_choice(fields, shape, place)
        if shape and "text" in fields and (not shape.beats_text or _lacks_its_text(fields, shape)):
            _text_as_context(fields, shape)
        is_read = shape and (shape.beats_text or "text" not in fields)
        if shape and is_read and shape.prompt not in (None, *_CONVERSATIONS, "segments"):
            _complete_question(fields, shape, (*_QUESTIONS, *CONTEXT_FIELDS), place)
            _attach_reasoning(fields, shape)

    def _normalise_named(self, fields: Fields, prompt: str, answer: str | None, place: str) -> None:
        """A named answer that is an object or a list is JSON to write, unless it is the assistant's turn."""
        if prompt not in fields:
            return
        if turns := as_turns(fields[prompt]):
            fields[prompt] = usual_turns(turns, fields, place)
        elif isinstance(fields[prompt], dict):
            fields[prompt] = json_line(fields[prompt], f"{place}: {prompt!r}")
        # The two are set aside, as they may have names such as `A` and `input`.
        named = {name: fields.pop(name) for name in {prompt, answer} if name in fields}
        fields |= {"<prompt>": named[prompt], "<answer>": named.get(answer or "")}
        if _is_text(named[prompt]):
            self._spell_out_choice(fields, Shape("<prompt>", "<answer>"), place)
            _complete_question(fields, Shape("<prompt>", "<answer>"), CONTEXT_FIELDS, place)
        fields[prompt], value = fields.pop("<prompt>"), fields.pop("<answer>")
        if is_answer_turns(value):
            value = usual_turns(as_turns(value) or [], fields, place)
        elif isinstance(value, list | dict) or as_turns(value):
            text = value if isinstance(value, str) else json_line(value, f"{place}: {answer!r}")
            value = [{"role": "assistant", "content": text}]
        if answer and answer in named and self._need_answers:
            fields[answer] = value

    def _spell_out_choice(self, fields: Fields, shape: Shape, place: str) -> None:
        question, answer = fields[shape.required[0]], fields.get(shape.answer or "")
        keys = gather_choices(fields, question, answer)
        if shape.answer in (*_ANSWERS, "<answer>") and shape.answer and "choices" in fields:
            fields["choices"] = with_named_keys(fields["choices"], keys, question, answer)
            fields[shape.answer] = self._speller.spelled(answer, fields["choices"], keys, question, place)


class _AsSpelled(Report):
    """Counts the fields that are not read under the names that the file has for them."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.spellings: dict[str, str] = {}

    def ignore(self, name: str) -> None:
        name = name.removesuffix(" (not read)")
        self._report.ignore(self.spellings.get(name, name))


def _unwrap_conversations(fields: Fields, place: str) -> None:
    """Conversations become lists of usual turns, from JSON in a text or from an object around them."""
    others = ("chosen", "rejected", "prompt", "completion", "input", "history", *_MAY_BE_CONVERSATIONS)
    for name in (*_CONVERSATIONS, *others):
        if is_missing(value := fields.get(name)) or (name in ("input", "completion") and _is_text(value)):
            continue
        parsed = structure(value)
        inside = isinstance(parsed, dict) and first_of(parsed, *_CONVERSATIONS)
        if inside and (turns := as_turns(parsed[inside])):
            beside = {key: parsed[key] for key in ("tools", "system") if not is_missing(parsed.get(key))}
            fields |= {key: item for key, item in beside.items() if is_missing(fields.get(key))}
        elif name in _CONVERSATIONS and isinstance(parsed, list):
            turns = parsed
        elif not (turns := as_turns(parsed if name == "contents" else value)):
            continue
        if name in _MAY_BE_CONVERSATIONS:
            if first_of(fields, *_CONVERSATIONS) or (name == "text" and len(turns) < 2):
                continue
            del fields[name]
            name = "messages"
        fields[name] = usual_turns(turns, fields, f"{place}: {name!r}")
    for name, usual in (("system", system_text), ("tools", usual_tools)):
        if name in fields:
            fields[name] = usual(fields[name])


def _unwrap_question_and_answer(fields: Fields) -> None:
    """ARC's question that holds its choices, SQuAD's spans that are each right, and xLAM's calls."""
    if isinstance(asked := structure(fields.get("question")), dict) and {"stem", "choices"} <= asked.keys():
        fields |= {"question": asked["stem"], "choices": asked["choices"]}
    if "answers" not in fields or first_of(fields, *_ANSWERS):
        return
    answers = structure(fields["answers"])
    if isinstance(answers, dict) and isinstance(texts := answers.get("text"), list):
        answers = [{"text": text, "answer_start": None} for text in texts]
    if not isinstance(answers, list) or not all(isinstance(each, dict) for each in answers):
        return
    if all({"text", "answer_start"} <= each.keys() for each in answers):
        fields["answer"] = answers[0]["text"] if answers else ""
    elif all({"name", "arguments"} <= each.keys() for each in answers):
        fields["answer"] = [{"role": "assistant", "tool_calls": answers}]
    else:
        return
    del fields["answers"]


def _join_conversation(fields: Fields) -> None:
    """A conversation takes in the question that it lacks at its start, and the answer at its end."""
    name = first_of(fields, *_CONVERSATIONS)
    if not name or not (turns := as_turns(fields[name])):
        return
    del fields[name]
    spoken = [role_of(turn) for turn in turns]
    opening = spoken[:1] == ["system"]
    if "user" not in spoken[: opening + 1] and (asked := first_of(fields, *_QUESTIONS, "input")):
        question = as_turns(fields[asked]) or [{"role": "user", "content": fields[asked]}]
        turns = [*turns[:opening], *question, *turns[opening:]]
        del fields[asked]
    if spoken[-1] != "assistant" and "chosen" not in fields and (answer := first_of(fields, *_ANSWERS)):
        value = fields.pop(answer)
        turns = [*turns, *(as_turns(value) or [{"role": "assistant", "content": value}])]
    fields["messages" if "rejected" in fields else name] = turns


def _complete_pair(fields: Fields, place: str, *, among_pairs: bool) -> None:
    """Find the chosen answer and the prompt that go with a rejected one."""
    flags = () if among_pairs else _FLAGS  # there, 1 and True are answers like any other
    if not first_of(fields, "chosen") or str(fields["chosen"]).lower() in flags:
        turns, answer = as_turns(fields.get("messages")), first_of(fields, *_ANSWERS)
        ends_with_answer = turns and role_of(turns[-1]) == "assistant"
        if is_missing(fields["rejected"]) or str(fields["rejected"]).lower() in flags:
            if answer or ends_with_answer or "chosen" not in fields:  # an example beside a column for pairs
                fields["rejected (not read)"] = fields.pop("rejected")
                return
        elif answer:
            fields["chosen"] = fields.pop(answer)
        elif turns and ends_with_answer:
            is_whole = _begin_with_prompt((turns, fields["rejected"]))
            fields["messages"], fields["chosen"] = turns[:-1], turns if is_whole else turns[-1:]
        elif "chosen" not in fields:
            return
    _lift_system(fields)
    sides = fields["chosen"], fields["rejected"]
    text = fields.pop("text", None)
    names = [name for name in (*_QUESTIONS, "input", "messages", *CONTEXT_FIELDS) if name in fields]
    if asked := first_of(fields, *names):
        for blank in names[: names.index(asked)]:
            fields.pop(blank, None)
        if asked in CONTEXT_FIELDS[1:]:
            fields["question"] = fields.pop(asked)
    elif not is_missing(text):
        fields["question"] = text
    elif _begin_with_prompt(sides):
        for blank in names:
            fields.pop(blank, None)
    elif role_of((as_turns(fields.get("history")) or [{}])[-1]) == "user":
        fields["messages"] = fields.pop("history")
    elif names and fields.get("prompt") != "":  # a bare prompt may be empty
        raise LeftOut("with a blank question")
    elif other := _likely_prompt(fields, sides):
        raise InputError(
            f"{place}: the pair has no prompt under a known name. If it is {other!r:.60}, add "
            f"--set {quoted('data.prompt_field=' + other[:60])}. If there is none, remove that field."
        )


def _lift_system(fields: Fields) -> None:
    """Sides that begin with a system turn and hold no question would be taken to repeat the prompt."""
    chosen, rejected = (as_turns(fields[name]) or [] for name in ("chosen", "rejected"))
    is_unasked = all([*map(role_of, side)] == ["system", "assistant"] for side in (chosen, rejected))
    if is_unasked and chosen[0] == rejected[0] and first_of(fields, *_QUESTIONS, "input", "messages"):
        system = chosen[0].get("content", chosen[0].get("value"))
        fields |= {"system": system, "chosen": chosen[1:], "rejected": rejected[1:]}


def _begin_with_prompt(sides: tuple[Any, Any]) -> bool:
    """Whether the two sides are conversations that hold their own question."""
    return all(any(role_of(turn) == "user" for turn in as_turns(side) or ()) for side in sides)


def _likely_prompt(fields: Fields, sides: tuple[Any, Any]) -> str | None:
    """A field that says more than the common beginning of a pair's texts, which is all the prompt it has."""
    shared = os.path.commonprefix(sides).strip() if all(map(_is_text, sides)) else ""  # noqa: RUF071
    for name, value in fields.items():
        if name in ("chosen", "rejected", "system", "tools") or (
            _is_metadata(name) and folded(name) != "title"
        ):
            continue
        is_sentence = isinstance(value, str) and len(value) > len(shared) and (" " in value or not shared)
        if (
            (is_sentence and any(map(str.isalpha, value)))
            or as_turns(value)
            or (value is UNREAD and not shared)
        ):
            return name
    return None


def _lacks_its_text(fields: Fields, shape: Shape) -> bool:
    """Whether `text` is what an instruction is about. A ready-made one repeats it or its answer."""
    if shape.answer is None or first_of(fields, *CONTEXT_FIELDS):
        return False
    text, question, answer = (fields[name] for name in ("text", *shape.required))
    if not all(map(_is_text, (text, question, answer))):
        return False
    text, question, answer = map(_squeezed, (text, question, answer))
    return question[:100] not in text and text not in question and not text.endswith(answer)


def _text_as_context(fields: Fields, shape: Shape) -> None:
    """A `text` beside a question and its answer is ready-made only if it holds them both."""
    if not isinstance(text := fields["text"], str):
        return
    parts = [
        turn.get("content", turn.get("value", "")) if isinstance(turn, dict) else turn
        for name in shape.required
        for turn in as_turns(fields[name]) or [fields[name]]
    ]
    if text.strip() and all(_squeezed(part) in _squeezed(text) for part in parts):
        return
    is_context = _is_text(fields[shape.required[0]]) and not first_of(fields, "context")
    fields["context" if is_context else "text (not read)"] = fields.pop("text")


def _complete_question(fields: Fields, shape: Shape, others: tuple[str, ...], place: str) -> None:
    """The question takes in any `others` that the record has, unless it holds them already."""
    if not _is_text(question := fields[shape.required[0]]):
        return
    for name in others:
        if name in shape.required or is_missing(value := fields.get(name)) or as_turns(value):
            continue
        items = structure(value) if name == "choices" else value
        items = items if isinstance(items, list) else [items]
        if any(isinstance(item, list | dict) for item in items):
            items = [json_line(value, f"{place}: {name!r}")] if not isinstance(value, str) else [value]
            fields[name] = items[0]
        if name in shape.extras or not all(isinstance(item, str | int | float) for item in items):
            continue
        more = "\n".join(map(str, items))
        is_shown = all(_squeezed(item) in _squeezed(question) for item in items)
        # Another question that holds this one is the same, in a template.
        if not is_shown and not (name in _QUESTIONS and question.strip() in more):
            # A bare prompt ends where its completion begins.
            is_first = not shape.templated or name in ("instruction", "prompt")
            question = "\n\n".join(filter(None, [more, question] if is_first else [question, more]))
            del fields[name]
    fields[shape.required[0]] = question


def _attach_reasoning(fields: Fields, shape: Shape) -> None:
    name, answer = first_of(fields, *_REASONING), shape.answer
    if not name or not answer or not _is_text(fields[name]) or _SETTING.fullmatch(fields[name].strip()):
        return
    if holds_reasoning(fields[answer], fields[name]):
        del fields[name]
        return
    is_plain = isinstance(fields[answer], str | int | float) and not as_turns(fields[answer])
    if is_plain and shape.templated and not shape.rejected:
        turn = {"role": "assistant", "content": str(fields[answer]), "reasoning_content": fields.pop(name)}
        fields[answer] = [turn]


def _check_has_question(example: Example, fields: Fields) -> None:
    asked = [turn["content"] for turn in example.prompt if turn["role"] != "system"]
    if example.templated and asked and not "".join(asked).strip() and not first_of(fields, *_CONVERSATIONS):
        raise LeftOut("with a blank question")
    # Two texts with nothing in common, or choices under an empty cell. A bare prompt may be empty.
    is_unasked = example.rejected and asked == [""] and fields.get("prompt") != ""
    if is_unasked or (
        "question" in fields and first_of(fields, *_QUESTIONS, *_CONVERSATIONS, "choices") == "choices"
    ):
        raise LeftOut("with a blank question")
    for kind in _PLACEHOLDER.findall("".join(asked)):
        if first_of(fields, kind, kind + "s"):
            raise LeftOut("about a picture or a sound")


def _doubt_of_text(text: str, fields: Fields, spellings: dict[str, str]) -> str | None:
    """Why a record that was read as plain text may be more, and the flags that would read it so."""
    if role_of(fields):
        return "has a message in each record. To learn conversations, put each one's in a list, `messages`."
    asked = first_of(fields, *_QUESTIONS, "input")
    if asked and _squeezed(fields[asked]) in _squeezed(text):
        return None  # a ready-made text
    candidates = _label_names(tuple(fields))
    label = next(
        (n for n in candidates if not is_missing(fields[n]) and not isinstance(fields[n], dict)), None
    )
    if not (name := asked or label):
        return None
    name = spellings.get(name, name)
    what, prompt, answer = ("answers", name, "text") if asked else ("labels", "text", name)
    prompt, answer = (spellings.get(each, each) if each == "text" else each for each in (prompt, answer))
    return (
        f"has the field {name!r} beside 'text', so it may hold {what} to learn or text to continue. To learn "
        f"the {what}, add --set {quoted('data.prompt_field=' + prompt)} "
        f"--set {quoted('data.answer_field=' + answer)}."
    )


@lru_cache(maxsize=64)
def _label_names(names: tuple[str, ...]) -> list[str]:
    """The fields beside a text that may hold its label: by their names, or as the one other column."""
    others = [name for name in names if name != "text" and not _is_metadata(name)]
    return [name for name in names if _LABEL.fullmatch(folded(name))] or others * (len(others) == 1)


def _is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(folded(name)))


def _shape_of(fields: Fields) -> Shape | None:
    """The first whose fields all hold something."""
    fitting = _shapes_of(tuple(fields))
    return next((s for s in fitting if not any(is_missing(fields[name]) for name in s.required)), None)


@lru_cache(maxsize=64)
def _shapes_of(names: tuple[str, ...]) -> list[Shape]:
    return [shape for shape in SHAPES if all(name in names for name in shape.required)]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not as_turns(value)


def _squeezed(text: Any) -> str:
    """Without its white space, which formatting may have changed."""
    return "".join(str(text).split())
