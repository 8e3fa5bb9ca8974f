"""Getting the tokenizer of a new model, while torch is still being imported."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from gptcli.config.schema import BYTE_VOCAB_SIZE, Config
from gptcli.data.corpus import Corpus, text_of
from gptcli.errors import notes
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.bpe import BpeTokenizer
from gptcli.tokenizer.learning import byte_tokenizer, learn_alphabet, learn_bpe
from gptcli.tokenizer.segments import segments
from gptcli.training import sizing

_ROLE_MARKERS = "System: User: Assistant:\n"  # what the default chat template adds to the text


class Vocabulary:
    """Starts on the largest vocabulary that the corpus could use.

    The budget may call for a smaller one, but that is only known once the machine has been timed.
    It costs nothing then, as a smaller BPE vocabulary is the start of a larger one.
    """

    def __init__(self, corpus: Corpus, config: Config, threads: int) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the only way to limit the learner
        self._config = config.tokenizer
        self._kind = config.tokenizer.kind or "bpe"
        if self._kind != "bpe" and config.tokenizer.vocab_size is not None:
            notes.warning(
                f"tokenizer.vocab_size is ignored: a {self._kind} vocabulary has a size of its own."
            )
        self._learning = _in_background(lambda: self._learn(corpus, config.train.time))

    def wait(self) -> None:
        self._learning.result()

    def tokenizer(self, derived_size: int) -> Tokenizer:
        learned = self._learning.result()
        if self._kind != "bpe":
            return learned
        wanted = self._config.vocab_size
        if wanted is not None and learned.vocab_size < wanted:
            notes.warning(f"The text fills only {learned.vocab_size:,} of the {wanted:,} vocabulary entries.")
        merged = learned.pieces[256:-1][: (wanted or derived_size) - BYTE_VOCAB_SIZE]
        return BpeTokenizer.from_merged("bpe", filter(None, merged))

    def _learn(self, corpus: Corpus, seconds: float | None) -> Tokenizer:
        if self._kind == "byte":
            return byte_tokenizer()
        if self._kind == "char":  # it has to be able to spell the validation text too
            texts = [*map(text_of, corpus.train + corpus.val), _ROLE_MARKERS * corpus.has_examples]
            return learn_alphabet(texts)
        if self._kind != "bpe":
            from gptcli.tokenizer.named import named_tokenizer

            return named_tokenizer(self._kind)
        size = self._config.vocab_size or sizing.largest_vocabulary(corpus.train_bytes)
        sample = _spread_sample(corpus, sizing.vocabulary_sample_bytes(seconds))
        # The learner reserves room for every entry at once, and aborts the process if it cannot.
        fillable = BYTE_VOCAB_SIZE + 2 * sum(map(len, sample))
        return learn_bpe(sample, min(size, fillable))


def _spread_sample(corpus: Corpus, size: int) -> list[str]:
    parts = [segment for document in corpus.train for segment in segments([text_of(document)])]
    return parts[:: max(round(corpus.train_bytes / size), 1)]


def _in_background(work: Callable[[], Tokenizer]) -> Future[Tokenizer]:
    """A daemon thread, unlike a pool's, does not hold up an error or Ctrl-C."""
    future: Future[Tokenizer] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
