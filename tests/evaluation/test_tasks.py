import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

from gptcli import InputError
from gptcli.tokenizer.learning import byte_tokenizer
from tests.rigged import feeds_of, loaded, next_logprobs, reciting
from tests.support import prose, tiny_checkpoint


def task_file(records):
    Path("task.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "task.jsonl"


def slow_logprob(checkpoint, query, answer):
    tokenizer, module = checkpoint.tokenizer, checkpoint.build_module()
    context = tokenizer.encode(query.rstrip())
    ending = tokenizer.encode(f"{query} {answer}")[len(context) :]
    tokens = ((context or [tokenizer.start_id]) + ending)[-checkpoint.arch.context - 1 :]
    return sum(next_logprobs(module, tokens[:n])[tokens[n]].item() for n in range(-len(ending), 0))


def test_last_word_perplexity_equals_a_slow_reference(placement, caplog):
    checkpoint = tiny_checkpoint()
    passages = [prose(count, seed=count).strip() for count in (1, 2, 3, 1)]
    loss = -np.mean([slow_logprob(checkpoint, *passage.rsplit(" ", 1)) for passage in passages])
    model, path = loaded(checkpoint, **placement), task_file({"text": passage} for passage in passages)
    for batch_size in (1, 3, None):
        score = model.evaluate(path, task="last-word", batch_size=batch_size)
        assert (score.examples, math.log(score.perplexity)) == (4, pytest.approx(loss, rel=1e-4))
    assert "longer than the context of 32" in caplog.text


def test_a_last_word_is_right_only_if_all_its_tokens_are(placement):
    model = loaded(reciting(b"a bcd"), **placement)
    path = task_file({"text": text} for text in ["a bcd", "a bc", "a bxd", "x a bcx", "x bcd"])
    score = model.evaluate(path, task="last-word")
    assert (score.accuracy, score.accuracy_stderr) == (0.4, pytest.approx(math.sqrt(0.4 * 0.6 / 4)))
    first = model.evaluate(path, task="last-word", limit=1)
    assert (first.examples, first.accuracy, first.accuracy_stderr) == (1, 1, None)


def test_a_model_that_ties_every_token_is_not_right():
    score = loaded(reciting([])).evaluate(task_file([{"text": "a bc"}]), task="last-word")
    assert (score.accuracy, score.perplexity) == (0, pytest.approx(257**3, rel=1e-4))


@pytest.mark.parametrize("measure", ["accuracy", "accuracy_norm"])
def test_choices_equal_a_slow_reference(measure, placement):
    checkpoint, rng = tiny_checkpoint(), random.Random(0)
    answers = ["the river", "at dawn", "two boats", "paints", "the orchard", "after the rain", "a", "cat"]
    records = []
    for query in ["", "T", "The miller ", "A grey heron", "Nobody watches", "Our neighbour avoids", "x", "y"]:
        choices = rng.sample(answers, rng.randint(2, 4))
        scores = np.array([slow_logprob(checkpoint, query, choice) for choice in choices])
        if measure == "accuracy_norm":
            scores /= [len(choice) for choice in choices]
        records.append({"query": query, "choices": choices, "gold": int(scores.argmax())})
    records[3]["gold"] = int(not records[3]["gold"])
    model = loaded(checkpoint, **placement)
    for batch_size in (1, 3, None):
        score = model.evaluate(task_file(records), task="choice", batch_size=batch_size)
        assert getattr(score, measure) == 7 / 8
        assert score.accuracy != score.accuracy_norm


def test_a_shared_context_is_read_once_and_only_the_endings_are_scored(placement):
    model = loaded(tiny_checkpoint(tokenizer=byte_tokenizer()), **placement)
    feeds = feeds_of(model)
    model.evaluate(task_file([{"query": "a long query", "choices": ["x", "yz"], "gold": 0}]), task="choice")
    found = [(feed.start, bytes(feed.tokens), feed.outputs) for feed in feeds]
    assert found == [(0, b"a long quer", 0), (11, b"y ", 2), (11, b"y y", 3)]


def test_an_answer_longer_than_the_context_is_refused_with_its_line():
    with pytest.raises(InputError, match="line 2: an answer needs 1 to 32 tokens"):
        loaded().evaluate(task_file([{"text": "a b"}, {"text": "a " + "x" * 40}]), task="last-word")
