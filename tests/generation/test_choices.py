from dataclasses import replace

import numpy as np
import pytest

import gptcli
from gptcli.config.schema import SamplingConfig
from gptcli.generation.choices import _ENDINGS
from gptcli.generation.prompts import text_prompt
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from gptcli.tokenizer.learning import byte_tokenizer
from tests.rigged import feeds_of, loaded, next_logprobs, reciting
from tests.support import tiny_checkpoint

LABELS = ["the river", "the", "the orchard", "boats"]


def slowly(checkpoint, prompt, spellings):
    """Each label's tokens and then an ending, with no cache and no batch."""
    module, scores = checkpoint.build_module(), []
    pieces = enumerate(checkpoint.tokenizer.pieces)
    endings = [token for token, piece in pieces if token in prompt.end_ids or piece.startswith(_ENDINGS)]
    for tokens in map(checkpoint.tokenizer.encode, spellings):
        steps = [next_logprobs(module, prompt.tokens + tokens[:at]) for at in range(len(tokens) + 1)]
        scores.append(sum(map(lambda step, t: step[t], steps, tokens)) + steps[-1][endings].logsumexp(0))
    return np.array(scores) - np.logaddexp.reduce(scores)


@pytest.mark.parametrize("chat", [False, True])
def test_probabilities_equal_those_of_each_whole_label_alone(placement, chat):
    checkpoint = replace(tiny_checkpoint(context=128), chat_template=DEFAULT_TEMPLATE if chat else None)
    texts = ["Who paints? The miller:", "Who paints? Nobody:\n", "Who paints it at dawn: "]
    found = loaded(checkpoint, **placement).classify(texts, choice=LABELS, batch_size=2)
    for text, prediction in zip(texts, found, strict=True):
        prompt = text_prompt(text if chat else text.rstrip(" "), checkpoint, SamplingConfig(chat=chat))
        space = " " * (not checkpoint.tokenizer.decode(prompt.tokens).endswith("\n"))
        expected = slowly(checkpoint, prompt, [space + label for label in LABELS])
        np.testing.assert_allclose(np.log(list(prediction.probabilities.values())), expected, atol=2e-3)


@pytest.mark.parametrize(("answer", "labels"), [("card_lost", ["card", "card_lost"]), ("1.5", ["1", "1.5"])])
def test_a_label_does_not_win_by_being_the_start_of_another(answer, labels):
    for said in (answer, labels[0]):
        model = loaded(reciting(byte_tokenizer().encode(f": {said}\n")))
        (prediction,) = model.classify("Q:", choice=labels)
        assert prediction.label == said and prediction.confidence > 0.99


def test_the_instruction_is_computed_once_and_each_row_once_for_all_its_labels():
    model = loaded(tiny_checkpoint(tokenizer=byte_tokenizer(), context=128))
    feeds = feeds_of(model)
    model.classify(["ab", "cd", "ef"], template="x" * 50 + "{text}\n", choice=["yes", "yet", "no"])
    assert sum(len(feed.tokens) for feed in feeds) == 50 + 3 * (3 + len("yestno"))


def test_a_prompt_that_leaves_no_room_for_the_labels_is_refused():
    model = loaded(tiny_checkpoint(tokenizer=byte_tokenizer()))
    assert model.classify("x" * 28, choice=["yes", "no"])
    with pytest.raises(gptcli.InputError, match="context is 32"):
        model.classify("x" * 29, choice=["yes", "no"])
