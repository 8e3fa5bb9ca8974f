"""`gptcli.load`, and the model that it returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from gptcli.api.loaded import LoadedModel
from gptcli.config.loading import Data, StrPath, arguments, load_config, load_section
from gptcli.config.schema import (
    ClassifyingConfig,
    ControlTokens,
    DataConfig,
    RankingConfig,
    SamplingConfig,
    ScoringConfig,
    WithModel,
)
from gptcli.errors import InputError
from gptcli.generation.decoding import Piece
from gptcli.generation.prompts import text_prompt
from gptcli.generation.sequence import Sample

if TYPE_CHECKING:  # what a plain sample does not need is imported on first use, since it would delay that
    from gptcli.api.classifying import Prediction
    from gptcli.api.evaluating import Score
    from gptcli.model.transformer import Transformer


class Model:
    """A loaded model. Keyword options are the keys of the config's section for each command."""

    def __init__(self, options: WithModel) -> None:
        self._loaded = LoadedModel(options)
        self.name: str = self._loaded.name
        self.tokenizer = self._loaded.tokenizer

    @cached_property
    def module(self) -> "Transformer":
        """The `nn.Module`, in eval mode: (batch, time) ids in, (batch, time, vocab) logits out.

        Once it is taken, `generate`, `stream` and `evaluate` run it, with any hooks and changes.
        """
        return self._loaded.module()

    def generate(
        self,
        prompt: str | Sequence[str | Mapping[str, Any]] = "",
        *,
        control_tokens: ControlTokens | None = None,
        **options: Any,
    ) -> list[Sample]:
        """`num_samples` samples for each prompt, in order. `control_tokens` is the `data` section's key.

        Options that are left out take the model's own settings, if it has any. With a `reward`, each
        sample has that field too, a prompt may be a dict with columns for it, and `best` keeps one of each.
        """
        prompts: Sequence[Any] = [prompt] if isinstance(prompt, str | Mapping) else prompt
        if given := {name: options.pop(name) for name in RankingConfig.model_fields if name in options}:
            ranking = load_section(RankingConfig, "generate", given)
            if ranking.reward:
                from gptcli.api.rewarding import given_records, rewarded_samples
                from gptcli.evaluation.rewards import Rewards

                records, sampling = given_records(prompts), load_section(SamplingConfig, "generate", options)
                control = _validated(control_tokens)
                return [
                    *rewarded_samples(_current(self), records, sampling, ranking, Rewards(ranking), control)
                ]
        if any(isinstance(each, Mapping) for each in prompts):
            raise InputError(
                "A prompt is a text. It may be a dict only with a `reward`, which reads its columns."
            )
        events = _current(self).generate(prompts, self._sampling(options), _validated(control_tokens))
        return sorted(
            (event for event in events if isinstance(event, Sample)), key=lambda sample: sample.index
        )

    def stream(
        self, prompt: str = "", *, control_tokens: ControlTokens | None = None, **options: Any
    ) -> Iterator[str]:
        """The continuation of one prompt, piece by piece."""
        sampling = self._sampling(options)
        if sampling.num_samples != 1:
            raise InputError("stream() writes one sample. For several, use generate().")
        encoded = text_prompt(prompt, self._loaded.checkpoint, sampling, _validated(control_tokens))
        return self._pieces(_current(self).decode([encoded], sampling))

    def classify(
        self, texts: str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]], **options: Any
    ) -> "list[Prediction]":
        """A prediction for each text, or for each dict of columns. A language model needs `choice`."""
        from gptcli.api.classifying import MEMORY_ADVICE, Labeller

        labeller = Labeller(_current(self), load_section(ClassifyingConfig, "classify", options))
        items = [texts] if isinstance(texts, str | Mapping) else texts
        rows = [labeller.encode(item, f"texts[{index}]") for index, item in enumerate(items)]
        with self._loaded.computing(MEMORY_ADVICE):
            return labeller.predict(rows)

    def evaluate(
        self,
        data: Data | None = None,
        *,
        reading: dict[str, Any] | None = None,
        baseline: "StrPath | Model | None" = None,
        **options: Any,
    ) -> "Score":
        """Score files, a list of dicts, or by default the run's own validation text.

        `reading` takes the keys of the `data` section. With a `baseline`, which is a model or its name, the
        score also has the fields of a `Comparison`.
        """
        from gptcli.api.evaluating import evaluate

        if isinstance(data, Sequence) and not data:
            raise InputError("There is nothing to score: `data` is empty.")
        paths = load_config(None, arguments("eval", {"path": data})).eval.path
        loaded = _current(baseline) if isinstance(baseline, Model) else None
        scoring = load_section(ScoringConfig, "eval", options | {"baseline": None if loaded else baseline})
        data_options = load_section(DataConfig, "data", reading or {})
        return evaluate(_current(self), paths, data_options, scoring, lambda share: None, loaded)

    def _sampling(self, options: dict[str, Any]) -> SamplingConfig:
        return self._loaded.defaults.under(load_section(SamplingConfig, "generate", options))

    def _pieces(self, events: Iterator[Piece | Sample]) -> Iterator[str]:
        """The events' text. The caller's code runs between the pieces, with its own thread count."""
        while True:
            with self._loaded.computing("Lower max_tokens."):
                event = next(events, None)
            if event is None:
                return
            if isinstance(event, Piece):
                yield event.text


def _current(model: Model) -> LoadedModel:
    """The loaded model, switched to `Model.module` if the caller has taken that and may have changed it."""
    loaded = model._loaded  # noqa: SLF001
    if "module" in vars(model):
        loaded.run_on(model.module)  # each time, since a new hook needs a new check of the cache
    return loaded


def _validated(control_tokens: object) -> ControlTokens | None:
    if control_tokens is None:  # the checks of a section take a while to build
        return None
    return load_section(DataConfig, "data", {"control_tokens": control_tokens}).control_tokens


def load(
    model: StrPath | None = None,
    *,
    adapter: StrPath | None = None,
    device: str = "auto",
    threads: int | None = None,
    engine: Literal["auto", "torch", "native"] = "auto",
    quantize: Literal["int8", "int4"] | None = None,
    calibration: StrPath | None = None,
) -> Model:
    """Load a run, a checkpoint folder, a Hugging Face folder or a Hub id. None: the newest run.

    `adapter` is a PEFT adapter or a LoRA run to apply to it. `calibration` is text for `quantize="int4"`.
    """
    options = {"model": model, "device": device, "threads": threads, "engine": engine, "quantize": quantize}
    return Model(
        load_section(WithModel, "generate", options | {"adapter": adapter, "calibration": calibration})
    )
