"""Building the text store: one pass that reads, shuffles and splits the user's documents."""

import hashlib
import json
from collections.abc import Iterable, Iterator

from gptcli.data.corpus.builtin import language_reference
from gptcli.data.corpus.parts import BREAK, CorpusPart
from gptcli.data.corpus.sorting import Entry, SortedDocuments
from gptcli.data.corpus.splitting import are_formatted_records, split, split_examples
from gptcli.data.corpus.stores import Facts, Store, Workspace, mapped
from gptcli.data.examples import Example
from gptcli.data.files import FileReader, StreamedDocument
from gptcli.data.readers.report import Note
from gptcli.errors import InputError

PARTS = ("training", "validation")
_KINDS = ("texts", "examples")


def prepare(workspace: Workspace, data: FileReader, val: FileReader, name: str, *, by_line: bool) -> Facts:
    """Write both parts. A nameless `data` means the built-in text, and a nameless `val` a held-out part."""
    remarks: list[Note] = []
    documents: Iterable[StreamedDocument]
    if data.name:
        documents = data.read(by_line=by_line, tell=remarks.append)
    else:
        documents = ([text] for text in language_reference())
    survey = _ExampleSurvey()
    kinds = _sorted(documents, workspace, survey, by_prompt=not data.is_legacy)
    doubt, left_out = data.report.doubt, data.report.left_out

    training, validation = writers = [_PartWriter(workspace, part) for part in PARTS]
    is_given = bool(val.name) or data.has_held_out
    if is_given:
        training.write_all(kinds)
        given = (val if val.name else data).read(by_line=by_line, held_out=not val.name, tell=remarks.append)
        validation.write_all(_sorted(given, workspace, survey, by_prompt=not data.is_legacy))
        left_out = left_out + (val if val.name else data).report.left_out
    else:
        for kind, entries in kinds.items():
            if data.is_legacy:
                sides = split(entries, keep_whole=by_line or kind == "examples")
            elif kind == "examples":
                sides = split_examples(entries)
            else:
                sides = split(entries, keep_whole=by_line or are_formatted_records(entries))
            for held_out, entry in sides:
                writers[held_out].write(kind, entry)
    if 0 < survey.pairs < training.count + validation.count:
        raise InputError(
            f"{name} mixes {survey.pairs:,} preference pairs with other data, and a run learns from only one "
            "kind. Train on the other data first, and then on the pairs."
        )
    if not training.count or not validation.count:
        raise InputError(f"{name} is too short to hold any of it out. Add text, or give --val.")

    fingerprint = hashlib.sha256(str(training.count).encode())
    for writer in writers:
        fingerprint.update(mapped(writer.hashes))
    fields = {  # of the `Corpus`
        "fingerprint": fingerprint.hexdigest(),
        "validation_is_given": is_given,
        "left_out": left_out,
        "has_pairs": bool(survey.pairs),
        "system": survey.systems.pop() if len(survey.systems) == 1 else None,
    }
    sizes = {part: [writer.size, writer.count] for part, writer in zip(PARTS, writers, strict=True)}
    return {"fields": fields, "remarks": remarks, "doubt": doubt, **sizes}


def parts_of(store: Store) -> Iterator[CorpusPart]:
    for part in PARTS:
        texts, examples = (store.files[f"{part}-{kind}"] for kind in _KINDS)
        yield CorpusPart(texts, examples, *store.facts[part])


def add_example(examples: SortedDocuments, example: Example, *, by_prompt: bool = True) -> None:
    prompt = json.dumps([turn["content"].strip() for turn in example.prompt]) if by_prompt else None
    examples.add(json.dumps(example.to_json()), len(example.text.encode()), prompt)


def _sorted(
    documents: Iterable[StreamedDocument], workspace: Workspace, survey: "_ExampleSurvey", *, by_prompt: bool
) -> dict[str, SortedDocuments]:
    texts, examples = SortedDocuments(workspace.scratch()), SortedDocuments(workspace.scratch())
    for document in documents:
        if isinstance(document, Example):
            survey.add(document)
            add_example(examples, document, by_prompt=by_prompt)
        else:
            texts.add_chunks(document)
    texts.finish()
    examples.finish()
    return dict(zip(_KINDS, (texts, examples), strict=True))


class _ExampleSurvey:
    """Counts the preference pairs, and finds the system prompt that all examples share."""

    def __init__(self) -> None:
        self.pairs = 0
        self.systems: set[str | None] = set()

    def add(self, example: Example) -> None:
        self.pairs += bool(example.rejected)
        if len(self.systems) < 2:
            self.systems.add(
                next((turn["content"] for turn in example.messages if turn["role"] == "system"), None)
            )


class _PartWriter:
    def __init__(self, workspace: Workspace, part: str) -> None:
        self._files = {kind: workspace.create(f"{part}-{kind}") for kind in _KINDS}
        self.size = 0
        self.hashes = workspace.scratch()
        self.count = 0

    def write(self, kind: str, entry: Entry) -> None:
        digest, size, _, content = entry
        file = self._files[kind]
        file.write(BREAK)
        file.write(content)
        self.hashes.write(digest)
        self.size += size
        self.count += 1

    def write_all(self, kinds: dict[str, SortedDocuments]) -> None:
        for kind, entries in kinds.items():
            for entry in entries:
                self.write(kind, entry)
