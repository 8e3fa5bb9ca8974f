import dataclasses

import pytest

from gptcli import InputError
from gptcli.config.schema import SamplingConfig
from gptcli.data.examples import Example
from gptcli.generation.prompts import text_prompt
from gptcli.tokenizer.chat import ChatFormat
from tests.pretrained import CHAT_TEMPLATE, CONVERSATION, hub_tokenizer
from tests.rigged import feeds_of, loaded, next_logprobs, reciting
from tests.support import prose, tiny_checkpoint

BOS, TURN_END = 1, 3


def chatting(checkpoint):
    return dataclasses.replace(checkpoint, chat_template=CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("text", "setting", "controls"),
    [
        ("The miller", None, [BOS]),
        ("", None, [BOS]),
        ("<s>user\nHi<|end|>\n", None, [BOS, TURN_END]),
        ("<|end|>Hi", None, [BOS, TURN_END]),
        ("Type <|end|> to stop", None, [BOS]),
        ("<s>user\nHi<|end|>\n", False, [BOS]),
        ("Type <|end|> to stop", True, [BOS, TURN_END]),
        ("Type <|end|> to stop", "outside-messages", [BOS, TURN_END]),
    ],
)
@pytest.mark.parametrize("style", ["llama3", "gemma"])
def test_a_raw_prompt_has_one_bos_and_the_control_tokens_that_it_means(style, text, setting, controls):
    checkpoint = chatting(tiny_checkpoint(tokenizer=hub_tokenizer(style)))
    prompt = text_prompt(text, checkpoint, SamplingConfig(), setting)
    assert prompt.tokens[0] == BOS and [token for token in prompt.tokens if token <= TURN_END] == controls
    assert (TURN_END in prompt.end_ids) == (TURN_END in controls)


@pytest.mark.parametrize(("setting", "count"), [(None, 1), ("outside-messages", 1), (True, 2)])
def test_a_control_token_in_a_message_is_text_unless_that_is_overridden(setting, count):
    checkpoint = chatting(tiny_checkpoint(tokenizer=hub_tokenizer("llama3"), context=99))
    assert (
        text_prompt("<|end|>", checkpoint, SamplingConfig(chat=True), setting).tokens.count(TURN_END) == count
    )


def test_a_formatted_prompt_gets_the_answer_of_the_chat_that_it_spells():
    tokenizer = hub_tokenizer("llama3")
    says = [*tokenizer.encode("\nx"), TURN_END, *tokenizer.encode("y")]
    model = loaded(chatting(reciting(says, tokenizer, context=99)))
    (raw,) = model.generate("<s>user\nHi<|end|>\n<s>assistant\n", temperature=0)
    (chat,) = model.generate("Hi", chat=True, temperature=0)
    assert (raw.text, raw.finish_reason, raw.prompt_tokens) == ("x", "eos", chat.prompt_tokens)
    with pytest.raises(InputError, match="control_tokens"):
        model.generate("Hi", control_tokens="sometimes")


@pytest.mark.parametrize(("style", "opening"), [("llama3", [BOS]), ("smollm", [])])
def test_a_window_that_is_cut_or_slides_begins_with_bos_if_the_tokenizer_adds_it(style, opening):
    model = loaded(tiny_checkpoint(tokenizer=hub_tokenizer(style)))
    feeds, tokens = feeds_of(model), model.tokenizer.encode(prose(20))
    (sample,) = model.generate(prose(20), temperature=0, max_tokens=2, ignore_eos=True)
    windows = [
        opening + tokens[len(opening) - 32 :],
        opening + (tokens + sample.token_ids[:1])[len(opening) - 16 :],
    ]
    assert [feed.tokens for feed in feeds] == [windows[0], windows[1][feeds[1].start :]]
    for window, logprob in zip(windows, sample.logprobs, strict=True):
        assert logprob == pytest.approx(next_logprobs(model.module.cpu(), window).max().item(), abs=1e-3)


def test_a_chat_over_the_context_loses_its_oldest_turns_and_nothing_else():
    checkpoint = chatting(tiny_checkpoint(tokenizer=hub_tokenizer("llama3"), context=160))
    system, *turn, question, _ = CONVERSATION
    chat = ChatFormat(checkpoint.tokenizer, CHAT_TEMPLATE)
    prompts = [chat.prompt([system, *turn * count, question]) for count in range(30)]
    found = text_prompt(Example((system, *turn * 30, question)), checkpoint, SamplingConfig())
    assert found.tokens == [tokens for tokens in prompts if len(tokens) <= 120][-1] != prompts[0]
    fitting = max(count for count in range(30) if len(prompts[count]) <= 160)
    found = text_prompt(Example((system, *turn * fitting, question)), checkpoint, SamplingConfig())
    assert found.tokens == prompts[fitting]


def test_a_template_that_knows_no_tools_is_given_them_and_the_calls_as_text():
    checkpoint = chatting(tiny_checkpoint(tokenizer=hub_tokenizer("smollm"), context=512))
    call = {"type": "function", "function": {"name": "sky", "arguments": {}}}
    turns = (
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "wet"},
    )
    as_text = (
        {"role": "user", "content": 'Tools:\n{"name": "sky"}\n\nRain?'},
        {"role": "assistant", "content": '<tool_call>\n{"name": "sky", "arguments": {}}\n</tool_call>'},
        {"role": "user", "content": "<tool_response>\nwet\n</tool_response>"},
    )
    found = text_prompt(Example(turns, tools=({"name": "sky"},)), checkpoint, SamplingConfig())
    assert found.tokens == ChatFormat(checkpoint.tokenizer, CHAT_TEMPLATE).prompt(list(as_text))


def test_a_question_that_does_not_fit_is_refused():
    model = loaded(chatting(tiny_checkpoint(tokenizer=hub_tokenizer("llama3"))))
    with pytest.raises(InputError, match=r"begins .* but the model's context is 32") as refused:
        model.generate(prose(20), chat=True)
    assert prose(20)[:12] in str(refused.value)
