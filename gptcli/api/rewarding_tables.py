"""The job behind `generate --reward --out`: each sample with its reward, or each prompt's best as an example.

The journal holds only the samples, and all are scored as the output is written. So a checker that failed can
be mended without drawing them again, and no file mixes the scores of two checkers.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gptcli.api.completing import TOKEN_IDS, complete_table
from gptcli.api.loaded import LoadedModel
from gptcli.api.rewarding import Candidate, as_asked, choose_best, sampling_for, score_groups
from gptcli.api.tables import ERROR, Added, Progress, TableJob, TableSummary, Work
from gptcli.config.schema import GenerateConfig
from gptcli.config.values import is_in_file
from gptcli.data.examples import Example
from gptcli.data.prompt_records import PromptRecord
from gptcli.data.prompts import PromptTable
from gptcli.data.readers.records import Record
from gptcli.data.table_files import TableWriter
from gptcli.errors import GptcliError, InputError, notes
from gptcli.evaluation.rewards import Reply, Rewards
from gptcli.storage.hashing import file_sha256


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
        self._rewards.check(rows.records(quietly=True))
        files = [name.rpartition(":")[0] for name in options.reward if is_in_file(name)]
        self._output_settings = options.model_dump(include={"reward", "best", "min_reward"})
        self._output_settings["the reward's file"] = [file_sha256(Path(file)) for file in files]
        self._scores: list[list[float | None]] = []  # of each row's samples
        self._places: list[int | None] | None = None  # of each row's best sample, with `best`

    def complete(self, model: LoadedModel, progress: Progress) -> TableSummary:
        self._options, self._progress = sampling_for(model, self._options, self._options), progress
        return complete_table(
            self, self._prompts, model, self._options, progress, lambda row: self._asked(row).prompt
        )

    def _asked(self, row: Record) -> PromptRecord:
        return as_asked(self._prompts.record(row), self._options)

    def _replies(self, row: Record, result: list[Added]) -> list[Reply]:
        drawn = [values for values in result if TOKEN_IDS in values]
        return [Reply(self._asked(row), values["completion"], values[TOKEN_IDS]) for values in drawn]

    def _add_rows(self, work: Work, seed: int, progress: Progress, batch_size: int) -> None:
        def tried(rows: Iterator[Record], first: int, seed: int) -> Iterator[list[Added]]:
            """The work, with a trial of the checker on the first row, so that a broken one fails at once."""
            row = next(rows, None)
            results = work(itertools.chain([row] if row else [], rows), first, seed)
            for result in itertools.islice(results, 1):
                assert row is not None
                next(score_groups(self._rewards, [self._replies(row, result)]))
                yield result
            yield from results

        super()._add_rows(tried, seed, progress, batch_size)

    def _publish(self, state: dict[str, Any], added: dict[str, type]) -> TableSummary:
        try:
            self._score()
        except (GptcliError, KeyboardInterrupt):
            notes.info(f"The samples are kept, so the next command for {self._out} only scores them.")
            raise
        added = added | {"reward": float}
        if self._places is not None:
            asked = {name for _, values in self._rows() for name in values} & {"tools", "chat_template_kwargs"}
            added = dict.fromkeys(["prompt", *sorted(asked)], str) | added
        return super()._publish(state, added)

    def _score(self) -> None:
        groups = (self._replies(row, result) for row, result in self._results())
        candidates = []
        for result, scores in zip(self._journal, score_groups(self._rewards, groups), strict=True):
            of_drawn = iter(scores)
            self._scores.append([next(of_drawn) if TOKEN_IDS in values else None for values in result])
            candidates.append(list(map(_candidate, result, self._scores[-1])))
            self._progress(len(candidates), self.total)
        if self._options.best and any(TOKEN_IDS in values for values in super()._values()):
            self._places = choose_best(candidates, self._options.min_reward)
            kept = [group[at] for group, at in zip(candidates, self._places, strict=True) if at is not None]
            if self._options.chat and (cut := sum(not each.ended for each in kept)):
                notes.warning(f"{cut:,} of the {len(kept):,} examples were cut short. Raise --max-tokens.")

    def _rows(self) -> Iterator[tuple[Record, Added]]:
        for number, (row, result) in enumerate(self._results()):
            scored = [values | {"reward": reward} for values, reward in zip(result, self._scores[number], strict=True)]
            if self._places is None:
                yield from ((row, values) for values in scored)
            elif (place := self._places[number]) is not None:
                yield self._prompts.as_source(row), _prompt_fields(self._asked(row).prompt) | scored[place]

    def _values(self) -> Iterator[Added]:
        return (values for _, values in self._rows())

    def _writer(self, added: dict[str, type]) -> TableWriter:
        rows = None if self._places is None else map(self._prompts.as_source, self._prompts)
        return TableWriter(self._prompts, added, rows)


def _candidate(values: Added, reward: float | None) -> Candidate:
    is_usable = ERROR not in values and bool(values["completion"].strip())
    return Candidate(reward, values["finish_reason"] != "length", is_usable)


def _prompt_fields(prompt: str | Example) -> Added:
    """The fields of an example's prompt. That of a chat is a list of messages, so `train` templates it too."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    fields = prompt.to_json()
    return {"prompt": fields.pop("messages")} | fields
