"""`Corpus`: a run's documents, read through the cache and split into training and validation parts."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from gptcli.config.schema import ControlTokens, DataConfig
from gptcli.data.corpus.overlap import shared_share
from gptcli.data.corpus.parts import BREAK, CorpusPart
from gptcli.data.corpus.preparing import parts_of, prepare
from gptcli.data.corpus.stores import Facts, Workspace, stored
from gptcli.data.documents import DocumentReader
from gptcli.data.examples import Document
from gptcli.data.files import FileReader
from gptcli.data.fitting import Counts
from gptcli.data.labelled import LabelledRows, read_labelled
from gptcli.data.legacy import earlier_readers
from gptcli.data.prompt_records import SplitPrompts, has_only_prompts, split_prompts
from gptcli.data.readers.report import Note, show
from gptcli.data.readers.sources import Source
from gptcli.data.readers.splits import Use
from gptcli.data.tables import json_text
from gptcli.data.tokens import settle_control_tokens
from gptcli.errors import InputError, notes
from gptcli.tokenizer.base import Tokenizer

_NOTABLE_OVERLAP = 0.01
_MEAN_RECORD_BYTES = 1 << 15  # longer texts are documents, whatever marks their ends


@dataclass
class Corpus:
    name: str  # for messages
    training: CorpusPart
    validation: CorpusPart
    fingerprint: str  # changes if the text or the split does, whatever the files are called
    documents: Literal["file", "line"]
    piped: list[Source]  # cannot be read again, so the run keeps a copy
    has_pairs: bool = False  # then every document is a preference pair
    system: str | None = None  # the system prompt, if all examples have the same one
    control_tokens: ControlTokens | None = None  # as `data.control_tokens`
    label_warning: str | None = None  # says that a field beside the texts may hold labels
    labelled: LabelledRows | None = None  # for a classifier: the texts of both parts, with their labels
    prompts: SplitPrompts | None = None  # with `data.prompts_only`: the records of both parts
    left_out: dict[str, int] = field(default_factory=dict)  # records that were not read, by reason
    validation_is_given: bool = False  # by the user or by a split, and not held out by us
    overlap: float = 0.0  # the share of the validation text that also occurs in the training text
    remarks: list[Note] = field(default_factory=list)  # notes for the user on how the files were read
    _votes: dict[tuple[str, ...], ControlTokens] = field(default_factory=dict, init=False, compare=False)

    @property
    def train_bytes(self) -> int:
        return self.training.size

    @property
    def val_bytes(self) -> int:
        return self.validation.size

    @property
    def has_examples(self) -> bool:
        return bool(len(self.training.examples) or len(self.validation.examples))

    @cached_property
    def val(self) -> list[Document]:
        return list(self.validation.documents())

    def controls_for(self, tokenizer: Tokenizer) -> ControlTokens:
        """The control-token mode for this tokenizer: the user's setting, or else one detected in the text."""
        return self._vote(tokenizer) if self.control_tokens is None else self.control_tokens

    def has_formatted_records(self, tokenizer: Tokenizer) -> bool:
        """Whether the texts are examples that are written out already, in a published model's format."""
        is_short = self.train_bytes <= _MEAN_RECORD_BYTES * self.training.count
        if tokenizer.kind != "huggingface" or self.control_tokens is False or not is_short:
            return False
        return bool(self._vote(tokenizer))

    def _vote(self, tokenizer: Tokenizer) -> ControlTokens:
        """Detect whether the documents use control tokens. The result is cached for each set of those."""
        if (names := tuple(tokenizer.control_names.values())) not in self._votes:
            self._votes[names] = settle_control_tokens(None, self.training.beginnings(), tokenizer)
        return self._votes[names]

    def counts(self, fitted: Mapping[str, Counts] | None) -> dict[str, Any]:
        """The numbers of examples kept, cut and left out. `fitted` has those of each part's examples."""
        if fitted is None:
            fitted = {"training": Counts(self.training.count), "validation": Counts(self.validation.count)}
        total = sum(fitted.values(), Counts(left_out=self.left_out))
        sizes = {f"{part}_examples": counts.examples for part, counts in fitted.items()}
        return sizes | {"cut": total.cut, "left_out": total.left_out}

    def check_is_not_labelled(self) -> None:
        """Refuse to fine-tune on texts beside labels, since the user may want the labels learned."""
        if self.label_warning:
            raise InputError(
                f"{self.name} {self.label_warning} To learn the text alone, add --set data.text_field=text."
            )

    def training_texts(self) -> Iterator[str]:
        """All of the training text, in pieces of bounded size."""
        return self.training.pieces()

    def sample(self, size: int) -> list[str]:
        """About `size` bytes of the training text, spread over all of it."""
        return list(self.training.subsample(size).pieces())


def read_corpus(options: DataConfig, *, may_be_prompts: bool = False) -> Corpus:
    """Load the corpus and show its remarks. Files are parsed only if the cache lacks their content.

    With `may_be_prompts`, records that all lack an answer are read as if `data.prompts_only` were set.
    """
    data, val = open_readers(options)
    if may_be_prompts and options.prompts_only is None and has_only_prompts(data):
        options = options.updated(prompts_only=True)
    return _with_remarks_shown(load_corpus(options, data, val))


def find_corpus(options: DataConfig, fingerprint: str) -> Corpus:
    """The corpus of an earlier run. If gptcli read the files differently then, they are read that way again.

    The caller still checks the fingerprint, since the files may have changed.
    """
    readers = open_readers(options)
    with suppress(InputError):
        if (corpus := load_corpus(options, *readers)).fingerprint == fingerprint:
            return _with_remarks_shown(corpus)
    for data, val in () if options.label_field or options.prompts_only else earlier_readers(*readers):
        with suppress(InputError):
            if (old := load_corpus(options, data, val)).fingerprint == fingerprint:
                notes.warning(
                    f"{old.name} is read as it was when the run began, under an earlier gptcli. A new run "
                    "would read or split it differently: `gptcli inspect data` shows how."
                )
                return old
    return _with_remarks_shown(load_corpus(options, *readers))  # for its error, or its other fingerprint


def open_readers(options: DataConfig) -> tuple[DocumentReader, DocumentReader]:
    """The readers of the training documents and of the validation documents."""
    use: Use = "train only" if options.val else "train"
    return DocumentReader(options.path, options, use), DocumentReader(options.val, options, "validation")


def load_corpus(options: DataConfig, data: FileReader, val: FileReader) -> Corpus:
    """The corpus of these readers, from the cache if possible. Its remarks are not shown."""
    if options.val:
        data.leave_out(val, "given as validation text")
    if options.label_field or options.prompts_only:
        return _corpus_in_memory(options, data, val)
    name = data.name or "the Python language reference"
    sources = data.sources + val.sources
    # Settled before the cache is asked, as a run's stored config says what `auto` came to.
    by_line = options.documents == "line"
    remarks: list[Note] = []
    if options.documents == "auto" and data.looks_like_a_list():
        by_line = True
        remark = "This looks like a list, so each line is a document. If not: --set data.documents=file"
        remarks.append((logging.INFO, remark))

    def checksums() -> list[str]:
        return data.checksums() + val.checksums()

    def build(workspace: Workspace) -> Facts:
        facts = prepare(workspace, data, val, name, by_line=by_line)
        with ThreadPoolExecutor(1) as pool:
            after = pool.submit(checksums)
            # Where we chose what to hold out, the copies of a document are all on one side.
            overlap = shared_share(
                *parts_of(workspace.result(facts)), whole_documents=facts["fields"]["validation_is_given"]
            )
        for source, old, new in zip(sources, before, after.result(), strict=True):
            if old != new:
                raise InputError(f"{source.name} changed while it was being read. Try again.")
        return facts | {"overlap": overlap, "names": [source.name for source in sources]}

    before = checksums()
    # The built-in text is the interpreter's own.
    inputs = [before, by_line, data.settings(), val.settings(), None if options.path else sys.version]
    store = stored("text", inputs, build, input_bytes=data.size() + val.size())
    training, validation = parts_of(store)
    facts = store.facts
    renamed = {old: new.name for old, new in zip(facts["names"], sources, strict=True) if old != new.name}
    for level, remark in facts["remarks"]:  # the store may have been built from files of other names
        old = max((old for old in renamed if old in remark), key=len, default="")
        remarks.append((level, remark.replace(old, renamed[old], 1) if old else remark))
    remarks += _remarks_on_parts(facts["overlap"], training, validation)
    return Corpus(
        name,
        training,
        validation,
        documents="line" if by_line else "file",
        piped=[source for source in sources if source.spool],
        control_tokens=options.control_tokens,
        label_warning=None if "text_field" in options.model_fields_set else facts["doubt"],
        overlap=facts["overlap"],
        remarks=remarks,
        **facts["fields"],
    )


def write_documents(path: Path, documents: Iterable[Document], corpus: Corpus | None = None) -> None:
    """Write a run's validation documents as records, with any labels or columns that `corpus` has."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for index, document in enumerate(documents):
            if corpus and corpus.prompts:
                file.write(json_text(corpus.prompts.validation[index].columns) + "\n")
                continue
            record = {"text": document} if isinstance(document, str) else document.to_json()
            if corpus and corpus.labelled:
                record = corpus.labelled.validation[index]._asdict()
            file.write(json.dumps(record, ensure_ascii=False) + "\n")


def _corpus_in_memory(options: DataConfig, data: FileReader, val: FileReader) -> Corpus:
    """The corpus of labelled rows or of prompts, whose records hold more than their texts."""

    def part(texts: list[str]) -> CorpusPart:
        joined = b"".join(BREAK + text.encode() for text in texts)
        return CorpusPart(joined, b"", len(joined) - len(texts), len(texts))

    assert isinstance(data, DocumentReader) and isinstance(val, DocumentReader)
    rows = read_labelled(options, data, val) if options.label_field else split_prompts(options, data, val)
    return Corpus(
        data.name,
        part([row.text for row in rows.training]),
        part([row.text for row in rows.validation]),
        rows.fingerprint,
        documents="file",
        piped=[source for source in data.sources + val.sources if source.spool],
        control_tokens=False,
        labelled=rows if isinstance(rows, LabelledRows) else None,
        prompts=rows if isinstance(rows, SplitPrompts) else None,
        left_out=dict(rows.report.left_out),
        validation_is_given=rows.validation_is_given,
        remarks=list(rows.report.notes()),
    )


def _with_remarks_shown(corpus: Corpus) -> Corpus:
    for remark in corpus.remarks:
        show(remark)
    return corpus


def _remarks_on_parts(overlap: float, *parts: CorpusPart) -> Iterator[Note]:
    if any(len(part.texts) for part in parts) and any(len(part.examples) for part in parts):
        yield logging.INFO, "The data mixes plain text with examples. Every token of a text is scored."
    if overlap >= _NOTABLE_OVERLAP:
        message = (
            f"About {overlap:.0%} of the validation text also occurs in the training text, so its "
            "score will look better than the model is. Remove the repeats, or give other text with --val."
        )
        yield logging.WARNING, message
