import collections
import math

import pytest
import torch

from gptcli import InputError, RunError, sampling
from gptcli.config.schema import SamplingConfig
from gptcli.engines.slots import Slots
from gptcli.generation.prompts import text_prompt
from gptcli.inspect.stages import likeliest_ngrams
from gptcli.tokenizer.bpe import BpeTokenizer
from gptcli.tokenizer.learning import learn_alphabet
from tests.rigged import feeds_of, loaded, next_logprobs, reciting
from tests.support import tiny_checkpoint

TOKENIZER = learn_alphabet(["abc"])


def few_tokens(**changes):
    checkpoint = tiny_checkpoint(tokenizer=TOKENIZER, **changes)
    checkpoint.weights["head.weight"] *= 0.6  # so that the likeliest token often starts no likely text
    return checkpoint


def every_text(checkpoint, tokens, length, ends=(), penalty=1.0):
    """Brute force: each continuation, and its joint log-probability."""
    module, texts = checkpoint.build_module(), {(): 0.0}
    for _ in range(length):
        for text in [text for text in texts if not set(text) & set(ends)]:
            logprobs, score = next_logprobs(module, [*tokens, *text]), texts.pop(text)
            if penalty != 1:
                logits = module(torch.tensor([[*tokens, *text]]))[0, -1].detach()
                seen = torch.isin(torch.arange(len(logits)), torch.tensor([*tokens, *text]))
                logprobs = sampling.penalize(logits, seen, penalty).log_softmax(-1)
            texts |= {(*text, token): score + logprob for token, logprob in enumerate(logprobs.tolist())}
    return texts


@pytest.mark.parametrize("joint", [2, 3])
@pytest.mark.parametrize("options", [{}, {"ignore_eos": True, "repetition_penalty": 1.7}])
def test_greedy_units_equal_brute_force(joint, options, placement):
    checkpoint, prompts = few_tokens(), ["a", "b", "cab", "bb"]
    model, module = loaded(checkpoint, **placement), checkpoint.build_module()
    settings = {"temperature": 0, "max_tokens": 5} | options
    samples = model.generate(prompts, joint=joint, joint_width=99, **settings)
    for sample in samples:
        tokens, expected = TOKENIZER.encode(sample.prompt), []
        ends = set() if options else TOKENIZER.stop_ids
        while len(expected) < 5 and not ends & set(expected):
            length = min(joint, 5 - len(expected))
            texts = every_text(
                checkpoint, tokens + expected, length, ends, options.get("repetition_penalty", 1)
            )
            expected += max(texts, key=texts.get)
        assert sample.token_ids == expected
        logprobs = [next_logprobs(module, tokens + expected[:n])[t].item() for n, t in enumerate(expected)]
        assert sample.logprobs == pytest.approx(logprobs, abs=1e-3)
    if not options:  # the test can tell a unit from its tokens taken one by one
        greedy = model.generate(prompts, **settings)
        assert [each.token_ids for each in samples] != [each.token_ids for each in greedy]


@pytest.mark.parametrize(
    ("joint", "filters"), [(2, {"temperature": 0.6, "top_k": 5}), (3, {"top_p": 0.6}), (2, {"min_p": 0.2})]
)
def test_the_sampler_works_on_the_joint_probabilities(joint, filters, placement):
    checkpoint, count = few_tokens(layers=1), 120
    texts = every_text(checkpoint, TOKENIZER.encode("ab"), joint, TOKENIZER.stop_ids)
    shares = sampling.probabilities(torch.tensor(list(texts.values())), **filters).tolist()
    samples = loaded(checkpoint, **placement).generate(
        "ab", joint=joint, joint_width=99, max_tokens=joint, num_samples=count, seed=0, **filters
    )
    counts = collections.Counter(tuple(sample.token_ids) for sample in samples)
    assert len(counts) > 1
    for text, share in zip(texts, shares, strict=True):
        assert abs(counts[text] - count * share) <= 4 * math.sqrt(count * share * (1 - share))


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_enough_beams_equal_brute_force(ignore_eos, placement):
    checkpoint = few_tokens()
    for sample in loaded(checkpoint, **placement).generate(
        ["a", "cab"], beams=125, max_tokens=4, ignore_eos=ignore_eos
    ):
        texts = every_text(
            checkpoint, TOKENIZER.encode(sample.prompt), 4, () if ignore_eos else TOKENIZER.stop_ids
        )
        assert tuple(sample.token_ids) == max(texts, key=texts.get)
        assert sum(sample.logprobs) == pytest.approx(max(texts.values()), abs=1e-3)


def test_few_beams_equal_a_search_without_a_cache_also_beyond_the_context(placement):
    checkpoint = tiny_checkpoint(context=40)
    module, model = checkpoint.build_module(), loaded(checkpoint, **placement)
    beams = [(0.0, [], model.tokenizer.encode("The miller"))]
    for _ in range(45):
        grown = []
        for score, tokens, window in beams:
            values, ids = next_logprobs(module, window).topk(3)
            for value, token in zip(values.tolist(), ids.tolist(), strict=True):
                longer = [*window, token]
                grown.append((score + value, [*tokens, token], longer[-20:] if len(longer) > 40 else longer))
        beams = sorted(grown, reverse=True)[:3]
    options = {"beams": 3, "max_tokens": 45, "ignore_eos": True}
    (sample,) = model.generate("The miller", **options)
    assert sample.token_ids == beams[0][1]
    assert (
        "".join(model.stream("The miller", **options)) == sample.text == model.tokenizer.decode(beams[0][1])
    )


def test_branches_fork_the_cache_and_read_nothing_twice(placement):
    model = loaded(**placement)
    feeds = feeds_of(model)
    model.generate("The miller watches", beams=4, max_tokens=6, ignore_eos=True)
    assert [len(feed.tokens) for feed in feeds[1:]] == [1] * 20


def test_a_wide_search_does_not_compare_every_branch_with_every_slot(monkeypatch):
    known, compared = Slots.cached, []
    monkeypatch.setattr(Slots, "cached", lambda *arguments: compared.append(1) or known(*arguments))
    loaded().generate("The miller", beams=100, max_tokens=4, ignore_eos=True)
    assert len(compared) < 10 * 100 * 4


@pytest.mark.parametrize("search", [{"joint": 2}, {"joint": 3}, {"beams": 3}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": "EN"},
        {"max_tokens": 0},
        {"max_tokens": 1},
        {"heal": True},
        {"heal": True, "max_tokens": 2},
    ],
)
def test_a_sure_model_ends_and_heals_as_without_a_search(search, options):
    tokenizer = BpeTokenizer.from_merged("bpe", [b"aE", b"Db"])
    model = loaded(reciting([ord(">"), 256, ord("N"), 257, tokenizer.end_id], tokenizer))
    prompt = ">a" if "heal" in options else ">"
    (plain,), (found,) = (model.generate(prompt, temperature=0, **options, **how) for how in ({}, search))
    assert (found.text, found.token_ids, found.finish_reason) == (
        plain.text,
        plain.token_ids,
        plain.finish_reason,
    )


def test_a_joint_sample_repeats_from_its_seed():
    model, options = loaded(), {"joint": 2, "max_tokens": 9}
    _, second = model.generate("The", num_samples=2, **options)
    assert model.generate("The", seed=second.seed, **options)[0].token_ids == second.token_ids


def test_the_likeliest_trigrams_equal_brute_force(placement):
    checkpoint = few_tokens()
    prompt = text_prompt("ab", checkpoint, SamplingConfig())
    found = likeliest_ngrams(loaded(checkpoint, **placement)._loaded, prompt, 3, 6, width=25)
    texts = every_text(checkpoint, prompt.tokens, 3, TOKENIZER.stop_ids)
    assert [tuple(token.id for token in ngram.tokens) for ngram in found] == sorted(
        texts, key=texts.get, reverse=True
    )[:6]
    assert [math.log(ngram.probability) for ngram in found] == pytest.approx(
        sorted(texts.values())[:-7:-1], abs=1e-3
    )


@pytest.mark.parametrize("search", [{"joint": 2}, {"beams": 2}])
def test_nan_logits_are_an_error(search):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["head.weight"][7, 0] = math.nan
    with pytest.raises(RunError, match="NaN"):
        loaded(checkpoint).generate("The", **search)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"joint": 2, "beams": 2}, "not both"),
        ({"joint": 2, "draft": "lookup"}, "--draft"),
        ({"beams": 2, "draft_tokens": 2}, "--draft"),
        ({"joint_width": 4}, "--joint 2 or 3"),
        ({"beams": 2, "top_p": 0.9}, "draws nothing"),
        ({"beams": 2, "temperature": 0.5}, "draws nothing"),
        ({"beams": 2, "num_samples": 2}, "one text"),
        ({"draft_tokens": 2}, "--draft lookup"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        loaded().generate("The", **options)
