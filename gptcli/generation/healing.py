"""Token healing over every way to split the end of a prompt.

"sha" is one token, but a name that begins with it may be spelled sh|an|e. Drawing only the last token
again would never find that name. So each split is weighed by the model, and each sample draws one. The
samples are then those of the model given that its text begins with the prompt.
"""

import random
from bisect import bisect_right
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING

import numpy as np

from gptcli import sampling
from gptcli.config.schema import SamplingConfig
from gptcli.engines.base import Engine, Feed
from gptcli.generation.logits import sampler_settings
from gptcli.generation.prompts import Prompt
from gptcli.sampling.sampler import log_softmax
from gptcli.storage.hashing import derive_seed
from gptcli.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from gptcli.generation.constraints import Constraint


def weigh_splits(prompt: Prompt, engine: Engine, tokenizer: Tokenizer) -> Prompt:
    """Score each token that could finish each split, together with the split's own tokens."""
    if not prompt.splits:
        return prompt
    stems = [split.tokens for split in prompt.splits]
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*stems, strict=False))))
    cache = engine.new_cache(1, max(map(len, stems)))
    scores: list[np.ndarray] = []
    for split in prompt.splits:
        start = shared - 1 if scores else 0  # the first pass leaves the shared tokens in the cache
        own = split.tokens[shared:]
        logprobs = log_softmax(engine.forward(cache, [Feed(0, start, split.tokens[start:], len(own) + 1)]))
        endings = tokenizer.index.beginning_with(split.unfinished)
        scores.append(logprobs[range(len(own)), own].sum() + logprobs[-1, endings])
    return prompt._replace(split_scores=tuple(scores))


def constrain_splits(prompt: Prompt, constraint: "Constraint", tokenizer: Tokenizer) -> Prompt:
    """Rule out the endings that the constraint forbids, so that no split is drawn that has none left."""
    scores = []
    for split, own in zip(prompt.splits, prompt.split_scores, strict=False):
        endings = tokenizer.index.beginning_with(split.unfinished)
        scores.append(
            np.where(np.isin(endings, constraint.after_healing(endings, split.unfinished)), own, -np.inf)
        )
    return prompt._replace(split_scores=tuple(scores))


def draw_split(prompt: Prompt, options: SamplingConfig, seed: int) -> Prompt:
    """The split for one sample, under the sampler's settings. Without scores, the prompt as it is."""
    if not prompt.split_scores:
        return prompt
    uniform = random.Random(derive_seed(seed, "split")).random()
    settings = {"temperature": 0} if options.beams > 1 else sampler_settings(options)
    (place,) = sampling.choose(np.concatenate(prompt.split_scores)[None], [uniform], **settings)
    ends = list(accumulate(map(len, prompt.split_scores)))
    return prompt.splits[bisect_right(ends, place)]
