"""Completing every row of a table: the job behind `generate --out`."""

from collections.abc import Callable, Iterator
from itertools import islice

from gptcli.api.loaded import LoadedModel
from gptcli.api.tables import ERROR, Added, Progress, TableJob, TableSummary, failure
from gptcli.config.schema import GenerateConfig, SamplingConfig
from gptcli.data.prompt_records import PromptRecord
from gptcli.data.prompts import PromptTable
from gptcli.data.readers.records import Record
from gptcli.errors import GptcliError, InputError
from gptcli.generation.events import Finished
from gptcli.generation.grammars import grammar_for
from gptcli.generation.prompts import Prompt, text_prompt
from gptcli.generation.streaming import Outcome, stream_samples
from gptcli.sampling.processors import check_bias

TOKEN_IDS = "token_ids"  # no column, but kept with each sample for a reward
_COLUMNS: dict[str, type] = {"completion": str, "finish_reason": str}
_FOR_SPEED = {"batch_size", "draft", "draft_tokens"}  # keys that a job may change as it carries on
# Torch's rounding depends on the batch. So the slots start empty after this many rows, and a job carries on
# from such a row. The native engine gives the same bits in any batch.
_TORCH_STRETCH = 512


def complete_table(
    job: TableJob,
    rows: PromptTable,
    model: LoadedModel,
    options: GenerateConfig,
    progress: Progress,
    adapt: Callable[[PromptRecord], PromptRecord] = lambda record: record,
) -> TableSummary:
    """Complete each row's prompt, as `adapt` leaves it."""
    checkpoint, control_tokens = model.checkpoint, rows.data.control_tokens
    context = checkpoint.arch.context
    # A setting that would fail every row is refused before the first.
    check_bias(options.logit_bias, checkpoint.arch.vocab_size)
    model.decoder.grammar(options)
    if options.chat and checkpoint.chat_template is None:
        text_prompt("", checkpoint, options)

    stretch = None if model.engine.name == "native" else _TORCH_STRETCH

    def encode(record: Record) -> Prompt | GptcliError:
        try:
            prompt = text_prompt(adapt(rows.record(record)).prompt, checkpoint, options, control_tokens)
        except InputError as error:
            return InputError(failure(record, error)[ERROR])
        if len(prompt.tokens) > context:  # a cut would lose the instruction at its start
            return InputError(
                f"the prompt has {len(prompt.tokens):,} tokens, but the context is {context:,}."
            )
        return prompt

    def work(records: Iterator[Record], first: int, seed: int) -> Iterator[list[Added]]:
        seeded = options.fill(seed=seed)
        prompts, length = map(encode, records), stretch or job.total
        for start in range(first, job.total, length):
            count = min(length, job.total - start)
            for outcomes in stream_samples(model.decoder, islice(prompts, count), seeded, start, count):
                yield [_values(outcome, with_ids=bool(options.reward)) for outcome in outcomes]

    settings = {
        name: getattr(options, name) for name in SamplingConfig.model_fields if name not in _FOR_SPEED
    }
    settings |= {
        "template": options.template,
        "max_tokens": options.max_tokens if options.has_limit else None,
        "json_schema": None
        if options.json_schema is None
        else grammar_for(options)[0],  # not its file's name
    }
    settings["whether it has a reward"] = bool(options.reward) or None
    with model.computing("Lower --batch-size or --max-tokens."):
        return job.run(model, settings, _COLUMNS, work, progress, stretch or 1)


def _values(outcome: Outcome, *, with_ids: bool) -> Added:
    if not isinstance(outcome, Finished):
        return {"finish_reason": "error", ERROR: str(outcome)}
    sample, constraint = outcome.sample, outcome.sequence.constraint
    values: Added = {"completion": sample.text, "finish_reason": sample.finish_reason}
    if with_ids:
        values[TOKEN_IDS] = sample.token_ids
    if constraint and sample.finish_reason == "stop":
        values[ERROR] = "the completion was cut short by --stop, and may not fit the constraint."
    elif constraint and sample.finish_reason == "length" and not constraint.fits:
        values[ERROR] = "the completion ran out of tokens before it fitted the constraint."
    return values
