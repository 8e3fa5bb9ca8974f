import dataclasses
import logging

import pytest

from gptcli import InputError
from gptcli.config.schema import SamplingConfig
from gptcli.generation.conversation import Conversation
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE, ChatFormat
from gptcli.tokenizer.learning import learn_alphabet
from tests.pretrained import CHAT_TEMPLATE, hub_tokenizer
from tests.rigged import feeds_of, loaded, next_logprobs, reciting
from tests.support import tiny_checkpoint

LETTERS = learn_alphabet(["System: User: Assistant:\n", "abcdefgh"])


def chat_model(context, **placement):
    checkpoint = tiny_checkpoint(tokenizer=LETTERS, context=context)
    return loaded(dataclasses.replace(checkpoint, chat_template=DEFAULT_TEMPLATE), **placement)


def conversation_with(model, **options):
    options = SamplingConfig(chat=True, max_tokens=5, seed=0, temperature=0, **options)
    return Conversation(model._loaded.decoder, options)


def test_a_conversation_reads_only_each_new_turn(placement):
    model = chat_model(200, **placement)
    conversation, feeds = conversation_with(model, system="beef"), feeds_of(model)
    *_, first = conversation.reply("abc")
    assert LETTERS.decode(feeds[0].tokens) == "System:\nbeef\n\nUser:\nabc\n\nAssistant:\n"
    feeds.clear()
    *_, second = conversation.reply("def")
    assert feeds[0].start >= first.prompt_tokens + len(first.token_ids) - 1
    assert [message["content"] for message in conversation.messages] == [
        "abc",
        first.text,
        "def",
        second.text,
    ]

    system = {"role": "system", "content": "beef"}
    tokens = ChatFormat(LETTERS, DEFAULT_TEMPLATE).prompt([system, *conversation.messages[:3]])
    expected = next_logprobs(model.module.cpu(), tokens)
    assert second.token_ids[0] == expected.argmax()
    assert second.logprobs[0] == pytest.approx(expected.max().item(), abs=1e-3)


def test_the_oldest_turn_is_forgotten_when_the_context_is_full(caplog):
    conversation = conversation_with(chat_model(60))
    with caplog.at_level(logging.INFO, "gptcli"):
        for text in ("a", "b", "c"):
            list(conversation.reply(text))
    assert [message["content"] for message in conversation.messages[::2]] == ["b", "c"]
    assert caplog.messages == ["The context is full, so the oldest turn is forgotten."]


def test_an_answer_that_is_cut_short_leaves_no_trace(placement):
    model = chat_model(200, **placement)
    interrupted, fresh = conversation_with(model), conversation_with(model)
    next(interrupted.reply("abcdefgh"))
    assert list(interrupted.reply("ab"))[-1].token_ids == list(fresh.reply("ab"))[-1].token_ids
    assert interrupted.messages == fresh.messages


def test_an_answer_ends_at_the_token_with_which_the_template_ends_it():
    tokenizer = hub_tokenizer("gpt2")
    turn_end = tokenizer.control_tokens["<|end|>"]
    assert turn_end not in tokenizer.stop_ids
    checkpoint = reciting([*tokenizer.encode("\nx"), turn_end, *tokenizer.encode("y")], tokenizer)
    model = loaded(dataclasses.replace(checkpoint, chat_template=CHAT_TEMPLATE))
    (answer,) = model.generate("Hi", chat=True, temperature=0)
    assert (answer.text, answer.finish_reason) == ("x", "eos")
    assert model.generate("\n", temperature=0, max_tokens=3)[0].text == "xy"


def test_what_a_chat_cannot_do_is_refused_before_anyone_types():
    with pytest.raises(InputError, match="no chat template"):
        conversation_with(loaded())
    with pytest.raises(InputError, match="--num-samples"):
        conversation_with(chat_model(60), num_samples=2)
    with pytest.raises(InputError, match="Add --chat"):
        chat_model(60).generate("a", system="b")
