"""`gptcli.load`, and the model that it returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.locating import load_model, name_or_newest
from gptcli.config.loading import Data, StrPath, arguments, load_config, load_section
from gptcli.config.schema import ControlTokens, DataConfig, SamplingConfig, ScoringConfig, WithModel
from gptcli.engines.base import Engine
from gptcli.engines.select import open_edited, open_engine
from gptcli.errors import InputError
from gptcli.generation.decoding import Decoder, Piece
from gptcli.generation.defaults import ModelDefaults
from gptcli.generation.prompts import Prompt, text_prompt
from gptcli.generation.sequence import Sample
from gptcli.quantization.quantize_key import check_calibration
from gptcli.quantization.quantized_cache import quantize_once
from gptcli.shell import quoted

if TYPE_CHECKING:  # what a plain sample does not need is imported on first use, since it would delay that
    from gptcli.api.evaluating import Candidate, ProgressListener, Score
    from gptcli.generation.conversation import Conversation
    from gptcli.generation.novelty import TrainingData
    from gptcli.model.transformer import Transformer


class Model:
    """A loaded model. Keyword options are the keys of the config's `generate` and `eval` sections."""

    def __init__(self, options: WithModel, *, fill_cache: Callable[..., None] | None = None) -> None:
        check_calibration(options.quantize, options.calibration)
        self._device = runtime.pick_device_name(
            "cpu" if options.engine == "native" and options.device == "auto" else options.device
        )
        self._threads = options.threads or runtime.default_threads()
        self.name: str = name_or_newest(options.model or options.adapter)
        self._checkpoint = load_model(self.name, options.adapter)
        self._adapter = options.adapter
        self.tokenizer = self._checkpoint.tokenizer
        with runtime.torch_threads(self._threads), runtime.out_of_memory_advice("Try --quantize int8."):
            if options.quantize is not None:  # here, so that the float weights are let go
                how = (options.quantize, self._threads, options.calibration)
                fill = fill_cache and partial(fill_cache, self.name, options.adapter, *how)
                self._checkpoint = quantize_once(self._checkpoint, *how, fill_cache=fill)
            self._engine: Engine = open_engine(
                self._checkpoint,
                engine=options.engine,
                device=self._device,
                threads=self._threads,
            )
        self._choice = options.engine
        self._use(self._engine)

    @cached_property
    def module(self) -> "Transformer":
        """The `nn.Module`, in eval mode: (batch, time) ids in, (batch, time, vocab) logits out.

        Once it is taken, `generate`, `stream` and `evaluate` run it, with any hooks and changes.
        """
        return getattr(self._engine, "module", None) or self._checkpoint.build_module().to(self._device)

    def generate(
        self, prompt: str | Sequence[str] = "", *, control_tokens: ControlTokens | None = None, **options: Any
    ) -> list[Sample]:
        """`num_samples` samples for each prompt, in order. `control_tokens` is the `data` section's key.

        Options that are left out take the model's own settings, if it has any.
        """
        self._follow_module()
        prompts = [prompt] if isinstance(prompt, str) else prompt
        events = self._events(prompts, self._sampling(options), _checked(control_tokens))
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
        self._follow_module()
        encoded = text_prompt(prompt, self._checkpoint, sampling, _checked(control_tokens))
        return self._pieces(self._run([encoded], sampling))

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
        if isinstance(data, Sequence) and not data:
            raise InputError("There is nothing to score: `data` is empty.")
        paths = load_config(None, arguments("eval", {"path": data})).eval.path
        loaded = baseline if isinstance(baseline, Model) else None
        scoring = load_section(ScoringConfig, "eval", options | {"baseline": None if loaded else baseline})
        for model in filter(None, (self, loaded)):
            model._follow_module()
        return self._score(
            paths, load_section(DataConfig, "data", reading or {}), scoring, lambda done, total: None, loaded
        )

    @property
    def _trained_as(self) -> str:
        """The name of what was trained last. Its run, if it is one, has the model's data."""
        return self._adapter or self.name

    @cached_property
    def _defaults(self) -> ModelDefaults:
        return ModelDefaults(self._checkpoint)

    def _sampling(self, options: dict[str, Any]) -> SamplingConfig:
        return self._defaults.under(load_section(SamplingConfig, "generate", options))

    def _use(self, engine: Engine) -> None:
        # Not a method, which would tie the model into a cycle and delay the release of its memory.
        open_draft = partial(_open_draft, self._checkpoint, engine, self._device, self._threads)
        self._engine = engine
        self._decoder = Decoder(engine, self._checkpoint, lru_cache(maxsize=1)(open_draft))

    def _follow_module(self) -> None:
        """Switch to `module` if the caller has taken it, since the caller may have changed it."""
        if "module" in vars(self):
            # A new engine each time, since a new hook needs a new check of the cache.
            choice = "torch" if self._engine.name == "torch" else self._choice
            self._use(open_edited(self.module, "Model.module is in use", choice))

    def _events(
        self, prompts: Sequence[str], options: SamplingConfig, control_tokens: ControlTokens | None = None
    ) -> Iterator[Piece | Sample]:
        encoded = [text_prompt(prompt, self._checkpoint, options, control_tokens) for prompt in prompts]
        return self._decoding(self._run(encoded, options) if encoded else iter(()), options)

    def _run(self, prompts: list[Prompt], options: SamplingConfig) -> Iterator[Piece | Sample]:
        if not options.novel:
            yield from self._decoder.run(prompts, options)
            return
        from gptcli.generation.novelty import novel_samples

        for sample in novel_samples(self._decoder, prompts, options, self._training_data):
            yield from (Piece(sample.index, sample.text), sample)

    @cached_property
    def _training_data(self) -> "TrainingData":
        from gptcli.generation.novelty import TrainingData

        return TrainingData(self._trained_as)

    def _conversation(
        self, options: SamplingConfig, control_tokens: ControlTokens | None = None
    ) -> "Conversation":
        from gptcli.generation.conversation import Conversation

        with self._computing("Lower --beams or --joint-width."):
            return Conversation(self._decoder, options, control_tokens)

    def _decoding(
        self, events: Iterator[Piece | Sample], options: SamplingConfig
    ) -> Iterator[Piece | Sample]:
        rows = "--beams" if options.beams > 1 else "--joint-width" if options.joint > 1 else "--batch-size"
        with self._computing(f"Lower {rows} or --max-tokens."):
            yield from events

    def _pieces(self, events: Iterator[Piece | Sample]) -> Iterator[str]:
        """The caller's code runs between the pieces, and has its own thread count back meanwhile."""
        while True:
            with self._computing("Lower max_tokens."):
                event = next(events, None)
            if event is None:
                return
            if isinstance(event, Piece):
                yield event.text

    @contextmanager
    def _computing(self, advice: str) -> Iterator[None]:
        # Beside the native engine's threads, torch's would only spin on the same cores.
        threads = 1 if self._engine.name == "native" else self._threads
        with runtime.torch_threads(threads), runtime.out_of_memory_advice(advice):
            yield

    def _score(
        self,
        paths: Sequence[str],
        reading: DataConfig,
        options: ScoringConfig,
        on_progress: "ProgressListener",
        baseline: "Model | None" = None,
    ) -> "Score":
        from gptcli.api.evaluating import evaluate

        if baseline is None and options.baseline is not None:
            # As it is stored, so that a model can be compared with itself rounded or adapted.
            device, threads = self._device, self._threads
            baseline = load(options.baseline, device=device, threads=threads, engine=self._choice)
        return evaluate(
            self._candidate(),
            baseline._candidate() if baseline else None,
            paths,
            reading,
            options,
            on_progress,
        )

    def _candidate(self) -> "Candidate":
        from gptcli.api.evaluating import Candidate

        return Candidate(self._trained_as, self._decoder, self._computing)


def _checked(control_tokens: object) -> ControlTokens | None:
    if control_tokens is None:  # the checks of a section take a while to build
        return None
    return load_section(DataConfig, "data", {"control_tokens": control_tokens}).control_tokens


def _open_draft(target: Checkpoint, beside: Engine, device: str, threads: int, name: str) -> Engine:
    """The engine of a draft model: of the same kind as the target's, and quantised as that is."""
    try:
        draft = load_model(name)
    except InputError as error:
        raise InputError(f"--draft takes none, lookup, heads or a model. {error}") from error
    if draft.tokenizer.pieces != target.tokenizer.pieces:
        raise InputError(
            f"{name} has another vocabulary than {target.source}, so it cannot draft for it. "
            f"Use --draft lookup, or train a draft model: gptcli train TEXT --teacher {quoted(target.source)}"
        )
    if target.quantization and not draft.quantization:
        draft = quantize_once(draft, target.quantization, threads)
    return open_engine(
        draft,
        engine="torch" if beside.name == "torch" else "auto",
        device=device,
        threads=threads,
        beside=beside,
    )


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
