"""Encoding prompts: plain text, with token healing, and chats that are fitted into the context."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import ControlTokens, SamplingConfig
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.data.tokens import TextEncoder, begins_with_control_token
from gptcli.errors import InputError, notes
from gptcli.shell import quoted
from gptcli.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from gptcli.data.prompt_records import PromptRecord
    from gptcli.tokenizer.chat import ChatFormat

Messages = Sequence[dict[str, Any]]


class Prompt(NamedTuple):
    """A prompt as the model gets it. Token healing takes bytes off its end, for the model to draw again."""

    text: str
    tokens: list[int]
    end_ids: frozenset[int]  # the tokens that end a sample
    # With healing: the bytes that were taken off the end. What is drawn starts with them.
    unfinished: bytes = b""
    # The bytes of each token taken off, if any. They may be drawn again, beyond `max_tokens`.
    removed: tuple[bytes, ...] = ()
    # For healing.py: every way to take bytes off the end, and the log-probabilities of their endings.
    splits: tuple["Prompt", ...] = ()
    split_scores: tuple[np.ndarray, ...] = ()
    is_chat: bool = False

    def steps(self, unfinished: bytes) -> tuple[bytes, ...]:
        """The prompt's own next token, if any, while healing has the bytes `unfinished` left to draw.

        Any other beginning of `unfinished` leads to a spelling that the model never saw.
        """
        pieces = self.removed
        return tuple(piece for at, piece in enumerate(pieces) if b"".join(pieces[at:]) == unfinished)


def last_tokens(tokens: list[int], count: int, tokenizer: Tokenizer) -> list[int]:
    """A window of at most `count` tokens. A cut window keeps the BOS, if the tokenizer adds one."""
    if len(tokens) <= count:
        return tokens.copy()
    opening = tokenizer.prompt_prefix[: count - 1]
    first, *rest = opening + tokens[len(opening) - count :]
    return [tokenizer.as_first(first), *rest] if rest else [first]


def text_prompt(
    text: str | Example,
    checkpoint: Checkpoint,
    options: SamplingConfig,
    control_tokens: ControlTokens | None = None,
) -> Prompt:
    """The prompt for a text, or for a conversation from a file, which always goes through the template.

    `control_tokens` is the key of the `data` section.
    """
    if isinstance(text, str) and options.chat:
        text = Example(({"role": "user", "content": text},))
    if isinstance(text, Example):
        return fitted_chat(text, checkpoint, options, control_tokens)[1]
    if options.system is not None:
        raise InputError("--system is for a chat. Add --chat.")
    tokenizer = checkpoint.tokenizer
    end_ids = tokenizer.stop_ids
    if _is_formatted(text, tokenizer, control_tokens):
        tokens = TextEncoder(tokenizer, True).encode_prompt(text)
        with suppress(InputError):  # raw text needs no template
            end_ids = _end_ids(_chat_format(checkpoint), checkpoint)
    elif not (tokens := tokenizer.encode_prompt(text)):
        raise InputError("This model has no start token, so it needs a prompt.")
    elif checkpoint.documents == "line" and options.heal is not False and tokenizer.start_id is not None:
        return _line_prompt(text, tokenizer, checkpoint.arch.context)
    last = tokenizer.pieces[tokens[-1]] or b""
    spans_words = tokenizer.spans_words
    if options.heal or (spans_words and options.heal is None):
        kept = len(tokens) - (tokenizer.unsettled(tokens) if spans_words else 1)
        pieces = tuple(tokenizer.pieces[token] or b"" for token in tokens[kept:])
        if any(pieces) and (stem := tokens[:kept] or tokenizer.encode_prompt("")):
            return Prompt(text, stem, end_ids, b"".join(pieces), pieces if spans_words else ())
    if last == b" " and any(piece and len(piece) > 1 and piece[0] == 0x20 for piece in tokenizer.pieces):
        notes.warning(
            "The prompt ends in a space, but this model's words begin with theirs, so it may go astray. "
            "Drop the space, or add --heal."
        )
    return Prompt(text, tokens, end_ids)


def record_prompt(record: "PromptRecord", checkpoint: Checkpoint) -> Prompt:
    """The prompt of a record as training sees it: whole, with no healing and no system message added."""
    chat, options = record.prompt, SamplingConfig.model_construct()
    if isinstance(chat, str):
        return Prompt(chat, checkpoint.tokenizer.encode_prompt(chat), checkpoint.tokenizer.stop_ids)
    try:
        unbounded = replace(checkpoint, arch=replace(checkpoint.arch, context=sys.maxsize))
        return fitted_chat(chat, unbounded, options)[1]
    except InputError as error:
        raise InputError(f"{record.place}: {error}") from error


def _is_formatted(text: str, tokenizer: Tokenizer, control_tokens: ControlTokens | None) -> bool:
    """Whether a raw prompt spells out control tokens that are to be read as tokens."""
    if control_tokens is None:
        return begins_with_control_token(text, tokenizer)
    return bool(control_tokens) and any(name in text for name in tokenizer.control_names.values())


def _line_prompt(text: str, tokenizer: Tokenizer, context: int) -> Prompt:
    """The healed prompt for a model of names or other lines: it begins a line, and ends inside a word."""

    def split(tokens: list[int], rest: bytes) -> Prompt:
        return Prompt(
            text, tokenizer.encode_prompt("") + tokens, tokenizer.stop_ids, rest, (rest,) if rest else ()
        )

    tokens = tokenizer.encode(text)
    if not tokens or not (last := tokenizer.pieces[tokens[-1]]):
        return split(tokens, b"")
    splits = {last: split(tokens[:-1], last)}
    for place in range(max(len(text) - tokenizer.index.longest, 0), len(text)):
        rest = text[place:].encode(errors="replace")
        if rest not in splits and tokenizer.index.beginning_with(rest):
            splits[rest] = split(tokenizer.encode(text[:place]), rest)
    if len(splits) == len(tokenizer.index.beginning_with(last)) == 1:  # nothing to heal, as with characters
        return split(tokens, b"")
    fitting = tuple(each for each in splits.values() if len(each.tokens) <= context)
    return splits[last]._replace(splits=fitting if len(fitting) == len(splits) > 1 else ())


def fitted_chat(
    chat: Example,
    checkpoint: Checkpoint,
    options: SamplingConfig,
    control_tokens: ControlTokens | None = None,
    longest: int | None = None,
) -> tuple[Messages, Prompt]:
    """The messages that are kept, and their prompt.

    Over `longest` tokens, which is the context by default, the oldest turns go until an answer has room.
    The system message and the last question always stay.
    """
    if chat.has_tools and checkpoint.chat_template is not None:  # as in training and in eval
        template = ExampleEncoder(checkpoint.tokenizer, checkpoint.chat_template).tool_template
        checkpoint = replace(checkpoint, chat_template=template)

    def prompt_of(messages: Messages) -> Prompt:
        return chat_prompt(messages, checkpoint, options, chat.tools, chat.options, control_tokens)

    def since(start: int) -> Messages:
        return [*(each for each in chat.messages[:start] if each["role"] == "system"), *chat.messages[start:]]

    context, kept = checkpoint.arch.context, since(0)
    prompt = prompt_of(kept)
    questions = [at for at, message in enumerate(chat.messages) if message["role"] == "user"]
    if len(prompt.tokens) > (longest or context) and len(questions) > 1:
        room = prompt_room(options, context)
        dropped = bisect_left(
            questions, True, 1, len(questions) - 1, key=lambda at: len(prompt_of(since(at)).tokens) <= room
        )
        which = "turn is" if dropped == 1 else f"{dropped:,} turns are"
        notes.info(f"The context is full, so the oldest {which} forgotten.")
        prompt = prompt_of(kept := since(questions[dropped]))
    if len(prompt.tokens) > context:
        raise InputError(
            f"The message that begins {prompt.text[:40]!r} makes a prompt of {len(prompt.tokens):,} tokens, "
            f"but the model's context is {context:,}. Shorten it, or the system message."
        )
    return kept, prompt


def prompt_room(options: SamplingConfig, context: int) -> int:
    """The most tokens of a chat's prompt that leave room for its answer."""
    return context - (min(options.max_tokens, context // 2) if options.has_limit else context // 4)


def chat_prompt(
    messages: Messages,
    checkpoint: Checkpoint,
    options: SamplingConfig,
    tools: Messages = (),
    variables: dict[str, Any] | None = None,
    control_tokens: ControlTokens | None = None,
    *,
    continuing: bool = False,
) -> Prompt:
    """The prompt for the next answer or, if `continuing`, for the rest of the last message."""
    if checkpoint.chat_template is None:
        raise InputError(
            f"{checkpoint.source} has no chat template, so it only continues text. Leave out --chat "
            "and give it plain text, "
            f"or teach it to answer: gptcli train chats.jsonl --from {quoted(checkpoint.source)}"
        )
    keep_as_is = options.system is None or messages[0]["role"] == "system"
    system = [] if keep_as_is else [{"role": "system", "content": options.system}]
    try:
        chat = _chat_format(checkpoint, control_tokens is True)
        encode = chat.continuation if continuing else chat.prompt
        if not (tokens := encode([*system, *messages], tools, variables)):
            advice = "Give a prompt." if checkpoint.chat_template.strip() else "The template is empty."
            raise InputError(f"The chat template makes nothing of this message. {advice}")
    except InputError as error:
        if checkpoint.chat_template_file is None:
            raise
        raise InputError(f"{checkpoint.source}, in {checkpoint.chat_template_file}: {error}") from error
    return Prompt(messages[-1]["content"], tokens, _end_ids(chat, checkpoint), is_chat=True)


def _chat_format(checkpoint: Checkpoint, control_tokens: bool = False) -> "ChatFormat":
    from gptcli.tokenizer.chat import ChatFormat  # jinja2 is slow to import

    return ChatFormat(checkpoint.tokenizer, checkpoint.chat_template or "", control_tokens=control_tokens)


def _end_ids(chat: "ChatFormat", checkpoint: Checkpoint) -> frozenset[int]:
    return chat.stop_ids if checkpoint.answer_end is None else chat.stop_ids | {checkpoint.answer_end}
