"""A model that was taught its base's end token, in place of the one in its chat template."""

from dataclasses import replace

import tokenizers

from gptcli.tokenizer.huggingface import HubTokenizer
from tests.pretrained import CHAT_TEMPLATE, definition
from tests.rigged import reciting

ANSWER = "OK"


def ending_with_its_own_token():
    """It answers, writes the last of its many stop tokens, and would then go on for ever."""
    backend = tokenizers.Tokenizer.from_str(definition("smollm"))
    backend.add_special_tokens(["<|a|>", "<|b|>", "<|own|>"])
    stops = range(backend.get_vocab_size() - 3, backend.get_vocab_size())
    tokenizer = HubTokenizer(backend.to_str(), {"bos_token": "<s>", "eos_token": "</s>"}, stops)
    tokens = [*tokenizer.encode("\n" + ANSWER), stops[-1], *tokenizer.encode("X") * 2]
    checkpoint = reciting(tokens, tokenizer, width=64, head_dim=16, context=256)
    return replace(checkpoint, chat_template=CHAT_TEMPLATE, answer_end=stops[-1])
