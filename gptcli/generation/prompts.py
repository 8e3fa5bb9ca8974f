"""From a prompt's text to the tokens that the model is given."""

from collections.abc import Sequence
from typing import NamedTuple

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError, notes


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    # With healing: the bytes of the last token, which was taken off. The first one drawn starts with them.
    unfinished: bytes = b""


def text_prompt(text: str, checkpoint: Checkpoint, options: SamplingConfig) -> Prompt:
    if options.chat:
        return chat_prompt([{"role": "user", "content": text}], checkpoint, options)
    if options.system is not None:
        raise InputError("--system is for a chat. Add --chat.")
    tokenizer = checkpoint.tokenizer
    tokens = tokenizer.encode_prompt(text)
    if not tokens:
        raise InputError("This model has no start token, so it needs a prompt.")
    last = tokenizer.pieces[tokens[-1]] or b""
    if options.heal and (stem := tokens[:-1] or tokenizer.encode_prompt("")) and last:
        return Prompt(text, _fit(stem, checkpoint), last)
    if last == b" " and any(piece and len(piece) > 1 and piece[0] == 0x20 for piece in tokenizer.pieces):
        notes.warning(
            "The prompt ends in a space, but this model's words begin with theirs, so it may go astray. "
            "Drop the space, or add --heal."
        )
    return Prompt(text, _fit(tokens, checkpoint))


def chat_prompt(
    messages: Sequence[dict[str, str]], checkpoint: Checkpoint, options: SamplingConfig
) -> Prompt:
    from gptcli.tokenizer.chat import ChatFormat  # jinja2 is slow to import

    if checkpoint.chat_template is None:
        raise InputError(
            f"{checkpoint.source} has no chat template, so it only continues text. Leave out --chat, "
            f"or teach it to answer: gptcli train chats.jsonl --from {checkpoint.source}"
        )
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    tokens = ChatFormat(checkpoint.tokenizer, checkpoint.chat_template).prompt([*system, *messages])
    return Prompt(messages[-1]["content"], _fit(tokens, checkpoint))


def _fit(tokens: list[int], checkpoint: Checkpoint) -> list[int]:
    context = checkpoint.arch.context
    if len(tokens) > context:
        notes.warning(
            f"The prompt has {len(tokens):,} tokens. It is cut to the last {context:,}, the context."
        )
    return tokens
