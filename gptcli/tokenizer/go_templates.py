"""Rendering Ollama's Go templates, for chats without tools.

A template is translated to Jinja, so that it runs within the limits of the one sandbox.
"""

import json
import re
from typing import Any

from gptcli.errors import InputError
from gptcli.tokenizer.chat_sandbox import LONGEST_TEMPLATE, render
from gptcli.tokenizer.chat_separators import Prompter

_STRING = r'"(?:[^"\\]|\\.)*+"|`[^`]*+`'
_ACTION = re.compile(rf"\{{\{{(-\s)?\s*+(/\*.*?\*/|(?:{_STRING}|[^\"`{{}}])*?)(\s-)?\}}\}}", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|:=|[=,|(]|\)[\w.]*|[^\s=:,|()]+")
_OPERATORS = {
    "and": "and",
    "or": "or",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "print": "~",
}
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_DATES = ("currentDate", "yesterdayDate")
_ANSWER = "gptcliAnswer"


def go_prompter(template: str) -> Prompter:
    if len(template) > LONGEST_TEMPLATE:
        raise InputError(f"it is longer than the limit of {LONGEST_TEMPLATE:,} characters.")
    takes_messages = ".Messages" in template
    try:
        jinja = _Translator().translate(template + "{{ .Response }}" * (".Response" not in template))
    except (ValueError, LookupError, RecursionError) as error:
        raise InputError("it is not a Go template that gptcli can read.") from error

    def fill(**fields: Any) -> str:
        return render(jinja, {"dot0": {"System": "", "Prompt": "", "Response": "", "Tools": []} | fields})

    def whole(messages: list[dict[str, str]]) -> str:
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        return fill(System=system, Messages=[{"Role": m["role"], "Content": m["content"]} for m in messages])

    def by_turns(messages: list[dict[str, str]]) -> str:
        """An older template writes one question and its answer. The last stops where that would begin."""
        turns: list[dict[str, str]] = [{}]
        for message in messages:
            field = {"system": "System", "user": "Prompt"}.get(message["role"], "Response")
            if "Response" in turns[-1] or (field == "System" and turns[-1]):
                turns.append({})
            turns[-1][field] = message["content"]
        turns[-1]["Response"] = _ANSWER
        return "".join(fill(**turn) for turn in turns).partition(_ANSWER)[0]

    return whole if takes_messages else by_turns


class _Translator:
    """Go's dot is a variable for each depth of block, and its variables lie in one namespace."""

    def __init__(self) -> None:
        self._blocks: list[tuple[str, int]] = []  # what closes each open block, and the dot around it
        self._dot = 0

    def translate(self, template: str) -> str:
        pieces, done, trims = ["{% set vars = namespace() %}"], 0, False
        while (start := template.find("{{", done)) >= 0:
            if not (action := _ACTION.match(template, start)):
                raise ValueError("an action is not closed")
            text = template[done:start]
            text = text.lstrip(" \t\r\n") if trims else text
            pieces += [_literal(text.rstrip(" \t\r\n") if action[1] else text)]
            if not action[2].startswith("/*"):
                pieces.append(self._action(_TOKEN.findall(action[2])))
            done, trims = action.end(), bool(action[3])
        return "".join([*pieces, _literal(template[done:].lstrip(" \t\r\n") if trims else template[done:])])

    def _action(self, tokens: list[str]) -> str:
        match tokens:
            case ["if", *condition]:
                self._blocks.append(("{% endif %}", self._dot))
                return f"{{% if {self._pipeline(condition)} %}}"
            case ["else", "if", *condition]:
                self._dot = self._blocks[-1][1]
                return f"{{% elif {self._pipeline(condition)} %}}"
            case ["else"]:
                self._dot = self._blocks[-1][1]
                return "{% else %}"
            case ["end"]:
                closing, self._dot = self._blocks.pop()
                return closing
            case ["with", *given]:
                value, dot = self._pipeline(given), self._open("{% endif %}")
                return f"{{% set {dot} = {value} %}}{{% if {dot} %}}"
            case ["range", *given]:
                cut = given.index(":=") + 1 if ":=" in given else 0
                items, dot = self._pipeline(given[cut:]), self._open("{% endfor %}")
                named = zip(reversed(given[:cut:2]), (dot, "loop.index0"), strict=False)
                settings = "".join(f"{{% set {self._operand(name)} = {value} %}}" for name, value in named)
                return f"{{% for {dot} in {items} %}}{settings}"
            case ["break" | "continue" as word]:
                return f"{{% {word} %}}"
            case [name, ":=" | "=", *given]:
                return f"{{% set {self._operand(name)} = {self._pipeline(given)} %}}"
        return f"{{{{ {self._pipeline(tokens)} }}}}"

    def _open(self, closing: str) -> str:
        self._blocks.append((closing, self._dot))
        self._dot = len(self._blocks)
        return f"dot{self._dot}"

    def _pipeline(self, tokens: list[str]) -> str:
        """Translate up to a closing bracket, and take what was translated out of `tokens`."""
        piped: list[str] = []
        while tokens and tokens[0][0] != ")":
            function = tokens.pop(0) if tokens[0].isalpha() and tokens[0] not in _CONSTANTS else None
            arguments = []
            while tokens and tokens[0][0] not in ")|":
                token = tokens.pop(0)
                inner = f"({self._pipeline(tokens)}){_fields(tokens.pop(0)[1:])}" if token == "(" else None
                arguments.append(inner or self._operand(token))
            piped = [_call(function, arguments + piped) if function else arguments[0]]
            if tokens[:1] == ["|"]:
                tokens.pop(0)
        return piped[0]

    def _operand(self, token: str) -> str:
        if token[0] in '"`':
            # Go's escapes are Python's.
            escaped = token[1:-1].encode("latin-1", "backslashreplace")
            return _string(token[1:-1] if token[0] == "`" else escaped.decode("unicode_escape"))
        if token[0] not in ".$":
            return _CONSTANTS.get(token) or (_call(token, []) if token in _DATES else str(int(token)))
        name, dot, fields = token.partition(".")
        owner = {"": f"dot{self._dot}", "$": "dot0"}.get(name) or f"vars.go_{name[1:]}"
        return owner + _fields(dot + fields)


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "eq", [first, *others]:
            return f"({first} in [{', '.join(others)}])"
        case "not", [value]:
            return f"(not {value})"
        case "len", [value]:
            return f"({value} | length)"
        case "index", [value, *keys]:
            return value + "".join(f"[{key}]" for key in keys)
        case "slice", [value, start, *stop]:
            return f"{value}[{start}:{''.join(stop)}]"
        case _ if function in _OPERATORS:
            return "(" + f" {_OPERATORS[function]} ".join(arguments) + ")"
    # Such functions as `json` stand in the branches for tools, which are never taken.
    return f"raise_exception({_string(f'It calls {function}, which is not implemented.')})"


def _fields(path: str) -> str:
    return "".join(f"[{_string(name)}]" for name in path.split(".") if name)


def _literal(text: str) -> str:
    return f"{{{{ {_string(text)} }}}}" if text else ""


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
