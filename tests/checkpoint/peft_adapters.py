"""Tiny bases, and adapters for them that PEFT itself makes."""

from pathlib import Path

import pytest
import torch

from gptcli.checkpoint.locating import load_model
from gptcli.export.huggingface import export_huggingface
from tests.pretrained import hub_tokenizer, our_logits, some_ids
from tests.support import tiny_checkpoint

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def make_base(family="llama", name="base", **changes):
    shape = {} if family == "gpt2" else {"heads": 4, "kv_heads": 2, "head_dim": 8}
    checkpoint = tiny_checkpoint(family, hub_tokenizer("smollm"), **{"width": 32} | shape | changes)
    export_huggingface(checkpoint, Path(name))


def their_model(name="base", rows=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if rows is not None:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


@torch.no_grad()
def their_adapter(std=0.2, rows=None, **settings):
    """Saves it as `adapter`, with noise for training. `rows` resizes the embedding first."""
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 4} | settings)
    model = peft.get_peft_model(their_model(rows=rows), config)
    for name, weight in model.named_parameters():
        if weight.requires_grad and "lora_A" not in name:
            weight += std * torch.randn_like(weight)
    model.save_pretrained("adapter")
    return model.eval()


@torch.no_grad()
def assert_same_logits(ours, theirs):
    base = load_model("base")
    ids = some_ids(base, 16)
    ids[0, :3] = torch.tensor([1, 4, 2])  # the tests train these tokens
    logits, shared = our_logits(ours, ids), base.tokenizer.vocab_size
    torch.testing.assert_close(logits, theirs(ids).logits, rtol=0, atol=1e-3)
    assert not torch.allclose(logits[..., :shared], our_logits(base, ids)[..., :shared], atol=0.02)
