"""Finding BPE merges. It imports nothing of ours, so that it starts quickly as a program of its own."""

import json
import sys

_LONGEST_PIECE = 64  # bytes
_LONGEST_WORD = 256  # characters; the trainer's time grows with the square of a word's length


def find_merges(texts: list[str], count: int) -> list[str]:
    """Merge the commonest pair `count` times, or until none occurs twice. Returns what each merge spells."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.FixedLength(_LONGEST_WORD)]
    )
    trainer = trainers.BpeTrainer(
        # It reserves room for every entry at once, and aborts the process if it cannot.
        vocab_size=256 + min(count, 2 * sum(map(len, texts))),
        min_frequency=2,
        max_token_length=_LONGEST_PIECE,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    return [left + right for left, right in json.loads(learner.to_str())["model"]["merges"]]


if __name__ == "__main__":
    json.dump(find_merges(**json.load(sys.stdin)), sys.stdout)
