"""The planner, which derives every setting that a request leaves unset."""

import math
from typing import Any

import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import LEARNED_TOKENIZERS, TrainConfig
from gptcli.data.batches import ExampleRows
from gptcli.data.dataset import Dataset
from gptcli.data.thinking import thinking_as_examples_do
from gptcli.errors import notes
from gptcli.model.architecture import Architecture
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.methods.next_token import Method
from gptcli.training.planning import memory, sizing
from gptcli.training.planning.answer_end import find_answer_end, stopping_at
from gptcli.training.planning.execution import plan_execution
from gptcli.training.planning.plan import Plan, dataset_of
from gptcli.training.planning.recipes import Workload
from gptcli.training.planning.vocabulary import Vocabulary, with_lfm2_split
from gptcli.training.policy import is_cheap_to_sample

_EVALUATION_SHARE = 0.06  # sequences evaluated for each one trained on; each costs a third as much
_TOKENS_TO_EVALUATE, _TOKENS_BETWEEN_EVALUATIONS = 2048, 32_768  # at least, if the data has as many
# Under a time budget: the most of it that one evaluation, and the final score, may take.
_TIME_FOR_AN_EVALUATION = 0.02
_TIME_FOR_THE_FINAL_SCORE = 0.08
_LEAST_VAL_BYTES = 2000


class Planner:
    def __init__(
        self, method: Method, ranks: Ranks, device: torch.device, affordable: float = math.inf
    ) -> None:
        """`affordable` is the number of operations that fit in the time budget."""
        self.method, self.config, self.corpus, self.start = method, method.config, method.corpus, method.start
        self.ranks, self.device, self.affordable = ranks, device, affordable
        self.threads, self.reading_threads = ranks.threads(self.config.train.threads)
        self.compute = min(sizing.compute_of(self.config.train, self.corpus.train_bytes), affordable)

    def plan(self, vocabulary: Vocabulary | None = None) -> Plan:
        """Plan the run. `vocabulary` is for a run that has no model to take its tokenizer from."""
        if self.start.checkpoint is not None:
            self.config = self.method.adapt_start(self.device, self.affordable)
            return self._for_existing_model(self.start.checkpoint)
        if (teacher := self.start.teacher) is not None:
            self.config = self.config.updated(model=self.method.size_model(self.compute))
            return self._for_new_model(teacher.tokenizer, teacher.arch.vocab_size, self._template_of(teacher))
        vocabulary = vocabulary or Vocabulary(self.corpus, self.config, self.reading_threads)
        tokenizer = vocabulary.tokenizer(sizing.vocabulary_size(self.compute, self.corpus.train_bytes))
        model = self.method.size_model(self.compute)
        if tokenizer.kind == "bpe":
            is_plain = type(self.method) is Method and not self.corpus.has_examples
            if is_plain and self.device.type == "cpu":
                model = sizing.with_best_family(model, self.config.model, self.compute)
            tokenizer = with_lfm2_split(tokenizer) if model.family == "lfm2" else tokenizer
        size = tokenizer.vocab_size if tokenizer.kind in LEARNED_TOKENIZERS else None
        chosen = self.config.tokenizer.updated(kind=tokenizer.kind, vocab_size=size)
        self.config = self.config.updated(tokenizer=chosen, model=model)
        return self._for_new_model(tokenizer, tokenizer.vocab_size, None)

    def _for_new_model(self, tokenizer: Tokenizer, vocab_size: int, template: str | None) -> Plan:
        dataset = self._tokenize(tokenizer, template, None)
        context = self._fit_context(dataset, sizing.context_length(self.compute, dataset.needed_context()))
        arch = sizing.architecture_of(self.config.model, vocab_size)
        return self._complete_plan(arch, tokenizer, template, dataset, context)

    def _for_existing_model(self, base: Checkpoint) -> Plan:
        arch, tokenizer, answer_end = base.arch, base.tokenizer, base.answer_end
        if self.start.resumes is None and (self.corpus.has_examples or self.corpus.controls_for(tokenizer)):
            answer_end = find_answer_end(base)
        if answer_end is not None and isinstance(tokenizer, HubTokenizer):
            tokenizer = stopping_at(tokenizer, answer_end)
        dataset = self._tokenize(tokenizer, self._template_of(base), answer_end)
        window = self.method.recipe(dataset).context(arch)
        if dataset.needed_context() > window and self.config.model.context is None:
            window = min(dataset.needed_context(), self._footprint(arch).longest_window())
        context = self._fit_context(dataset, window)
        return self._complete_plan(arch, tokenizer, base.chat_template, dataset, context)

    def _complete_plan(
        self, arch: Architecture, tokenizer: Tokenizer, template: str | None, dataset: Dataset, context: int
    ) -> Plan:
        """With the model settled, derive the batch, the steps, the rates and how to compute them."""
        method, model, train, ranks = self.method, self.config.model, self.config.train, self.ranks.size
        recipe, extras = method.recipe(dataset), method.extras(arch)
        sequences, val = method.sequences(dataset, context)
        count, length = sequences.count, dataset.train_tokens / sequences.count
        cost = sizing.run_flops_per_token(arch, sizing.usual_context(model, length), train, extras)
        compute = sizing.useful_compute(self.corpus.train_bytes) if train.time else self.compute
        work = Workload(
            epoch=dataset.train_tokens,
            sequence=length,
            worthwhile=compute / cost,
            affordable=self.affordable / cost,
            timed=train.time is not None,
            on_gpu=self.device.type == "cuda",
            shared=sequences.shared_prompt() if isinstance(sequences, ExampleRows) else 0,
        )
        batch_size = train.batch_size or max(_even_batch_size(min(recipe.batch_size(work), count)), ranks)
        memory.check_batch_fits(batch_size, context)

        if train.epochs is not None:
            in_epochs = math.ceil(round(train.epochs * count / batch_size, 6))
            train = train.updated(steps=min(in_epochs, train.steps or in_epochs))
        wanted_steps = train.steps or max(round(recipe.tokens(work) / (batch_size * length)), 10)
        affordable_steps = work.affordable / (batch_size * length)
        steps = max(round(min(wanted_steps, affordable_steps)), 1)
        if self.start.resumes is None:  # a second timing of the machine must not add a limit
            limit = recipe.step_limit(wanted_steps, affordable_steps)
            val_bytes = self._affordable_val_bytes(dataset, work) if extras.has_final_score else None
            train = train.fill(steps=limit, val_bytes=val_bytes)
        # A fine-tune's steps are so small that evaluating after every ten could take a quarter of the run.
        apart = min(_TOKENS_BETWEEN_EVALUATIONS / length, count) if train.start_from else 0
        usual = max(_steps_between_evaluations(steps, count / batch_size), math.ceil(apart / batch_size))
        eval_every = train.eval_every or recipe.steps_between_evaluations(usual, steps)
        train = train.fill(batch_size=batch_size, eval_every=eval_every)

        seen = 0 if extras.freezes_model else self.start.progress.sequences  # by the weights that train
        epochs = (seen + steps * batch_size) / count
        if dataset.has_examples:
            if train.token_splitting or train.token_noise:
                notes.warning("train.token_splitting and train.token_noise are ignored for examples.")
            train = train.updated(token_splitting=0.0, token_noise=0.0)
        train = recipe.hyperparameters(train, arch, steps, epochs)
        assert train.lr is not None
        _warn_of_memorising(steps, batch_size, count)
        _warn_of_ignored_rates(self.config.train, train, arch.tied_head and extras.predicts_tokens)
        self.config = self.config.updated(model=model.fill(dropout=recipe.dropout(epochs)), train=train)

        needs, progress = self._footprint(arch), self.start.progress
        examples, each = batch_size * extras.group, length / extras.group
        execution = plan_execution(needs, examples, steps, each, dataset.has_examples, progress)
        wanted = max(_EVALUATION_SHARE * eval_every * batch_size, _TOKENS_TO_EVALUATE / length)
        wanted = max(wanted, recipe.least_evaluated)
        in_time = 3 * _TIME_FOR_AN_EVALUATION * work.affordable * val.count / dataset.val_tokens
        wants_samples = method.writes_text and not extras.freezes_model  # or they would all be the same
        return Plan(
            config=self.config,
            start=self.start,
            execution=execution,
            threads=self.threads,
            arch=arch,
            extras=extras,
            tokenizer=tokenizer,
            chat_template=dataset.chat_template or template or None,
            generate=self._generate_defaults(dataset, extras),
            corpus=self.corpus,
            dataset=dataset,
            train=sequences,
            val=val,
            batch_size=batch_size,
            lr=train.lr,
            eval_every=eval_every,
            expected_steps=steps,
            evaluation_sequences=max(round(min(wanted, in_time, val.count)), 1),
            draws_samples=wants_samples and is_cheap_to_sample(execution, arch, bool(train.lora)),
        )

    def _template_of(self, model: Checkpoint) -> str | None:
        if self.start.resumes is not None or self.method.extras(model.arch).freezes_model:
            return model.chat_template
        return thinking_as_examples_do(self.corpus, model.tokenizer, model.chat_template)

    def _tokenize(self, tokenizer: Tokenizer, template: str | None, answer_end: int | None) -> Dataset:
        config, threads = self.config, self.reading_threads
        dataset = dataset_of(self.corpus, config, self.start, tokenizer, template, answer_end, threads)
        self.config = config.updated(data=config.data.fill(control_tokens=dataset.encoder.control_tokens))
        return dataset

    def _fit_context(self, dataset: Dataset, derived: int) -> int:
        model = self.config.model
        context = dataset.fit_context(
            model.context or self.method.window(derived), may_shrink=not model.context
        )
        self.config = self.config.updated(model=model.fill(context=context))
        return context

    def _footprint(self, arch: Architecture) -> memory.Footprint:
        """The memory for the config so far. This also settles `train.parallel`."""
        needs = memory.Footprint(self.config, arch, self.device, self.ranks, self.method.extras(arch))
        needs = needs.with_parallelism()
        self.config = needs.config
        return needs

    def _generate_defaults(self, dataset: Dataset, extras: sizing.Extras) -> dict[str, Any]:
        """The checkpoint's `generate` settings: inherited sampling, and this run's chat and system prompt."""
        inherited = self.start.checkpoint.generate if self.start.checkpoint else {}
        if extras.freezes_model:
            return inherited
        kept = {key: value for key, value in inherited.items() if key not in ("chat", "system")}
        prompting = {"chat": True, "system": self.corpus.system} if dataset.chat_template else {}
        return kept | {key: value for key, value in prompting.items() if value}

    def _affordable_val_bytes(self, dataset: Dataset, work: Workload) -> int | None:
        """The bytes of validation text that the time budget can score. None: all of them."""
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


def _even_batch_size(sequences: float) -> int:
    """A batch size that threads can share evenly."""
    unit = 8 if sequences >= 24 else 4 if sequences >= 8 else 2 if sequences >= 2 else 1
    return max(round(sequences / unit), 1) * unit


def _steps_between_evaluations(steps: int, steps_per_epoch: float) -> int:
    """Ten to twenty evaluations in a run, and enough to see where a small text starts to be memorised."""
    evaluations = min(max(steps / 200, 10), 20)
    return math.ceil(max(min(steps / evaluations, 3 * steps_per_epoch, 2000), 10))


def _warn_of_memorising(steps: int, batch_size: int, sequences: int) -> None:
    if steps * batch_size > 2 * sizing.MOST_EPOCHS * sequences and steps > 100:
        enough = max(sizing.MOST_EPOCHS * sequences // batch_size, 10)
        notes.warning(
            f"{steps:,} steps read this text {steps * batch_size / sequences:,.0f} times, so the "
            f"model will memorise it. About {enough:,} steps, or more text, should give a better one."
        )


def _warn_of_ignored_rates(given: TrainConfig, train: TrainConfig, is_tied: bool) -> None:
    if given.muon_lr is not None and train.optimizer != "muon":
        notes.warning("train.muon_lr is ignored, as the optimizer is adamw. Its rate is train.lr.")
    if given.lr is not None and given.muon_lr is None and train.optimizer == "muon":
        notes.warning(
            f"Under Muon, train.lr sets only the rate of the head and the norms. The blocks' rate is "
            f"train.muon_lr ({train.muon_lr:g}). To scale every rate, use --lr-scale."
        )
    if given.embedding_lr is not None and (is_tied or train.lora):
        reason = "LoRA freezes the embedding" if train.lora else "the embedding is also the head, at train.lr"
        notes.warning(f"train.embedding_lr is ignored, as {reason}.")
