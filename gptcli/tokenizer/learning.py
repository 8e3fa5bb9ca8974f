"""Learning a vocabulary from text."""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable
from functools import cached_property

from gptcli.config.schema import BYTE_VOCAB_SIZE
from gptcli.errors import RunError
from gptcli.tokenizer import merges
from gptcli.tokenizer.bpe import BpeTokenizer, unspell
from gptcli.tokenizer.characters import CharTokenizer
from gptcli.tokenizer.segments import segments


class BpeLearner:
    """Learns in another process, while the caller gets on with something else.

    A thread will not do: the learner reads the environment while importing torch changes it, and
    the C library then crashes.
    """

    def __init__(self, documents: Iterable[str], vocab_size: int, threads: int) -> None:
        texts = [segment for text in documents for segment in segments([text])]
        with tempfile.TemporaryFile() as task:
            task.write(json.dumps({"texts": texts, "count": vocab_size - BYTE_VOCAB_SIZE}).encode())
            task.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", merges.__file__],
                stdin=task,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"RAYON_NUM_THREADS": str(threads)},
            )
        weakref.finalize(self, _stop, self._process)  # if the caller fails meanwhile

    @cached_property
    def tokenizer(self) -> BpeTokenizer:
        """Waits for it."""
        spellings, complaint = self._process.communicate()
        if self._process.returncode:
            reason = complaint.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
            raise RunError(f"Learning the vocabulary failed: {reason}")
        # Two merges can spell the same piece, which then keeps its first rank.
        return BpeTokenizer.from_merged("bpe", dict.fromkeys(map(unspell, json.loads(spellings))))


def learn_bpe(documents: Iterable[str], vocab_size: int) -> BpeTokenizer:
    return BpeLearner(documents, vocab_size, threads=1).tokenizer


def learn_alphabet(documents: Iterable[str]) -> CharTokenizer:
    alphabet: set[str] = set()
    for text in documents:
        alphabet.update(text)
    return CharTokenizer("".join(sorted(alphabet)))


def byte_tokenizer() -> BpeTokenizer:
    return BpeTokenizer.from_merged("byte", [])


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()
