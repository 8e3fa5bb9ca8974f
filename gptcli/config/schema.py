"""The config's schema: every setting, with its meaning. None means unset, so derived or switched off."""

from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gptcli.config.values import (
    Biases,
    Count,
    CountOrZero,
    Device,
    Encoding,
    JsonSchema,
    Location,
    Locations,
    ModelName,
    Names,
    NonNegative,
    Positive,
    Probability,
    RewardNames,
    Seconds,
    Seed,
    Share,
    Shift,
    Text,
    Texts,
    Threads,
)

TokenizerKind = Literal[
    "bpe", "superword", "char", "byte", "gpt2", "r50k_base", "p50k_base", "cl100k_base", "o200k_base"
]
LEARNED_TOKENIZERS = ("bpe", "superword")  # those whose size can be chosen
OWN_DRAFTS = ("none", "lookup", "heads")  # any other draft is a model
BYTE_VOCAB_SIZE = 257  # every byte, and end-of-text

Finite = Annotated[float, Field(allow_inf_nan=False)]
ControlTokens = bool | Literal["outside-messages"]


def key(default: Any, description: str, *, resumable: bool = False, **options: Any) -> Any:
    """Declare a config key. A resume may change a `resumable` one, as it does not affect what is learned."""
    return Field(default, description=description, json_schema_extra={"resumable": resumable}, **options)


def _comma_list(value: Any) -> Any:
    """Split a comma-separated list: a flag gives 0,3,5 where a file gives [0, 3, 5]."""
    return value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, serialize_by_alias=True)

    def fill(self, **derived: Any) -> Self:
        """A copy in which the keys that are still unset take these values."""
        return self.updated(**{k: v for k, v in derived.items() if getattr(self, k) is None})

    def updated(self, **values: Any) -> Self:
        return self.model_copy(update=values)


class DataConfig(Section):
    path: Locations = key(
        [], "Files, folders, URLs, `hf://datasets/...`, or `-` for stdin. Unset: the built-in text."
    )
    val: Locations = key([], "Validation text. Unset: a part of `path` is held out.")
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet"] = key(
        "auto", "`auto` goes by the file's name, and looks into a `.txt` file."
    )
    encoding: Encoding | None = key(None, "For files that are not UTF-8, such as `cp1252` or `iso2022_jp`.")
    exclude: Texts = key([], "Glob patterns for files and subfolders to leave out of folders.")
    documents: Literal["auto", "file", "line"] = key(
        "auto", "What one document of a text file is. `auto` takes lines for a long list of short items."
    )
    text_field: Text = key("text", "The field of a record, or the column, that holds the text.")
    prompt_field: Text | None = key(None, "The field or column that holds a question. Unset: by its name.")
    answer_field: Text | None = key(None, "The field or column that holds the answer to `prompt_field`.")
    label_field: Text | None = key(None, "Train a classifier of this field or column. Needs `train.from`.")
    template: Text | None = key(None, "With `label_field`: makes a row's text, with `{column}` places.")
    prompts_only: bool | None = key(
        None,
        "Read only the prompts, which the model answers itself. Unset: with `train.reward`, "
        "or with `train.teacher` if no record has an answer.",
    )
    list_field: Text | None = key(None, "The key of a JSON object that holds the records, if several could.")
    control_tokens: ControlTokens | None = key(
        None,
        "Read control tokens that the text spells out as those tokens. "
        "Unset: outside messages, if most records are formatted with them.",
    )


class TokenizerConfig(Section):
    kind: TokenizerKind | None = key(
        None, "`bpe` (the default), `superword`, `char`, `byte`, or a tiktoken name such as `gpt2`."
    )
    vocab_size: Count | None = key(None, "Entries of a `bpe` or `superword` vocabulary, at least 257.")

    @model_validator(mode="after")
    def _room_for_bytes(self) -> Self:
        if (
            self.kind in (None, *LEARNED_TOKENIZERS)
            and (self.vocab_size or BYTE_VOCAB_SIZE) < BYTE_VOCAB_SIZE
        ):
            raise ValueError(
                f"tokenizer.vocab_size must be at least {BYTE_VOCAB_SIZE}, for every byte and end-of-text, "
                f"not {self.vocab_size}"
            )
        return self


class ModelConfig(Section):
    family: Literal["modern", "llama", "lfm2", "gpt2", "classic"] | None = key(
        None, "The block. Unset: `lfm2` for a short run on a CPU with no shape given, else `modern`."
    )
    layers: Count | None = key(None, "Blocks. A classifier keeps this many of its base's first ones.")
    mixers: Annotated[list[Text], BeforeValidator(_comma_list)] | None = key(
        None, "Names from `gptcli/model/mixers/`, repeated over the blocks. Unset: as the family has it."
    )
    heads: Count | None = key(None, "Attention heads. They divide the width.")
    kv_heads: Count | None = key(None, "Key and value heads, shared among the heads. Unset: one each.")
    width: Count | None = key(None, "Numbers for each token.")
    mlp_width: Count | None = key(None, "Hidden units of each MLP.")
    context: Count | None = key(None, "Tokens seen at once. With `train.from`: the training window only.")
    dropout: Probability | None = key(None, "Share of the embeddings and of each sublayer's output dropped.")
    bias: bool | None = key(None, "Biases in linear layers and norms. Unset: as the family has it.")
    tied_head: bool | None = key(None, "Use the embedding as the head. Unset: as the family has it.")
    future_tokens: Annotated[CountOrZero, Field(le=8)] | None = key(
        None,
        "Light heads that predict this many tokens beyond the next. Unset: none, or those of `train.from`.",
    )

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        for whole, part in (("width", "heads"), ("heads", "kv_heads"), ("width", "kv_heads")):
            size, count = getattr(self, whole), getattr(self, part)
            if size and count and size % count:
                raise ValueError(f"model.{whole} ({size}) must be divisible by model.{part} ({count})")
        return self


class OnDevice(Section):
    device: Device = key("auto", "`auto`, `cpu`, `cuda`, `cuda:N` or `mps`.", resumable=True)
    threads: Threads | None = key(
        None, "CPU threads. Unset: the cores that this process may use.", resumable=True
    )


class WithReward(Section):
    reward: RewardNames = key([], "Checkers, whose scores add up: `FILE.py:NAME`, or the built-in `answer`.")
    reward_timeout: Seconds = key(60.0, "The longest that one call of a reward may take.", resumable=True)


class TrainConfig(WithReward, OnDevice):
    start_from: ModelName | None = key(None, "A run or a pretrained model to train further.", alias="from")
    lora: Count | None = key(None, "Train only adapters of this rank. Needs `from`.")
    lora_alpha: Positive | None = key(None, "An adapter is scaled by alpha / rank. Unset: by √(8 / rank).")
    lora_targets: Annotated[list[Text], BeforeValidator(_comma_list)] = key(
        [], "The projections to adapt, such as `q_proj,v_proj`. Unset: every matrix of the blocks."
    )
    lora_dropout: Probability = key(0.0, "Share of each adapter's inputs dropped in training.")
    dpo_beta: Positive = key(0.1, "For preference pairs: higher keeps the model closer to where it began.")
    teacher: ModelName | None = key(None, "A model to distil: its predictions are the targets.")
    teacher_share: Share = key(0.9, "How much of each target is the teacher's. The rest is the true token.")
    teacher_layers: Annotated[list[CountOrZero], BeforeValidator(_comma_list)] = key(
        [], "Start as a copy of the teacher with only these layers, counted from 0."
    )
    group_size: Count | None = key(
        None, "Replies that the model draws for each prompt. Unset: 8, or 1 with `teacher`."
    )
    max_tokens: Count | None = key(None, "The most tokens of such a reply. Unset: 64.")
    temperature: Positive | None = key(None, "The temperature at which replies are drawn. Unset: 1.")
    kl_beta: NonNegative | None = key(
        None, "With `reward`: the penalty for straying from the start. Unset: 0.07, in groups that differ."
    )
    heads_only: bool | None = key(
        None, "Freeze the model, and train its future-token heads. Unset: if `from` has fewer of them."
    )
    steps: Count | None = key(None, "Optimizer steps.")
    epochs: Positive | None = key(None, "Passes over the training data, in place of `steps`.")
    time: Seconds | None = key(None, "Time for the whole command: `90s`, `5m`, `2h`.")
    patience: CountOrZero = key(5, "Stop after this many evaluations without a new best. 0: never.")
    batch_size: Count | None = key(None, "Sequences or prompts for each optimizer step, over all ranks.")
    micro_batch_size: Count | None = key(
        None, "Sequences on a device at once. Gradients add up.", resumable=True
    )
    optimizer: Literal["muon", "adamw"] | None = key(None, "`muon` (with AdamW for the rest), or `adamw`.")
    lr: Positive | None = key(None, "AdamW's peak rate.")
    muon_lr: Positive | None = key(None, "Muon's peak rate, for the blocks' matrices.")
    embedding_lr: Positive | None = key(None, "AdamW's peak rate for embeddings that are not also the head.")
    lr_scale: Positive = key(1.0, "Multiplies every learning rate, given or derived.")
    weight_decay: NonNegative | None = key(None, "Each step shrinks the matrices by this times the rate.")
    warmup: Share | None = key(None, "Share of the run in which the rates rise from zero.")
    cooldown: Share | None = key(None, "Share of the run in which the rates fall to zero.")
    clip: NonNegative = key(1.0, "Largest norm of the gradient. 0: no clipping.")
    average: Share | None = key(None, "Keep a moving average of the weights over this share of the run.")
    token_splitting: Probability | None = key(None, "Share of tokens shown as their two halves.")
    splitting_until: Share | None = key(
        None, "Share of the run in which tokens are split. Unset: 0.85, or less in a short `lfm2` run."
    )
    token_noise: Probability | None = key(None, "Share of input tokens replaced by random ones.")
    engine: Literal["auto", "torch", "native"] = key(
        "auto",
        "What computes: `torch` is the module as written. `auto` is the native kernels where they apply.",
        resumable=True,
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "int16"] = key(
        "auto", "Number format of the matrix products.", resumable=True
    )
    quantize: Literal["int8"] | None = key(None, "With `lora`: hold and multiply frozen weights in 8 bits.")
    compile: bool | Literal["auto"] = key(
        "auto", "Use `torch.compile`. `auto`: on CUDA, in a long run.", resumable=True
    )
    activation_checkpointing: bool = key(
        False, "Save memory by running each block again for its gradient.", resumable=True
    )
    parallel: Literal["ddp", "fsdp"] | None = key(
        None,
        "Each rank holds the whole model (`ddp`) or a part (`fsdp`). Unset: `ddp` if that fits.",
        resumable=True,
    )
    tensorboard: bool = key(False, "Also log to the run's `tensorboard` folder.", resumable=True)
    eval_every: Count | None = key(None, "Steps between evaluations.")
    val_bytes: Count | None = key(
        None, "Score only this much of the validation text. Unset: all, or what fits in `time`."
    )
    save_every: Count | None = key(
        None, "Steps between checkpoints. Unset: at every evaluation.", resumable=True
    )
    seed: Seed = key(0, "Fixes the first weights, the order of the data and dropout.")


class WithModel(OnDevice):
    model: ModelName | None = key(
        None, "A run, checkpoint, Hugging Face folder or Hub id. Unset: newest run."
    )
    adapter: ModelName | None = key(None, "A PEFT adapter or a LoRA run, to apply to `model`.")
    engine: Literal["auto", "torch", "native"] = key("auto", "`auto` is the native engine on a CPU.")
    quantize: Literal["int8", "int4"] | None = key(None, "Round the weights to this many bits.")
    calibration: Location | None = key(None, "Text to calibrate int4 on. Unset: the model writes its own.")


class SamplingConfig(Section):
    temperature: NonNegative = key(1.0, "Below 1 is safer, above 1 wilder. 0 takes the likeliest token.")
    top_k: CountOrZero = key(0, "Keep the k likeliest tokens. 0: off.")
    top_p: Annotated[Positive, Field(le=1)] = key(1.0, "Keep the likeliest tokens up to this mass. 1: off.")
    min_p: Share = key(0.0, "Keep tokens at least this share as likely as the likeliest. 0: off.")
    repetition_penalty: Positive = key(1.0, "Above 1, tokens already in the text are less likely.")
    presence_penalty: Shift = key(0.0, "Taken from the logit of each token that the sample already has.")
    frequency_penalty: Shift = key(0.0, "Taken from a token's logit for each time that the sample has it.")
    logit_bias: Biases = key({}, "Added to these tokens' logits. Each is written as `ID=VALUE`.")
    json_schema: JsonSchema | None = key(None, "Write only JSON that fits this schema: a file, or the JSON.")
    regex: Text | None = key(None, "Write only text that this regular expression matches in full.")
    choice: Texts = key([], "Write only one of these texts.")
    max_tokens: CountOrZero = key(256, "The most tokens in a sample. A chat has no limit unless it is set.")
    num_samples: Count = key(1, "Samples for each prompt.")
    novel: bool = key(False, "Only samples that are not in the training data, nor repeats of each other.")
    stop: Texts = key([], "End a sample just before any of these texts.")
    ignore_eos: bool = key(False, "Go on past the end-of-text token.")
    heal: bool | None = key(None, "Draw the prompt's end again. Unset: for superwords and models of lines.")
    joint: Annotated[Count, Field(le=3)] = key(1, "Choose this many tokens as one unit: 1, 2 or 3.")
    joint_width: Count | None = key(None, "Continuations that `joint` expands at each place.")
    beams: Count = key(1, "Above 1: beam search for the likeliest text, with this many beams.")
    draft: ModelName = key("none", "Guess ahead, for speed alone: `none`, `lookup`, `heads` or a model.")
    draft_tokens: Count | None = key(None, "The most tokens guessed for one pass. The number adapts.")
    chat: bool = key(False, "Put the prompt in the chat template. On for a run that was trained on chats.")
    system: Text | None = key(None, "The system message of a chat.")
    batch_size: Count | None = key(None, "Samples generated at once.")
    seed: Seed | None = key(None, "Unset: random.")

    @property
    def has_limit(self) -> bool:
        """Whether `max_tokens` was given, and is not just the default."""
        return "max_tokens" in self.model_fields_set

    @property
    def constraints(self) -> list[str]:
        """The keys of the constraints that are set."""
        return [name for name in ("json_schema", "regex", "choice") if getattr(self, name) not in (None, [])]

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        if len(given := self.constraints) > 1:
            raise ValueError(f"give generate.{given[0]} or generate.{given[1]}, not both")
        return self


class RankingConfig(WithReward):
    best: bool = key(False, "With `reward`: keep each prompt's best sample. With `out`, as an example.")
    min_reward: Finite | None = key(
        None, "With `best`: the least reward to keep. Unset: above 0, or above the lowest of all."
    )

    @model_validator(mode="after")
    def _has_what_it_ranks_by(self) -> Self:
        if self.best and not self.reward:
            raise ValueError("generate.best chooses by a checker, so add --reward FILE.py:NAME")
        if self.min_reward is not None and not self.best:
            raise ValueError("generate.min_reward is the bar for the best samples, so add --best")
        return self


class GenerateConfig(RankingConfig, SamplingConfig, WithModel):
    prompt: Text | None = key(None, "The text to continue.")
    prompts: Location | None = key(None, "A file with one prompt a line, or a table of records.")
    template: Text | None = key(None, "Makes each row's prompt. `{column}` stands for that column's value.")
    out: Location | None = key(None, "A new .csv, .tsv, .jsonl or .parquet: each row with its completion.")
    echo: bool = key(True, "Print the prompt before its continuation.")


class ScoringConfig(WithReward):
    task: Literal["text", "answer", "preference", "last-word", "choice"] = key("text", "What to measure.")
    context: Count | None = key(None, "Tokens in a window. Unset: the model's context, at most 2,048.")
    stride: Count | None = key(None, "Tokens from one window to the next. Unset: half the context.")
    batch_size: Count | None = key(None, "Windows scored at once.")
    limit: Count | None = key(None, "Score only the first examples or documents.")
    max_tokens: Count | None = key(
        None, "The most tokens of a generated answer. Unset: by the true one, or 256 with `reward`."
    )
    temperature: NonNegative | None = key(
        None, "With `reward`: that of the replies. Unset: 0, or a run's own on its held-out prompts."
    )
    mistakes: Location | None = key(None, "A JSONL file to write the examples to that the model gets wrong.")
    baseline: ModelName | None = key(None, "A model to compare with, on the same data.")


class EvalConfig(ScoringConfig, WithModel):
    path: Locations = key([], "What to score. Unset: the run's own validation text.")
    max_loss: NonNegative | None = key(None, "Gate: exit with 3 if the loss is above this.")
    max_bpb: NonNegative | None = key(None, "Gate: exit with 3 if bits per byte are above this.")
    min_accuracy: Share | None = key(None, "Gate: exit with 3 if the accuracy is below this.")
    min_reward: Finite | None = key(None, "Gate: exit with 3 if the mean reward is below this.")


class ClassifyingConfig(Section):
    template: Text | None = key(None, "Makes a row's text from its `{column}`s. Unset: the classifier's own.")
    choice: Texts = key([], "The labels for a language model to choose among.")
    chat: bool | None = key(None, "With `choice`: use the chat template. Unset: if the model has one.")
    system: Text | None = key(None, "With `choice`: the system message of the chat.")
    batch_size: Count | None = key(None, "Rows at once.")


class ClassifyConfig(ClassifyingConfig, WithModel):
    rows: Location | None = key(None, "A table to label, or a file with one text a line.")
    out: Location | None = key(None, "A table to write: the rows, with `predicted` and `confidence`.")


class Config(Section):
    data: DataConfig = Field(default_factory=lambda: DataConfig.model_construct())
    tokenizer: TokenizerConfig = Field(default_factory=lambda: TokenizerConfig.model_construct())
    model: ModelConfig = Field(default_factory=lambda: ModelConfig.model_construct())
    train: TrainConfig = Field(default_factory=lambda: TrainConfig.model_construct())
    generate: GenerateConfig = Field(default_factory=lambda: GenerateConfig.model_construct())
    eval: EvalConfig = Field(default_factory=lambda: EvalConfig.model_construct())
    classify: ClassifyConfig = Field(default_factory=lambda: ClassifyConfig.model_construct())

    def flat(self, *, only_set: bool = False) -> dict[str, Any]:
        """The settings by dotted key: {"train.lr": 0.004, ...}"""
        return flatten(self.model_dump(exclude_unset=only_set))


def flatten(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{section}.{name}": value for section, keys in sections.items() for name, value in keys.items()}


SECTIONS: dict[str, Any] = {name: field.annotation for name, field in Config.model_fields.items()}
KEYS = flatten(
    {name: {f.alias or n: f for n, f in section.model_fields.items()} for name, section in SECTIONS.items()}
)


def _type_parts(kind: Any) -> list[Any]:
    """The parts of a type annotation: its containers, the types in them, and their marks."""
    return [get_origin(kind) or kind, *(part for inner in get_args(kind) for part in _type_parts(inner))]


def _keys_with(*wanted: Any) -> tuple[str, ...]:
    return tuple(name for name, parts in _TYPE_PARTS.items() if any(part in wanted for part in parts))


_TYPE_PARTS = {name: _type_parts(field.annotation) + field.metadata for name, field in KEYS.items()}
PATH_KEYS = _keys_with(Names.PATH)
MODEL_KEYS = _keys_with(Names.MODEL)
LIST_KEYS = _keys_with(list, dict)  # a dict is written as a list of KEY=VALUE
RESUMABLE_KEYS = tuple(name for name, field in KEYS.items() if field.json_schema_extra["resumable"])
