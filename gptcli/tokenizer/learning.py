"""Learning a vocabulary from text."""

import json
from collections.abc import Iterable

import tokenizers

from gptcli.tokenizer.bpe import BpeTokenizer, unspell
from gptcli.tokenizer.characters import CharTokenizer
from gptcli.tokenizer.segments import segments

_LONGEST_PIECE = 64  # bytes
_LONGEST_WORD = 256  # characters; the trainer's time grows with the square of a word's length


def learn_bpe(documents: Iterable[str], vocab_size: int) -> BpeTokenizer:
    """Merge the commonest pair until the vocabulary is full, or no pair occurs twice."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False),
            tokenizers.pre_tokenizers.FixedLength(_LONGEST_WORD),
        ]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1,
        min_frequency=2,
        max_token_length=_LONGEST_PIECE,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator((segment for text in documents for segment in segments([text])), trainer)
    merges = json.loads(learner.to_str())["model"]["merges"]
    # Two merges can spell the same piece, which then keeps its first rank.
    return BpeTokenizer.from_merged("bpe", dict.fromkeys(unspell(left + right) for left, right in merges))


def learn_alphabet(documents: Iterable[str]) -> CharTokenizer:
    alphabet: set[str] = set()
    for text in documents:
        alphabet.update(text)
    return CharTokenizer("".join(sorted(alphabet)))


def byte_tokenizer() -> BpeTokenizer:
    return BpeTokenizer.from_merged("byte", [])
