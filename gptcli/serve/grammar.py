"""The grammar that constrains a chat's answer to text, JSON or tool calls, and the matching parser."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gptcli.generation.grammars import json_rule
from gptcli.generation.markers import PYTHON_TAG
from gptcli.generation.schemas import with_moved_references
from gptcli.serve.answers import END_THINK, THINK, AnswerParser, Thinking
from gptcli.serve.errors import blaming
from gptcli.serve.keyword_calls import NOTATIONS, KeywordCall
from gptcli.tokenizer.chat_tools import CallFormat

Schema = dict[str, Any]


class Signature(NamedTuple):
    """A tool that may be called."""

    name: str
    parameters: Schema
    param: str  # the parameters' path in the request
    strict: bool


@dataclass(frozen=True)
class AnswerForm:
    """The form of an answer: optional reasoning, and then text, JSON or tool calls."""

    controls: Mapping[str, int]  # the control tokens that a sample's text hides
    thinking: Thinking
    schema: Schema | None
    calls: CallFormat | None  # None: the model has been shown no tools
    tools: list[Signature]
    required: bool
    parallel: bool

    @property
    def is_free(self) -> bool:
        return self.schema is None and self.calls is None

    @property
    def tags(self) -> dict[int, str]:
        """The markers that the parser looks for, by id, since a sample's text hides them."""
        tags = (THINK, END_THINK, self.calls.tag if self.calls and self.tools else "")
        return {self.controls[tag]: tag for tag in tags if tag in self.controls}

    def parser(self) -> AnswerParser:
        calls, thinking = self.calls, self.thinking
        if calls is None or not self.tools:
            return AnswerParser(thinking=thinking)
        if self.schema is None and calls.tag:
            return AnswerParser(thinking=thinking, tag=calls.tag, keywords=self._keywords)
        # Inside JSON, a tag is just text.
        heads = [calls.head(tool.name) for tool in self.tools] if self._is_ambiguous else [calls.tag or "{"]
        return AnswerParser(thinking=thinking, heads=heads, keywords=self._keywords)

    def lark(self) -> str:
        """The grammar, in llguidance's dialect of Lark."""
        answers, rules = [], [r"ANY: /(?s:.*)/", r"GAP: /[ \n]{1,4}/"]
        if not self.required:
            answers.append("content")
            rules += self._content_rules()
        if self.calls and self.tools:
            answers.append("calls")
            rules += self._call_rules(self.calls)
        thought = {"begun": "thought", "allowed": "(think thought)?", "off": ""}[self.thinking]
        if thought:
            # A lazy rule ends at its first match, where free text would otherwise swallow the tag.
            rules += [
                f"think: think_text{self._or_token(THINK, '')}",
                f"think_text[lazy]: {json.dumps(THINK)}",
                f"thought: (thought_text{self._or_token(END_THINK, 'ANY')}) GAP?",
                f"thought_text[lazy]: ANY {json.dumps(END_THINK)}",
            ]
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])

    @property
    def _is_ambiguous(self) -> bool:
        """Whether an answer that starts with a brace may be either a call or JSON content."""
        return self.schema is not None and not self.required and not (self.calls and self.calls.tag)

    @cached_property
    def _keywords(self) -> dict[str, KeywordCall]:
        """Each tool's calls, by its name. Empty if the model writes calls as JSON."""
        found = {}
        if self.calls and (notation := NOTATIONS.get(self.calls.notation)):
            for tool in self.tools:
                with blaming(tool.param):
                    found[tool.name] = notation(tool.name, tool.parameters, tool.strict)
        return found

    def _content_rules(self) -> list[str]:
        """The rules for content: JSON, or else any text that cannot be taken for a call."""
        if self.schema is not None:
            with blaming("response_format"):
                return [f"content: {json_rule(self.schema, 'The JSON schema')}"]
        assert self.calls is not None
        if not self.calls.tag:
            return [r"content: /(\s*[^{\s](?s:.*))?/"]
        if self.tools:
            return ["content: ANY"]
        return ["content: TEXT", f"TEXT: ANY & ~(ANY {json.dumps(self.calls.tag)} ANY)"]

    def _call_rules(self, calls: CallFormat) -> list[str]:
        options, rules = [], []
        for number, (name, schema, param, _) in enumerate(self.tools):
            rule = f"tool_{number}"
            if self._keywords:
                options.append(rule)
                rules += self._keywords[name].rules(rule)
                continue
            if self._is_ambiguous:  # the lexer cannot go back, so both must be JSON from the first brace on
                schema = _whole_call(name, calls.arguments_key, schema)
                options.append(rule)
            else:
                options.append(f'{json.dumps(calls.head(name))} {rule} "}}"')
            with blaming(param):
                rules.append(f"{rule}: {json_rule(schema, f'The schema of the tool {name}')}")
        rules.append(f"call: {' | '.join(options)}")
        if not calls.tag:
            opening = f"<[{self.controls[PYTHON_TAG]}]>?" if PYTHON_TAG in self.controls else ""
        elif self.required or self.schema is not None:
            opening = self._literal(calls.opening)
        else:
            rules.append(f"lead[lazy]: ANY {json.dumps(calls.tag)}")
            rest = self._literal(calls.opening.removeprefix(calls.tag))
            opening = f"(lead{self._or_token(calls.tag, 'ANY')}) {rest}"
        is_parallel = self.parallel and calls.between is not None
        more = f"({self._literal(calls.between or '')} call)*" if is_parallel else ""
        closing = self._literal(calls.closing)
        if is_parallel and (gap := re.match(re.escape(calls.closing) + r"\s+", calls.between or "")):
            closing = f"({closing} | {self._literal(gap[0])})"  # or a line break would force another call
        return [*rules, f"calls: {opening} call {more} {closing}"]

    def _or_token(self, tag: str, before: str) -> str:
        return f" | {before} <[{self.controls[tag]}]>" if tag in self.controls else ""

    def _literal(self, text: str) -> str:
        """The Lark for a template's own text, in which control tokens are matched by id."""
        spelled = sorted((each for each in self.controls if each in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, spelled))})", text) if spelled else [text]
        return " ".join(f"<[{self.controls[p]}]>" if p in spelled else json.dumps(p) for p in parts if p)


def _whole_call(name: str, key: str, arguments: Schema) -> Schema:
    """The schema of a call with its name. References within the arguments' schema move down with it."""
    properties = {"name": {"const": name}, key: with_moved_references(arguments, f"#/properties/{key}")}
    return {
        "type": "object",
        "properties": properties,
        "required": ["name", key],
        "additionalProperties": False,
    }
