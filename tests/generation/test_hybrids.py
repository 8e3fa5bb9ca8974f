"""Models with recurrent states give the text of the uncached module, and read little of it twice."""

import dataclasses

import pytest

from gptcli.config.schema import SamplingConfig
from gptcli.generation.conversation import Conversation
from gptcli.model.saved_states import SavedStates
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.rigged import loaded, saved
from tests.support import prose, tiny_checkpoint

OPENING = "The miller crosses the river. The miller crosses the road, and then the baker finds the "
PROMPTS = [OPENING + "riv", OPENING + "miller crosses the river, and the baker crosses the road", "A"]
PLAIN = {"seed": 1, "temperature": 0.7, "ignore_eos": True, "max_tokens": 10}


def hybrid(context=128, **changes):
    return tiny_checkpoint(
        "qwen3_5", layers=3, mixers=("delta_net", "attention", "short_conv"), context=context, **changes
    )


def uncached(checkpoint):
    model = loaded(checkpoint, engine="torch", device="cpu")
    model.module.register_forward_hook(lambda *_: None)  # the engine then calls the whole module
    return model


@pytest.fixture
def spans(monkeypatch):
    """A list that gains every span that an engine computes."""
    found, plan = [], SavedStates._spans

    def watched(*arguments):
        for span in plan(*arguments):
            found.append(span)
            yield span

    monkeypatch.setattr(SavedStates, "_spans", watched)
    return found


@pytest.mark.parametrize(
    "options",
    [
        {"num_samples": 2, "batch_size": 4},
        {"draft": "lookup"},
        {"draft": "draft"},
        {"beams": 3, "temperature": 0},
        {"joint": 2, "joint_width": 3, "max_tokens": 4},
        {"heal": True},
        {"regex": "(er|al)[a-z]{2} crosses the (river|road)", "ignore_eos": False, "max_tokens": 30},
        {"context": 40, "max_tokens": 30},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_way_of_generating_gives_the_uncached_text(options, placement, eager):
    options = PLAIN | options
    checkpoint = hybrid(options.pop("context", 128))
    saved(hybrid(seed=1), "draft")
    found = loaded(checkpoint, **placement).generate(PROMPTS, **options)
    expected = uncached(checkpoint).generate(PROMPTS, **options | {"draft": "none"})
    assert [sample.token_ids for sample in found] == [sample.token_ids for sample in expected]


def test_labels_after_an_instruction_get_the_uncached_scores(placement, spans):
    checkpoint, labels = hybrid(512), ["river bank", "river road", "miller"]
    instruction = prose(8)[:400]
    texts = [f"{instruction} {word} is a" for word in prose(3).split()[:9]]
    model = loaded(checkpoint, **placement)
    found = model.classify(texts, choice=labels, batch_size=3)
    assert sum(len(span.tokens) for span in spans) < 4 * len(model.tokenizer.encode(instruction))
    for one, other in zip(found, uncached(checkpoint).classify(texts, choice=labels), strict=True):
        assert one.probabilities == pytest.approx(other.probabilities, rel=1e-2, abs=1e-6)


def test_a_next_turn_and_a_retry_do_not_read_the_conversation_again(placement, spans):
    checkpoint = dataclasses.replace(hybrid(512), chat_template=DEFAULT_TEMPLATE)
    options = SamplingConfig(chat=True, max_tokens=5, temperature=0, system=prose(8)[:300])
    chats = [
        Conversation(model._loaded.decoder, options)
        for model in (uncached(checkpoint), loaded(checkpoint, **placement))
    ]
    for chat in chats:
        *_, first = chat.reply("the miller")
        spans.clear()
        list(chat.reply("the river"))
        list(chat.retry())
    assert chats[0].messages == chats[1].messages
    assert min(span.start for span in spans) >= first.prompt_tokens - 17 > 100
