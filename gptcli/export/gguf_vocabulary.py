"""Writing the tokenizer into a GGUF file: its vocabulary, merges, special tokens and chat template."""

import json
from contextlib import suppress
from typing import Any

import gguf

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.gguf.vocabulary import SPLITS, WHOLE_WORDS
from gptcli.errors import InputError, notes
from gptcli.export.checks import refusal
from gptcli.export.vocabulary import as_hub_tokenizer, stop_ids
from gptcli.tokenizer.base import END_OF_TEXT, Tokenizer
from gptcli.tokenizer.chat import ChatFormat
from gptcli.tokenizer.huggingface import BYTE_TOKEN, SPACE_MARKER, HubTokenizer

_TIKTOKEN_SPLITS = {"cl100k_base": "llama-bpe", "o200k_base": "gpt-4o"}


def add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer = as_hub_tokenizer(checkpoint.tokenizer)
    model = json.loads(tokenizer.definition)["model"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    known = {token: spelling for spelling, token in model["vocab"].items()}
    known |= {token: added.content for token, added in tokenizer.added_tokens.items()}
    # llama.cpp wants a token for each row of the embedding.
    spellings = [known.get(token, f"<|unused_{token}|>") for token in range(checkpoint.arch.vocab_size)]

    if tokenizer.byte_level:
        split = _TIKTOKEN_SPLITS.get(checkpoint.tokenizer.kind) or _split_name(
            tokenizer, bool(model.get("ignore_merges"))
        )
        if split is None:
            raise refusal(checkpoint, "llama.cpp cannot split text into words as this tokenizer does")
        if tokenizer.steps("normalizer"):
            notes.warning(
                "llama.cpp does not normalise text, so give it this model's prompts in Unicode NFC."
            )
        if model.get("ignore_merges") and split != WHOLE_WORDS:
            notes.warning("llama.cpp will split a few words that this vocabulary has as single tokens.")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(split)
        # The list may not be empty, so a vocabulary of bytes gets a merge that can never apply.
        writer.add_token_merges([" ".join(pair) for pair in merges or [(END_OF_TEXT, END_OF_TEXT)]])
    else:
        _check_sentencepiece(checkpoint, tokenizer, model)
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(tokenizer.space_prefix != "never")
        # Here llama.cpp merges the pair whose result has the highest score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(spelling, len(merges))) for spelling in spellings])
    writer.add_token_list(spellings)
    writer.add_token_types(
        [_token_type(tokenizer, token, known.get(token)) for token in range(len(spellings))]
    )
    _add_special_tokens(writer, checkpoint, tokenizer)


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, HubTokenizer) and _split_name(tokenizer) == "qwen2"


def _split_name(tokenizer: HubTokenizer, whole_words: bool = False) -> str | None:
    normalizers = [step["type"] for step in tokenizer.steps("normalizer")]
    if normalizers not in ([], ["NFC"]) or tokenizer.space_prefix != "never":
        return None
    splits = []
    for step in tokenizer.steps("pre_tokenizer"):
        match step:
            case {"type": "ByteLevel", "use_regex": False}:
                pass
            case {"type": "ByteLevel"}:
                splits.append("gpt-2")
            case {"type": "Digits", "individual_digits": True}:
                splits.append("each digit")
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                splits.append(pattern)
            case {"type": "Split", "behavior": "Removed", "invert": True, "pattern": {"Regex": pattern}}:
                splits.append(pattern)  # the same, as each known pattern matches every character
            case _:
                return None
    names = [name for name, steps in SPLITS.items() if steps == tuple(splits)]
    return min(names, key=lambda name: (name == WHOLE_WORDS) != whole_words, default=None)


def _check_sentencepiece(checkpoint: Checkpoint, tokenizer: HubTokenizer, model: dict[str, Any]) -> None:
    if not model.get("byte_fallback") or any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(256)):
        raise refusal(checkpoint, "llama.cpp needs a token for every byte, and these are only characters")
    steps = tokenizer.steps("normalizer") + tokenizer.steps("pre_tokenizer")
    at_spaces = [step["type"] for step in steps if step.get("pattern") == {"String": " "}]
    # Gemma splits at spaces after it has replaced them all, which does nothing.
    idle = {"Split"} if at_spaces == [step["type"] for step in steps] == ["Replace", "Split"] else set()
    if others := {step["type"] for step in steps} - idle - {"Prepend", "Replace", "Metaspace"}:
        raise refusal(checkpoint, f"llama.cpp does not apply this tokenizer's {min(others)} step")


def _token_type(tokenizer: HubTokenizer, token: int, spelling: str | None) -> gguf.TokenType:
    if spelling is None:
        return gguf.TokenType.UNUSED
    if spelling in tokenizer.control_tokens:
        return gguf.TokenType.CONTROL
    # Gemma adds runs of white space. As added tokens, llama.cpp would write "▁" and Ollama would cut them up.
    if token in tokenizer.added_tokens and (
        tokenizer.byte_level or spelling.replace(SPACE_MARKER, "").strip()
    ):
        return gguf.TokenType.USER_DEFINED
    if not tokenizer.byte_level and BYTE_TOKEN.fullmatch(spelling):
        return gguf.TokenType.BYTE
    return gguf.TokenType.NORMAL


def _add_special_tokens(writer: gguf.GGUFWriter, checkpoint: Checkpoint, tokenizer: HubTokenizer) -> None:
    if tokenizer.start_id is None or tokenizer.end_id is None:
        raise refusal(checkpoint, "llama.cpp needs an end token, and this tokenizer names none")
    if tokenizer.prompt_prefix not in ([], [tokenizer.start_id]):
        raise refusal(checkpoint, "llama.cpp can put only BOS before a prompt, and this tokenizer puts more")
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_add_bos_token(bool(tokenizer.prompt_prefix) and not _chats_without_bos(checkpoint))
    writer.add_add_eos_token(False)
    if "unk_token" in tokenizer.roles:
        writer.add_unk_token_id(tokenizer.control_tokens[tokenizer.roles["unk_token"]])
    if tokenizer.pad_id is not None:
        writer.add_pad_token_id(tokenizer.pad_id)
    other_stops = [token for token in stop_ids(checkpoint) if token != tokenizer.end_id]
    if checkpoint.arch.family == "gemma3":  # without one, Ollama stops at id 106
        other_stops = other_stops or [tokenizer.end_id]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
        add(token)
    if checkpoint.chat_template is not None:
        writer.add_chat_template(checkpoint.chat_template)


def _chats_without_bos(checkpoint: Checkpoint) -> bool:
    """Whether this is a chat model whose template leaves out the BOS that its tokenizer would add."""
    if checkpoint.chat_template is None or not checkpoint.generate.get("chat"):
        return False
    chat = ChatFormat(checkpoint.tokenizer, checkpoint.chat_template)
    with suppress(InputError):  # the template demands more of a conversation
        return chat.prompt([{"role": "user", "content": "a"}])[:1] != checkpoint.tokenizer.prompt_prefix
    return False
