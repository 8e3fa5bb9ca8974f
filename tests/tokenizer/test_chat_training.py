"""Each answer is scored once, with its reasoning, after the prompt that it would have in a chat."""

import pytest

from gptcli.tokenizer import chat as chat_module
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from gptcli.tokenizer.chat_tools import with_tools_as_text
from gptcli.tokenizer.chat_training import ChatTraining
from tests.pretrained import CHAT_TEMPLATE, hub_tokenizer
from tests.tokenizer.test_published_templates import STOPS, published


def template_with(answer):
    """As `CHAT_TEMPLATE`, with this expression for the content of an answer."""
    return CHAT_TEMPLATE.replace(
        "message.content", f"(({answer}) if message.role == 'assistant' else message.content)"
    )


THINKING = "'<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' + message.content"
TEMPLATES = {
    "knows no reasoning": CHAT_TEMPLATE,
    "keeps it": DEFAULT_TEMPLATE,
    "keeps the last": template_with(
        f"{THINKING} if loop.last and message.reasoning_content else message.content"
    ),
    "strips it": template_with("message.content.split('</think>')[-1]"),
    "strips it and opens it": template_with("message.content.split('</think>')[-1]").replace(
        "<s>assistant\\n", "<s>assistant\\n<think>\\n"
    ),
}


def conversation(exchanges, form=None):
    messages = []
    for n in range(exchanges):
        answer = {
            None: {"content": f"[{n}]"},
            "field": {"content": f"[{n}]", "reasoning_content": f"Share {n} out."},
            "inline": {"content": f"<think>\nShare {n} out.\n</think>\n\n[{n}]"},
        }[form]
        messages += [{"role": "user", "content": f"Half of {n}?"}, {"role": "assistant", **answer}]
    return messages


def answers(chat, messages):
    """For each scored stretch: the tokens before it, its text, and its last token."""
    found = []
    for sequence in chat.sequences(messages):
        stretches = sequence.rendered.stretches
        for at, (text, scored) in enumerate(stretches):
            if scored:
                found.append((chat.encode(stretches[:at])[0], text, chat.encode(stretches[: at + 1])[0][-1]))
    return found


def check_reasoning(chat, form, skips_thinking=""):
    """`skips_thinking` is the empty thought that ends the prompts of a template that thinks on request."""
    messages = conversation(3, form)
    found = answers(chat, messages)
    assert len(found) == 3
    for n in range(3):
        [(before, text, last)] = [answer for answer in found if f"[{n}]" in answer[1]]
        assert text.count(f"Share {n} out.") == 1 and text.index("Share") < text.index(f"[{n}]")
        prompt = chat.tokenizer.decode(chat.prompt(messages[: 2 * n + 1]))
        assert chat.tokenizer.decode(before) + skips_thinking == prompt and last in chat.stop_ids
        assert before == chat.prompt(messages[: 2 * n + 1])[: len(before)]


@pytest.mark.parametrize("form", ["field", "inline"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_reasoning_is_scored_whatever_the_template_does_with_it(name, form):
    check_reasoning(ChatTraining(hub_tokenizer("qwen"), TEMPLATES[name]), form)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["field", "inline"])
@pytest.mark.parametrize("name", STOPS)
def test_reasoning_is_scored_under_published_templates(name, form):
    check_reasoning(ChatTraining(*published(name)), form, "<think>\n\n</think>\n\n" * ("nothink" in name))


def test_answers_share_a_sequence_where_the_template_leaves_the_past_alone():
    for name, count in (("keeps it", 1), ("keeps the last", 3)):
        chat = ChatTraining(hub_tokenizer("qwen"), TEMPLATES[name])
        assert len(chat.sequences(conversation(3, "field"))) == count


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, DEFAULT_TEMPLATE], ids=["turns", "default"])
def test_a_long_conversation_gets_the_tokens_and_marks_of_one_rendering(template):
    chat, messages = ChatTraining(hub_tokenizer("smollm"), template), conversation(31)
    messages[21]["weight"] = 0
    [sequence] = chat.sequences(messages)
    assert chat.encode(sequence.rendered.stretches) == chat.encode(chat.render(messages).stretches)


def test_the_work_grows_with_the_length_of_a_conversation_and_not_its_square(monkeypatch):
    chat, render, rendered = ChatTraining(hub_tokenizer("smollm"), CHAT_TEMPLATE), chat_module.render, []
    monkeypatch.setattr(
        chat_module,
        "render",
        lambda template, values: rendered.append(len(values["messages"])) or render(template, values),
    )

    def messages_rendered(conversations, exchanges):
        rendered.clear()
        for _ in range(conversations):
            chat.sequences(conversation(exchanges))
        return sum(rendered)

    assert messages_rendered(1, 400) < 1.5 * messages_rendered(40, 10)


def test_a_template_that_knows_no_tools_is_extended_to_write_them_also_in_transformers():
    call = {"type": "function", "function": {"name": "sky", "arguments": {"at": "Øslo"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "I will look.", "tool_calls": [call, call]},
        {"role": "tool", "content": "wet"},
        {"role": "tool", "content": "cold"},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "Yes."},
    ]
    written = '\n<tool_call>\n{"name": "sky", "arguments": {"at": "Øslo"}}\n</tool_call>'
    results = "".join(f"<tool_response>\n{word}\n</tool_response>\n" for word in ["wet", "cold"])
    expected = (
        '<s>system\nBe brief.<|end|>\n<s>user\nTools:\n{"name": "sky"}\n\nRain?<|end|>\n'
        f"<s>assistant\nI will look.{written * 2}<|end|>\n<s>user\n{results}Well?<|end|>\n"
        "<s>assistant\nYes.<|end|>\n"
    )
    template, tools = with_tools_as_text(CHAT_TEMPLATE), [{"name": "sky"}]
    plain, extended = (ChatTraining(hub_tokenizer("smollm"), each) for each in (CHAT_TEMPLATE, template))
    (sequence,) = extended.sequences(messages, tools)
    stretches = sequence.rendered.stretches
    assert "".join(text for text, _ in stretches) == expected
    assert [text for text, scored in stretches if scored] == [
        f"I will look.{written * 2}<|end|>",
        "Yes.<|end|>",
    ]
    assert extended.encode(extended.render(conversation(3)).stretches) == plain.encode(
        plain.render(conversation(3)).stretches
    )

    theirs = pytest.importorskip("transformers.utils.chat_template_utils")
    assert theirs.render_jinja_template([messages], tools, chat_template=template)[0] == [expected]
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages[1:-1]]
    mixed = [messages[0], *in_parts, messages[-1]]
    assert theirs.render_jinja_template([mixed], tools, chat_template=template)[0] == [expected]
