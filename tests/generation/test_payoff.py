"""A draft that does not pay switches itself off. The clock here counts passes and tokens, not time."""

import pytest

from gptcli.config.schema import SamplingConfig
from gptcli.generation.decoding import Decoder
from gptcli.generation.payoff import DRAFTED_PASSES, PLAIN_PASSES, SHORTEST_PAUSE, Payoff
from gptcli.generation.prompts import text_prompt
from tests.rigged import feeds_of, loaded, reciting, saved, with_heads
from tests.support import tiny_checkpoint


def written(draft, guess_seconds, samples=1):
    """The texts, and the guesses in each feed, if a pass takes a second and each guess this much more."""
    checkpoint = with_heads(reciting(b"abcdefga", context=1024))
    model = loaded(checkpoint)
    feeds = feeds_of(model)

    def clock():
        return sum(1 + guess_seconds * (feed.outputs - 1) for feed in feeds)

    decoder = Decoder(model._loaded.engine, checkpoint, model._loaded.decoder._open_draft, clock)
    options = SamplingConfig(
        temperature=0, max_tokens=300, draft=draft, draft_tokens=None if draft == "none" else 2
    )
    prompt = text_prompt("abcdefga", checkpoint, options)
    texts = [list(decoder.run([prompt], options))[-1].text for _ in range(samples)]
    return texts, [feed.outputs - 1 for feed in feeds]


@pytest.mark.parametrize("draft", ["lookup", "heads", "smaller"])
def test_a_slow_draft_is_switched_off_and_that_is_said_once(draft, caplog):
    saved(reciting(b"abcdefga", context=1024), "smaller")
    texts, guesses = written(draft, guess_seconds=5, samples=2)
    assert texts == written("none", 0, samples=2)[0]
    assert any(guesses[:DRAFTED_PASSES]) and not any(guesses[DRAFTED_PASSES + 1 : 200])
    assert caplog.text.count(f"--draft {draft} is not paying") == 1


@pytest.mark.parametrize("draft", ["lookup", "smaller"])
def test_a_draft_that_pays_stays_on(draft, caplog):
    saved(reciting(b"abcdefga", context=1024), "smaller")
    _, guesses = written(draft, guess_seconds=0.1)
    assert guesses[1:-1].count(0) == PLAIN_PASSES and not caplog.text


@pytest.mark.parametrize("draft", ["heads", "smaller"])
def test_a_drafter_that_is_wrong_is_seldom_asked_but_is_tried_again(draft):
    checkpoint = with_heads(tiny_checkpoint(context=512))
    model, smaller = loaded(checkpoint), loaded(tiny_checkpoint("gpt2", layers=1, context=512))
    feeds, asked = feeds_of(model), []
    drafting = (model if draft == "heads" else smaller)._loaded.engine
    rough_logits = drafting.rough_logits
    drafting.rough_logits = lambda *arguments: asked.append(len(feeds)) or rough_logits(*arguments)
    decoder = Decoder(
        model._loaded.engine, checkpoint, lambda name: drafting, lambda: len(feeds) + len(asked) / 2
    )
    options = SamplingConfig(max_tokens=400, seed=0, ignore_eos=True, draft=draft)
    list(decoder.run([text_prompt("The", checkpoint, options)], options))
    assert len(asked) < 12 and asked[-1] > SHORTEST_PAUSE
    assert sum(feed.outputs - 1 for feed in feeds) < 12


def drafted_passes(payoff, passes, seconds):
    count = 0
    for _ in range(passes):
        count += payoff.drafts
        payoff.add(0, *((seconds, 2) if payoff.drafts else (1, 1)))
    return count


def test_it_is_tried_again_ever_more_seldom_and_can_come_back():
    payoff, trial = Payoff(needed=1), DRAFTED_PASSES + PLAIN_PASSES
    assert drafted_passes(payoff, 3 * trial + (1 + 2 + 4) * SHORTEST_PAUSE, seconds=4) == 3 * DRAFTED_PASSES
    assert payoff.is_off and payoff.speedup == 0.5
    assert drafted_passes(payoff, trial + 100, seconds=1) == DRAFTED_PASSES + 100


@pytest.mark.parametrize(
    ("guessing", "tokens", "passes"), [(0.5, 1, 4), (50, 1, 2), (0.5, 2, DRAFTED_PASSES)]
)
def test_a_trial_ends_early_if_guessing_costs_more_than_it_saves(guessing, tokens, passes):
    payoff = Payoff(needed=1)
    for _ in range(passes):
        assert payoff.drafts
        payoff.add(guessing, 1, tokens)
    for _ in range(PLAIN_PASSES):
        assert not payoff.drafts
        payoff.add(0, 1, 1)
    assert payoff.is_off == (tokens == 1)


def test_a_few_stalled_passes_do_not_decide():
    payoff = Payoff(needed=1)
    drafted_passes(payoff, 8, seconds=1000)
    drafted_passes(payoff, 100, seconds=1)
    assert payoff.speedup == 2
