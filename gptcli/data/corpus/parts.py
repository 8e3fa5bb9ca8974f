"""`CorpusPart`: the storage of a corpus's training or validation split, as two flat files with no index.

One has the texts in UTF-8 and the other the examples in JSON. In both, each document follows a byte that
UTF-8 never uses.
"""

import codecs
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gptcli.data.corpus.stores import Buffer
from gptcli.data.examples import Document, Example
from gptcli.tokenizer.segments import SEGMENT_CHARS, segments

BREAK = b"\xff"
_BUNDLE_BYTES = 1 << 17
_DECODED_BYTES = 1 << 14  # at once; decoding larger blocks leaves holes in the heap that keep adding up

Segment = tuple[str, bool]  # and whether it begins a document
Segmenter = Callable[[Iterable[str]], Iterator[str]]


@dataclass(frozen=True)
class CorpusPart:
    texts: Buffer
    examples: Buffer
    size: int  # the bytes of text in the whole part
    count: int = 0  # the documents in the whole part

    def documents(self) -> Iterator[Document]:
        """The documents, each one whole however long it is."""
        yield from (content.decode() for content in contents(self.texts))
        yield from self._examples()

    def beginnings(self) -> Iterator[Document]:
        """The documents, with only the first segment of a long text."""
        yield from (text for bundle in self.bundles(segments) for text, first in bundle if first)
        yield from self._examples()

    def pieces(self) -> Iterator[str]:
        """All of the text, in segments."""
        yield from (text for bundle in self.bundles(segments) for text, _ in bundle)
        yield from (text for example in self._examples() for text in segments([example.text]))

    def bundles(
        self, segmenter: Segmenter, short_segmenter: Callable[[str], str] = str
    ) -> Iterator[list[Segment]]:
        """The segments of the texts, in lists that are worth handing to a thread.

        `short_segmenter` stands in for `segmenter` where a text is one segment, which is quicker.
        """
        for start, end in spans(self.texts):
            if end - start > _BUNDLE_BYTES:
                yield from self._bundles_of_long_text(start + len(BREAK), end, segmenter)
                continue
            bundle = []
            for text in map(bytes.decode, self.texts[start:end].split(BREAK)[1:]):
                if len(text) <= SEGMENT_CHARS:
                    bundle.append((short_segmenter(text), True))
                else:
                    bundle += ((segment, not index) for index, segment in enumerate(segmenter([text])))
            yield bundle

    def subsample(self, size: int) -> "CorpusPart":
        """A subsample of about `size` bytes, from evenly spaced places."""
        share = size / max(self.size, 1)
        if share > 2 / 3:
            return self
        length = min(max(size // 256, 256), SEGMENT_CHARS)
        texts = b"".join(
            BREAK + text
            for start in _sample_offsets(self.texts, share, length)
            for cut in self.texts[start : start + length].split(BREAK)
            if (text := cut.decode(errors="ignore").encode())  # either end may be inside a character
        )
        examples = b"".join(
            self.examples[_next_break(self.examples, start) : _next_break(self.examples, start + length)]
            for start in _sample_offsets(self.examples, share, length)
        )
        return CorpusPart(texts, examples, self.size, self.count)

    def _examples(self) -> Iterator[Example]:
        return (Example.from_json(json.loads(content)) for content in contents(self.examples))

    def _bundles_of_long_text(self, start: int, end: int, segmenter: Segmenter) -> Iterator[list[Segment]]:
        blocks = (self.texts[at : min(at + _DECODED_BYTES, end)] for at in range(start, end, _DECODED_BYTES))
        bundle = []
        for index, segment in enumerate(segmenter(codecs.iterdecode(blocks, "utf-8"))):
            bundle.append((segment, not index))
            if len(bundle) * SEGMENT_CHARS >= _BUNDLE_BYTES:
                yield bundle
                bundle = []
        if bundle:
            yield bundle


def spans(file: Buffer) -> Iterator[tuple[int, int]]:
    """The spans that cut a file into bundles of whole documents. A longer document stands alone."""
    start = 0
    while start < len(file):
        end = file.rfind(BREAK, start + 1, start + _BUNDLE_BYTES)
        if end < 0:
            end = _next_break(file, start + 1)
        yield start, end
        start = end


def contents(file: Buffer, longest: float = math.inf) -> Iterator[bytes]:
    for start, end in spans(file):
        if end - start <= longest:
            yield from file[start:end].split(BREAK)[1:]


def _next_break(file: Buffer, start: int) -> int:
    found = file.find(BREAK, start)
    return len(file) if found < 0 else found


def _sample_offsets(file: Buffer, share: float, length: int) -> range:
    return range(0, len(file), int(length / max(share, 1e-12)))
