import bz2
import dataclasses
import gzip
import json
import lzma
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from gptcli import InputError, RunError
from gptcli.api.evaluating import evaluate
from gptcli.api.model import _current
from gptcli.config.schema import DataConfig, ScoringConfig
from gptcli.evaluation.statistics import LossTally
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE, ChatFormat
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.tokenizer.learning import byte_tokenizer
from tests.pretrained import definition, hub_tokenizer
from tests.rigged import loaded, next_logprobs
from tests.support import prose, tiny_checkpoint, tiny_tokenizer


def text_file(text, name="a.txt"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def slow_losses(checkpoint, tokens, context=32, stride=16):
    """Each token after the first, seen from the first window that reaches it."""
    module = checkpoint.build_module()
    starts = [max(math.ceil((target - context) / stride), 0) * stride for target in range(len(tokens))]
    return [-next_logprobs(module, tokens[starts[n] : n])[tokens[n]].item() for n in range(1, len(tokens))]


@pytest.mark.parametrize("stride", [1, 3, 8])
def test_each_of_21_tokens_is_scored_once(stride, placement):
    checkpoint, text = tiny_checkpoint(tokenizer=byte_tokenizer()), "Nobody paints a boat."
    model = loaded(checkpoint, **placement)
    expected = sum(slow_losses(checkpoint, [256, *text.encode()], 8, stride))
    for batch_size in (1, 2, 7):
        score = model.evaluate(text_file(text), context=8, stride=stride, batch_size=batch_size)
        assert (score.tokens, score.bytes, score.context, score.stride) == (21, 21, 8, stride)
        assert score.loss == pytest.approx(expected / 21, rel=1e-4)
        assert score.perplexity == pytest.approx(math.exp(score.loss))
        assert score.bits_per_byte_ci95 is None


def test_a_break_between_documents_is_one_token_of_no_bytes():
    checkpoint, tokenizer = tiny_checkpoint(), tiny_tokenizer()
    model, path = loaded(checkpoint), text_file("The café\n<|endoftext|>\nthe river")
    tokens = [
        tokenizer.end_id,
        *tokenizer.encode("The café\n"),
        tokenizer.end_id,
        *tokenizer.encode("the river"),
    ]
    score = model.evaluate(path)
    assert (score.tokens, score.bytes, score.context, score.stride) == (len(tokens) - 1, 19, 32, 16)
    assert score.bits_per_byte == pytest.approx(
        sum(slow_losses(checkpoint, tokens)) / math.log(2) / 19, rel=1e-4
    )
    assert model.evaluate(path, limit=1).bytes == 10


def test_a_model_of_lines_is_scored_on_lines():
    model = loaded(dataclasses.replace(tiny_checkpoint(tokenizer=byte_tokenizer()), documents="line"))
    score = model.evaluate(text_file("ann\nbo\n"))
    assert (score.tokens, score.bytes) == (6, 5)
    assert model.evaluate("a.txt", reading={"documents": "file"}).bytes == 7


def test_scoring_starts_from_bos_where_it_differs_from_eos():
    tokenizer = hub_tokenizer("llama3")
    checkpoint = tiny_checkpoint(tokenizer=tokenizer)
    bos, eos = tokenizer.control_tokens["<s>"], tokenizer.control_tokens["</s>"]
    tokens = [bos, *tokenizer.encode("The miller\n"), eos, bos, *tokenizer.encode("Nobody")]
    score = loaded(checkpoint).evaluate(text_file("The miller\n<|endoftext|>\nNobody"))
    losses = [
        loss for loss, token in zip(slow_losses(checkpoint, tokens), tokens[1:], strict=True) if token != bos
    ]
    assert score.loss == pytest.approx(np.mean(losses), rel=1e-4)


def test_with_no_start_token_the_first_is_left_out_with_its_bytes():
    tokenizer = HubTokenizer(definition("gpt2"), {})
    checkpoint, tokens = tiny_checkpoint(tokenizer=tokenizer), tokenizer.encode("The miller paints")
    model = loaded(checkpoint)
    score = model.evaluate(text_file("The miller paints"))
    assert (score.tokens, score.bytes) == (len(tokens) - 1, 17 - len(tokenizer.pieces[tokens[0]]))
    assert score.loss == pytest.approx(np.mean(slow_losses(checkpoint, tokens)), rel=1e-4)
    with pytest.raises(InputError, match="nothing to score"):
        model.evaluate(text_file("T"))


def test_of_examples_only_the_answers_are_scored(placement):
    checkpoint = tiny_checkpoint(tokenizer=byte_tokenizer())
    turns = [("user", "Who is it?"), ("assistant", "Me"), ("user", "Why?"), ("assistant", "So")]
    messages = [{"role": role, "content": content} for role, content in turns]
    chat = ChatFormat(checkpoint.tokenizer, DEFAULT_TEMPLATE)
    tokens, scored = chat.encode(chat.render(messages).stretches)
    losses = [
        *np.array(slow_losses(checkpoint, tokens))[scored[1:]],
        *slow_losses(checkpoint, [*b"abc", 256])[1:],
    ]
    lines = [json.dumps({"messages": messages}), json.dumps({"prompt": "ab", "completion": "c"})]
    score = loaded(checkpoint, **placement).evaluate(text_file("\n".join(lines), "a.jsonl"))
    assert (score.tokens, score.bytes) == (8, 5)
    assert score.loss == pytest.approx(np.mean(losses), rel=1e-4)


def test_the_interval_and_the_compressor_figure():
    data = prose(200).encode()
    score = loaded(tiny_checkpoint(tokenizer=byte_tokenizer())).evaluate(text_file(data.decode()), stride=32)
    low, high = score.bits_per_byte_ci95
    assert 0.98 * score.bits_per_byte < low < score.bits_per_byte < high < 1.02 * score.bits_per_byte
    size, name = min((len(bz2.compress(data)), "bzip2"), (len(lzma.compress(data)), "xz"))
    assert (score.compressor, score.compressor_bits_per_byte) == (name, 8 * size / len(data))


def test_the_interval_is_students_over_blocks():
    bits = np.arange(1.0, 11.0)  # of each token in each of ten blocks
    tally = LossTally()
    for part in np.array_split(bits.repeat(512) * math.log(2), 7):
        tally.add(part, np.ones(len(part)))
    margin = 2.2622 * bits.std(ddof=1) / math.sqrt(10)
    assert tally.interval() == pytest.approx((5.5 - margin, 5.5 + margin), rel=2e-3)


def test_a_long_text_is_tallied_in_a_bounded_number_of_blocks():
    nats, tally = np.random.default_rng(0).random(3000 * 1024), LossTally()
    for part in np.array_split(nats, 33):
        tally.add(part, np.full(len(part), 2))
    assert (tally.tokens, tally.bytes, tally.nats) == (len(nats), 2 * len(nats), pytest.approx(nats.sum()))
    blocks = nats.reshape(1500, 2048).mean(1) / math.log(2) / 2  # of 512 tokens, joined twice
    low, high = tally.interval()
    assert (high - low) / 2 == pytest.approx(1.96155 * blocks.std(ddof=1) / math.sqrt(1500), rel=1e-4)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file():
    model = loaded(tiny_checkpoint(layers=1, width=8, mlp_width=8, heads=1, kv_heads=1))

    def peak(copies):
        text_file(prose(1000).replace("\n", " ") * copies)  # one line, of about 50 kB a copy
        tracemalloc.start()
        try:
            model.evaluate("a.txt", stride=32)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # what is allocated only once
    assert peak(18) - peak(9) < 150_000  # both are several chunks long, and they differ by 450 kB


def test_what_cannot_be_scored_is_refused():
    model, path = loaded(), text_file("The miller")
    with pytest.raises(InputError, match="--context 33 is more than this model's context of 32"):
        model.evaluate(path, context=33)
    with pytest.raises(InputError, match="--stride 9 is more than the context of 8"):
        model.evaluate(path, context=8, stride=9)
    broken = tiny_checkpoint()
    broken.weights["head.weight"][7, 0] = math.nan
    with pytest.raises(RunError, match="NaN"):
        loaded(broken).evaluate(path)


@pytest.mark.parametrize("limit", [None, 2])
def test_progress_adds_up_to_its_total_however_the_text_is_stored(limit):
    records = "".join(json.dumps({"text": prose(9, seed), "id": "0" * 99}) + "\n" for seed in range(5))
    Path("a.jsonl.gz").write_bytes(gzip.compress(records.encode()))
    heard = []
    options = ScoringConfig(limit=limit)
    evaluate(_current(loaded()), ["a.jsonl.gz"], DataConfig(), options, heard.append)
    assert heard == sorted(heard) and heard[-1] == 1
