"""A chat template reduced to the texts that it puts between messages.

In that form a template goes from Jinja to Ollama's Go and back, without a translation of its logic.
"""

import json
import re
from collections.abc import Callable, Iterable
from itertools import pairwise

from gptcli.errors import InputError
from gptcli.tokenizer.chat_sandbox import render

# The text between two roles. "start" and "end" stand for the prompt's edges.
Separators = dict[tuple[str, str], str]
Prompter = Callable[[list[dict[str, str]]], str]  # writes a conversation, and opens the next answer

_MESSAGE = re.compile(r"gptcliMessage\d")
# Trial conversations, with each role after each other. Every template must manage the first two.
_CONVERSATIONS = (
    ["user"],
    ["user", "assistant", "user", "assistant", "user"],
    ["system", "user", "assistant", "user"],
    ["assistant", "user"],  # as when Ollama cuts the start of a long chat
    ["system", "assistant", "user"],
    ["user", "assistant", "system", "user"],
    ["user", "system", "user"],
)


def jinja_prompter(template: str, roles: dict[str, str]) -> Prompter:
    variables = {"add_generation_prompt": True, "tools": None, "documents": None} | roles
    return lambda messages: render(template, variables | {"messages": messages})


def find_separators(prompt: Prompter) -> Separators | None:
    """The separators, or None if the template does not write each turn in the same way."""
    separators: Separators = {}
    for number, roles in enumerate(_CONVERSATIONS):
        contents = [f"gptcliMessage{index}" for index in range(len(roles))]
        try:
            text = prompt([{"role": role, "content": contents[index]} for index, role in enumerate(roles)])
        except InputError:  # the template forbids this order of roles
            if number < 2:
                raise
            continue
        pairs, between = list(pairwise(["start", *roles, "end"])), _MESSAGE.split(text)
        found = dict(zip(pairs, between, strict=False)) | separators
        if _MESSAGE.findall(text) == contents and [found[pair] for pair in pairs] == between:
            separators = found
        elif number < 2:
            return None
    return separators


def as_jinja(separators: Separators, endings: Iterable[str]) -> str:
    """A template with these separators. A last answer ends with the first of `endings` that follows one."""
    following = separators["assistant", "user"]
    ends = [following.index(ending) + len(ending) for ending in endings if ending in following]
    table = {f"{before} {role}": text for (before, role), text in separators.items()}
    table["assistant end"] = following[: min(ends, default=len(following))]
    return (
        f"{{% set between = {json.dumps(table, ensure_ascii=False)} %}}"
        "{% set last = namespace(role='start') %}"
        "{% for message in messages %}"
        "{% set pair = last.role ~ ' ' ~ message.role %}"
        "{% if pair not in between %}{{ raise_exception('It cannot write the roles ' ~ pair) }}{% endif %}"
        "{{ between[pair] ~ message.content }}{% set last.role = message.role %}"
        "{% endfor %}"
        "{% if add_generation_prompt or last.role == 'assistant' %}"
        "{{ between[last.role ~ ' end'] }}{% endif %}"
    )
