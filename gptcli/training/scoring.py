"""The final score of a run, and samples of what its model writes, by the code of `eval` and `generate`."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import WEIGHTS
from gptcli.checkpoint.locating import best_step, load_model
from gptcli.checkpoint.runs import RunFolder
from gptcli.checkpoint.weights import Deferred, Weights, entries, load_tensors
from gptcli.config.schema import SamplingConfig, ScoringConfig
from gptcli.data.examples import Example
from gptcli.engines.base import Engine
from gptcli.engines.select import EngineChoice, open_engine
from gptcli.errors import notes
from gptcli.evaluation.preferences import score_preferences
from gptcli.evaluation.text import TextScore, score_text
from gptcli.generation.decoding import Decoder
from gptcli.generation.prompts import Prompt, chat_prompt, text_prompt
from gptcli.generation.sequence import Sample
from gptcli.model.architecture import Architecture
from gptcli.training.planning.plan import Plan

_SAMPLE_TOKENS = 64  # during a run; the final sample has twice as many
_SHORTEST_SAMPLE = 16
_MOST_MEMORY_FOR_WEIGHTS = 0.7  # of a GPU's; the driver, the cache and the logits need the rest
_MOST_SECONDS_TO_SAMPLE = 2.0  # as estimated from the size of the model, not by a clock
_SECONDS_A_WEIGHT_AND_TOKEN = 4e-10  # on a CPU that reads 10 GB/s


def score_and_sample(
    folder: RunFolder, plan: Plan, seconds_left: Callable[[], float]
) -> tuple[TextScore, float | None, str | None]:
    """Score the best checkpoint from its saved files, and sample from it for as long as the time allows.

    The second result is its accuracy on preference pairs, if the data is that.
    """
    checkpoint = load_model(str(folder.path))
    checkpoint.tokenizer = plan.tokenizer  # a large one takes tens of megabytes once it is used
    runtime.release_freed_memory()
    documents = ([item] if isinstance(item, str) else item for item in plan.validation_documents())
    device = scoring_device(plan.arch, plan.execution.device)
    if checkpoint.adapters is not None and device.type == "cpu":
        best = folder.checkpoint(best_step(folder, folder.saved_steps()[-1]))
        checkpoint.weights = _mapped_one_at_a_time(best / WEIGHTS, checkpoint.weights)
    with _engine(checkpoint, plan, device) as engine:
        score = score_text(engine, checkpoint, documents, ScoringConfig(), encoder=plan.dataset.encoder)
        accuracy = _preference_accuracy(engine, checkpoint, plan) if plan.corpus.has_pairs else None
        seconds = min(seconds_left(), _MOST_SECONDS_TO_SAMPLE)
        affordable = seconds / (plan.arch.matrix_parameters * _SECONDS_A_WEIGHT_AND_TOKEN)
        tokens = int(min(max(affordable, _SHORTEST_SAMPLE), 2 * _SAMPLE_TOKENS))
        try:
            return score, accuracy, _sample(engine, checkpoint, plan, tokens)
        except Exception as error:  # whatever it was, the run is saved and scored
            notes.warning(f"Could not draw a sample: {str(error).rstrip('.')}. The run itself is whole.")
            return score, accuracy, None


def scoring_device(arch: Architecture, trained_on: torch.device) -> torch.device:
    """Scoring takes the whole model in fp32, which may not fit a card that held it in 16 bits or in part."""
    if trained_on.type != "cuda":
        return trained_on
    if 4 * arch.matrix_parameters <= _MOST_MEMORY_FOR_WEIGHTS * runtime.total_memory(trained_on):
        return trained_on
    notes.info("The final score is computed on the CPU, as the model does not fit the GPU in float32.")
    return torch.device("cpu")


def progress_sample(checkpoint: Checkpoint, plan: Plan) -> str:
    """A sample during a run. It is drawn on the CPU, as a GPU has no room for a second copy of the model."""
    with _engine(checkpoint, plan, torch.device("cpu")) as engine:
        return _sample(engine, checkpoint, plan, _SAMPLE_TOKENS)


def _mapped_one_at_a_time(path: Path, loaded: MutableMapping[str, Tensor]) -> MutableMapping[str, Tensor]:
    """The engine copies the weights. Beside the whole mapped file, that copy would be a LoRA run's peak."""
    if not path.exists():  # the run has lost its best checkpoint, and its last was loaded
        return loaded

    def later(name: str, array: np.ndarray) -> Deferred:
        return Deferred(array.shape, array.dtype, lambda: entries(load_tensors(path))[name])

    largest_first = sorted(entries(loaded).items(), key=lambda item: -item[1].nbytes)
    return Weights({name: later(name, array) if array.ndim == 2 else array for name, array in largest_first})


@contextmanager
def _engine(checkpoint: Checkpoint, plan: Plan, device: torch.device) -> Iterator[Engine]:
    choice: EngineChoice = "torch" if plan.execution.as_written else "auto"
    engine = open_engine(checkpoint, engine=choice, device=device, threads=plan.threads)
    # Beside the native engine's threads, torch's would only spin on the same cores.
    with runtime.torch_threads(1 if engine.name == "native" else plan.threads):
        yield engine


def _preference_accuracy(engine: Engine, checkpoint: Checkpoint, plan: Plan) -> float:
    pairs = {n: pair for n, pair in enumerate(plan.validation_documents()) if isinstance(pair, Example)}
    graded = score_preferences(engine, checkpoint, pairs, ScoringConfig(), encoder=plan.dataset.encoder)
    return graded.score.accuracy


def _sample(engine: Engine, checkpoint: Checkpoint, plan: Plan, tokens: int) -> str:
    count = 8 if plan.corpus.documents == "line" else 1
    options = SamplingConfig(
        temperature=0.8, top_p=0.9, max_tokens=tokens, num_samples=count, seed=plan.settings.seed
    )
    prompt, shown = _prompt(checkpoint, next(plan.validation_documents()), options)
    samples = [
        event for event in Decoder(engine, checkpoint).run([prompt], options) if isinstance(event, Sample)
    ]
    return "\n".join(shown + sample.text for sample in sorted(samples, key=lambda sample: sample.index))


def _prompt(checkpoint: Checkpoint, document: str | Example, options: SamplingConfig) -> tuple[Prompt, str]:
    """A prompt from the first validation document, and the text to show for it."""
    if isinstance(document, str):  # a model with no start token needs a word to go on from
        text = "" if checkpoint.tokenizer.start_id is not None else document.split(maxsplit=1)[0][:20]
    else:
        question = document.prompt
        if question and document.templated and checkpoint.chat_template:
            prompt = chat_prompt(question, checkpoint, options, document.tools, document.options)
            return prompt, prompt.text + "\n\n"
        text = question[-1]["content"] if question else ""
    return text_prompt(text, checkpoint, options), text
