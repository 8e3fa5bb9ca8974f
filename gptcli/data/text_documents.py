"""Splitting a stream of text into documents, at lines of `<|endoftext|>` or at every line."""

import itertools
import re
from collections.abc import Iterator
from operator import itemgetter

from gptcli.tokenizer.base import END_OF_TEXT

_MOST_BLANK_CHUNKS = 1024  # a longer stretch of space is taken for a document, so as not to hold it all
# A line of its own. With the text first and the look back after it, the search is far quicker.
_BREAK = re.compile(rf"{re.escape(END_OF_TEXT)}(?<![^\n]{re.escape(END_OF_TEXT)})[^\S\n]*(?:\n|\Z)")


def split_documents(blocks: Iterator[str], by_line: bool) -> Iterator[Iterator[str]]:
    """The chunks of each document that is not blank."""
    for _, numbered in itertools.groupby(_numbered_chunks(blocks, by_line), key=itemgetter(0)):
        chunks = map(itemgetter(1), numbered)
        opening = []
        for chunk in chunks:
            opening.append(chunk)
            if not chunk.isspace() or len(opening) > _MOST_BLANK_CHUNKS:
                yield itertools.chain(opening, chunks)
                break


def _numbered_chunks(blocks: Iterator[str], by_line: bool) -> Iterator[tuple[int, str]]:
    """Stretches of text, each with the number of its document."""
    number = 0
    inside_line = ""  # stands for the start of a line too long to read at once
    for block in filter(None, blocks):
        chunks = _BREAK.split(inside_line + block)
        chunks[0] = chunks[0].removeprefix(inside_line)
        if by_line:
            chunks = [line for chunk in chunks for line in chunk.split("\n")]
        yield from filter(itemgetter(1), enumerate(chunks, number))
        number += len(chunks) - 1
        inside_line = "" if block.endswith("\n") else " "
