"""Splitting a corpus: choosing the text that is held out for validation."""

import codecs
import hashlib
import itertools
import re
from collections.abc import Iterator
from operator import itemgetter

from gptcli.data.corpus.sorting import GROUP_BYTES, Entry, SortedDocuments

_MANY_DOCUMENTS = 20
_BLOCK_BYTES = 1 << 16
_MARKED = re.compile(rb"\A<[^\s<>]{1,40}>|<[^\s<>]{1,40}>\Z")


def split(documents: SortedDocuments, *, keep_whole: bool) -> Iterator[tuple[bool, Entry]]:
    """Each document, or part of one, and whether it is held out."""
    total = documents.size
    wanted = min(total / 10, _most_validation_bytes(total))
    if keep_whole or documents.count >= _MANY_DOCUMENTS:
        last, too_large, held = _first_documents(documents, wanted, total / 2 if keep_whole else wanted)
        if keep_whole or held >= wanted / 2:
            return ((entry[0] <= last and entry[0] not in too_large, entry) for entry in documents)
    return _heads_and_tails(documents, 1 - wanted / total if total else 1)


def split_examples(examples: SortedDocuments) -> Iterator[tuple[bool, Entry]]:
    """Hold out a tenth of the examples, by number. The examples of one prompt stay on one side.

    Where every prompt has over a third of them, as when all ask for a poem, only copies stay together.
    """
    for key_bytes, largest in ((GROUP_BYTES, examples.count / 3), (None, examples.count / 2)):
        if held := _first_groups(examples, key_bytes, largest, _most_validation_bytes(examples.size)):
            break
    return ((entry[0][:key_bytes] in held, entry) for entry in examples)


def are_formatted_records(documents: SortedDocuments) -> bool:
    """Whether the documents are a few short texts with markers such as `<s>`, which a cut could break."""
    return 1 < documents.count < _MANY_DOCUMENTS and all(
        size <= _BLOCK_BYTES and _MARKED.search(bytes(text).strip()) for _, size, _, text in documents
    )


def _most_validation_bytes(total: int) -> float:
    """The cap on validation text, from 256 KiB to 4 MiB. More would only slow evaluation down."""
    return min(max(1 << 18, total / 200), 1 << 22)


def _first_groups(
    examples: SortedDocuments, key_bytes: int | None, largest: float, room: float
) -> set[bytes]:
    """The keys of the groups to hold out: the first that fit in a tenth, or else the smallest group."""
    held: set[bytes] = set()
    wanted, smallest = max(round(examples.count / 10), 1), (largest, b"")
    for key, group in itertools.groupby(examples, lambda entry: entry[0][:key_bytes]):
        sizes = [size for _, size, _, _ in group]
        if len(sizes) <= min(wanted, largest) and sum(sizes) <= room:
            held.add(key)
            wanted, room = wanted - len(sizes), room - sum(sizes)
        elif len(sizes) < smallest[0] or (len(sizes) == smallest[0] and not smallest[1]):
            smallest = len(sizes), key
        if not wanted or (held and room < examples.size / examples.count):
            break
    return held or {smallest[1]} - {b""}


def _first_documents(
    documents: SortedDocuments, wanted: float, largest: float
) -> tuple[bytes, set[bytes], int]:
    """Choose documents to hold out. Returns the last hash, the hashes skipped as too large, and the bytes."""
    last, too_large, held = b"", set(), 0
    for digest, copies in itertools.groupby(documents, itemgetter(0)):  # copies stay on one side
        if held >= wanted:
            break
        size = sum(map(itemgetter(1), copies))
        if size <= largest:
            last, held = digest, held + size
        else:
            too_large.add(digest)
    return last, too_large, held


def _heads_and_tails(documents: SortedDocuments, share: float) -> Iterator[tuple[bool, Entry]]:
    for _, _, characters, text in documents:
        in_tail = characters - int(characters * share)
        tail = bytes(text[-4 * in_tail :]).decode(errors="ignore")[-in_tail:]  # a character is up to 4 bytes
        cut = len(text) - len(tail.encode())
        for held_out, part in ((False, text[:cut]), (True, text[cut:])):
            if not _is_blank(part):
                yield held_out, (hashlib.sha256(part).digest(), len(part), 0, part)


def _is_blank(text: memoryview) -> bool:
    blocks = (bytes(text[start : start + _BLOCK_BYTES]) for start in range(0, len(text), _BLOCK_BYTES))
    return not any(chunk.strip() for chunk in codecs.iterdecode(blocks, "utf-8"))
