import dataclasses
import logging

import pytest

from gptcli.config.schema import SamplingConfig
from gptcli.generation import decoding
from gptcli.generation.conversation import Conversation
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.rigged import loaded, reciting
from tests.support import tiny_checkpoint

END = 256


def chatting(checkpoint, **placement):
    return loaded(dataclasses.replace(checkpoint, chat_template=DEFAULT_TEMPLATE), **placement)


def caches_of(model):
    """A list that gains the slots and the capacity of each new cache."""
    sizes, new_cache = [], model._loaded.engine.new_cache
    model._loaded.engine.new_cache = lambda *size: sizes.append(size) or new_cache(*size)
    return sizes


def test_a_chat_ends_with_the_context_and_plain_text_at_256_and_both_say_so(caplog):
    model = chatting(reciting([*b"\naba"], context=700))
    with caplog.at_level(logging.INFO, "gptcli"):
        (chat,) = model.generate("Hi", chat=True)
        assert (chat.prompt_tokens + len(chat.token_ids), chat.finish_reason) == (700, "length")
        assert len("".join(model.stream("\n"))) == 256
        assert len(model.generate("Hi", chat=True, max_tokens=256)[0].text) == 256
    assert len(caplog.messages) == 2
    assert "end of the context, 700 tokens" in caplog.messages[0] and "256 tokens" in caplog.messages[1]


def test_short_chats_take_no_cache_for_a_huge_context_and_run_as_one_batch():
    model = chatting(reciting([*b"\nyes", END], context=1 << 20))
    sizes = caches_of(model)
    assert {sample.text for sample in model.generate(["Hi"] * 40, chat=True)} == {"yes"}
    ((slots, capacity),) = sizes
    assert slots == 32 and capacity < 2500


@pytest.mark.parametrize("how", [{}, {"draft": "lookup"}, {"regex": "[a-z ]*"}], ids=str)
@pytest.mark.usefixtures("untimed")
def test_answers_that_outgrow_their_slots_are_the_same_and_keep_to_the_memory(monkeypatch, placement, how):
    model = chatting(tiny_checkpoint(context=500), **placement)
    budget = 4 * 300
    monkeypatch.setattr(decoding, "_CACHE_NUMBERS", budget * model._loaded.engine.arch.cached_per_token)
    bias = {model.tokenizer.end_id: -6 if "regex" in how else -1}
    options = {"chat": True, "seed": 3, "num_samples": 8, "temperature": 4, "logit_bias": bias} | how
    sizes = caches_of(model)
    grown = model.generate("Hi", **options)
    assert (
        sizes[0][0] == 4 and len(sizes) > 1 and max(slots * capacity for slots, capacity in sizes) <= budget
    )
    limited = model.generate("Hi", max_tokens=500 - grown[0].prompt_tokens, **options)
    assert [sample.token_ids for sample in grown] == [sample.token_ids for sample in limited]
    assert (
        min(len(sample.token_ids) for sample in grown) < 300 < max(len(sample.token_ids) for sample in grown)
    )


@pytest.mark.parametrize("how", [{"beams": 2}, {"joint": 2, "joint_width": 2}], ids=str)
def test_a_search_outgrows_its_slots_too(how):
    model = chatting(tiny_checkpoint(context=400), device="cpu")
    options = {"chat": True, "seed": 0, "ignore_eos": True} | how
    (grown,) = model.generate("Hi", **options)
    assert (
        grown.token_ids == model.generate("Hi", max_tokens=400 - grown.prompt_tokens, **options)[0].token_ids
    )


def test_a_conversation_has_no_limit_and_goes_on_after_a_full_context():
    model = chatting(reciting([*b"\naba"], context=2500))
    conversation = Conversation(model._loaded.decoder, SamplingConfig(chat=True))
    for message in ("Hi", "Again"):
        *_, answer = conversation.reply(message)
        assert answer.prompt_tokens + len(answer.text) == 2500
    assert [turn["content"] for turn in conversation.messages] == ["Again", answer.text]
