import math

import pytest
import torch

from gptcli import InputError, RunError
from gptcli.model.architecture import FAMILIES
from gptcli.tokenizer.bpe import BpeTokenizer
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.tokenizer.learning import byte_tokenizer, learn_alphabet
from tests.pretrained import definition, hub_tokenizer, tiktoken_like
from tests.rigged import feeds_of, loaded, next_logprobs, reciting
from tests.support import prose, tiny_checkpoint, tiny_tokenizer

END = byte_tokenizer().end_id


def slow_greedy(checkpoint, tokens, count, penalty=1.0):
    """The tokens and their log-probabilities, reading the whole window again for each."""
    module, context = checkpoint.build_module(), checkpoint.arch.context
    window, chosen, logprobs = tokens[-context:], [], []
    for _ in range(count):
        logits = module(torch.tensor([window]))[0, -1].tolist()
        for token in set(tokens + chosen):
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        chosen.append(logits.index(max(logits)))
        logprobs.append(next_logprobs(module, window)[chosen[-1]].item())
        window = [*window, chosen[-1]]
        if len(window) > context:
            window = window[-(context // 2) :]
    return chosen, logprobs


@pytest.mark.parametrize("family", FAMILIES)
def test_cached_equals_uncached_also_beyond_the_context(family, placement):
    checkpoint = tiny_checkpoint(family, context=12)
    (sample,) = loaded(checkpoint, **placement).generate(
        "The miller", temperature=0, max_tokens=24, ignore_eos=True, repetition_penalty=1.5
    )
    tokens, logprobs = slow_greedy(checkpoint, tiny_tokenizer().encode("The miller"), 24, penalty=1.5)
    assert sample.token_ids == tokens
    assert sample.logprobs == pytest.approx(logprobs, abs=1e-3)  # of the model, before any setting
    assert sample.text == tiny_tokenizer().decode(tokens)


def test_beyond_the_context_the_window_is_not_read_again_for_each_token(placement):
    model = loaded(**placement)
    feeds = feeds_of(model)
    model.generate("", max_tokens=100, ignore_eos=True, seed=0)
    assert [len(feed.tokens) for feed in feeds] == [1] * 32 + ([16] + [1] * 16) * 4


@pytest.mark.parametrize("length", [0, 11, 12, 13, 40])
def test_a_prompt_of_any_length_works_and_cutting_is_noted(length, placement, caplog):
    checkpoint, prompt = (
        tiny_checkpoint(tokenizer=byte_tokenizer(), context=12),
        prose(1).ljust(40, ".")[:length],
    )
    (sample,) = loaded(checkpoint, **placement).generate(prompt, temperature=0, max_tokens=3, ignore_eos=True)
    assert sample.token_ids == slow_greedy(checkpoint, list(prompt.encode()) or [END], 3)[0]
    assert sample.prompt_tokens == min(max(length, 1), 12)
    assert ("cut to the last 12" in caplog.text) == (length > 12)


@pytest.mark.parametrize("batch_size", [2, None])
def test_each_sample_of_a_batch_is_as_if_alone_with_its_own_seed(batch_size, placement):
    model = loaded(tiny_checkpoint(tokenizer=byte_tokenizer(), context=12), **placement)
    prompts = ["a", "abcdefg", "", "abcdefghijklmnop"]
    options = {"max_tokens": 14, "top_p": 0.9, "repetition_penalty": 1.2, "stop": list("abcdefgh")}
    samples = model.generate(prompts, num_samples=2, seed=5, batch_size=batch_size, **options)
    assert [(sample.index, sample.prompt) for sample in samples] == [(n, prompts[n // 2]) for n in range(8)]
    assert len({sample.seed for sample in samples}) == 8
    assert {"stop", "length"} <= {sample.finish_reason for sample in samples}  # so slots are taken over
    for sample in samples:
        assert 0 <= sample.seed < 2**53
        (alone,) = model.generate(sample.prompt, seed=sample.seed, **options)
        assert (sample.token_ids, sample.text) == (alone.token_ids, alone.text)
        assert sample.logprobs == pytest.approx(alone.logprobs, abs=1e-3)


def test_samples_of_one_prompt_share_its_prefill(placement):
    model = loaded(tiny_checkpoint(tokenizer=byte_tokenizer()), **placement)
    feeds = feeds_of(model)
    model.generate("abcdefg", num_samples=3, max_tokens=2, ignore_eos=True)
    assert [len(feed.tokens) for feed in feeds] == [7, 1, 1, 1]


def test_without_a_seed_samples_differ_and_torchs_generator_is_untouched():
    model, state = loaded(), torch.get_rng_state()
    (first,), (second,) = (model.generate(max_tokens=20, ignore_eos=True) for _ in range(2))
    assert first.seed != second.seed and first.token_ids != second.token_ids
    assert torch.equal(torch.get_rng_state(), state)


def test_streamed_equals_whole(placement):
    model = loaded(**placement)
    options = {"max_tokens": 60, "seed": 1, "ignore_eos": True}
    (sample,) = model.generate("The", **options)
    assert "".join(model.stream("The", **options)) == sample.text == model.tokenizer.decode(sample.token_ids)


def test_a_character_split_over_tokens_streams_whole():
    model = loaded(reciting([*">é中🙂".encode(), END]))
    assert list(model.stream(">", temperature=0)) == ["é", "中", "🙂"]
    assert list(model.stream(">", temperature=0, max_tokens=3)) == ["é", "\ufffd"]


@pytest.mark.parametrize(
    ("options", "pieces", "count", "reason"),
    [
        ({"stop": "END"}, ["a"], 3, "stop"),
        ({"stop": "END", "max_tokens": 3}, ["a"], 3, "stop"),
        ({"stop": "END", "max_tokens": 2}, ["a", "EN"], 2, "length"),
        ({"stop": "ENX"}, ["a", "ENDb"], 4, "eos"),
        ({"stop": "bX"}, ["aE", "N", "D", "b"], 4, "eos"),
        ({"stop": ["b", "ND"]}, ["aE"], 3, "stop"),
        ({"stop": ">a"}, ["aE", "N", "Db"], 4, "eos"),
        ({"ignore_eos": True, "max_tokens": 6}, ["aE", "N", "Db", ">", "aE"], 6, "length"),
        ({"max_tokens": 0}, [], 0, "length"),
    ],
)
def test_how_a_sample_ends(options, pieces, count, reason):
    tokenizer = BpeTokenizer.from_merged("bpe", [b"aE", b"Db"])
    model = loaded(reciting([ord(">"), 256, ord("N"), 257, tokenizer.end_id, ord(">")], tokenizer))
    assert list(model.stream(">", temperature=0, **options)) == pieces
    (sample,) = model.generate(">", temperature=0, **options)
    assert (sample.text, len(sample.token_ids), sample.finish_reason) == ("".join(pieces), count, reason)


@pytest.mark.parametrize("temperature", [0, 1])
def test_padding_and_gaps_are_never_drawn(temperature, placement):
    tokenizer = tiktoken_like("cl100k_base")
    gap, padding = tokenizer.pieces.index(None), tokenizer.vocab_size + 2
    (a,), (b,) = tokenizer.encode("a"), tokenizer.encode("b")
    model = loaded(reciting([a, gap, b, padding], tokenizer, vocab_size=padding + 1), **placement)
    module = model._loaded.checkpoint.build_module()
    assert [module(torch.tensor([[token]])).argmax() for token in (a, b)] == [gap, padding]
    for sample in model.generate(["a", "b"], temperature=temperature, max_tokens=1, num_samples=3, seed=0):
        assert tokenizer.pieces[sample.token_ids[0]] is not None


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_an_error(temperature, placement):
    checkpoint = tiny_checkpoint()
    checkpoint.weights["head.weight"][7, 0] = math.nan
    with pytest.raises(RunError, match="NaN"):
        loaded(checkpoint, **placement).generate("The", temperature=temperature)


def test_a_trailing_space_gets_a_note_and_healing_mends_it(caplog, placement):
    tokenizer = BpeTokenizer.from_merged("bpe", [b" b", b" by"])
    model = loaded(reciting([ord("a"), 257, ord("!"), tokenizer.end_id], tokenizer), **placement)
    healed = model.generate(["a ", "a b", "a", ""], heal=True, temperature=0, max_tokens=3)
    assert [sample.text for sample in healed[:2]] == ["by!", "y!"]
    assert healed[0].prompt == "a " and healed[2].token_ids[0] == ord("a") and healed[2].text == " by!"
    assert not caplog.text
    model.generate("a ", max_tokens=1)
    assert "--heal" in caplog.text


def test_a_char_model_gets_no_note_about_spaces(caplog):
    (sample,) = loaded(tiny_checkpoint(tokenizer=learn_alphabet(["a b"]))).generate("a ", max_tokens=1)
    assert sample.prompt_tokens == 2 and not caplog.text


@pytest.mark.parametrize(("style", "prefix"), [("llama3", [1]), ("gpt2", [])])
def test_a_prompt_has_bos_only_if_its_tokenizer_adds_one(style, prefix):
    model = loaded(tiny_checkpoint(tokenizer=hub_tokenizer(style)))
    feeds = feeds_of(model)
    model.generate(["The miller", ""], max_tokens=1)
    assert [feed.tokens for feed in feeds] == [prefix + model.tokenizer.encode("The miller"), [1]]


def test_a_model_with_no_start_or_end_token_needs_a_prompt():
    model = loaded(tiny_checkpoint(tokenizer=HubTokenizer(definition("gpt2"), {})))
    assert len(model.generate("The", max_tokens=4, heal=True)[0].token_ids) == 4
    with pytest.raises(InputError, match="needs a prompt"):
        model.generate("")


def test_quantised_engines_agree():
    pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")
    checkpoint = reciting([*b">word", END])
    for engine in ("torch", "native"):
        (sample,) = loaded(checkpoint, engine=engine, device="cpu", quantize="int8").generate(
            ">", temperature=0
        )
        assert (sample.text, sample.engine) == ("word", engine)
