import dataclasses
import json

import pytest
import tokenizers

from gptcli.tokenizer.huggingface import HubTokenizer
from tests.pretrained import definition
from tests.rigged import loaded, reciting

URGENT, ROUTINE = "<|fault_of_kind_urgent|>", "<|fault_of_kind_routine|>"
# It puts its markers together, so their names are not in it.
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|' + 'assistant' + '|>' }}{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    backend = tokenizers.Tokenizer.from_str(definition("gpt2"))
    backend.add_special_tokens(["<|user|>", "<|assistant|>", URGENT, ROUTINE, "<A>", "<B>"])
    return HubTokenizer(backend.to_str(), {"bos_token": "<s>", "eos_token": "</s>"})


def answering(tokenizer, *parts):
    """A model that answers with these parts. One that is the name of a control token is that token."""
    controls = tokenizer.control_tokens
    spelled = ([controls[part]] if part in controls else tokenizer.encode(part) for part in parts)
    says = [
        controls["<|assistant|>"],
        *(token for tokens in spelled for token in tokens),
        controls["<|end|>"],
    ]
    checkpoint = reciting(says, tokenizer, context=99)
    return loaded(dataclasses.replace(checkpoint, chat_template=TEMPLATE, generate={"chat": True}))


def test_a_label_is_in_the_text_and_the_markers_are_not(tokenizer):
    model = answering(tokenizer, "x", URGENT, "<|user|>", "<s>", "y")
    assert model.generate("a")[0].text == "".join(model.stream("a")) == f"x{URGENT}y"
    assert model.generate("a", stop=URGENT)[0].text == "x"


@pytest.mark.parametrize("label", [URGENT, ROUTINE])
@pytest.mark.parametrize("sampler", [{}, {"top_k": 5}, {"temperature": 0}], ids=str)
@pytest.mark.parametrize(
    "constraint",
    [{"choice": [URGENT, ROUTINE, "neither"]}, {"choice": [URGENT, ROUTINE]}, {"regex": r"<\|\w+\|>"}],
)
def test_a_constraint_lets_the_model_write_its_label_as_a_token(tokenizer, label, sampler, constraint):
    (sample,) = answering(tokenizer, label).generate("a", seed=0, **sampler, **constraint)
    assert (sample.text, sample.token_ids) == (label, [tokenizer.control_tokens[label]])


@pytest.mark.parametrize("letter", "AB")
def test_a_constraint_lets_the_model_write_its_label_as_characters(tokenizer, letter):
    (sample,) = answering(tokenizer, "<", letter, ">").generate("a", seed=0, choice=["<A>", "<B>"])
    assert (sample.text, sample.token_ids) == (f"<{letter}>", tokenizer.encode(f"<{letter}>"))


@pytest.mark.parametrize("label", [URGENT, ROUTINE])
def test_a_label_token_may_stand_in_json(tokenizer, label):
    (sample,) = answering(tokenizer, '"', label).generate(
        "a", seed=0, json_schema={"enum": [URGENT, ROUTINE]}
    )
    assert json.loads(sample.text) == label and tokenizer.control_tokens[label] in sample.token_ids
