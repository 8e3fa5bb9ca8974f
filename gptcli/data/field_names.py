"""The names that datasets give to questions, answers, reasoning, labels and metadata."""

import re
from functools import lru_cache

from gptcli.data.readers.records import folded

CONVERSATIONS = ("messages", "conversations", "conversation")
MAY_BE_CONVERSATIONS = ("contents", "chat", "dialog", "dialogue", "thread", "turns", "text")
QUESTIONS = ("instruction", "prompt", "question", "query", "problem")  # in the order that they are joined
ANSWERS = ("answer", "response", "completion", "output")
REASONING = ("reasoning_content", "reasoning", "thinking", "cot", "complex_cot", "chain_of_thought")


def _spellings(*adjectives: str) -> list[str]:
    nouns = (*ANSWERS, *CONVERSATIONS, "reply", "text")
    pairs = [(adjective, noun) for adjective in adjectives for noun in nouns]
    return [*(f"{a}_{noun}" for a, noun in pairs), *(f"{noun}_{a}" for a, noun in pairs)]


_CHOSEN, _REJECTED = ("chosen", "preferred", "accepted"), ("rejected", "dispreferred", "non_preferred")
SYNONYMS = {
    **dict.fromkeys([*_CHOSEN, *_spellings(*_CHOSEN, "good", "better")], "chosen"),
    **dict.fromkeys([*_REJECTED, *_spellings(*_REJECTED, "bad", "worse")], "rejected"),
    **dict.fromkeys(("contexts", "documents", "passages"), "context"),
    **dict.fromkeys(("system_message", "system_instruction"), "system"),
    **dict.fromkeys(("answer_key", "answerkey"), "answer"),
    "options": "choices",
}
# The names of a column beside `text` that suggest the text is to be answered or labelled, not continued.
_LABEL = re.compile(
    rf"(.*_)?({'|'.join(ANSWERS)}|labels?|category|class|intent|sentiment|emotion|target|summary|rejected)"
    "(_id|_text|_name)?"
)
_METADATA = re.compile(
    r"|unnamed.*|(.*_)?(id|idx|index|uuid|url|source|meta|metadata|title|author|date|time|timestamp|year|"
    r"lang|language|file|filename|path|page|chapter|count|length|tokens|license|split)"
)


@lru_cache(maxsize=64)
def label_names(names: tuple[str, ...]) -> list[str]:
    """The fields beside a text that may hold its label: by their names, or as the one other column."""
    others = [name for name in names if name != "text" and not is_metadata(name)]
    return [name for name in names if _LABEL.fullmatch(folded(name))] or others * (len(others) == 1)


def is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(folded(name)))
