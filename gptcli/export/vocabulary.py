"""Converting any of our tokenizers to Hugging Face's tokenizer.json, from which the exports start."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from gptcli.checkpoint.contents import Checkpoint
from gptcli.tokenizer.base import END_OF_TEXT, Tokenizer
from gptcli.tokenizer.bpe import BpeTokenizer, spell
from gptcli.tokenizer.characters import CharTokenizer
from gptcli.tokenizer.chat import ChatFormat
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.tokenizer.patterns import GPT2_PATTERN

# tiktoken writes GPT-2's split in other words for these.
_GPT2_SPLIT_KINDS = ("r50k_base", "p50k_base")


def as_hub_tokenizer(tokenizer: Tokenizer) -> HubTokenizer:
    if isinstance(tokenizer, HubTokenizer):
        return tokenizer
    assert isinstance(tokenizer, BpeTokenizer | CharTokenizer)
    backend = _bpe_backend(tokenizer) if isinstance(tokenizer, BpeTokenizer) else _char_backend(tokenizer)
    return HubTokenizer(backend.to_str(), {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})


def stop_ids(checkpoint: Checkpoint) -> list[int]:
    """The tokens that end a sample. Those that end an answer come first, as GGUF has room for only three."""
    tokenizer, template = checkpoint.tokenizer, checkpoint.chat_template
    ids = tokenizer.stop_ids if template is None else ChatFormat(tokenizer, template).stop_ids
    unused = {token for token in ids if tokenizer.control_names.get(token, "\0") not in (template or "")}
    return sorted(ids, key=lambda token: (token != checkpoint.answer_end, token in unused, token))


def last_merge(piece: bytes, ranks: dict[bytes, int]) -> tuple[bytes, bytes] | None:
    """The pair that makes `piece`, or None if merging by rank never arrives at it.

    Wherever a piece is made, the merges inside it come in the same order as when it stands alone.
    So this one pair for each piece, listed by rank, encodes every text as the ranks do.
    """
    parts = [bytes([byte]) for byte in piece]
    while len(parts) > 2:
        joined = (parts[place] + parts[place + 1] for place in range(len(parts) - 1))
        candidates = [(ranks[pair], place) for place, pair in enumerate(joined) if pair in ranks]
        if not candidates:
            return None
        _, place = min(candidates)
        parts[place : place + 2] = [parts[place] + parts[place + 1]]
    return parts[0], parts[1]


def _bpe_backend(tokenizer: BpeTokenizer) -> tokenizers.Tokenizer:
    ranks = {piece: token for token, piece in enumerate(tokenizer.pieces) if piece}
    pairs = [last_merge(piece, ranks) for piece in ranks if len(piece) > 1]
    controls = {
        END_OF_TEXT if token == tokenizer.end_id else f"<|unused_{token}|>": token
        for token, piece in enumerate(tokenizer.pieces)
        if not piece
    }
    model = models.BPE(
        {spell(piece): token for piece, token in ranks.items()} | controls,
        [(spell(pair[0]), spell(pair[1])) for pair in pairs if pair],
        ignore_merges=None in pairs,  # like tiktoken, take a whole word that is a piece, merges or not
    )
    backend = tokenizers.Tokenizer(model)
    if tokenizer.pattern == GPT2_PATTERN or tokenizer.kind in _GPT2_SPLIT_KINDS:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(_for_oniguruma(tokenizer.pattern)), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(controls))
    return backend


def _for_oniguruma(pattern: str) -> str:
    """The pattern for `tokenizers`, to whose regex engine {1,3}+ repeats the group and $ ends any line."""
    return pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")


def _char_backend(tokenizer: CharTokenizer) -> tokenizers.Tokenizer:
    vocabulary = {spelling: token for token, spelling in enumerate([*tokenizer.alphabet, END_OF_TEXT])}
    # An unknown token that has no id makes an unknown character an error, as it is for us.
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token="<unknown character>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([END_OF_TEXT])
    return backend
