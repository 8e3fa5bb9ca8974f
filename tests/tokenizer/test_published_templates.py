"""The chat templates of published models, as TRL ships them, against transformers."""

import importlib.util
import re
from pathlib import Path

import pytest
import tokenizers

from gptcli.tokenizer.chat import ChatFormat
from gptcli.tokenizer.huggingface import HubTokenizer
from tests.pretrained import CONVERSATION, definition

# The tokens that end an answer, with the tokenizer's own end token first.
STOPS = {
    "gemma3": ["<eos>", "<end_of_turn>"],
    "glm4moe": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "lfm2": ["<|im_end|>"],
    "lfm2_2_5": ["<|im_end|>"],
    "lfm2_2_5_v4": ["<|im_end|>"],
    "lfm2_v3": ["<|im_end|>"],
    "llama3_2": ["<|eot_id|>"],
    "olmo3_instruct": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_nothink": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "qwen3_thinking_2507": ["<|im_end|>"],
}
CONTROL = re.compile(r"<\|\w+\|>|<\w+_of_turn>")


def published(name):
    """A tokenizer with the template's control tokens, and the template."""
    trl = importlib.util.find_spec("trl")
    if trl is None or not (path := Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").exists():
        pytest.skip(f"trl is not installed with the template {name}")
    template = path.read_text(encoding="utf-8")
    backend = tokenizers.Tokenizer.from_str(definition("qwen"))
    backend.add_special_tokens(sorted({*CONTROL.findall(template), *STOPS[name]}))
    roles = {"bos_token": "<s>", "eos_token": STOPS[name][0]}
    return HubTokenizer(backend.to_str(), roles, map(backend.token_to_id, STOPS[name])), template


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPS)
@pytest.mark.parametrize("reasoning", [None, "Let me see."])
def test_the_tokens_are_those_of_transformers_and_each_answer_is_scored_to_its_end(name, reasoning):
    tokenizer, template = published(name)
    chat, backend = ChatFormat(tokenizer, template), tokenizers.Tokenizer.from_str(tokenizer.definition)
    transformers = pytest.importorskip("transformers")
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.roles)

    answer = {"thinking": reasoning, "reasoning_content": reasoning} if reasoning else {}
    messages = [turn | answer if turn["role"] == "assistant" else turn for turn in CONVERSATION]
    rendered = chat.render(messages)
    expected = theirs.apply_chat_template(messages, chat_template=template)["input_ids"]
    assert chat.encode(rendered.stretches)[0] == expected
    first, last = (text for text, scored in rendered.stretches if scored)
    assert CONTROL.fullmatch(first.partition("The miller 🙂")[2]) and "When?" not in first + last
    assert last.partition("At dawn.")[2] in ([""] if name == "glm4moe" else STOPS[name])
