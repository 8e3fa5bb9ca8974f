"""The tokens that int4 is calibrated on: text that the model writes itself, or the user's."""

import itertools
import math
import random
from collections.abc import Iterator

import torch
from torch import Tensor

from gptcli import sampling
from gptcli.checkpoint.contents import Checkpoint
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.data.examples import Example
from gptcli.data.tokens import TextEncoder
from gptcli.engines.base import Engine, Feed
from gptcli.errors import InputError, notes
from gptcli.model.architecture import Architecture
from gptcli.quantization.options import calibration_reader
from gptcli.tokenizer.base import Tokenizer

_STRETCH = 128  # tokens from one sample or place; many short stretches cover more subjects than a few long
_SAMPLES_AT_ONCE = 64
_USUAL_TOKENS, _MOST_TOKENS = 3072, 8192
_MOST_READ = 2**20  # tokens of the user's text


def token_count(arch: Architecture) -> int:
    """Two tokens for each column of the widest matrix. A narrow model is quick, and gets up to 16."""
    columns = max(arch.width, arch.mlp_width)
    return min(max(2 * columns, _USUAL_TOKENS), 16 * columns, _MOST_TOKENS)


def own_text(engine: Engine, tokenizer: Tokenizer, count: int) -> list[int]:
    """Tokens that the model samples at temperature 1, as a stand-in for its training data."""
    length = min(_STRETCH, engine.arch.context)
    rows = min(_SAMPLES_AT_ONCE, math.ceil(count / length))
    cache, generator = engine.new_cache(rows, length), random.Random(0)
    text: list[int] = []
    while len(text) < count:
        samples = [
            tokenizer.encode_prompt("") or [generator.randrange(tokenizer.vocab_size)] for _ in range(rows)
        ]
        for position in range(length):
            feeds = [Feed(slot, position, [sample[position]]) for slot, sample in enumerate(samples)]
            logits = engine.forward(cache, feeds)[:, : tokenizer.vocab_size]
            drawn = sampling.choose(logits, [generator.random() for _ in samples])
            for sample, token in zip(samples, drawn, strict=True):
                if len(sample) == position + 1:  # an opening may have several tokens
                    sample.append(token)
        text += itertools.chain(*samples)
    return text[:count]


def users_text(checkpoint: Checkpoint, location: str, count: int) -> list[int]:
    """Tokens from evenly spaced stretches of the user's text. Examples are put in the chat template."""
    try:
        text = list(itertools.islice(_tokens_of(checkpoint, location), _MOST_READ))
    except InputError as error:
        raise InputError(f"--calibration reads its text with the default `data` settings. {error}") from error
    if len(text) < count:
        notes.warning(
            f"{location} has only {len(text):,} tokens, and calibration takes {count:,}. "
            "The model writes the rest."
        )
        return text
    first = "first " * (len(text) == _MOST_READ)
    notes.info(f"Calibrating on {count:,} of the {first}{len(text):,} tokens of {location}.")
    places = math.ceil(count / _STRETCH)
    starts = (place * max(len(text) // places, _STRETCH) for place in range(places))
    return [token for start in starts for token in text[start : start + _STRETCH]][:count]


def in_windows(text: list[int], arch: Architecture, bos: list[int]) -> Tensor:
    """(windows, time) ids. As in `eval`, a window begins with any BOS, and then mostly in mid-document."""
    # Longer windows cost more attention, and pay only where each position has a vector of its own.
    length = min(1024 if arch.positions == "learned" else 512, arch.context, len(text))
    starts = range(0, len(text) - length + 1, length)
    return torch.tensor([bos + text[start + len(bos) : start + length] for start in starts])


def _tokens_of(checkpoint: Checkpoint, location: str) -> Iterator[int]:
    tokenizer, examples = checkpoint.tokenizer, None
    texts = TextEncoder(tokenizer, control_tokens=True)
    yield from tokenizer.lead_in
    for number, document in enumerate(
        calibration_reader(location).read(by_line=checkpoint.documents == "line")
    ):
        if isinstance(document, Example):
            examples = examples or ExampleEncoder(tokenizer, checkpoint.chat_template, control_tokens=True)
            yield from examples.whole(document).marked.tokens.tolist()
        else:
            yield from (opening := texts.opening(first=number == 0))
            for ids in texts.encode_document(document, opening):
                yield from ids.tolist()
