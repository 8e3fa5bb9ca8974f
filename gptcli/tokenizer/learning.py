"""Training a tokenizer: learning a BPE, superword or character vocabulary from text."""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from gptcli.config.schema import BYTE_VOCAB_SIZE
from gptcli.errors import RunError
from gptcli.tokenizer.bpe import BpeTokenizer, spell, unspell
from gptcli.tokenizer.characters import CharTokenizer
from gptcli.tokenizer.patterns import PHRASE_PATTERN
from gptcli.tokenizer.segments import segments

# Of a superword vocabulary's merges. From 0.4 to 0.8 the token count hardly moves; more keeps words whole.
_FIRST_STAGE_SHARE = 0.7

Merge = tuple[bytes, bytes]


class BpeLearner:
    """Learns a `bpe` or `superword` vocabulary in another process, while the caller gets on with other work.

    A thread will not do: the learner reads the environment while importing torch changes it, and
    the C library then crashes.
    """

    def __init__(self, kind: str, documents: Iterable[str], vocab_size: int, threads: int) -> None:
        self._kind = kind
        count = vocab_size - BYTE_VOCAB_SIZE
        task = {"texts": [segment for text in documents for segment in segments([text])], "count": count}
        if kind == "superword":
            task["first_count"] = round(count * _FIRST_STAGE_SHARE)
            task |= {"pattern": PHRASE_PATTERN, "byte_spellings": spell(bytes(range(256)))}
        with tempfile.TemporaryFile() as file:
            file.write(json.dumps(task).encode())
            file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("merges.py")],
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"RAYON_NUM_THREADS": str(threads)},
            )
        weakref.finalize(self, _stop, self._process)  # if the caller fails meanwhile

    def wait(self) -> None:
        _ = self._stages

    @cached_property
    def _stages(self) -> list[list[Merge]]:
        """The merges of each stage: first within words, then across words."""
        spellings, stderr = self._process.communicate()
        if self._process.returncode:
            reason = stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
            raise RunError(f"Learning the vocabulary failed: {reason}")
        return [[(unspell(left), unspell(right)) for left, right in stage] for stage in json.loads(spellings)]

    def tokenizer(self, vocab_size: int) -> BpeTokenizer:
        """A tokenizer of any size up to the learned one, from the earliest merges of each stage."""
        count = vocab_size - BYTE_VOCAB_SIZE
        # Two merges can spell the same piece, which then keeps its first rank.
        words = list(dict.fromkeys(left + right for left, right in self._stages[0]))[:count]
        if self._kind == "bpe":
            return BpeTokenizer.from_merged("bpe", words)
        fewest = round(count * _FIRST_STAGE_SHARE)
        composites = _buildable(self._stages[1], words[:fewest])[: count - len(words[:fewest])]
        merged = dict.fromkeys(words[: count - len(composites)] + composites)
        return BpeTokenizer.from_merged("superword", merged, PHRASE_PATTERN)


def _buildable(merges: list[Merge], words: list[bytes]) -> list[bytes]:
    """The pieces that `merges` can build from only the bytes and `words`."""
    known = {bytes([byte]) for byte in range(256)} | set(words)
    built = []
    for left, right in merges:
        if left in known and right in known and left + right not in known:
            known.add(left + right)
            built.append(left + right)
    return built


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
