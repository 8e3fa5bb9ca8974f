"""`gptcli generate`: continue prompts, or start a chat."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from gptcli.cli import options
from gptcli.cli.options import Flags, config_flags, option, switch, valued
from gptcli.errors import InputError

if TYPE_CHECKING:
    from gptcli.config.schema import Config


@config_flags(
    **options.MODEL,
    prompts=valued("FILE", "One prompt a line, conversations, or a table: CSV, JSONL, Parquet."),
    template=valued("TEXT", "Make each row's prompt: {column} stands for its value."),
    out=valued("FILE", "Write the rows with their completions. It can be resumed."),
    temperature=valued("T", "0 takes the likeliest token. Default: the model's, or 1."),
    **options.FILTERS,
    **options.SHIFTS,
    **options.CONSTRAINTS,
    max_tokens=valued("N", "The most tokens in a sample. Default: 256, but no limit in a chat."),
    num_samples=valued("N", "Samples for each prompt. Default: 1."),
    reward=Annotated[
        list[str] | None, option("FILE.py:NAME", "Score each sample with this checker. Repeatable.")
    ],
    best=switch("Keep each prompt's best sample, of 8 by default.", "--best"),
    min_reward=valued("X", "With --best: keep only samples that score this or more."),
    novel=switch("Only samples that are not in the training data, nor repeats.", "--novel"),
    batch_size=valued("N", "Samples at once. Default: up to 32."),
    stop=Annotated[list[str] | None, option("TEXT", "End just before this text. Repeatable.")],
    ignore_eos=switch("Go on past the end-of-text token.", "--ignore-eos"),
    **options.HEAL,
    joint=valued("N", "Draw 2 or 3 tokens as one unit."),
    joint_width=valued("N", "Beginnings that --joint follows. Default: 16."),
    beams=valued("N", "Search for the likeliest text with N beams."),
    **options.DRAFT,
    draft_tokens=valued("N", "The most guesses for one pass. Default: 12."),
    echo=switch("Print the prompt first. Default: on.", "--echo/--no-echo"),
    **options.CHAT,
    seed=valued("N", "Default: random."),
    **options.ENGINE,
)
def generate(flags: Flags, prompt: options.Prompt = None) -> None:
    """Continue a prompt, or chat.

    With --chat and no prompt, it holds a conversation. A run that was trained on chats needs no --chat.

    \b
    Examples:
      gptcli generate --temperature 0.8 --top-p 0.9
      gptcli generate "ROMEO:" --top-k 40 --max-tokens 200 --num-samples 4 --seed 1
      gptcli generate -m runs/names --num-samples 20 --novel
      gptcli generate --max-tokens 50 -- "- a prompt that starts with a dash"
      cat prompt.txt | gptcli generate - -m openai-community/gpt2 --quantize int8
      gptcli generate "ROMEO:" --joint 2 --top-p 0.9
      cat code.py | gptcli generate - -m HuggingFaceTB/SmolLM2-135M --draft lookup
      gptcli generate "Describe a ship." --chat --json-schema ship.json
      gptcli generate "Is it spam?" --chat --choice yes --choice no
      gptcli generate --prompts rows.csv --template "Summarise: {text}" --chat --out done.csv
      gptcli generate --prompts prompts.jsonl --reward checks.py:brief --best --out examples.jsonl
      gptcli generate --chat -m HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0.3
    """
    if prompt is not None and flags.keys["prompts"] is not None:
        raise InputError("Give a prompt or --prompts, not both.")
    config = flags.config("generate", prompt=prompt)
    settings = config.generate
    for name in ("template", "out"):
        if settings.prompts is None and getattr(settings, name) is not None:
            raise InputError(f"--{name} is for the rows of a file. Name that with --prompts.")
    if settings.out is not None:
        _write_table(config, flags.as_json)
        return
    if settings.reward:
        _print_rewarded(prompt, config, flags.as_json)
        return

    texts: list[Any] = []  # a file of prompts may also hold conversations
    if settings.prompts is not None:
        from gptcli.data.prompts import PromptTable, read_prompts

        if settings.template is None:
            texts = list[Any](read_prompts(settings.prompts, config.data))
        else:
            texts = [
                row.prompt for row in PromptTable(settings.prompts, config.data, settings.template).records()
            ]
    elif settings.prompt is not None:
        texts = [options.prompt_text(prompt, config)]

    from gptcli.api.loaded import LoadedModel
    from gptcli.cli.generate_display import print_samples
    from gptcli.generation.sequence import Sample

    loaded = LoadedModel(settings)
    settings, control_tokens = loaded.defaults.under(settings), config.data.control_tokens
    if not texts and settings.chat and sys.stdin.isatty():
        from gptcli.cli.chat import converse

        converse(loaded, settings, control_tokens, flags.as_json)
        return
    texts = texts or [options.prompt_text("-", config) if settings.chat else ""]
    events, each = loaded.generate(texts, settings, control_tokens), settings.num_samples
    if settings.novel:  # a prompt may get fewer samples than were asked for
        found = list(events)
        events, texts, each = iter(found), [e.prompt for e in found if isinstance(e, Sample)], 1
    echoes = [text if settings.echo and not settings.chat and isinstance(text, str) else "" for text in texts]
    print_samples(events, echoes, each, flags.as_json)


def _print_rewarded(prompt: str | None, config: "Config", as_json: bool) -> None:
    from gptcli.api.loaded import LoadedModel
    from gptcli.api.rewarding import given_records, rewarded_samples
    from gptcli.cli.generate_display import print_rewarded
    from gptcli.data.prompts import PromptTable
    from gptcli.evaluation.rewards import Rewards

    settings, rewards = config.generate, Rewards(config.generate)
    if settings.prompts is not None:
        records = PromptTable(settings.prompts, config.data, settings.template).records()
    elif settings.prompt is not None:
        records = given_records([options.prompt_text(prompt, config)])
    else:
        raise InputError("--reward scores the samples of a prompt. Give one, or a file with --prompts.")
    loaded, control_tokens = LoadedModel(settings), config.data.control_tokens
    samples = rewarded_samples(loaded, records, settings, settings, rewards, control_tokens)
    print_rewarded(samples, as_json, with_rewards=not settings.best)


def _write_table(config: "Config", as_json: bool) -> None:
    from gptcli.api.completing import complete_table
    from gptcli.api.loaded import LoadedModel
    from gptcli.api.rewarding_tables import RewardedJob
    from gptcli.api.tables import TableJob
    from gptcli.cli.table_display import show_table_job
    from gptcli.data.prompts import PromptTable

    settings = config.generate
    assert settings.prompts and settings.out
    if settings.novel:
        raise InputError("--novel may drop samples, but --out has a row for each. Leave out one of the two.")
    rows = PromptTable(settings.prompts, config.data, settings.template)
    if settings.reward:
        show_table_job(partial(RewardedJob(rows, settings).complete, LoadedModel(settings)), as_json)
        return
    job = TableJob(rows, settings.out)
    loaded = LoadedModel(settings)
    show_table_job(partial(complete_table, job, rows, loaded, loaded.defaults.under(settings)), as_json)
