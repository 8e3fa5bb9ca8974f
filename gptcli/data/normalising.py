"""The normalising step, which respells a record as one of the `SHAPES` before it is parsed.

It keeps one rule: a record is never read as a poorer shape while a field that carries its meaning is dropped.
So a pair does not lose its prompt or its rejected answer, nor a question its context or its choices.
"""

import os
import re
from functools import lru_cache, partial
from typing import Any

from gptcli.data.choices import AnswerSpeller, gather_choices, with_named_keys
from gptcli.data.dialects import (
    Fields,
    first_of,
    holds_reasoning,
    is_answer_turns,
    system_text,
    usual_tools,
    usual_turns,
)
from gptcli.data.examples import LeftOut
from gptcli.data.field_names import (
    ANSWERS,
    CONVERSATIONS,
    MAY_BE_CONVERSATIONS,
    QUESTIONS,
    REASONING,
    is_metadata,
)
from gptcli.data.readers.records import UNREAD, folded, is_missing
from gptcli.data.shapes import CONTEXT_FIELDS, SHAPES, Shape, shapes_with
from gptcli.data.turns import as_turns, json_line, role_of, structure
from gptcli.errors import InputError
from gptcli.shell import quoted

_FLAGS = ("true", "false", "0", "1", "on", "off")  # `chosen` or `rejected` may be a flag, and no answer
_PASSAGES = ("context", "article", "passage")  # beside a conversation, `input` and `choices` are from an API
_shapes_of = lru_cache(maxsize=64)(partial(shapes_with, SHAPES))
_SETTING = re.compile("[A-Za-z_-]{2,}|[01]")  # under a name of reasoning: `yes`, `high` or `multi-hop`


class Normaliser:
    """Changes the fields of one file's records in place."""

    def __init__(self, *, need_answers: bool, answer_is_named: bool) -> None:
        self._need_answers, self._answer_is_named = need_answers, answer_is_named
        self._speller = AnswerSpeller()

    def normalise(self, fields: Fields, place: str, *, among_pairs: bool) -> None:
        """Respell a record whose fields' names pick its shape."""
        _unwrap_conversations(fields, place)
        _unwrap_question_and_answer(fields)
        if _shape_of(fields) is None or "rejected" in fields:
            asked: str | None = next((name for name in ("query", "problem") if name in fields), None)
            is_labelled = self._answer_is_named and "text" in fields
            asked = asked or ("text" if is_labelled and not first_of(fields, *QUESTIONS) else None)
            if asked and "question" not in fields:
                fields["question"] = fields.pop(asked)
        _join_conversation(fields)
        if "rejected" in fields:
            _complete_pair(fields, place, among_pairs=among_pairs)
        if fields.get("prompt", "") is None and "completion" in fields and self._need_answers:
            del fields["prompt"]
            if _shape_of(fields) is None and not first_of(fields, "text"):
                raise LeftOut("with a blank question")
        shape = _shape_of(fields)
        if shape is None and not self._need_answers and (asked := first_of(fields, *QUESTIONS[::2])):
            shape = Shape(asked, extras=CONTEXT_FIELDS)
        if shape and shape.prompt and _is_text(fields[shape.prompt]):
            self._spell_out_choice(fields, shape, place)
        if shape and "text" in fields and (not shape.beats_text or _lacks_its_text(fields, shape)):
            _text_as_context(fields, shape)
        if not shape or ("text" in fields and not shape.beats_text):
            return
        _complete_conversation(fields, shape, place)
        if shape.prompt not in (None, *CONVERSATIONS, "segments"):
            _complete_question(fields, shape, (*QUESTIONS, *CONTEXT_FIELDS), place)
            _attach_reasoning(fields, shape)

    def normalise_named(self, fields: Fields, prompt: str, answer: str | None, place: str) -> None:
        """Respell a record whose two fields are named. An answer that is an object or a list becomes JSON."""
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
        else:
            _complete_conversation(fields, Shape("<prompt>"), place)
        fields[prompt], value = fields.pop("<prompt>"), fields.pop("<answer>")
        if is_answer_turns(value):
            value = usual_turns(as_turns(value) or [], fields, place)
        else:
            takes_reasoning = not (is_missing(value) or isinstance(value, bytes))
            reasoning = _take_reasoning(fields, value, takes_reasoning)
            if reasoning or isinstance(value, list | dict) or as_turns(value):
                text = value if isinstance(value, str) else json_line(value, f"{place}: {answer!r}")
                value = [{"role": "assistant", "content": text} | reasoning]
        if answer and answer in named and self._need_answers:
            fields[answer] = value

    def _spell_out_choice(self, fields: Fields, shape: Shape, place: str) -> None:
        question, answer = fields[shape.required[0]], fields.get(shape.answer or "")
        keys = gather_choices(fields, question, answer)
        if shape.answer in (*ANSWERS, "<answer>") and shape.answer and "choices" in fields:
            fields["choices"] = with_named_keys(fields["choices"], keys, question, answer)
            fields[shape.answer] = self._speller.spelled(answer, fields["choices"], keys, question, place)


def _unwrap_conversations(fields: Fields, place: str) -> None:
    """Turn each conversation into a list of usual turns, also from JSON text or an object around it."""
    others = ("chosen", "rejected", "prompt", "completion", "input", "history", *MAY_BE_CONVERSATIONS)
    for name in (*CONVERSATIONS, *others):
        if is_missing(value := fields.get(name)) or (name in ("input", "completion") and _is_text(value)):
            continue
        parsed = structure(value)
        inside = isinstance(parsed, dict) and first_of(parsed, *CONVERSATIONS)
        if inside and (turns := as_turns(parsed[inside])):
            beside = {key: parsed[key] for key in ("tools", "system") if not is_missing(parsed.get(key))}
            fields |= {key: item for key, item in beside.items() if is_missing(fields.get(key))}
        elif name in CONVERSATIONS and isinstance(parsed, list):
            turns = parsed
        elif not (turns := as_turns(parsed if name == "contents" else value)):
            continue
        if name in MAY_BE_CONVERSATIONS:
            if first_of(fields, *CONVERSATIONS) or (name == "text" and len(turns) < 2):
                continue
            del fields[name]
            name = "messages"
        fields[name] = usual_turns(turns, fields, f"{place}: {name!r}")
    for name, usual in (("system", system_text), ("tools", usual_tools)):
        if name in fields:
            fields[name] = usual(fields[name])


def _unwrap_question_and_answer(fields: Fields) -> None:
    """Flatten ARC's question that holds its choices, SQuAD's answer spans, and xLAM's tool calls."""
    if isinstance(asked := structure(fields.get("question")), dict) and {"stem", "choices"} <= asked.keys():
        fields |= {"question": asked["stem"], "choices": asked["choices"]}
    if "answers" not in fields or first_of(fields, *ANSWERS):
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
    """Add to a conversation the first question and the last answer that it lacks, from other fields."""
    name = first_of(fields, *CONVERSATIONS)
    if not name or not (turns := as_turns(fields[name])):
        return
    del fields[name]
    spoken = [role_of(turn) for turn in turns]
    opening = spoken[:1] == ["system"]
    if "user" not in spoken[: opening + 1] and (asked := first_of(fields, *QUESTIONS, "input")):
        question = as_turns(fields[asked]) or [{"role": "user", "content": fields[asked]}]
        turns = [*turns[:opening], *question, *turns[opening:]]
        del fields[asked]
    if spoken[-1] != "assistant" and "chosen" not in fields and (answer := first_of(fields, *ANSWERS)):
        value = fields.pop(answer)
        turns = [*turns, *(as_turns(value) or [{"role": "assistant", "content": value}])]
    fields["messages" if "rejected" in fields else name] = turns


def _complete_pair(fields: Fields, place: str, *, among_pairs: bool) -> None:
    """Find the chosen answer and the prompt that go with a rejected one."""
    flags = () if among_pairs else _FLAGS  # there, 1 and True are answers like any other
    if not first_of(fields, "chosen") or str(fields["chosen"]).lower() in flags:
        turns, answer = as_turns(fields.get("messages")), first_of(fields, *ANSWERS)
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
    names = [name for name in (*QUESTIONS, "input", "messages", *CONTEXT_FIELDS) if name in fields]
    if asked := first_of(fields, *names):
        for blank in names[: names.index(asked)]:
            fields.pop(blank, None)
        if asked in CONTEXT_FIELDS[1:] and not _repeats_prompt(sides[0]):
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
    """Move a system turn that both answers share to `system`, or they would seem to repeat the prompt."""
    chosen, rejected = (as_turns(fields[name]) or [] for name in ("chosen", "rejected"))
    is_unasked = all([*map(role_of, side)] == ["system", "assistant"] for side in (chosen, rejected))
    if is_unasked and chosen[0] == rejected[0] and first_of(fields, *QUESTIONS, "input", "messages"):
        system = chosen[0].get("content", chosen[0].get("value"))
        fields |= {"system": system, "chosen": chosen[1:], "rejected": rejected[1:]}


def _begin_with_prompt(sides: tuple[Any, Any]) -> bool:
    """Whether the two sides are conversations that hold their own question."""
    return all(any(role_of(turn) == "user" for turn in as_turns(side) or ()) for side in sides)


def _repeats_prompt(answer: Any) -> bool:
    """Whether an answer is given as turns that open with the system's or the user's."""
    return role_of((as_turns(answer) or [{}])[0]) in ("system", "user")


def _likely_prompt(fields: Fields, sides: tuple[Any, Any]) -> str | None:
    """The field that seems to hold a pair's prompt, as it says more than the answers' common beginning."""
    shared = os.path.commonprefix(sides).strip() if all(map(_is_text, sides)) else ""  # noqa: RUF071
    for name, value in fields.items():
        if name in ("chosen", "rejected", "system", "tools") or (
            is_metadata(name) and folded(name) != "title"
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
    """Whether `text` is input that the instruction needs, and not a formatted copy of the example."""
    if shape.answer is None or first_of(fields, *CONTEXT_FIELDS):
        return False
    text, question, answer = (fields[name] for name in ("text", *shape.required))
    if not all(map(_is_text, (text, question, answer))):
        return False
    text, question, answer = map(squeezed, (text, question, answer))
    return question[:100] not in text and text not in question and not text.endswith(answer)


def _text_as_context(fields: Fields, shape: Shape) -> None:
    """Make `text` the question's context, unless it is a formatted copy of the question and answer."""
    if not isinstance(text := fields["text"], str):
        return
    parts = [
        turn.get("content", turn.get("value", "")) if isinstance(turn, dict) else turn
        for name in shape.required
        for turn in as_turns(fields[name]) or [fields[name]]
    ]
    if text.strip() and all(squeezed(part) in squeezed(text) for part in parts):
        return
    is_context = _is_text(fields[shape.required[0]]) and not first_of(fields, "context")
    fields["context" if is_context else "text (not read)"] = fields.pop("text")


def _complete_conversation(fields: Fields, shape: Shape, place: str) -> None:
    """Join the record's context to the first question of its conversation, and of any copy in its answers."""
    contexts = {name: fields[name] for name in _PASSAGES if name in fields and name not in shape.required}
    for name in shape.required if contexts else ():
        if not isinstance(turns := fields[name], list) or not (
            name == shape.prompt or _repeats_prompt(turns)
        ):
            continue
        first: Fields = next((turn for turn in turns if role_of(turn) == "user"), {})
        if key := first_of(first, "content", "value", "text"):
            shown = " ".join(str(turn.get(key)) for turn in turns if role_of(turn) in ("system", "user"))
            joined = contexts | {"question": first[key]}
            _complete_question(joined, Shape("question"), _PASSAGES, place, shown)
            first[key] = joined["question"]
            for read in contexts.keys() - joined.keys():
                fields.pop(read, None)


def _complete_question(
    fields: Fields, shape: Shape, others: tuple[str, ...], place: str, shown: str = ""
) -> None:
    """Join to the question any `others` that the record has, unless it or `shown` holds them already."""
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
        is_shown = all(squeezed(item) in squeezed(question + shown) for item in items)
        # Another question that holds this one is the same, in a template.
        if not is_shown and not (name in QUESTIONS and question.strip() in more):
            # A bare prompt ends where its completion begins.
            is_first = not shape.templated or name in ("instruction", "prompt")
            question = "\n\n".join(filter(None, [more, question] if is_first else [question, more]))
            del fields[name]
    fields[shape.required[0]] = question


def _attach_reasoning(fields: Fields, shape: Shape) -> None:
    """Make a plain answer the assistant's turn, if the record has reasoning to go with it."""
    answer = fields.get(shape.answer or "")
    is_plain = isinstance(answer, str | int | float) and not as_turns(answer)
    takes_reasoning = is_plain and shape.templated and not shape.rejected
    if shape.answer and (reasoning := _take_reasoning(fields, answer, takes_reasoning)):
        fields[shape.answer] = [{"role": "assistant", "content": str(answer)} | reasoning]


def _take_reasoning(fields: Fields, answer: Any, is_wanted: bool) -> Fields:
    """Remove the record's reasoning, and give it as a turn's field unless the answer holds it already."""
    name = first_of(fields, *REASONING)
    if not name or not _is_text(fields[name]) or _SETTING.fullmatch(fields[name].strip()):
        return {}
    if holds_reasoning(answer, fields[name]):
        del fields[name]
        return {}
    return {"reasoning_content": fields.pop(name)} if is_wanted else {}


def _shape_of(fields: Fields) -> Shape | None:
    """The first shape whose required fields all hold something."""
    fitting = _shapes_of(tuple(fields))
    return next((s for s in fitting if not any(is_missing(fields[name]) for name in s.required)), None)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not as_turns(value)


def squeezed(text: Any) -> str:
    """The text without its white space, which formatting may have changed."""
    return "".join(str(text).split())
