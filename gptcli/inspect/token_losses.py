"""Per-token loss: how a text is split and each token's loss, in the windows that `eval` uses."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gptcli.api.loaded import LoadedModel
from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.data.tokens import Marked, TextEncoder, settle_control_tokens
from gptcli.engines.base import Engine, Feed
from gptcli.errors import InputError
from gptcli.evaluation.scoring import score_targets, sliding_windows, window_and_stride
from gptcli.evaluation.text import run_of_texts
from gptcli.inspect.labels import Token

_ROWS_OF_LOGITS = 128


@dataclass(frozen=True)
class TokenLoss:
    token: Token
    size: int  # bytes of the text
    part_of: str  # the characters of which it has only some bytes
    bits: float | None  # -log2 of its probability; None for a first token that nothing predicts
    likeliest: Token | None  # the token that the model expected most

    @property
    def probability(self) -> float | None:
        return None if self.bits is None else 2**-self.bits

    def to_json(self) -> dict[str, Any]:
        return self.token.to_json() | {
            "bytes": self.size,
            "part_of": self.part_of or None,
            "probability": self.probability,
            "surprise_bits": self.bits,
            "likeliest": self.likeliest and self.likeliest.to_json(),
        }


@dataclass(frozen=True)
class TokenLosses:
    model: str
    losses: list[TokenLoss]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.losses)

    @property
    def loss(self) -> float | None:
        """The mean loss, in nats a token."""
        bits = [entry.bits for entry in self.losses if entry.bits is not None]
        return math.log(2) * sum(bits) / len(bits) if bits else None

    @property
    def bits_per_byte(self) -> float | None:
        size = sum(entry.size for entry in self.losses if entry.bits is not None)
        return sum(entry.bits or 0 for entry in self.losses) / size if size else None

    @property
    def most_bits(self) -> float:
        """The upper end of the scale on which losses are drawn, in bits."""
        return max(8.0, *(entry.bits or 0 for entry in self.losses))

    @property
    def summary(self) -> str:
        count = len(self.losses)
        text = f"{count:,} token{'s' * (count != 1)} for {self.size:,} bytes ({self.size / count:.2f} each)."
        if self.bits_per_byte is not None:
            text += f" Loss {self.loss:.4f} nats a token, {self.bits_per_byte:.4f} bits/byte."
        return text

    def to_json(self) -> Iterator[dict[str, Any]]:
        yield {
            "model": self.model,
            "tokens": [entry.to_json() for entry in self.losses],
            "bytes": self.size,
            "loss": self.loss,
            "bits_per_byte": self.bits_per_byte,
        }


def token_losses(
    model: LoadedModel, text: str, options: ScoringConfig, reading: DataConfig | None = None
) -> TokenLosses:
    model.checkpoint.check_language_model()
    tokenizer, reading = model.tokenizer, reading or DataConfig()
    by_line = (model.checkpoint.documents if reading.documents == "auto" else reading.documents) == "line"
    documents = [line for line in text.split("\n") if line.strip()] if by_line else [text]
    encoder = TextEncoder(tokenizer, settle_control_tokens(reading.control_tokens, documents, tokenizer))
    parts = list(run_of_texts(([document] for document in documents), encoder))
    ids = [token for part in parts[1:] for token in part.tokens[part.scored].tolist()]
    if not ids:
        raise InputError("There are no tokens in this text. Give some text, or - to read it from stdin.")

    with model.computing("Lower --context."):
        predicted = _predictions(model.engine, parts, encoder.bos, options)
        found = [(bits, Token.of(tokenizer, likeliest)) for bits, likeliest in predicted]
    predictions = [*[(None, None)] * (len(ids) - len(found)), *found]
    pieces = [tokenizer.pieces[token] or b"" for token in ids]
    split = _split_characters(pieces)
    losses = [
        TokenLoss(Token.of(tokenizer, token), len(piece), part_of, *prediction)
        for token, piece, part_of, prediction in zip(ids, pieces, split, predictions, strict=True)
    ]
    return TokenLosses(model.name, losses)


def _predictions(
    engine: Engine, parts: list[Marked], bos: list[int], options: ScoringConfig
) -> Iterator[tuple[float, int]]:
    """Each scored token's loss in bits, and the likeliest token in its place."""
    context, stride = window_and_stride(engine, options)
    cache = engine.new_cache(1, min(context, sum(len(part.tokens) for part in parts)))
    for window in sliding_windows(parts, context, stride, bos):
        targets = window.tokens[window.scored]
        wanted = window.scored[window.scored.argmax() :]
        hidden = engine.hidden(cache, [Feed(0, 0, window.tokens[:-1].tolist(), outputs=len(wanted))])
        hidden = hidden[np.flatnonzero(wanted)]
        bits = np.abs(score_targets(engine, hidden, targets).logprobs) / math.log(2)
        slices = np.split(hidden, range(_ROWS_OF_LOGITS, len(hidden), _ROWS_OF_LOGITS))
        likeliest = (engine.logits(rows).argmax(1).tolist() for rows in slices)
        yield from zip(bits.tolist(), itertools.chain.from_iterable(likeliest), strict=True)


def _split_characters(pieces: list[bytes]) -> Iterator[str]:
    """For each piece, the characters that it splits with a neighbour, having only some of their bytes."""
    whole = b"".join(pieces)

    def is_inside(place: int) -> bool:
        return place < len(whole) and whole[place] & 0xC0 == 0x80  # a continuation byte of UTF-8

    edges = itertools.accumulate(map(len, pieces), initial=0)
    for ends in itertools.pairwise(edges):
        starts = {
            next((start for start in range(edge, max(edge - 4, -1), -1) if not is_inside(start)), edge)
            for edge in ends
            if is_inside(edge)
        }
        yield "".join(whole[start : start + 4].decode(errors="replace")[0] for start in sorted(starts))
