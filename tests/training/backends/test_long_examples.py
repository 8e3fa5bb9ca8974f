"""A long example among short ones: it fits, it is learned as it would be anyway, and the rest pay nothing."""

import pytest
import torch

from gptcli import InputError, runtime
from gptcli.config.loading import load_config
from gptcli.model.architecture import FAMILIES, Architecture
from gptcli.training.backends.base import Execution
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.planning import memory

CPU = torch.device("cpu")
SMOLLM2 = Architecture(
    **FAMILIES["llama"]
    | {"vocab_size": 49_152, "context": 8192, "layers": 30, "width": 576, "mlp_width": 1536}
    | {"heads": 9, "kv_heads": 3, "head_dim": 64, "tied_head": True}
)


@pytest.fixture
def with_memory(monkeypatch):
    return lambda gigabytes: monkeypatch.setattr(runtime, "total_memory", lambda _: int(gigabytes * 1e9))


def config_of(context, **train):
    return load_config({"model": {"context": context}, "train": {"from": "base", "lora": 8} | train})


def sized(context, length=60, pairs=False, device=CPU, **train):
    """The execution and the footprint of a run on SmolLM2 with 16 examples a step."""
    config = config_of(context, **train)
    needs = memory.footprint_on(CPU, SMOLLM2, config.model, config.train, 1, None, whole_logits=False)
    return memory.size_passes(Execution(device=device), needs, config.train, 16, length, pairs=pairs), needs


def longest(pairs=False):
    config = config_of(None)
    return memory.longest_sequence(
        SMOLLM2, config.model, config.train, CPU, Ranks(), None, False, pairs=pairs
    )


def test_the_longest_sequence_follows_the_memory_up_to_the_context(with_memory):
    with_memory(64)
    assert longest() == 8192
    with_memory(2)
    assert 512 < longest(pairs=True) == longest() // 2 < 4096
    execution, needs = sized(longest())
    assert needs.peak(execution, execution.micro_batch_size) < 2e9 < needs.kept(longest())
    with_memory(0.5)
    assert longest() == 512
    with pytest.raises(InputError, match="needs about 1 GB"):
        sized(512)


@pytest.mark.parametrize("pairs", [False, True])
def test_a_large_window_leaves_the_passes_of_short_examples_as_they_are(pairs, with_memory):
    with_memory(64)
    (small, _), (large, needs) = sized(512, pairs=pairs), sized(8000, pairs=pairs)
    assert (large.micro_batch_size, large.derived_for_length) == (small.micro_batch_size, 512)
    assert small.longest_kept == 512 <= large.longest_kept <= 1024
    assert needs.peak(large, large.micro_batch_size, pairs=pairs) < 4e9


def test_usual_sequences_are_recomputed_only_if_they_would_not_fit(with_memory):
    with_memory(64)
    assert sized(8000, length=8000)[0].longest_kept == 8000
    assert sized(8000, device=torch.device("cuda"))[0].longest_kept == 8000
    with_memory(6)
    assert sized(8000, length=8000)[0].longest_kept < 8000
