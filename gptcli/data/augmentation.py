"""Data augmentation against memorising: splitting tokens as BPE-dropout does, and swapping in random ones."""

import numpy as np

from gptcli.data.batches import Batch
from gptcli.tokenizer.base import Tokenizer

# Evaluation and prompts use the tokenizer's own split, so the end of the run settles on that one.
SPLITTING_UNTIL = 0.85
_WHOLE = -1


class Augmentation:
    def __init__(
        self, tokenizer: Tokenizer, splitting: float, noise: float, until: float | None = None
    ) -> None:
        self._splitting = splitting
        self._until = SPLITTING_UNTIL if until is None else until
        self._noise = noise
        self._halves = _halves(tokenizer.pieces if splitting else [])

    def apply(self, batch: Batch, seed: int, fraction: float) -> Batch:
        """The batch with some tokens split or replaced. `fraction` is how much of the run is over."""
        if not (self._splitting or self._noise):
            return batch
        random = np.random.default_rng(seed)
        if self._splitting and fraction < self._until:
            batch = self._split(batch, random)
        if self._noise:  # the targets stay true, so the model learns not to lean on any one token
            others = random.permutation(batch.inputs.ravel()).reshape(batch.inputs.shape)
            batch = Batch(
                np.where(random.random(others.shape) < self._noise, others, batch.inputs), batch.targets
            )
        return batch

    def _split(self, batch: Batch, random: np.random.Generator) -> Batch:
        """Undo some merges, much as BPE-dropout does (Provilkov et al., 2020). The window's end falls off."""
        windows = np.concatenate([batch.inputs, batch.targets[:, -1:]], axis=1)
        chosen = (random.random(windows.shape) < self._splitting) & (self._halves[windows, 0] != _WHOLE)
        counts = 1 + chosen.ravel()
        spelled = windows.repeat(counts)  # all rows end to end, with room for two halves of each chosen token
        starts = (counts.cumsum() - counts).reshape(windows.shape)
        spelled[starts[chosen][:, None] + (0, 1)] = self._halves[windows[chosen]]
        windows = spelled[starts[:, :1] + np.arange(windows.shape[1])]
        return Batch(windows[:, :-1], windows[:, 1:])


def _halves(pieces: list[bytes | None]) -> np.ndarray:
    """For each token, the two earliest tokens that spell it together, if there are any."""
    ids = {piece: token for token, piece in enumerate(pieces) if piece}
    halves = np.full((len(pieces), 2), _WHOLE)
    for piece, token in ids.items():
        cuts = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
        if pairs := [(ids[left], ids[right]) for left, right in cuts if left in ids and right in ids]:
            halves[token] = min(pairs, key=max)
    return halves
