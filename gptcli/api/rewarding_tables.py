"""The job behind `generate --reward --out`: each sample with its reward, or each prompt's best as an example.

The journal holds only the samples, and all are scored as the output is written. So a checker that failed can
be mended without drawing them again, and no file mixes the scores of two checkers.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

from gptcli.api.completing import TOKEN_IDS, complete_table
from gptcli.api.loaded import LoadedModel
from gptcli.api.rewarding import Candidate, as_asked, choose_best, sampling_for, score_groups
from gptcli.api.tables import ERROR, Added, Progress, TableJob, TableSummary, Work
from gptcli.config.schema import DataConfig, GenerateConfig
from gptcli.config.values import is_in_file
from gptcli.data.examples import Example
from gptcli.data.parsing import RecordParser
from gptcli.data.prompt_records import PromptRecord
from gptcli.data.prompts import PromptTable
from gptcli.data.readers.records import Record, folded
from gptcli.data.readers.report import Report
from gptcli.data.tables import Table
from gptcli.errors import GptcliError, InputError, notes
from gptcli.evaluation.rewards import Reply, Rewards
from gptcli.storage.hashing import file_sha256

_PROMPT_FIELDS = ("prompt", "tools", "chat_template_kwargs")


class RewardedJob(TableJob):
    def __init__(self, rows: PromptTable, options: GenerateConfig) -> None:
        assert options.out is not None
        if options.best and options.out.lower().endswith((".csv", ".tsv")):
            raise InputError(
                f"--best writes examples to train on, and {options.out} could not hold them as they are, "
                "since a text that begins with - or = is marked for spreadsheets. Name a .jsonl file."
            )
        super().__init__(rows, options.out)
        self._prompts, self._options, self._rewards = rows, options, Rewards(options)
        records = (each for each in rows.records_or_errors() if isinstance(each, PromptRecord))
        first = next(records)
        self._rewards.check([first, *islice((each for each in records if each.answer is not None), 1)])
        files = [Path(name.rpartition(":")[0]) for name in options.reward if is_in_file(name)]
        # The output depends on these, and the journal does not.
        self._scoring = options.model_dump(include={"reward", "best", "min_reward"})
        self._scoring["the reward's file"] = [file_sha256(file) for file in files]
        self._scores: list[list[float | None]] = []  # of each row's samples
        self._places: list[int | None] | None = None  # of each row's best sample, with `best`

    def complete(self, model: LoadedModel, progress: Progress) -> TableSummary:
        self._options, self._progress = sampling_for(model, self._options, self._options), progress
        adapt = partial(as_asked, options=self._options)
        return complete_table(self, self._prompts, model, self._options, progress, adapt)

    def run(
        self, model: LoadedModel, settings: dict[str, Any], added: dict[str, type], work: Work, *more: Any
    ) -> TableSummary:
        def tried(rows: Iterator[Record], first: int, seed: int) -> Iterator[list[Added]]:
            """The work, with a trial of the checker on the first row, so that a broken one fails at once."""
            opening = list(islice(rows, 1))
            results = work(chain(opening, rows), first, seed)
            for row, result in zip(opening, results, strict=False):
                next(score_groups(self._rewards, [self._replies(row, result)]))
                yield result
            yield from results

        return super().run(model, settings, added | {"reward": float}, tried, *more)

    def _asked(self, row: Record) -> PromptRecord:
        return as_asked(self._prompts.record(row), self._options)

    def _replies(self, row: Record, result: list[Added]) -> list[Reply]:
        drawn = [values for values in result if TOKEN_IDS in values]
        return [Reply(self._asked(row), values["completion"], values[TOKEN_IDS]) for values in drawn]

    def _finished_before(self, state: dict[str, Any], identity: dict[str, Any]) -> TableSummary:
        before = state and state | {"identity": state["identity"] | state.get("scoring", {})}
        return super()._finished_before(before, identity | self._scoring)

    def _publish(self, state: dict[str, Any], added: dict[str, type], tally: Any) -> TableSummary:
        try:
            candidates = self._score()
            if self._options.best and tally.answered:
                self._keep_best(candidates)
        except (GptcliError, KeyboardInterrupt):
            notes.info(f"The samples are kept, so the next command for {self._out} only scores them.")
            raise
        if self._places is not None:
            fields = {name for _, values in self._rows() for name in values if name in _PROMPT_FIELDS}
            added = dict.fromkeys(sorted(fields), str) | added
            tally = replace(tally, rows=len(self._places) - self._places.count(None), failed=0)
        return super()._publish(state | {"scoring": self._scoring}, added, tally)

    def _score(self) -> list[list[Candidate]]:
        groups = starmap(self._replies, zip(self._prompts, self._journal, strict=True))
        candidates = []
        for result, scores in zip(self._journal, score_groups(self._rewards, groups), strict=True):
            of_drawn = iter(scores)
            self._scores.append([next(of_drawn) if TOKEN_IDS in values else None for values in result])
            candidates.append(list(map(_candidate, result, self._scores[-1])))
            self._progress(len(candidates), self.total)
        return candidates

    def _keep_best(self, candidates: list[list[Candidate]]) -> None:
        errors = (f"{row.place}: {values[ERROR]}" for row, values in self._rows() if ERROR in values)
        if first := next(errors, None):
            notes.warning(f"Some samples failed, and cannot be kept. The first is {first}")
        self._places = choose_best(candidates, self._options.min_reward)
        self._table = _Sources(self._prompts)
        kept = [group[at] for group, at in zip(candidates, self._places, strict=True) if at is not None]
        if self._options.chat and (cut := sum(not each.ended for each in kept)):
            notes.warning(f"{cut:,} of the {len(kept):,} examples were cut short. Raise --max-tokens.")

    def _rows(self) -> Iterator[tuple[Record, Added]]:
        for at, (row, result) in enumerate(zip(self._prompts, self._journal, strict=True)):
            scored = [
                values | {"reward": reward} for values, reward in zip(result, self._scores[at], strict=True)
            ]
            if self._places is None:
                yield from ((row, values) for values in scored)
            elif (place := self._places[at]) is not None:
                yield _as_source(row), _prompt_fields(self._asked(row).prompt) | scored[place]


class _Sources(Table):
    """A table as its columns stand beside the examples."""

    def __init__(self, table: Table) -> None:
        self._table, self.reader = table, table.reader

    def __iter__(self) -> Iterator[Record]:
        return map(_as_source, self._table)


def _as_source(row: Record) -> Record:
    """The row with `source_` before each name that `train` would read, such as that of an old answer."""
    cells = tuple(
        (f"source_{name}" if folded(name) in _read_names() else name, value) for name, value in row.cells
    )
    return row._replace(cells=cells, arrow_row=None)


@cache
def _read_names() -> set[str]:
    return {folded(name) for name in RecordParser(DataConfig(), Report()).layout.names}


def _candidate(values: Added, reward: float | None) -> Candidate:
    is_usable = ERROR not in values and bool(values["completion"].strip())
    return Candidate(reward, values["finish_reason"] != "length", is_usable)


def _prompt_fields(prompt: str | Example) -> Added:
    """The fields of an example's prompt. A chat's is a list of messages, so `train` templates it too."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    fields = prompt.to_json()
    return {"prompt": fields.pop("messages")} | fields
