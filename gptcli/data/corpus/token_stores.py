"""Tokenizing a corpus on all cores, into stores that are cached by its content and the tokenizer."""

import hashlib
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gptcli.data.corpus.parts import CorpusPart, Segment
from gptcli.data.corpus.reading import Corpus
from gptcli.data.corpus.stores import Build, Facts, Store, Workspace, stored
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Document, Example
from gptcli.data.fitting import Counts, Fitted, fit
from gptcli.data.tokens import Marked, TextEncoder
from gptcli.tokenizer.base import Tokenizer

_EXAMPLES_PER_TASK = 64
_OFFSET = np.dtype("<i8")

Task = TypeVar("Task")
Result = TypeVar("Result")


class Examples(NamedTuple):
    """The tokens of one part's examples. A preference pair has two rows: chosen, then rejected."""

    marked: Marked  # all sequences in a row
    rows: np.ndarray  # (count, 2): the start of each in `marked`, and the end of what it scores
    counts: Counts
    traits: set[str]  # of "chats", "tools", "answers" and "missed controls", those that any example has


class TokenStores:
    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, threads: int) -> None:
        self.tokenizer = tokenizer
        self.control_tokens = corpus.controls_for(tokenizer)
        self.misses_controls = False  # whether any that the text spells out were read as characters
        self._threads = threads
        self._dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
        self._corpus = corpus
        definition = json.dumps(tokenizer.to_json(), sort_keys=True)
        self._tokenizer_hash = hashlib.sha256(definition.encode()).hexdigest()

    @property
    def _parts(self) -> dict[str, CorpusPart]:
        return {"training": self._corpus.training, "validation": self._corpus.validation}

    def streams(self, encoder: TextEncoder) -> dict[str, np.ndarray]:
        """Each part's tokens in a row: the start token, the first document, end-of-text, and so on."""

        def encode(task: tuple[int, list[Segment]]) -> tuple[bytes, bool]:
            number, bundle = task
            opening, later = (encoder.training_opening(first=first) for first in (number == 0, False))
            arrays: list[Any] = []
            for text, first in bundle:
                if first:
                    arrays += [opening, encoder.encode_start(text, opening)]
                else:
                    arrays.append(encoder.encode_segment(text, first=False))
                opening = later
            tokens = np.concatenate(arrays, dtype=self._dtype, casting="unsafe").tobytes()
            return tokens, encoder.misses_controls("".join(text for text, _ in bundle))

        def build(workspace: Workspace) -> Facts:
            missed = False
            for name, part in self._parts.items():
                file = workspace.create(name)
                tasks = enumerate(part.bundles(encoder.document_segments, encoder.without_end))
                for tokens, misses_controls in _parallel_map(encode, tasks, self._threads):
                    file.write(tokens)
                    missed |= misses_controls
            return {"misses_controls": missed}

        store = self._stored(["texts", type(encoder).__name__], build)
        self.misses_controls = store.facts["misses_controls"]
        return {name: np.frombuffer(store.files[name], self._dtype) for name in self._parts}

    def examples(self, encoder: ExampleEncoder, limit: int | None) -> dict[str, Examples]:
        """Each part's tokenized examples, with no sequence longer than `limit`."""

        def build(workspace: Workspace) -> Facts:
            return {
                name: self._write_examples(workspace, name, part, encoder, limit)
                for name, part in self._parts.items()
            }

        encoding = [type(encoder).__name__, encoder.template, encoder.whole_texts]
        store = self._stored(["examples", *encoding, limit], build)
        found = {}
        for name in self._parts:
            tokens, facts = np.frombuffer(store.files[name], self._dtype), store.facts[name]
            marked = Marked(tokens, np.frombuffer(store.files[f"{name}-scored"], np.bool_))
            rows = np.frombuffer(store.files[f"{name}-rows"], _OFFSET).reshape(-1, 2)
            found[name] = Examples(marked, rows, Counts(**facts["counts"]), set(facts["traits"]))
        self.misses_controls = any("missed controls" in each.traits for each in found.values())
        return found

    def _stored(self, inputs: object, build: Build) -> Store:
        size = sum(part.size for part in self._parts.values())
        split = [len(part.examples) for part in self._parts.values()]  # which `resplit_to_fit` may change
        key = [self._corpus.fingerprint, self._tokenizer_hash, split, self.control_tokens]
        return stored("tokens", [key, inputs], build, input_bytes=size)

    def _write_examples(
        self, workspace: Workspace, name: str, part: CorpusPart, encoder: ExampleEncoder, limit: int | None
    ) -> Facts:
        def encode(documents: list[Document]) -> list[tuple[Document, Fitted]]:
            return [(document, fit(document, encoder, limit)) for document in documents]

        tokens_file, scored_file, rows_file = (
            workspace.create(name + end) for end in ("", "-scored", "-rows")
        )
        sizes = np.array(self.tokenizer.byte_counts)  # the end token alone is no answer
        has = dict.fromkeys(("chats", "tools", "answers", "missed controls"), False)
        counts = Counts()
        documents = part.documents()
        tasks = iter(lambda: list(itertools.islice(documents, _EXAMPLES_PER_TASK)), [])
        for document, fitted in itertools.chain.from_iterable(_parallel_map(encode, tasks, self._threads)):
            counts.add(fitted)
            has["chats"] |= isinstance(document, Example) and document.templated
            has["tools"] |= isinstance(document, Example) and document.has_tools
            has["missed controls"] = has["missed controls"] or encoder.misses_controls(document)
            for sequence in fitted.sequences:
                (tokens, scored), start = sequence.marked, scored_file.tell()
                tokens_file.write(tokens.astype(self._dtype).tobytes())
                scored_file.write(scored.tobytes())
                rows_file.write(np.array([start, start + sequence.length + 1], _OFFSET).tobytes())
                has["answers"] = has["answers"] or bool(sizes[tokens[scored]].any())
        return {"counts": vars(counts), "traits": [trait for trait, is_found in has.items() if is_found]}


def _parallel_map(work: Callable[[Task], Result], tasks: Iterable[Task], threads: int) -> Iterator[Result]:
    """A parallel `map` in bounded memory. A pool's own `map` takes in all of the tasks at once."""
    with ThreadPoolExecutor(threads) as pool:  # the encoders release the GIL
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
