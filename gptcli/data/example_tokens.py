"""Examples as token ids, each with its answers marked."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gptcli.config.schema import ControlTokens
from gptcli.data.examples import Document, Example, text_of
from gptcli.data.tokens import Marked, TextEncoder
from gptcli.errors import InputError
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.messages import is_scored

if TYPE_CHECKING:
    from gptcli.tokenizer.chat import Rendered
    from gptcli.tokenizer.chat_training import ChatTraining

TEXT_WINDOW = 512  # for a pretrained model, whose own context would cost far more; and the least for examples

Stretches = list[tuple[str, bool]]  # pieces of a text, each with whether it is scored


class Encoded(NamedTuple):
    """One tokenized sequence, with its text and the document that it comes from."""

    marked: Marked
    stretches: Stretches  # the same as text, with control tokens spelled out
    shows: Document  # all of an example, or the part of it that is in this sequence

    @property
    def length(self) -> int:
        """The context that the sequence needs. Its last scored token is only a target."""
        return int(np.flatnonzero(self.marked.scored).max(initial=0))


class ExampleEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_template: str | None,
        control_tokens: ControlTokens = False,
        answer_end: int | None = None,
    ) -> None:
        """`answer_end` is the token that is predicted in the place of the template's own end token."""
        self.answer_end = answer_end
        self.tokenizer, self._template, self.control_tokens = tokenizer, chat_template, control_tokens
        self.text = TextEncoder(tokenizer, control_tokens)
        self.text_window: int | None = TEXT_WINDOW  # for a plain text among the examples
        self.whole_texts = False  # the texts are formatted examples, which only the context may cut

    @cached_property
    def template(self) -> str:
        from gptcli.tokenizer.chat import DEFAULT_TEMPLATE  # jinja2 is slow to import

        return self._template or DEFAULT_TEMPLATE

    @cached_property
    def chat(self) -> "ChatTraining":
        return self._format(self.template)

    @cached_property
    def tool_template(self) -> str:
        """The template, extended if it would drop tools. It writes other conversations the same."""
        from gptcli.tokenizer.chat_tools import answer_with_calls, with_own_calls, with_tools_as_text

        template = with_own_calls(self.tokenizer, self.template)
        return template if answer_with_calls(self._format(template), 1) else with_tools_as_text(template)

    def chat_for(self, example: Example) -> "ChatTraining":
        return self._tool_chat if example.has_tools else self.chat

    def sequences(self, document: Document) -> list[Encoded]:
        """The document's sequences: usually one, and of a pair its chosen side. Plain text is all scored.

        There are several where the template would not show each answer as it is asked for in a chat.
        """
        if isinstance(document, str) or not document.templated:
            return [self.whole(document)]
        try:
            chat = self.chat_for(document)
            found = chat.sequences(list(document.messages), document.tools, document.options)
        except InputError as error:
            raise _with_first_words(error, document) from error
        return [
            self._encoded(each.rendered, replace(document, messages=tuple(each.messages))) for each in found
        ]

    def single(self, document: Document) -> Encoded:
        """The example as one sequence, as a side of a preference pair has to be."""
        first, *others = self.sequences(document)
        return self.whole(document) if others else first

    def whole(self, document: Document) -> Encoded:
        """The example as the template writes all of it."""
        if isinstance(document, str):
            return self._untemplated([(document, True)], document)
        if not document.templated:
            return self._untemplated([(t["content"], is_scored(t)) for t in document.messages], document)
        try:
            rendered = self.chat_for(document).render(
                list(document.messages), document.tools, document.options
            )
        except InputError as error:
            raise _with_first_words(error, document) from error
        return self._encoded(rendered, document)

    def targets(self, tokens: np.ndarray) -> np.ndarray:
        """The tokens as targets, with `answer_end` in the place of the template's end tokens."""
        if self.answer_end is None:
            return tokens
        return np.where(np.isin(tokens, list(self.chat.stop_ids)), self.answer_end, tokens)

    def misses_controls(self, document: Document) -> bool:
        """Whether a document spells out a control token that is read as characters."""
        is_message = isinstance(document, Example) and document.templated
        reads = self.control_tokens is True if is_message else self.text.reads_controls
        return not reads and self.text.has_controls(text_of(document))

    @cached_property
    def _tool_chat(self) -> "ChatTraining":
        return self._format(self.tool_template)

    def _format(self, template: str) -> "ChatTraining":
        from gptcli.tokenizer.chat_training import ChatTraining

        return ChatTraining(self.tokenizer, template, control_tokens=self.control_tokens is True)

    def _encoded(self, rendered: "Rendered", example: Example) -> Encoded:
        return Encoded(_marked(*self.chat.encode(rendered.stretches)), rendered.readable(), example)

    def _untemplated(self, parts: Stretches, document: Document) -> Encoded:
        """Encode the texts in a row with no template, and then the end token."""
        tokenizer, encoder = self.tokenizer, self.text
        prompt, parts = ("", parts) if not parts or parts[0][1] else (parts[0][0], parts[1:])
        # The prompt is encoded alone, as it will be when the model is asked to complete it.
        opening = tokenizer.prompt_prefix if prompt else tokenizer.encode_prompt("")
        tokens = opening + encoder.encode(prompt)
        if opening and tokens[len(opening) : 2 * len(opening)] == opening:  # the text spells it already
            tokens, opening = tokens[len(opening) :], []
        elif parts and not prompt:
            parts = [(encoder.without_start(parts[0][0], opening), True), *parts[1:]]
        if parts and (count := tokenizer.unsettled(tokens)):  # healing will have the model write these again
            again = tokenizer.decode(tokens[-count:])
            parts = [(again + parts[0][0], parts[0][1]), *parts[1:]]
            tokens = tokens[:-count] or tokenizer.encode_prompt("")
            stretches = [(encoder.spell(tokens), False)]
        else:
            stretches = [(encoder.spell(opening) + prompt, False)]
        scored = [False] * len(tokens)
        for index, (text, is_answer) in enumerate(parts):
            is_end = index == len(parts) - 1 and is_answer
            text = encoder.without_end(text) if is_end else text
            ids = encoder.encode(text, first=not prompt and not index)
            if is_end and tokenizer.end_id is not None and not (ids and ids[-1] in tokenizer.stop_ids):
                ids.append(tokenizer.end_id)
                text += encoder.spell(ids[-1:])
            tokens += ids
            scored += [is_answer] * len(ids)
            stretches.append((text, is_answer))
        return Encoded(_marked(tokens, scored), [stretch for stretch in stretches if stretch[0]], document)


def _marked(tokens: list[int], scored: list[bool]) -> Marked:
    marks = np.array(scored, dtype=np.bool_)
    marks[:1] = False
    return Marked(np.array(tokens, dtype=np.int64), marks)


def _with_first_words(error: InputError, example: Example) -> InputError:
    """The error with the example's first words, since shuffling has lost its file and line."""
    asked = next((turn["content"] for turn in example.messages if turn["role"] == "user"), "")
    return InputError(f"{error} The example's first question begins {asked[:80]!r}.")
