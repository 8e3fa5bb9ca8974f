import math

import numpy as np
import pytest
import torch

from gptcli import InputError
from gptcli.config.schema import SamplingConfig
from gptcli.engines.slots import Slots
from gptcli.generation.events import Failed, Finished, PromptScores, TokenDrawn
from gptcli.generation.prompts import Prompt
from gptcli.generation.scheduler import Scheduler
from gptcli.sampling.sampler import Sampler
from gptcli.tokenizer.bpe import BpeTokenizer
from gptcli.tokenizer.learning import byte_tokenizer
from tests.rigged import feeds_of, loaded, reciting
from tests.support import tiny_checkpoint


def sequence_of(model, text, alternatives=0, score_prompt=False, **options):
    prompt = text if isinstance(text, Prompt) else Prompt(text, list(text.encode()), frozenset())
    (sequence,) = model._loaded.decoder.sequences(
        [prompt], SamplingConfig(**options), alternatives=alternatives, score_prompt=score_prompt
    )
    return sequence


def scheduler_of(model, slots=3, per_step=4):
    return Scheduler(Slots(model._loaded.engine, slots, 32), model._loaded.checkpoint, per_step)


def finish(scheduler, *sequences):
    for sequence in sequences:
        scheduler.add(sequence)
    events = []
    while scheduler.active:
        events += scheduler.step()
    return events


@pytest.fixture
def model(placement):
    return loaded(tiny_checkpoint(tokenizer=byte_tokenizer()), **placement)


def test_sequences_with_their_own_options_come_and_go_and_each_is_as_if_alone(model):
    requests = {
        "a long prompt, in parts": {"top_k": 5, "max_tokens": 30},
        "b": {"temperature": 0, "repetition_penalty": 2.0, "max_tokens": 9},
        "cde": {"top_p": 0.8, "temperature": 1.5, "max_tokens": 12},
    }
    scheduler, dropped = scheduler_of(model), sequence_of(model, "dropped")
    scheduler.add(dropped)
    events = []
    for text, options in requests.items():
        events += scheduler.step() + scheduler.step()
        if not scheduler.free:
            scheduler.cancel(dropped)
        scheduler.add(sequence_of(model, text, seed=1, **options))
    events += finish(scheduler)
    finished = [event for event in events if isinstance(event, Finished)]
    assert len(finished) == scheduler.free == 3
    for sequence, sample in finished:
        (alone,) = model.generate(sample.prompt, seed=1, ignore_eos=True, **requests[sample.prompt])
        tokens = [event for event in events if isinstance(event, TokenDrawn) and event.sequence is sequence]
        assert [token.id for token in tokens] == sample.token_ids == alone.token_ids
        assert "".join(token.text for token in tokens) == alone.text


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("text", ["a", "abcd", "abcde", "abcdefghij"])
def test_a_prompt_is_scored_in_parts_even_if_its_slot_knows_it(text, max_tokens, model):
    scheduler = scheduler_of(model)
    finish(scheduler, sequence_of(model, text, max_tokens=1))
    feeds = feeds_of(model)
    scores, *drawn, last = finish(scheduler, sequence_of(model, text, 3, True, max_tokens=max_tokens))
    assert isinstance(scores, PromptScores) and isinstance(last, Finished) and len(drawn) == max_tokens
    assert [token.id for token in scores.tokens] == list(text.encode()[1:])
    assert max(feed.outputs for feed in feeds) <= 4
    with torch.no_grad():
        rows = model._loaded.checkpoint.build_module()(torch.tensor([list(text.encode())]))[0].log_softmax(-1)
    for token, row in zip(scores.tokens + drawn, rows, strict=False):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-3)
        assert [other for other, _ in token.top] == row.topk(3).indices.tolist()
        assert [logprob for _, logprob in token.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_a_long_prompt_does_not_stall_the_others(model):
    scheduler, short = scheduler_of(model), sequence_of(model, "a")
    scheduler.add(sequence_of(model, "b" * 20))
    scheduler.add(short)
    assert [event.sequence for _ in range(4) for event in scheduler.step()] == [short] * 4


def test_a_sequence_takes_the_slot_that_knows_its_start(model):
    scheduler = scheduler_of(model)
    finish(scheduler, *(sequence_of(model, text, max_tokens=1) for text in ("first", "second", "third")))
    feeds = feeds_of(model)
    finish(scheduler, sequence_of(model, "secure", max_tokens=1))
    assert [bytes(feed.tokens) for feed in feeds] == [b"ure"]


def test_one_failure_does_not_end_the_rest(placement):
    checkpoint = tiny_checkpoint(tokenizer=byte_tokenizer())
    checkpoint.weights["embedding.weight"][ord("!")] = math.nan
    model = loaded(checkpoint, **placement)
    prompts = [Prompt(text, [ord(text)], frozenset()) for text in "a!b"]
    scheduler = scheduler_of(model)
    events = finish(
        scheduler, *model._loaded.decoder.sequences(prompts, SamplingConfig(max_tokens=2, seed=0))
    )
    ends = {event.sequence.prompt.text: type(event) for event in events}
    assert ends == {"a": Finished, "!": Failed, "b": Finished} and scheduler.free == 3


@pytest.mark.parametrize("tokens", [[], [-1], [9999], [1] * 7])
def test_what_would_break_the_shared_pass_is_refused(tokens, model):
    scheduler = model._loaded.decoder.scheduler(SamplingConfig(), 1, 8)
    with pytest.raises(InputError):
        scheduler.add(sequence_of(model, Prompt("", tokens, frozenset()), max_tokens=2))
    assert scheduler.free == 1


@pytest.mark.parametrize(
    ("respell", "tokens", "text"), [((b"a", b"b"), [ord("a"), 256, ord("!")], "c!"), ((), [257], "x")]
)
def test_a_prompt_may_be_spelled_again_in_several_tokens(respell, tokens, text):
    tokenizer = BpeTokenizer.from_merged("bpe", [b"bc", b"abx"])
    model = loaded(reciting([ord(">"), ord("a"), 256, ord("!"), ord("?")], tokenizer))
    prompt = Prompt(">ab", [ord(">")], frozenset(), b"ab", respell)
    *_, sample = model._loaded.decoder.run([prompt], SamplingConfig(temperature=0, max_tokens=len(text)))
    assert (sample.token_ids, sample.text) == (tokens, text)


@pytest.mark.parametrize(("slots", "per_step"), [(1, 1000), (4, 1000), (4, 7)])
def test_a_prefix_that_prompts_share_is_computed_once(slots, per_step, placement):
    model = loaded(tiny_checkpoint(context=128), **placement)
    texts = [f"{'Say what this row is about. ' * 3}{row}" for row in ("abc", "de", "fghi", "j", "klm", "no")]
    options, shared = {"max_tokens": 4, "temperature": 0}, len(texts[0]) - 3

    def run(texts):
        scheduler = Scheduler(Slots(model._loaded.engine, slots, 128), model._loaded.checkpoint, per_step)
        sequences = [sequence_of(model, text, **options) for text in texts]
        for first in range(0, len(sequences), slots):
            finish(scheduler, *sequences[first : first + slots])
        return sequences

    alone = [run([text])[0].token_ids for text in texts]
    fed = feeds_of(model)
    together = run(texts)
    assert [sequence.token_ids for sequence in together] == alone
    assert together[0].cached_tokens == 0
    assert all(shared - 16 < sequence.cached_tokens <= shared for sequence in together[1:])
    assert sum(len(feed.tokens) for feed in fed) < shared + len(texts) * 8 + 3 * 16


@pytest.mark.parametrize("size", [1, 7, 1000, 50_000])
def test_the_kernels_quantile_is_the_samplers_draw(size):
    quantile = pytest.importorskip("gptcli.kernels._inference").softmax_quantile
    random, sampler, settled = np.random.default_rng(0), Sampler(), 0
    logits = 3 * random.standard_normal(size, np.float32)
    logits[1::5] = -np.inf
    for uniform in random.random(200):
        if found := quantile(logits, *sampler.bounds(uniform)):
            token, probability = sampler.choose(logits, uniform)
            assert found == (token, pytest.approx(math.log(probability), abs=1e-5))
            settled += 1
    assert settled > 190
    assert quantile(np.zeros(2, np.float32), *sampler.bounds(0.5)) is None  # rounding would decide
    for broken in (np.nan, np.inf):
        logits[-1] = broken
        assert quantile(logits, *sampler.bounds(0.5)) is None
