"""Choosing the token that a fine-tune teaches as the end of an answer.

A base model may come with a chat template whose end token it never saw, as Qwen's do. That token's row of the
head is then nearly the same as every other unused token's, so no hidden state can single it out, and LoRA
does not train the head. The model's own end token is taught in its place, on which every program stops.
"""

import torch

from gptcli.checkpoint.contents import Checkpoint
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE, ChatFormat
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.tokenizer.storage import tokenizer_from_json

# A row's distance to the nearest unused one, over the usual distance of a row from the mean. In SmolLM2 it is
# above 1.2 for end-of-text. For <|im_end|> it is 0.02 to 0.07 in the base models, and 0.16 to 0.2 once tuned.
_UNTRAINED, _WELL_TRAINED = 0.1, 0.5
_SAMPLED_ROWS = 1024


def find_answer_end(base: Checkpoint) -> int | None:
    """The token to end answers with, or None if the chat template's own end token will do."""
    tokenizer = base.tokenizer
    if base.answer_end is not None or not isinstance(tokenizer, HubTokenizer) or tokenizer.end_id is None:
        return base.answer_end
    ending = ChatFormat(tokenizer, base.chat_template or DEFAULT_TEMPLATE).ending_id
    ends = dict.fromkeys([tokenizer.end_id, *sorted(tokenizer.stop_ids), tokenizer.start_id])
    others = [token for token in ends if token is not None and token != ending]
    if ending is None or not others:
        return None
    own, *distances = _distances_to_unused(base, tokenizer, [ending, *others])
    # A token that the model's makers name as an end is likelier to have been trained.
    if own >= (_UNTRAINED if ending in tokenizer.stop_ids else _WELL_TRAINED):
        return None
    return next((token for token, far in zip(others, distances, strict=True) if far >= _WELL_TRAINED), None)


def stopping_at(tokenizer: HubTokenizer, token: int) -> Tokenizer:
    if token in tokenizer.stop_ids:
        return tokenizer
    return tokenizer_from_json(tokenizer.to_json() | {"stop_ids": sorted(tokenizer.stop_ids | {token})})


def _distances_to_unused(base: Checkpoint, tokenizer: HubTokenizer, tokens: list[int]) -> list[float]:
    """For each token, the distance from its row of the head to the nearest row that may be unused.

    Such rows are those of added tokens and of no token, and the mean, at which a new row may start.
    """
    head = base.weights["embedding.weight" if base.arch.tied_head else "head.weight"]
    sample = head[:: max(len(head) // _SAMPLED_ROWS, 1)].float()
    mean = sample.mean(0)
    spare = [*tokenizer.added_tokens, *range(tokenizer.vocab_size, len(head))]
    found = []
    for token in tokens:
        rows = torch.cat([head[[each for each in spare if each != token]].float(), mean[None]])
        found.append(
            float((rows - head[token].float()).norm(dim=1).min() / (sample - mean).norm(dim=1).median())
        )
    return found
