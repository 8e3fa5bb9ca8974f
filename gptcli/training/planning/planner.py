"""The planner, which derives every setting that a request leaves unset."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import (
    LEARNED_TOKENIZERS,
    Config,
    ModelConfig,
    Section,
    TokenizerConfig,
    TrainConfig,
)
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset
from gptcli.data.example_tokens import TEXT_WINDOW
from gptcli.errors import InputError, notes
from gptcli.model import edits
from gptcli.model.architecture import Architecture
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import with_engine
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.planning import memory, sizing
from gptcli.training.planning.answer_end import find_answer_end, stopping_at
from gptcli.training.planning.plan import Plan, Settings, dataset_of
from gptcli.training.planning.recipes import Recipe, Workload, choose_recipe
from gptcli.training.planning.speed import measure_flops
from gptcli.training.planning.start import Start
from gptcli.training.planning.vocabulary import Vocabulary

_DDP_SHARE_OF_MEMORY = 0.7  # beyond it, too little is left for a micro-batch of any size
_EVALUATION_SHARE = 0.06  # sequences evaluated for each one trained on; each costs a third as much
_TOKENS_TO_EVALUATE, _TOKENS_BETWEEN_EVALUATIONS = 2048, 32_768  # at least, if the data has as many
# Under a time budget: the most of it that one evaluation, and the final score, may take.
_TIME_FOR_AN_EVALUATION = 0.02
_TIME_FOR_THE_FINAL_SCORE = 0.08
_MOST_DPO_STEPS = 1.5  # for each one that seems to fit
_LEAST_VAL_BYTES = 2000
# Rough on purpose, and not timed: without a time budget, the clock must decide nothing.
_SECONDS_THAT_REPAY_COMPILING = 240
_GPU_FLOPS = 1e14
_SECONDS_TO_LAUNCH_A_BLOCK = 1e-3


class Planner:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        start: Start,
        ranks: Ranks,
        *,
        seconds_spent: float = 0.0,
        flops: Callable[[torch.device, TrainConfig, int], float] = measure_flops,
    ) -> None:
        self.config, self.corpus, self.start, self.ranks = config, corpus, start, ranks
        self.teacher = None if start.teacher is None else start.teacher.arch
        self.dpo = corpus.has_pairs and config.train.start_from is not None
        self.threads, self.reading_threads = ranks.threads(config.train.threads)
        self.device = ranks.device(config.train.device)
        self.affordable = math.inf  # operations
        if config.train.time is not None:
            seconds = max(config.train.time - seconds_spent, 0.05 * config.train.time)
            self.affordable = seconds * flops(self.device, config.train, ranks.size)

    def plan(self, vocabulary: Vocabulary | None = None) -> Plan:
        """`vocabulary` is for a run that has no model to take its tokenizer from."""
        if self.corpus.has_pairs and not self.dpo:
            notes.warning(
                "Only the chosen answers are learned. DPO learns from the rejected ones too, "
                "and needs a trained model: name one with --from."
            )
        if self.start.checkpoint is not None:
            return self._for_existing_model(self.start.checkpoint)
        if self.start.teacher is not None:
            return self._for_new_student(self.start.teacher)
        return self._for_new_model(vocabulary or Vocabulary(self.corpus, self.config, self.reading_threads))

    def _for_new_model(self, vocabulary: Vocabulary) -> Plan:
        size, compute = self.corpus.train_bytes, self._compute()
        tokenizer = vocabulary.tokenizer(sizing.vocabulary_size(compute, size))
        dataset = self._tokenize(tokenizer, None)
        fixed = self._has_fixed_length()
        self._update(model=sizing.size_model(self.config.model, compute, size, fixed_steps=fixed))
        self._fit_context(dataset, sizing.context_length(compute, dataset.needed_context()))
        is_learned = tokenizer.kind in LEARNED_TOKENIZERS
        vocab_size = tokenizer.vocab_size if is_learned else None
        self._update(tokenizer=TokenizerConfig(kind=tokenizer.kind, vocab_size=vocab_size))
        arch = sizing.architecture_of(self.config.model, tokenizer.vocab_size)
        return self._finish(self._recipe(dataset), arch, tokenizer, dataset, None)

    def _for_new_student(self, teacher: Checkpoint) -> Plan:
        size, compute = self.corpus.train_bytes, self._compute()
        dataset = self._tokenize(teacher.tokenizer, teacher.chat_template)
        model, fixed = self.config.model, self._has_fixed_length()
        self._update(model=sizing.size_student(model, teacher.arch, compute, size, fixed_steps=fixed))
        # It gets the teacher's context too, within reason, so that it can draft for it anywhere.
        context = sizing.context_length(compute, dataset.needed_context())
        self._fit_context(dataset, max(context, TEXT_WINDOW))
        arch = sizing.architecture_of(self.config.model, teacher.arch.vocab_size)
        return self._finish(self._recipe(dataset), arch, teacher.tokenizer, dataset, teacher.chat_template)

    def _for_existing_model(self, base: Checkpoint) -> Plan:
        if self.dpo:
            self._settle_dpo(base)
        model, train = self.config.model.fill(future_tokens=base.future_tokens), self.config.train
        adds_heads = (model.future_tokens or 0) > base.future_tokens
        train = train.fill(heads_only=adds_heads and not (train.lora or self.teacher))
        if train.heads_only and not model.future_tokens:
            raise InputError("train.heads_only leaves nothing to train. Add --set model.future_tokens=2")
        self._update(model=model, train=train)
        answer_end, tokenizer = self._answer_end(base), base.tokenizer
        if answer_end is not None and isinstance(tokenizer, HubTokenizer):
            tokenizer = stopping_at(tokenizer, answer_end)
        dataset = self._tokenize(tokenizer, base.chat_template, answer_end)
        recipe = self._recipe(dataset)
        window = recipe.context(base.arch)
        if dataset.needed_context() > window and model.context is None:
            self._choose_parallelism(base.arch)
            longest = longest_window(
                base.arch, model, self.config.train, self.ranks, self.teacher, pairs=self.dpo
            )
            window = min(dataset.needed_context(), longest)
        self._fit_context(dataset, window)
        return self._finish(recipe, base.arch, tokenizer, dataset, base.chat_template)

    def _answer_end(self, base: Checkpoint) -> int | None:
        has_turns = self.corpus.has_examples or self.corpus.controls_for(base.tokenizer)
        if self.start.resumes is not None or not has_turns:
            return base.answer_end
        return find_answer_end(base)

    def _settle_dpo(self, base: Checkpoint) -> None:
        """DPO is the whole loss, with no teacher's and no heads' beside it."""
        model, train = self.config.model, self.config.train
        if train.teacher or train.heads_only or model.future_tokens:
            raise InputError(
                f"{self.corpus.name} holds preference pairs, which train by DPO alone. "
                "Leave out --teacher, train.heads_only and model.future_tokens."
            )
        if base.future and model.future_tokens is None:
            notes.warning(f"DPO does not train future-token heads, so those of {base.source} are left out.")
        self._update(model=model.fill(future_tokens=0))

    def _finish(
        self, recipe: Recipe, arch: Architecture, tokenizer: Tokenizer, dataset: Dataset, template: str | None
    ) -> Plan:
        """With the model settled, derive the batch, the steps, the rates and how to compute them."""
        model, train, resuming = self.config.model, self.config.train, self.start.resumes is not None
        context = model.context or arch.context
        if (heads := model.future_tokens or 0) >= context:
            raise InputError(f"model.future_tokens ({heads}) must be less than the context of {context}.")
        sequences, val = dataset.sequences(context, train.seed, pairs=self.dpo)
        usual = sizing.with_usual_context(model, dataset.train_tokens / sequences.count)
        cost = sizing.run_flops_per_token(arch, usual, train, self.teacher)
        cost *= sizing.DPO_COST if self.dpo else 1
        compute = sizing.useful_compute(self.corpus.train_bytes) if train.time else self._compute()
        work = Workload(
            epoch=dataset.train_tokens,
            sequence=dataset.train_tokens / sequences.count,
            worthwhile=compute / cost,
            affordable=self.affordable / cost,
            timed=train.time is not None,
            on_gpu=self.device.type == "cuda",
        )
        batch_size = train.batch_size or max(
            _even(min(recipe.batch_size(work), sequences.count)), self.ranks.size
        )
        memory.check_batch_fits(batch_size, context)

        if train.epochs is not None:
            in_epochs = math.ceil(round(train.epochs * sequences.count / batch_size, 6))
            train = train.model_copy(update={"steps": min(in_epochs, train.steps or in_epochs)})
        most_steps = train.steps or max(round(recipe.tokens(work) / (batch_size * work.sequence)), 10)
        affordable_steps = work.affordable / (batch_size * work.sequence)
        if self.dpo and not train.steps:  # the reference scores, at the start, all that the run may read
            most_steps = math.ceil(min(most_steps, _MOST_DPO_STEPS * affordable_steps))
        steps = max(round(min(most_steps, affordable_steps)), 1)
        seen = 0 if train.heads_only else self.start.progress.sequences  # of this data, by the model before
        epochs = (seen + steps * batch_size) / sequences.count
        _warn_of_memorising(steps, batch_size, sequences.count)
        # A fine-tune's steps are so small that evaluating after every ten could take a quarter of the run.
        apart = min(_TOKENS_BETWEEN_EVALUATIONS / work.sequence, sequences.count) if train.start_from else 0
        eval_every = train.eval_every or max(
            _steps_between_evaluations(steps, sequences.count / batch_size), math.ceil(apart / batch_size)
        )
        train = train.fill(batch_size=batch_size, eval_every=eval_every)
        if not resuming:  # a second timing of the machine must not add a limit
            train = train.fill(
                # Under a time budget, steps are a limit only where the time might outlast the text's use.
                steps=most_steps if self.dpo or most_steps < 3 * affordable_steps else None,
                val_bytes=self._affordable_val_bytes(dataset, work),
            )
        train = recipe.hyperparameters(
            self._without_augmentation_for_examples(train, dataset), arch, steps, epochs
        )
        _warn_of_ignored_keys(self.config.train, train, arch, self.dpo)
        self._update(model=model.fill(dropout=recipe.dropout(epochs)), train=train)
        self._choose_parallelism(arch)
        _warn_of_uneven_batch(batch_size, self.ranks.size)

        settings = Settings.of(self.config, dpo=self.dpo)
        wanted = max(_EVALUATION_SHARE * eval_every * batch_size, _TOKENS_TO_EVALUATE / work.sequence, 8)
        in_time = 3 * _TIME_FOR_AN_EVALUATION * work.affordable / work.sequence
        return Plan(
            config=self.config,
            settings=settings,
            execution=self._execution(arch, settings, steps, work.sequence, dataset.has_examples),
            threads=self.threads,
            arch=arch,
            tokenizer=tokenizer,
            chat_template=dataset.chat_template or template or "",
            imported=self.start.checkpoint is not None and self.start.checkpoint.imported,
            generate=self._generate_defaults(dataset),
            is_legacy=self.start.is_legacy,
            corpus=self.corpus,
            dataset=dataset,
            train=sequences,
            val=val,
            expected_steps=steps,
            evaluation_sequences=max(round(min(wanted, in_time, val.count)), 1),
        )

    def _update(self, **sections: Section) -> None:
        self.config = self.config.model_copy(update=sections)

    def _recipe(self, dataset: Dataset) -> Recipe:
        return choose_recipe(self.config.train, self.start.checkpoint, dataset.has_examples, self.dpo)

    def _tokenize(
        self, tokenizer: Tokenizer, chat_template: str | None, answer_end: int | None = None
    ) -> Dataset:
        dataset = dataset_of(
            self.corpus,
            tokenizer,
            chat_template,
            self.reading_threads,
            answer_end=answer_end,
            fine_tunes=bool(self.config.train.start_from),
            is_legacy=self.start.is_legacy,
        )
        self._update(data=self.config.data.fill(control_tokens=dataset.encoder.control_tokens))
        return dataset

    def _generate_defaults(self, dataset: Dataset) -> dict[str, Any]:
        """The model keeps its sampling settings, and is prompted as this run prompts it."""
        inherited = self.start.checkpoint.generate if self.start.checkpoint else {}
        if self.config.train.heads_only:
            return inherited
        kept = {key: value for key, value in inherited.items() if key not in ("chat", "system")}
        prompting = {"chat": True, "system": self.corpus.system} if dataset.chat_template else {}
        return kept | {key: value for key, value in prompting.items() if value}

    def _has_fixed_length(self) -> bool:
        return self.config.train.steps is not None or self.config.train.epochs is not None

    def _compute(self) -> float:
        """The operations that the budget stands for, which size a new model."""
        train, size = self.config.train, self.corpus.train_bytes
        if train.steps is not None:
            return min(sizing.compute_for_steps(train.steps, size), self.affordable)
        if train.epochs is not None:
            return min(sizing.compute_for_epochs(train.epochs, size), self.affordable)
        if train.time is not None:
            return min(sizing.useful_compute(size), self.affordable)
        return sizing.default_compute(size)

    def _fit_context(self, dataset: Dataset, derived: int) -> None:
        model = self.config.model
        if (teacher := self.start.teacher) is not None:
            derived = min(derived, longest := teacher.arch.context)
            if (model.context or 0) > longest:
                raise InputError(f"model.context can be at most {longest}, as in {teacher.source}.")
        context = dataset.fit_context(model.context or derived, may_shrink=model.context is None)
        self._update(model=model.fill(context=context))

    def _affordable_val_bytes(self, dataset: Dataset, work: Workload) -> int | None:
        """How much validation text the time budget can score. None: all of it."""
        # A token costs a third of training on it, and is read twice. Rank 0 scores alone.
        share = 1.5 * _TIME_FOR_THE_FINAL_SCORE * work.affordable / self.ranks.size / dataset.val_tokens
        size = max(share * self.corpus.val_bytes, _LEAST_VAL_BYTES)
        if size >= self.corpus.val_bytes or self.config.train.val_bytes:
            return None
        notes.warning(
            f"To keep to --time, the run scores only the first {round(size):,} of the "
            f"{self.corpus.val_bytes:,} bytes of its validation text. To score more: --set train.val_bytes=N"
        )
        return round(size)

    def _without_augmentation_for_examples(self, train: TrainConfig, dataset: Dataset) -> TrainConfig:
        if not dataset.has_examples:
            return train
        if train.token_splitting or train.token_noise:
            notes.warning("train.token_splitting and train.token_noise are ignored for examples.")
        return train.model_copy(update={"token_splitting": 0.0, "token_noise": 0.0})

    def _choose_parallelism(self, arch: Architecture) -> None:
        """With several ranks: DDP if the whole model fits on each, and otherwise FSDP."""
        train, ranks = self.config.train, self.ranks.size
        if ranks == 1:
            return
        room = _DDP_SHARE_OF_MEMORY * memory.device_memory(self.device, self.ranks)
        parallel: Literal["ddp", "fsdp"] = "ddp" if self._footprint(arch).fixed < room else "fsdp"
        self._update(train=train.fill(parallel=parallel))

    def _execution(
        self, arch: Architecture, settings: Settings, steps: int, length: float, uneven: bool
    ) -> Execution:
        train, share = self.config.train, math.ceil(settings.batch_size / self.ranks.size)
        usual = sizing.with_usual_context(self.config.model, length).context or settings.context
        step_flops = share * length * sizing.flops_per_token(arch, usual)
        execution = Execution(
            device=self.device,
            quantize=train.quantize,
            narrow_base=memory.has_narrow_base(
                self.device, train, self.ranks.size, as_written=_as_written(train)
            ),
            compile=should_compile(train, self.device, steps, step_flops, arch.layers),
            uneven=uneven,
            activation_checkpointing=train.activation_checkpointing,
            parallel=train.parallel or "ddp",
            ranks=self.ranks,
        )
        execution = memory.size_passes(execution, self._footprint(arch), train, share, length, pairs=self.dpo)
        began_with = self.start.progress.computed_with
        return with_engine(execution, train.engine, train.precision, arch, began_with=began_with)

    def _footprint(self, arch: Architecture) -> memory.Footprint:
        model, train, ranks = self.config.model, self.config.train, self.ranks.size
        return memory.footprint_on(self.device, arch, model, train, ranks, self.teacher, _as_written(train))


def longest_window(
    arch: Architecture,
    model: ModelConfig,
    train: TrainConfig,
    ranks: Ranks | None = None,
    teacher: Architecture | None = None,
    *,
    pairs: bool,
) -> int:
    """The model's context, or as much of it as one example can have in the device's memory."""
    ranks = ranks or Ranks()
    device = ranks.device(train.device)
    return memory.longest_sequence(
        arch, model, train, device, ranks, teacher, _as_written(train), pairs=pairs
    )


def _as_written(train: TrainConfig) -> bool:
    return train.engine == "torch" or edits.find_edit() is not None


def should_compile(
    train: TrainConfig, device: torch.device, steps: int, step_flops: float, layers: int
) -> bool:
    """Unless the config says, compile on CUDA, in a run that is long enough to repay the wait."""
    if train.compile != "auto":
        return train.compile
    seconds = steps * max(step_flops / _GPU_FLOPS, layers * _SECONDS_TO_LAUNCH_A_BLOCK)
    if train.time is not None:
        seconds = train.time if train.steps is None else min(seconds, train.time)
    return device.type == "cuda" and seconds >= _SECONDS_THAT_REPAY_COMPILING


def _even(sequences: float) -> int:
    """A batch size that threads can share evenly."""
    unit = 8 if sequences >= 24 else 4 if sequences >= 8 else 2 if sequences >= 2 else 1
    return max(round(sequences / unit), 1) * unit


def _steps_between_evaluations(steps: int, steps_per_epoch: float) -> int:
    """Ten to twenty evaluations in a run, and enough to see where a small text starts to be memorised."""
    evaluations = min(max(steps / 200, 10), 20)
    return math.ceil(max(min(steps / evaluations, 3 * steps_per_epoch, 2000), 10))


def _warn_of_uneven_batch(batch_size: int, ranks: int) -> None:
    if batch_size % ranks and batch_size < 4 * ranks:
        notes.warning(
            f"A batch of {batch_size} does not divide among {ranks} ranks, so some will "
            f"wait. Set train.batch_size to a multiple of {ranks}."
        )


def _warn_of_memorising(steps: int, batch_size: int, sequences: int) -> None:
    if steps * batch_size > 2 * sizing.MOST_EPOCHS * sequences and steps > 100:
        enough = max(sizing.MOST_EPOCHS * sequences // batch_size, 10)
        notes.warning(
            f"{steps:,} steps read this text {steps * batch_size / sequences:,.0f} times, so the "
            f"model will memorise it. About {enough:,} steps, or more text, should give a better one."
        )


def _warn_of_ignored_keys(given: TrainConfig, train: TrainConfig, arch: Architecture, dpo: bool) -> None:
    if not dpo and given.dpo_beta != TrainConfig().dpo_beta:
        notes.warning("train.dpo_beta is ignored, as DPO needs --from, and chosen and rejected answers.")
    if given.teacher is None and given.teacher_share != TrainConfig().teacher_share:
        notes.warning("train.teacher_share is ignored, as there is no --teacher.")
    if given.muon_lr is not None and train.optimizer != "muon":
        notes.warning("train.muon_lr is ignored, as the optimizer is adamw. Its rate is train.lr.")
    if given.lr is not None and given.muon_lr is None and train.optimizer == "muon":
        notes.warning(
            f"Under Muon, train.lr sets only the rate of the head and the norms. The blocks' rate is "
            f"train.muon_lr ({train.muon_lr:g}). To scale every rate, use --lr-scale."
        )
    if given.embedding_lr is not None and (arch.tied_head or train.lora):
        reason = "LoRA freezes the embedding" if train.lora else "the embedding is also the head, at train.lr"
        notes.warning(f"train.embedding_lr is ignored, as {reason}.")
