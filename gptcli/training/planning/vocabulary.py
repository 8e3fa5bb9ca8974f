"""The tokenizer of a new model. It is learned while torch is still being imported."""

from itertools import chain

from gptcli.config.schema import LEARNED_TOKENIZERS, Config
from gptcli.data.corpus import Corpus
from gptcli.data.examples import text_of
from gptcli.errors import notes
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.bpe import BpeTokenizer
from gptcli.tokenizer.learning import BpeLearner, byte_tokenizer, learn_alphabet
from gptcli.tokenizer.patterns import LLAMA3_PATTERN
from gptcli.training.planning import sizing

_ROLE_MARKERS = "System: User: Assistant:\n"  # what the default chat template adds to the text


class Vocabulary:
    """Starts learning the largest vocabulary that the corpus could use.

    The budget may call for a smaller one, but that is only known once the machine has been timed.
    It costs nothing then, as a smaller vocabulary is cut from the merges of a larger one.
    """

    def __init__(self, corpus: Corpus, config: Config, threads: int) -> None:
        kind, self._wanted = config.tokenizer.kind or sizing.DEFAULT_TOKENIZER, config.tokenizer.vocab_size
        self._source: BpeLearner | Tokenizer
        if kind in LEARNED_TOKENIZERS:
            sample = corpus.sample(sizing.vocabulary_sample_bytes(config.train.time))
            largest = sizing.largest_vocabulary(corpus.train_bytes)
            size = self._wanted or largest
            if kind == "superword":  # what is cut depends on what was learned; set or derived must not matter
                size = max(size, largest)
            self._source = BpeLearner(kind, sample, size, threads)
            return
        if self._wanted is not None:
            notes.warning(f"tokenizer.vocab_size is ignored: a {kind} vocabulary has a size of its own.")
        self._source = _fixed_tokenizer(kind, corpus)

    def wait(self) -> None:
        if isinstance(self._source, BpeLearner):
            self._source.wait()

    def tokenizer(self, derived_size: int) -> Tokenizer:
        if not isinstance(self._source, BpeLearner):
            return self._source
        wanted = self._wanted
        learned = self._source.tokenizer(wanted or derived_size)
        if wanted is not None and learned.vocab_size < wanted:
            notes.warning(f"The text fills only {learned.vocab_size:,} of the {wanted:,} vocabulary entries.")
        return learned


def with_lfm2_split(learned: Tokenizer) -> Tokenizer:
    """The same pieces under Llama 3's split, which Ollama 0.24 applies to an LFM2 whatever its file says.

    They are still learned under GPT-2's. Otherwise a colon would merge with the line break after it, and the
    model would never have seen the last token of a prompt such as "ROMEO:".
    """
    assert learned.end_id is not None
    return BpeTokenizer(learned.kind, learned.pieces, learned.end_id, LLAMA3_PATTERN)


def _fixed_tokenizer(kind: str, corpus: Corpus) -> Tokenizer:
    if kind == "byte":
        return byte_tokenizer()
    if kind == "char":  # it has to be able to spell the validation text too
        extra = [*map(text_of, corpus.val), _ROLE_MARKERS * corpus.has_examples]
        return learn_alphabet(chain(corpus.training_texts(), extra))
    from gptcli.tokenizer.named import named_tokenizer  # the Hub's client is slow to import

    return named_tokenizer(kind)
