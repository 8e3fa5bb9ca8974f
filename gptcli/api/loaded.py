"""`LoadedModel`: a checkpoint with its engine and decoder, behind `Model`, the commands and the server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Literal

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.locating import load_model, name_or_newest
from gptcli.config.schema import ControlTokens, SamplingConfig, WithModel
from gptcli.engines.base import Engine
from gptcli.engines.select import open_edited, open_engine
from gptcli.errors import InputError
from gptcli.generation.decoding import Decoder, Piece
from gptcli.generation.defaults import ModelDefaults
from gptcli.generation.prompts import Prompt, text_prompt
from gptcli.generation.sequence import Sample
from gptcli.quantization.options import check_calibration
from gptcli.quantization.quantized_cache import quantize_once, repack_once
from gptcli.shell import quoted

if TYPE_CHECKING:  # what a plain sample does not need is imported on first use, since it would delay that
    from gptcli.generation.novelty import TrainingData
    from gptcli.model.transformer import Transformer


class LoadedModel:
    """A model that is ready to run. Unlike `Model`, it is no part of the public API."""

    def __init__(self, options: WithModel) -> None:
        check_calibration(options.quantize, options.calibration)
        self.device = runtime.pick_device_name(
            "cpu" if options.engine == "native" and options.device == "auto" else options.device
        )
        self.threads = options.threads or runtime.default_threads()
        self.engine_choice = options.engine
        self.name = name_or_newest(options.model or options.adapter)
        self.trained_as = options.adapter or self.name  # what was trained last, whose run has the data
        self.checkpoint = load_model(self.name, options.adapter)
        self.tokenizer = self.checkpoint.tokenizer
        with runtime.torch_threads(self.threads), runtime.out_of_memory_advice("Try --quantize int8."):
            # Here, so that the float weights are let go.
            if (kind := options.quantize) is None:
                self.checkpoint = repack_once(self.checkpoint, self.threads)
            else:
                self.checkpoint = quantize_once(self.checkpoint, kind, self.threads, options.calibration)
            if self.checkpoint.quantization:
                runtime.release_freed_memory()
            self._use(
                open_engine(self.checkpoint, engine=options.engine, device=self.device, threads=self.threads)
            )

    @cached_property
    def defaults(self) -> ModelDefaults:
        """The model's own sampling settings. Generation asks for them first, so it refuses a classifier."""
        self.checkpoint.check_language_model()
        return ModelDefaults(self.checkpoint)

    def module(self) -> "Transformer":
        """The engine's `nn.Module`, or a new one if the engine has none."""
        return getattr(self.engine, "module", None) or self.checkpoint.build_module().to(self.device)

    def run_on(self, module: "Transformer") -> None:
        """Switch to an engine that runs this module, with any hooks and changes."""
        choice: Literal["torch", "auto"] = "torch" if self.engine.name == "torch" else "auto"
        self._use(open_edited(module, "Model.module is in use", choice))

    @contextmanager
    def computing(self, advice: str) -> Iterator[None]:
        """Set torch's threads for the engine's work, and give the advice if memory runs out."""
        # Beside the native engine's threads, torch's would only spin on the same cores.
        threads = 1 if self.engine.name == "native" else self.threads
        with runtime.torch_threads(threads), runtime.out_of_memory_advice(advice):
            yield

    def generate(
        self, prompts: Sequence[str], options: SamplingConfig, control_tokens: ControlTokens | None = None
    ) -> Iterator[Piece | Sample]:
        """Each sample's text as it comes, and then the sample."""
        encoded = [text_prompt(prompt, self.checkpoint, options, control_tokens) for prompt in prompts]
        return self.while_computing(self.decode(encoded, options) if encoded else iter(()), options)

    def decode(self, prompts: list[Prompt], options: SamplingConfig) -> Iterator[Piece | Sample]:
        """Generate from encoded prompts. The caller must enter `computing`."""
        if not options.novel:
            yield from self.decoder.run(prompts, options)
            return
        from gptcli.generation.novelty import novel_samples

        for sample in novel_samples(self.decoder, prompts, options, self._training_data):
            yield from (Piece(sample.index, sample.text), sample)

    def while_computing(
        self, events: Iterator[Piece | Sample], options: SamplingConfig
    ) -> Iterator[Piece | Sample]:
        """Yield the events inside `computing`, with out-of-memory advice that fits these options."""
        rows = "--beams" if options.beams > 1 else "--joint-width" if options.joint > 1 else "--batch-size"
        with self.computing(f"Lower {rows} or --max-tokens."):
            yield from events

    def _use(self, engine: Engine) -> None:
        # Not a method, which would tie the model into a cycle and delay the release of its memory.
        open_draft = partial(_open_draft, self.checkpoint, engine, self.device, self.threads)
        self.engine = engine
        self.decoder = Decoder(engine, self.checkpoint, lru_cache(maxsize=1)(open_draft))

    @cached_property
    def _training_data(self) -> "TrainingData":
        from gptcli.generation.novelty import TrainingData

        return TrainingData(self.trained_as)


def _open_draft(target: Checkpoint, beside: Engine, device: str, threads: int, name: str) -> Engine:
    """Open a draft model's engine, of the same kind and quantisation as the target model's."""
    try:
        draft = load_model(name)
    except InputError as error:
        raise InputError(f"--draft takes none, lookup, heads or a model. {error}") from error
    draft.check_language_model()
    if draft.tokenizer.pieces != target.tokenizer.pieces:
        raise InputError(
            f"{name} has another vocabulary than {target.source}, so it cannot draft for it. "
            f"Use --draft lookup, or train a draft model: gptcli train TEXT --teacher {quoted(target.source)}"
        )
    draft = repack_once(draft, threads)
    if target.quantization and not draft.quantization:
        draft = quantize_once(draft, target.quantization, threads)
    engine: Literal["torch", "auto"] = "torch" if beside.name == "torch" else "auto"
    return open_engine(draft, engine=engine, device=device, threads=threads, beside=beside)
