"""On a GPU, LoRA holds its frozen matrices in 16 bits. The same code runs here on the CPU."""

from pathlib import Path

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from gptcli import InputError, runtime
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.locating import load_model
from gptcli.config.loading import load_config
from gptcli.model.architecture import IMPORTED_FAMILIES, Architecture
from gptcli.training.backends import choosing
from gptcli.training.backends.base import Execution
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.finishing import scoring_device
from gptcli.training.planning import memory
from gptcli.training.precision import autocast
from tests.support import tiny_checkpoint, tiny_model
from tests.training.tiny_runs import Watched, interrupted, metrics, run_on, same_weights, train

CUDA = torch.device("cuda")
QWEN = IMPORTED_FAMILIES["qwen2"] | {"vocab_size": 152_064, "context": 32_768, "layers": 28, "head_dim": 128}
QWEN_1_5B = Architecture(**QWEN | {"tied_head": True}, width=1536, mlp_width=8960, heads=12, kv_heads=2)
QWEN_7B = Architecture(**QWEN, width=3584, mlp_width=18_944, heads=28, kv_heads=4)


@pytest.mark.parametrize(
    ("family", "stored", "more"),
    [
        ("qwen2", torch.bfloat16, {}),
        ("gemma3", torch.bfloat16, {"teacher": "base"}),
        ("llama", torch.bfloat16, {"model": {"future_tokens": 1}}),
        ("gpt2", torch.float32, {"activation_checkpointing": True}),
    ],
)
def test_a_narrow_base_trains_resumes_and_merges_to_the_same_bits(family, stored, more, monkeypatch):
    base = tiny_checkpoint(family)
    if family == "qwen2":
        base.weights["blocks.1.attention.qkv.bias"] *= 100
    base.weights = {name: weight.to(stored) for name, weight in base.weights.items()}
    save_checkpoint(Path("base"), base)
    monkeypatch.setattr(runtime, "has_bf16", lambda device: True)
    monkeypatch.setattr(choosing, "_obstacle", lambda *_: "this stands for a GPU")
    options, machine = {"from": "base", "lora": 2, "precision": "bf16"} | more, Watched()

    def narrow_weights():
        return {name for name, weight in machine.model.named_parameters() if weight.dtype == torch.bfloat16}

    wide = train("wide", machine=machine, **options)
    assert not narrow_weights()
    monkeypatch.setattr(memory.Footprint, "has_narrow_base", True)
    interrupted(machine=machine, **options)
    narrow = run_on(machine, resume="run")

    matrices = {name for name, weight in base.weights.items() if weight.ndim == 2 and "embedding" not in name}
    assert matrices - narrow_weights() == ({"blocks.1.attention.qkv.weight"} if family == "qwen2" else set())
    assert narrow_weights() <= matrices
    assert same_weights("wide", "run") and metrics("wide") == metrics("run")
    assert narrow.best_step > 0 and narrow.val_loss == wide.val_loss
    torch.testing.assert_close(
        dict(load_model("run").weights), dict(load_model("wide").weights), rtol=0, atol=0
    )


@pytest.mark.parametrize(("arch", "gigabytes"), [(QWEN_1_5B, 8), (QWEN_7B, 24)])
def test_what_fits_a_card_with_a_narrow_base(arch, gigabytes, monkeypatch):
    monkeypatch.setattr(runtime, "total_memory", lambda device: gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))

    def peak(**keys):
        config = load_config({"model": {"context": 2048}, "train": {"from": "base", "lora": 8} | keys})
        needs = memory.Footprint(config, arch, CUDA)
        execution = needs.size_passes(Execution(device=CUDA), 16, 300)
        unset = config.updated(model=config.model.updated(context=None))
        assert memory.Footprint(unset, arch, CUDA).longest_window() >= 1700
        return needs.peak(execution, execution.micro_batch_size)

    assert 2 * arch.matrix_parameters < peak() < gigabytes * 10**9
    with pytest.raises(InputError, match="GB of memory"):
        peak(precision="fp32")


@pytest.mark.parametrize(
    ("bytes_a_weight", "bias", "as_written", "expected"),
    [
        (6, 30, True, "cuda"),
        (3, 0, False, "cuda"),
        (3, 30, False, "cpu"),
        (3, 0, True, "cpu"),
        (2, 0, False, "cpu"),
    ],
)
def test_the_final_score_stays_on_a_card_that_has_room(
    bytes_a_weight, bias, as_written, expected, monkeypatch
):
    checkpoint = tiny_checkpoint("qwen2")
    checkpoint.weights["blocks.0.attention.qkv.bias"].fill_(bias)
    monkeypatch.setattr(runtime, "has_bf16", lambda device: True)
    monkeypatch.setattr(runtime, "total_memory", lambda _: bytes_a_weight * checkpoint.arch.matrix_parameters)
    assert scoring_device(checkpoint, Execution(device=CUDA, as_written=as_written)).type == expected


@pytest.mark.parametrize(
    ("device", "keys", "ranks", "as_written", "is_narrow"),
    [
        ("cuda", {"parallel": "ddp"}, 2, False, True),
        ("cuda", {"parallel": "fsdp"}, 2, False, False),
        ("cuda", {"lora": None}, 1, False, False),
        ("cuda", {}, 1, True, False),
        ("cpu", {"precision": "bf16"}, 1, False, False),
    ],
)
def test_which_runs_have_a_narrow_base(device, keys, ranks, as_written, is_narrow):
    engine = "torch" if as_written else "auto"
    config = load_config({"train": {"from": "base", "lora": 8, "engine": engine} | keys})
    needs = memory.Footprint(config, QWEN_7B, torch.device(device), Ranks(size=ranks))
    assert needs.has_narrow_base is is_narrow


@pytest.mark.parametrize("family", ["llama", "modern", "gemma3", "gpt2"])
def test_the_estimate_of_16_bit_activations_is_a_close_upper_bound(family):
    model = tiny_model(family, width=64, mlp_width=256, heads=4, kv_heads=4, head_dim=16).train()

    def saved_bytes(rows):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with saved_tensors_hooks(note, lambda tensor: tensor), autocast(torch.device("cpu"), "bf16"):
            model.hidden(torch.zeros(rows, 16, dtype=torch.long))
        return sum(sizes.values())

    config, measured = load_config({}), saved_bytes(3) - saved_bytes(2)
    estimate = memory.Footprint(config, model.arch, CUDA).kept(16)
    assert measured < estimate < 2.2 * measured
