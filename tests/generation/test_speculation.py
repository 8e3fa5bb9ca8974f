import collections
import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch

from gptcli import InputError, sampling
from gptcli.config.schema import SamplingConfig
from gptcli.engines.base import Feed
from gptcli.generation import decoding
from gptcli.generation.conversation import Conversation
from gptcli.generation.prompts import text_prompt
from gptcli.tokenizer.learning import byte_tokenizer, learn_alphabet
from tests.rigged import feeds_of, loaded, reciting, saved, with_heads
from tests.support import tiny_checkpoint

LETTERS = learn_alphabet(["abc"])
SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.7, "top_k": 3, "repetition_penalty": 1.4},
    {"temperature": 1.5, "top_p": 0.8, "min_p": 0.1},
]


@pytest.mark.parametrize("draft", ["lookup", "heads", "smaller"])
@pytest.mark.parametrize("settings", SETTINGS)
def test_drafts_change_no_token_in_a_batch_with_a_sliding_context(draft, settings, placement, eager):
    saved(tiny_checkpoint("gpt2", LETTERS, layers=1, context=7), "smaller")
    model = loaded(with_heads(tiny_checkpoint(tokenizer=LETTERS, context=12)), **placement)
    prompts = ["abcabcab", "b", "abc" * 5]
    options = settings | {"max_tokens": 20, "num_samples": 2, "batch_size": 4, "seed": 3, "ignore_eos": True}
    plain = model.generate(prompts, **options)
    feeds = feeds_of(model)
    drafted = model.generate(prompts, draft=draft, draft_tokens=3, **options)
    for one, other in zip(plain, drafted, strict=True):
        assert (one.token_ids, one.text, one.tokens_per_pass) == (other.token_ids, other.text, 1)
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)
    assert max(feed.outputs for feed in feeds) == 4


@pytest.mark.parametrize("options", [{"stop": "de"}, {"max_tokens": 5}, {}, {"heal": True}])
def test_a_sample_may_end_among_the_guesses(options):
    model = loaded(reciting([*b"abcdefg", byte_tokenizer().end_id]))
    (plain,), (drafted,) = (
        model.generate("abcdefgabca", temperature=0, draft=draft, **options) for draft in ("none", model.name)
    )
    assert (plain.token_ids, plain.text) == (drafted.token_ids, drafted.text)
    assert plain.finish_reason == drafted.finish_reason and drafted.tokens_per_pass > 1


def chi_square_in_sigmas(draft, settings, count=800):
    """How far the drawn texts of three tokens lie from the distribution that brute force gives."""
    checkpoint = tiny_checkpoint(tokenizer=LETTERS, layers=1)
    checkpoint.weights["head.weight"] *= 0.4
    saved(tiny_checkpoint("gpt2", LETTERS, layers=1), "smaller")
    module, prompt = checkpoint.build_module(), LETTERS.encode("abacbba")
    filters = {name: value for name, value in settings.items() if name != "repetition_penalty"}
    expected = {(): float(count)}
    for _ in range(3):
        shorter, expected = expected, {}
        for text, share in shorter.items():
            tokens = torch.tensor([*prompt, *text])
            logits = module(tokens[None])[0, -1].detach()
            seen = torch.isin(torch.arange(len(logits)), tokens)
            logits = sampling.penalize(logits, seen, settings.get("repetition_penalty", 1))
            shares = sampling.probabilities(logits, **filters).tolist()
            expected |= {(*text, token): share * p for token, p in enumerate(shares) if p}
    samples = loaded(checkpoint).generate(
        "abacbba", draft=draft, max_tokens=3, num_samples=count, seed=0, ignore_eos=True, **settings
    )
    assert any(sample.tokens_per_pass > 1 for sample in samples)
    counts = collections.Counter(tuple(sample.token_ids) for sample in samples)
    cells = [(counts[text], share) for text, share in expected.items() if share >= 5]
    cells.append((count - sum(seen for seen, _ in cells), max(count - sum(share for _, share in cells), 1)))
    statistic = sum((seen - share) ** 2 / share for seen, share in cells)
    return (statistic - len(cells)) / math.sqrt(2 * len(cells))


@pytest.mark.parametrize(
    ("draft", "settings"), list(zip(["lookup", "smaller", "smaller"], SETTINGS[1:], strict=True))
)
def test_sampled_text_has_the_models_distribution(draft, settings, eager):
    assert chi_square_in_sigmas(draft, settings) < 4


@pytest.mark.parametrize("draft", ["lookup", "smaller"])
def test_that_test_fails_a_rule_that_accepts_too_much(draft, eager, monkeypatch):
    class Lenient(eager):
        def accepts(self, draft, drawn):  # also a token that is merely close to the one drawn
            return len(drawn) <= len(draft) and abs(draft[len(drawn) - 1] - drawn[-1]) <= 1

    monkeypatch.setattr(decoding, "Speculation", Lenient)
    assert chi_square_in_sigmas(draft, {}) > 4


def test_drafts_grow_long_where_they_are_right_and_keep_to_their_limit(untimed):
    model = loaded(reciting(b"abcdefga", context=128))
    feeds = feeds_of(model)
    (sample,) = model.generate("abcdefga", temperature=0, max_tokens=100, draft="lookup", draft_tokens=9)
    assert sample.tokens_per_pass == 100 / len(feeds) > 5
    assert max(feed.outputs for feed in feeds) == 10


def test_lookup_all_but_stops_where_it_is_wrong(untimed):
    model = loaded(tiny_checkpoint(context=512))
    feeds = feeds_of(model)
    model.generate("The", temperature=5, max_tokens=400, seed=0, ignore_eos=True, draft="lookup")
    assert sum(feed.outputs - 1 for feed in feeds) < 12


def test_a_model_that_drafts_for_itself_is_always_right_even_when_sampling(placement, untimed):
    model = loaded(**placement)
    (sample,) = model.generate("", max_tokens=30, seed=1, ignore_eos=True, draft=model.name, temperature=0.5)
    assert sample.tokens_per_pass > 1.8


def test_heads_get_the_state_of_the_last_token_drawn(placement, eager):
    checkpoint = with_heads(tiny_checkpoint(tokenizer=LETTERS), 2)
    model = loaded(checkpoint, **placement)
    feeds = feeds_of(model)
    (sample,) = model.generate("ab", temperature=0, max_tokens=24, ignore_eos=True, draft="heads")
    assert sample.tokens_per_pass > 1
    module, heads = checkpoint.build_module(), checkpoint.build_future()
    text = LETTERS.encode("ab") + sample.token_ids
    for feed in feeds[1:]:
        state = module.hidden(torch.tensor([text[: feed.start]]))[0, -1]
        for index, (token, guess) in enumerate(itertools.pairwise(feed.tokens)):
            state = heads(index, state, module.embedding.weight[token])
            logits = module.logits(state)
            assert logits[guess] > logits.max() - 0.3  # the native engine rounds the heads


@pytest.mark.parametrize(("family", "quantize"), [("gpt2", None), ("gpt2", "int8"), ("classic", "int4")])
def test_native_heads_equal_the_module(family, quantize):
    pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")
    checkpoint = with_heads(tiny_checkpoint(family, width=40))
    native, reference = (
        loaded(checkpoint, engine=name, device="cpu", quantize=quantize)._loaded.decoder._future
        for name in ("native", "torch")
    )
    states = torch.randn(3, 40, generator=torch.Generator().manual_seed(0)).numpy()
    for index in range(3):
        found, expected = (future(index, states, [5, 300, 17]) for future in (native, reference))
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    for index, tokens in ((3, [5, 6, 7]), (0, [5, 6, 320]), (0, [5])):
        with pytest.raises(ValueError):
            native(index, states, tokens)


def test_rough_logits_are_exact_for_common_tokens_and_those_of_the_context():
    pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")
    engine = loaded(tiny_checkpoint(vocab_size=5001), engine="native", quantize="int8")._loaded.engine
    hidden = engine.hidden(engine.new_cache(1, 4), [Feed(0, 0, [1, 2], 2)])
    rough, kept = engine.rough_logits(hidden, [7, 4500, 5000]), [*range(4096), 4500, 5000]
    assert np.array_equal(rough[:, kept], engine.logits(hidden)[:, kept])
    assert np.isneginf(rough[:, 4200]).all()


@pytest.mark.parametrize("how", [{"draft": "lookup"}, {"draft": "heads"}, {"draft": "model-0"}])
def test_a_chat_is_the_same_with_drafts(how, eager):
    template = "{% for m in messages %}{{ m.content }}c{% endfor %}"
    checkpoint = dataclasses.replace(tiny_checkpoint(tokenizer=LETTERS, context=64), chat_template=template)
    model = loaded(with_heads(checkpoint))
    answers = []
    for options in ({}, how):
        reply = Conversation(
            model._loaded.decoder, SamplingConfig(seed=1, max_tokens=8, top_k=3, **options)
        ).reply
        answers.append([list(reply(text))[-1].token_ids for text in ("ab", "ba", "abab")])
    assert answers[0] == answers[1]


def test_the_draft_model_is_quantised_as_the_model_is(placement):
    name = saved(tiny_checkpoint(layers=1), "smaller")
    engines = [
        loaded(quantize="int4", **placement)._loaded.decoder._open_draft(name),
        loaded(tiny_checkpoint(layers=1), quantize="int4", **placement)._loaded.engine,
    ]
    np.testing.assert_allclose(
        *(engine.forward(engine.new_cache(1, 2), [Feed(0, 0, [1, 2])]) for engine in engines), atol=1e-5
    )


def test_a_broken_draft_model_breaks_nothing():
    broken = tiny_checkpoint(layers=1)
    broken.weights["head.weight"][7, 0] = math.nan
    (sample,) = loaded().generate("The", max_tokens=9, ignore_eos=True, draft=saved(broken, "broken"))
    assert len(sample.token_ids) == 9


def test_missing_heads_and_another_vocabulary_are_refused():
    model = loaded()
    with pytest.raises(InputError, match="no heads"):
        model.generate("The", draft="heads")
    with pytest.raises(InputError, match="another vocabulary"):
        model.generate("The", draft=saved(tiny_checkpoint(tokenizer=LETTERS), "other"))


def test_heads_wait_for_a_state_after_a_window_that_was_read_again_in_parts(placement, eager):
    model = loaded(with_heads(tiny_checkpoint(tokenizer=LETTERS, context=16)), **placement)
    decoder, options = (
        model._loaded.decoder,
        SamplingConfig(max_tokens=30, seed=1, ignore_eos=True, draft="heads"),
    )
    # Of the 8 tokens that a slide keeps, one step reads all but the last.
    stepper = decoder.scheduler(options, 1, 16, prompt_tokens_per_step=7)
    *_, sample = decoder.run([text_prompt("ab", decoder.checkpoint, options)], options, stepper)
    assert sample.token_ids == model.generate("ab", max_tokens=30, seed=1, ignore_eos=True)[0].token_ids
