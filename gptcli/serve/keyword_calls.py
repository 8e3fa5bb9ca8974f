"""Tool calls that name each argument apart, in Python as LFM2 does or in XML as Qwen3.5 does.

Each notation has a grammar that holds the arguments to their schema, and a reader that turns them into JSON.
Any value may be written as JSON. Texts, booleans and null may also be written in the notation's own way.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar
from urllib.parse import unquote

from gptcli.errors import InputError
from gptcli.generation.grammars import json_rule, matches_rule
from gptcli.generation.schemas import LARGEST_TEXT, CheckedSchema, with_moved_references

_ENFORCED = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$id"}
_ANY_KEY = ""  # stands for every key of a tool that lists none
_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class Value:
    """The values that one argument may have."""

    def __init__(self, schema: Any, arguments: dict[str, Any], where: str) -> None:
        """`arguments` is the schema of all the arguments, into which a `$ref` points."""
        branches = list(_branches(schema, arguments, set()))
        if "$ref" in json.dumps(schema):
            schema = schema | {"$defs": {"arguments": arguments}}
            schema = with_moved_references(schema, "#/$defs/arguments")
        self.json_rule = json_rule(schema, where)
        self.takes_any_text = {} in branches or {"type": "string"} in branches
        self.words = [word for branch in branches for word in _words(branch)]


class KeywordCall:
    """The calls of one tool. A subclass gives the notation."""

    NAME: ClassVar[re.Pattern[str]]  # finds a call's head, and the tool's name in that
    HEAD: ClassVar[str]
    KEY: ClassVar[str]
    SEPARATOR: ClassVar[str]
    END: ClassVar[str]

    def __init__(self, name: str, schema: dict[str, Any], strict: bool) -> None:
        where = f"The schema of the tool {name}"
        json_rule(schema, where)  # refuses what no notation can enforce
        checked = CheckedSchema(schema, where)
        checked.require_tags()
        whole = checked.schema
        top = _referred(whole, whole) if "$ref" in whole else whole
        if strict and (extra := top.keys() - _ENFORCED):
            raise InputError(
                f"{where} has {min(extra)} at its top, which cannot be enforced in this model's calls. "
                "Move it into a property."
            )
        others = top.get("additionalProperties", True)
        self._name, self._required = name, dict.fromkeys(top.get("required", ()), others)
        listed = top.get("properties", {})
        listed = listed | {key: each for key, each in self._required.items() if key not in listed}
        if odd := [key for key in listed if not re.fullmatch(r"(?![),])[^=\n]+", key)]:
            raise InputError(f"{where} has the key {odd[0]!r:.80}, which this model's calls cannot hold.")
        if not listed and "properties" not in top:
            listed = {_ANY_KEY: others}
        if sum("$ref" in json.dumps(each) for each in listed.values()) * len(str(whole)) > 4 * LARGEST_TEXT:
            raise InputError(f"{where} is too large for so many properties with a $ref. Use fewer.")
        self._values = {key: Value(each, whole, where) for key, each in listed.items() if each is not False}

    def rules(self, rule: str) -> list[str]:
        """The Lark rules for a call, of which `rule` is the whole. Arguments come in the schema's order."""
        separator = json.dumps(self.SEPARATOR) if self.SEPARATOR else ""
        head, end, count = json.dumps(self.HEAD.format(self._name)), json.dumps(self.END), len(self._values)
        # `first_N` and `next_N` are the arguments from number N on, with none before them or with some.
        rules = [
            f"{rule}: {head} {rule}_first_0",
            f"{rule}_first_{count}: {end}",
            f"{rule}_next_{count}: {end}",
        ]
        for number, (key, value) in enumerate(self._values.items()):
            own, following = f"{rule}_{number}", number + (key != _ANY_KEY)
            label = _json(self.KEY.format(key))
            if key == _ANY_KEY:
                before, after = self.KEY.split("{}")
                label = rf"/{before}[\w.-]+{after}/".replace("\n", r"\n")
            rules += [f"{own}: {label} {own}_value", *self._value_rules(f"{own}_value", value)]
            for place, lead in (("first", ""), ("next", separator)):
                skip = "" if key in self._required else f" | {rule}_{place}_{number + 1}"
                rules.append(f"{rule}_{place}_{number}: {lead} {own} {rule}_next_{following}{skip}")
        return rules

    def read_argument(self, text: str) -> tuple[str, int] | None:
        """The argument that opens `text`, as a member of a JSON object, and its length, once it ends."""
        raise NotImplementedError

    def _value_rules(self, rule: str, value: Value) -> list[str]:
        raise NotImplementedError

    def _value_of(self, key: str) -> Value:
        return self._values.get(key) or self._values[_ANY_KEY]


class PythonCall(KeywordCall):
    """A call such as `weather(city='Oslo', days=2)`."""

    NAME = re.compile(r"([\w.:/-]+)\(")
    HEAD, KEY, SEPARATOR, END = "{}(", "{}=", ", ", ")"

    _QUOTED = r"""'([^'\\]|\\['"\\nrt])*'"""
    _ESCAPES: ClassVar = {"n": "\n", "r": "\r", "t": "\t"}
    # A whole string, or else a character that nests or ends a value, or the quote of an unfinished string.
    _MARKS = re.compile(r"""(?s)"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][{},)"']""")

    def read_argument(self, text: str) -> tuple[str, int] | None:
        label, equals, _ = text.partition("=")
        start, depth = len(label) + len(equals), 0
        for mark in self._MARKS.finditer(text, start):
            if mark[0] in ("'", '"'):
                break
            depth += (mark[0] in ("[", "{")) - (mark[0] in ("]", "}"))
            if not depth and mark[0] in (",", ")"):
                key = label.removeprefix(self.SEPARATOR)
                return f"{_json(key)}: {self._as_json(text[start : mark.start()])}", mark.start()
        return None

    def _as_json(self, written: str) -> str:
        if written.startswith("'"):
            return _json(re.sub(r"\\(.)", lambda match: self._ESCAPES.get(match[1], match[1]), written[1:-1]))
        return {"True": "true", "False": "false", "None": "null"}.get(written, written)

    def _value_rules(self, rule: str, value: Value) -> list[str]:
        # Where `repr` has escapes that the reader lacks, JSON will do.
        words = [_json(repr(word)) for word in value.words if "\\" not in repr(word)]
        texts = [f"/{self._QUOTED}/"] * value.takes_any_text
        return [f"{rule}: {' | '.join([*words, *texts, value.json_rule])}"]


class XmlCall(KeywordCall):
    """A call such as `<function=weather> <parameter=city> Oslo </parameter> </function>`, in five lines."""

    NAME = re.compile(r"<function=([^>]+)>\n")
    HEAD, KEY, SEPARATOR, END = "<function={}>\n", "<parameter={}>\n", "", "</function>"

    _CLOSING = "</parameter>\n"
    _ARGUMENT = re.compile(rf"(?s)<parameter=([^\n]+)>\n(?:(.*?)\n)??{_CLOSING}")

    def read_argument(self, text: str) -> tuple[str, int] | None:
        if not (match := self._ARGUMENT.match(text)):
            return None
        return f"{_json(match[1])}: {self._as_json(match[2] or '', self._value_of(match[1]))}", match.end()

    def _as_json(self, written: str, value: Value) -> str:
        """The value as JSON. Texts have no quotes, so only the schema tells the text 5 from the number."""
        if (words := {str(word): word for word in value.words}).keys() & {written}:
            return _json(words[written])
        if not value.takes_any_text or (
            not written.startswith('"') and matches_rule(written, value.json_rule)
        ):
            return written
        return _json(written)

    def _value_rules(self, rule: str, value: Value) -> list[str]:
        if value.takes_any_text:
            return [rf'{rule}[lazy]: (ANY "\n")? {json.dumps(self._CLOSING)}']
        closing = f"\n{self._CLOSING}"
        words = [_json(f"{word}{closing}") for word in value.words if "</" not in str(word)]
        return [f"{rule}: {' | '.join([*words, f'{value.json_rule} {json.dumps(closing)}'])}"]


NOTATIONS: dict[str, type[KeywordCall]] = {"python": PythonCall, "xml": XmlCall}


def _branches(schema: Any, whole: dict[str, Any], seen: set[str]) -> Iterator[dict[str, Any]]:
    """The alternatives of a schema, with its references followed and its unions taken apart."""
    match {} if schema is True else schema:
        case {"$ref": target, **rest} if not rest and target not in seen:
            seen.add(target)
            yield from _branches(_referred(schema, whole), whole, seen)
        case {"anyOf": options, **rest} if not rest:
            for option in options:
                yield from _branches(option, whole, seen)
        case {
            "type": [*names],
        }:
            yield from (schema | {"type": name} for name in names)
        case dict(plain):
            yield plain


def _referred(schema: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """The schema that a `$ref` points to by the keys of objects, or else the schema itself."""
    with suppress(LookupError, TypeError):
        start, *keys = unquote(schema["$ref"]).split("/")
        found: Any = {"#": whole}[start]
        for key in keys:
            found = found[key.replace("~1", "/").replace("~0", "~")]
        if isinstance(found, dict):
            return found
    return schema


def _words(branch: dict[str, Any]) -> list[Any]:
    """The texts, booleans and null that an alternative lists by name."""
    kind = branch.get("type")
    if not branch.keys() - {"type"}:
        return [word for name, words in _WORDS.items() if kind in (None, name) for word in words]
    if branch.keys() - {"type"} not in ({"enum"}, {"const"}):
        return []
    kinds = {str: "string", bool: "boolean", type(None): "null"}
    listed = branch.get("enum", [branch.get("const")])
    return [word for word in listed if type(word) in kinds and kind in (None, kinds[type(word)])]


def _json(value: Any) -> str:
    """A value as JSON, and so a text as a literal of Lark, which must have DEL escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
