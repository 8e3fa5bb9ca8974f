"""Models whose output is known in advance, and ways to watch a model at work."""

import dataclasses
import itertools
from pathlib import Path

import torch

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.model.future import FutureHeads
from gptcli.tokenizer.learning import byte_tokenizer
from tests.support import tiny_checkpoint


def reciting(tokens, tokenizer=None, **changes):
    """A real model that is sure of each token after the one before. None may have two successors."""
    checkpoint = tiny_checkpoint("llama", tokenizer or byte_tokenizer(), layers=1, **changes)
    weights = checkpoint.weights
    for name, tensor in weights.items():
        tensor.fill_(name.endswith("norm.weight"))
    for column, (token, following) in enumerate(dict(itertools.pairwise(tokens)).items()):
        weights["embedding.weight"][token, column] = 1
        weights["head.weight"][following, column] = 10
    return checkpoint


def with_heads(checkpoint, count=3):
    heads = FutureHeads(checkpoint.arch, count)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in heads.state_dict().items():
        tensor.normal_(name == "scale", 0.2, generator=generator)
    return dataclasses.replace(checkpoint, future=heads.state_dict())


def saved(checkpoint=None, name="model"):
    """The name of a new checkpoint folder in the working directory."""
    save_checkpoint(Path(name), checkpoint or tiny_checkpoint())
    return name


def loaded(checkpoint=None, **placement):
    name = next(name for number in itertools.count() if not Path(name := f"model-{number}").exists())
    return gptcli.load(saved(checkpoint, name), **placement)


def feeds_of(model):
    """A list that gains every `Feed` that the model's engine is given."""
    engine, feeds = model._loaded.engine, []
    hidden = engine.hidden

    def watched(cache, batch):
        feeds.extend(batch)
        return hidden(cache, batch)

    engine.hidden = watched
    engine.forward = lambda cache, batch: engine.logits(watched(cache, batch))
    return feeds


@torch.no_grad()
def next_logprobs(module, tokens):
    """The slow way to the distribution of the next token: no cache, no batch, one pass for each."""
    return module(torch.tensor([tokens]))[0, -1].double().log_softmax(-1)
