"""Samples of what a run's model writes, during the run and at its end, by the code of `generate`."""

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.data.examples import Example
from gptcli.engines.base import Engine
from gptcli.generation.decoding import Decoder
from gptcli.generation.prompts import Prompt, chat_prompt, text_prompt
from gptcli.generation.sequence import Sample
from gptcli.training.planning.plan import Plan

SAMPLE_TOKENS = 64  # during a run; the final sample has twice as many


def draw_sample(engine: Engine, checkpoint: Checkpoint, plan: Plan, tokens: int = SAMPLE_TOKENS) -> str:
    count = 8 if plan.corpus.documents == "line" else 1
    options = SamplingConfig(
        temperature=0.8, top_p=0.9, max_tokens=tokens, num_samples=count, seed=plan.config.train.seed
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
