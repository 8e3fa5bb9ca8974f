"""Documents as token ids."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gptcli.data.examples import Document, Example, is_scored, text_of
from gptcli.errors import InputError, notes
from gptcli.tokenizer.base import Tokenizer

Stretches = list[tuple[str, bool]]  # pieces of a text, each with whether it is scored
SPELLED = "spelled control tokens"  # an oddity, as are the things that a chat template may drop


class Marked(NamedTuple):
    """Tokens, of which only some are to be predicted."""

    tokens: np.ndarray
    scored: np.ndarray  # bool; never the first, which nothing predicts


class Encoded(NamedTuple):
    marked: Marked
    stretches: Stretches  # the same as text, with control tokens spelled out
    oddities: set[str]  # for `warnings_of`


def document_opening(tokenizer: Tokenizer, *, first: bool) -> list[int]:
    token = tokenizer.start_id if first else tokenizer.end_id
    return [] if token is None else [token]


def begins_with_control_token(text: str, tokenizer: Tokenizer) -> bool:
    """Such a text is formatted for the model already, and does not merely mention the token."""
    return text.lstrip().startswith(tuple(tokenizer.control_names.values()))


def warnings_of(oddities: Mapping[str, int]) -> Iterator[str]:
    """Each has the number of examples that show it, or 0 if they were not counted."""
    for oddity, count in sorted(oddities.items()):
        if oddity == SPELLED:
            yield (
                "The text spells out control tokens of the model, and they are read as ordinary characters. "
                "To read each as its one token: --set data.control_tokens=true"
            )
        else:
            examples = f"{count:,} example{'s' * (count > 1)}" if count else "some examples"
            if oddity == "end token":
                yield f"The chat template has no end token in {examples}, so they do not teach when to stop."
            else:
                yield f"The chat template drops the {oddity} of {examples}."


class TextEncoder:
    """A tokenizer for data. With `control_tokens`, those that a text spells out are read as tokens."""

    def __init__(self, tokenizer: Tokenizer, control_tokens: bool = False) -> None:
        self.tokenizer = tokenizer
        self._reads_controls = control_tokens
        self._controls = {spelling: token for token, spelling in tokenizer.control_names.items()}
        spellings = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(spellings)
        self._longest = max(map(len, self._controls), default=0)
        self._warned = False

    def misses_controls(self, text: str) -> bool:
        return not self._reads_controls and bool(self._control.search(text))

    def segments(self, chunks: Iterable[str]) -> Iterator[str]:
        """As the tokenizer's, but never cut inside a control token."""
        if not self._reads_controls:
            yield from self.tokenizer.segments(chunks)
            return
        waiting = ""
        for segment in self.tokenizer.segments(chunks):
            tail = max(len(waiting) - self._longest, 0)
            for match in self._control.finditer(waiting[tail:] + segment[: self._longest]):
                if (over := tail + match.end() - len(waiting)) > 0 and tail + match.start() < len(waiting):
                    waiting, segment = waiting + segment[:over], segment[over:]
                    break
            if waiting and len(segment) >= self._longest:
                yield waiting
                waiting = ""
            waiting += segment
        if waiting:
            yield waiting

    def encode_segment(self, text: str, *, first: bool) -> np.ndarray:
        if not self._reads_controls:
            return self.tokenizer.encode_array(text, first=first)
        ids, done = [], 0
        for match in self._control.finditer(text):
            if match.start() > done:
                ids += self.tokenizer.encode_segment(text[done : match.start()], first=first and not done)
            ids.append(self._controls[match[0]])
            done = match.end()
        if done < len(text):
            ids += self.tokenizer.encode_segment(text[done:], first=first and not done)
        return np.array(ids, np.uint32)

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """One text, with a warning the first time that a control token in it is read as characters."""
        for index, segment in enumerate(self.segments(chunks)):
            if not self._warned and self.misses_controls(segment):
                self._warned = True
                notes.warning(*warnings_of({SPELLED: 0}))
            yield self.encode_segment(segment, first=not index)

    def encode_prompt(self, text: str) -> list[int]:
        """As the tokenizer's, with one BOS also where the text spells it."""
        if not text:
            return self.tokenizer.encode_prompt("")
        segments = enumerate(self.segments([text]))
        ids = [token for at, part in segments for token in self.encode_segment(part, first=not at).tolist()]
        prefix = self.tokenizer.prompt_prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def spell(self, tokens: Iterable[int]) -> str:
        """The text of tokens, with the names of control tokens."""
        names, pieces = self.tokenizer.control_names, self.tokenizer.pieces
        spelled = (pieces[token] or names.get(token, "").encode() for token in tokens)
        return b"".join(spelled).decode(errors="replace")


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer, chat_template: str | None, control_tokens: bool = False) -> None:
        from gptcli.tokenizer.chat import DEFAULT_TEMPLATE, ChatFormat  # jinja2 is slow to import

        self._tokenizer = tokenizer
        self._text = TextEncoder(tokenizer, control_tokens)
        self.template = chat_template or DEFAULT_TEMPLATE
        self._chat = ChatFormat(tokenizer, self.template, control_tokens=control_tokens)
        self._told: set[str] = set()

    def encode(self, document: Example | Iterable[str]) -> Marked:
        """Of a preference pair, the chosen side. Plain text among examples is all answer."""
        marked, _, oddities = self.describe(document if isinstance(document, Example) else "".join(document))
        for warning in warnings_of(dict.fromkeys(oddities - self._told, 0)):
            notes.warning(warning)
        self._told |= oddities
        return marked

    def describe(self, document: Document) -> Encoded:
        """As `encode`, with the text too. It leaves any warning to the caller."""
        oddities = {SPELLED} if self._text.misses_controls(text_of(document)) else set()
        if isinstance(document, str):
            tokens, scored, stretches = self._untemplated([(document, True)])
        elif not document.templated:
            parts = [(turn["content"], is_scored(turn)) for turn in document.messages]
            tokens, scored, stretches = self._untemplated(parts)
        else:
            try:
                rendered = self._chat.render(list(document.messages), document.tools, document.options)
            except InputError as error:  # examples are shuffled by now, so only its words can locate it
                asked = next((turn["content"] for turn in document.messages if turn["role"] == "user"), "")
                raise InputError(f"{error} The example's first question begins {asked[:80]!r}.") from error
            tokens, scored = self._chat.encode(rendered.stretches)
            stretches = rendered.readable()
            oddities |= rendered.dropped
        marks = np.array(scored, dtype=np.bool_)
        marks[:1] = False
        return Encoded(Marked(np.array(tokens, dtype=np.int64), marks), stretches, oddities)

    def _untemplated(self, parts: Stretches) -> tuple[list[int], list[bool], Stretches]:
        """The texts in a row, and then the end token."""
        tokenizer = self._tokenizer
        prompt, parts = ("", parts) if not parts or parts[0][1] else (parts[0][0], parts[1:])
        # The prompt is encoded alone, as it will be when the model is asked to complete it.
        opening = tokenizer.prompt_prefix if prompt else tokenizer.encode_prompt("")
        tokens = opening + self._ids(prompt, first=True)
        if opening and tokens[len(opening) : 2 * len(opening)] == opening:  # the text spells it already
            tokens, opening = tokens[len(opening) :], []
        if parts and (count := tokenizer.unsettled(tokens)):  # healing will have the model write these again
            again = tokenizer.decode(tokens[-count:])
            parts = [(again + parts[0][0], parts[0][1]), *parts[1:]]
            tokens = tokens[:-count] or tokenizer.encode_prompt("")
            stretches = [(self._text.spell(tokens), False), *parts]
        else:
            stretches = [(self._text.spell(opening) + prompt, False), *parts]
        scored = [False] * len(tokens)
        for index, (text, is_answer) in enumerate(parts):
            ids = self._ids(text, first=not prompt and not index)
            if index == len(parts) - 1 and is_answer and not (ids and ids[-1] in tokenizer.stop_ids):
                ending = document_opening(tokenizer, first=False)
                ids += ending
                stretches[-1] = (text + self._text.spell(ending), True)
            tokens += ids
            scored += [is_answer] * len(ids)
        return tokens, scored, [stretch for stretch in stretches if stretch[0]]

    def _ids(self, text: str, *, first: bool) -> list[int]:
        ids: list[int] = []
        for index, segment in enumerate(self._text.segments([text])):
            ids += self._text.encode_segment(segment, first=first and not index).tolist()
        return ids
