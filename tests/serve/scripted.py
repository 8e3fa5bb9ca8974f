"""A served model that wants to write a given text, under the real template, grammar and sampler."""

import dataclasses
import importlib.util
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from gptcli.tokenizer.bpe import spell
from gptcli.tokenizer.huggingface import HubTokenizer
from tests.serve.serving import serving
from tests.support import tiny_checkpoint

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Finds it.", "parameters": CITY},
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|python_tag|>", "<|eot_id|>"]
CONTROLS += ["<|start_header_id|>", "<|end_header_id|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
LFM2_TAGS = ["<|tool_call_start|>", "<|tool_call_end|>"]

NO_TOOLS = (
    "{% for m in messages %}"
    "{% if loop.previtem and loop.previtem.role == m.role or m.role == 'tool' %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# As in Llama 3, a call is bare JSON, and the whole answer.
BARE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def published(name):
    """The template of a published model, from TRL's collection."""
    spec = importlib.util.find_spec("trl")
    path = spec and Path(spec.origin).parent / "chat_templates" / f"{name}.jinja"
    if not path or not path.exists():
        pytest.skip(f"trl is not installed, or has no template {name}")
    return path.read_text(encoding="utf-8")


def chat_tokenizer(tags="added", names=TAGS):
    """Bytes and control tokens. The tags are "spelled" in bytes, "added" as in Qwen, or "control" tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({spell(bytes([i])): i for i in range(256)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(CONTROLS + names * (tags == "control"))
    backend.add_tokens(names * (tags == "added"))
    ends = [backend.token_to_id(name) for name in ("<|im_end|>", "<|eot_id|>")]
    return HubTokenizer(backend.to_str(), dict.fromkeys(("bos_token", "eos_token"), CONTROLS[0]), ends)


class Script:
    """Stands in for an engine's forward pass. Where it may not follow `text`, it tries to finish."""

    def __init__(self, tokenizer):
        self.text = ""
        self.tokens = []  # all that the last sequence was fed
        self._held = {}
        self._end = tokenizer.end_id
        self._spellings = [
            piece or tokenizer.control_names[token].encode() for token, piece in enumerate(tokenizer.pieces)
        ]
        self._ids = {spelling: token for token, spelling in enumerate(self._spellings)}

    @property
    def seen(self):
        return self._spelled(self.tokens).decode(errors="replace")

    def __call__(self, cache, feeds):
        rows = []
        for slot, start, tokens, outputs in feeds:
            self.tokens = self._held[slot] = [*self._held.get(slot, [])[:start], *tokens]
            rows += [
                self._logits(self.tokens[: len(self.tokens) - back]) for back in reversed(range(outputs))
            ]
        return np.array(rows, np.float32).reshape(len(rows), len(self._spellings))

    def _spelled(self, tokens):
        return b"".join(self._spellings[token] for token in tokens)

    def _logits(self, tokens):
        text = self.text.encode()
        past = self._spelled(tokens[-len(text) - 1 :])
        rest = next(text[done:] for done in range(len(text), -1, -1) if past.endswith(text[:done]))
        wanted = max(filter(rest.startswith, self._ids), key=len, default=None)
        logits = np.zeros(len(self._spellings))
        logits[[*(self._ids[bytes([byte])] for byte in b'1,:{]}"'), self._end]] = range(1, 9)
        logits[self._ids.get(wanted, self._end)] = 20
        return logits


@contextmanager
def scripted(template, tags="added", names=TAGS):
    """A server whose `script.text` is what its model wants to write."""
    tokenizer = chat_tokenizer(tags, names)
    checkpoint = tiny_checkpoint(tokenizer=tokenizer, context=4096, layers=1)
    with serving(
        dataclasses.replace(checkpoint, chat_template=template), temperature=0, max_tokens=200
    ) as server:
        server.script = server.model._loaded.engine.forward = Script(tokenizer)
        server.name = server.model.name
        yield server
