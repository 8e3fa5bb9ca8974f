import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gptcli
from gptcli import InputError
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.huggingface.tensors import from_transformers
from gptcli.data.batches import IGNORED, PairBatch
from gptcli.export.huggingface import export_huggingface
from gptcli.kernels import training as kernels
from gptcli.training.backends.base import Execution, micro_batches
from gptcli.training.backends.choosing import open_backend
from gptcli.training.backends.pytorch import TorchBackend
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.machine import Machine
from gptcli.training.methods.dpo import DpoLoss
from tests.pretrained import hub_tokenizer
from tests.rigged import with_heads
from tests.support import prose, tiny_checkpoint, tiny_model
from tests.training.tiny_runs import interrupted, metrics, records_file, run_on, same_weights, train

FROM = {"from": "base", "model": {"dropout": 0.0}, "precision": "fp32"}


def pairs_file(count=60):
    """The rule: an answer should name the miller."""
    generator = random.Random(0)
    return records_file(
        {
            "prompt": f"{number}. {prose(1, number)[: generator.randrange(5, 20)]}",
            "chosen": " The miller" + prose(1, number)[3 : generator.randrange(3, 12)],
            "rejected": " Nobody" + prose(1, number)[3 : generator.randrange(3, 12)],
        }
        for number in range(count)
    )


@pytest.fixture(autouse=True)
def base():
    save_checkpoint(Path("base"), tiny_checkpoint("llama", context=64))


@pytest.fixture(params=["torch", "native"])
def engine(request):
    if request.param == "native" and kernels.extension() is None:
        pytest.skip("the training kernels are not built")
    return request.param


class Counting(Machine):
    """Counts the pairs that are scored outside a training step."""

    pairs = 0

    def backend(self, objective, execution):
        backend = super().backend(objective, execution)
        score = backend.validation_loss

        def counted(batch):
            self.pairs += batch.terms
            return score(batch)

        backend.validation_loss = counted
        return backend


def as_batch(examples):
    sides = [(one["prompt_ids"], one[side]) for one in examples for side in ("chosen_ids", "rejected_ids")]
    inputs = np.zeros((len(sides), max(len(prompt + answer) for prompt, answer in sides) - 1), np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, (prompt, answer) in enumerate(sides):
        inputs[row, : len(prompt + answer) - 1] = (prompt + answer)[:-1]
        targets[row, len(prompt) - 1 : len(prompt + answer) - 1] = answer
    return PairBatch(inputs, targets, np.arange(len(sides)))


@pytest.mark.filterwarnings("ignore")
def test_loss_and_gradients_match_trl(engine):
    trl, transformers, datasets = map(pytest.importorskip, ("trl", "transformers", "datasets"))
    reference = tiny_checkpoint("llama", hub_tokenizer("smollm"), context=64)
    policy = tiny_checkpoint("llama", hub_tokenizer("smollm"), context=64)
    generator = torch.Generator().manual_seed(1)
    for weight in policy.weights.values():
        weight += 0.03 * torch.randn(weight.shape, generator=generator)
    export_huggingface(reference, Path("reference"))
    export_huggingface(policy, Path("policy"))
    records = [json.loads(line) for line in Path(pairs_file(3)).read_text().splitlines()]
    trainer = trl.DPOTrainer(
        *(transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("policy", "reference")),
        args=trl.DPOConfig(
            "trl", beta=0.3, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
        ),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained("policy"),
    )
    examples = list(trainer.train_dataset)
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(examples))
    expected.backward()
    theirs = {name: weight.grad for name, weight in trainer.model.named_parameters()}

    objective, batch = DpoLoss(reference.build_module(), 0.3, 3, torch.device("cpu")), as_batch(examples)
    backend = open_backend(objective, Execution(engine=engine, micro_batch_size=4))
    objective.is_recording = True
    backend.validation_loss(batch)
    objective.is_recording = False
    objective.model.load_state_dict(policy.weights)
    loss = backend.loss_and_gradients(batch)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4) != pytest.approx(math.log(2), abs=0.02)
    ours = {name: weight.grad for name, weight in objective.model.named_parameters()}
    torch.testing.assert_close(ours, from_transformers(theirs, policy.arch, "TRL"), rtol=1e-3, atol=1e-4)


def test_a_step_reads_no_value_back():
    """The meta device holds no values, so reading one fails, and so does selecting by a mask."""
    meta, ids = torch.device("meta"), np.arange(4 * 9).reshape(4, 9)
    backend = TorchBackend(DpoLoss(tiny_model(), 0.1, 2, meta), Execution(device=meta, micro_batch_size=2))
    assert backend.loss_and_gradients(PairBatch(ids, np.where(ids % 3, ids, IGNORED), np.arange(4))).is_meta


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_token_losses_in_several_chunks_are_those_of_the_whole_logits(as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:  # where the ignored rows are not dropped
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    model = tiny_model(vocab_size=2**18, width=4, layers=1, tied_head=True)  # 32 rows at once
    backend = TorchBackend(DpoLoss(model, 0.1, 1, torch.device("cpu")), Execution())
    ids = torch.arange(2 * 25).view(2, 25)
    targets, weights = ids.where(ids % 5 > 0, IGNORED), torch.linspace(-1, 1, 50).view(2, 25)
    whole = torch.nn.functional.cross_entropy(model(ids).transpose(1, 2), targets, reduction="none")
    found, expected = (
        (losses, torch.autograd.grad((losses * weights).sum(), list(model.parameters())))
        for losses in (backend.token_losses(backend.hidden(ids), targets), whole)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("lora", [None, 4])
def test_it_learns_a_rule_from_ln_2(engine, lora):
    summary = train(data=pairs_file(), lora=lora, engine=engine, steps=20, lr=0.03, **FROM)
    assert metrics()[0]["val_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert metrics()[1]["train_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert metrics()[-1]["val_loss"] < 0.2
    score = gptcli.load("run", device="cpu").evaluate("run/validation.jsonl", task="preference")
    assert summary.val_preference_accuracy == score.accuracy >= 0.9
    assert summary.engine == engine


def test_the_reference_of_a_run_from_a_lora_fine_tune_is_that_fine_tune():
    train("tuned", lora=2, **FROM)
    interrupted(data=pairs_file(), at=1, lora=2, **FROM | {"from": "tuned"})
    interrupted("bare", pairs_file(), at=1, lora=2, **FROM)
    assert metrics()[1]["train_loss"] == pytest.approx(math.log(2), abs=1e-4)
    tuned, bare = (
        safetensors.torch.load_file(f"{run}/checkpoints/step-000001/trainer.safetensors")[
            "objective.reference"
        ]
        for run in ("run", "bare")
    )
    assert (tuned - bare).abs().max() > 1


@pytest.mark.parametrize("lora", [None, 2])
def test_a_resume_is_exact_and_does_not_compute_the_reference_again(engine, lora):
    changes = FROM | {
        "lora": lora,
        "engine": engine,
        "model": {"dropout": 0.1},
        "eval_every": 20,
        "steps": 20,
    }
    whole, parts = Counting(), Counting()
    summary = train("whole", pairs_file(), machine=whole, **changes)
    interrupted("parts", pairs_file(), **changes)
    assert run_on(parts, resume="parts").val_preference_accuracy == summary.val_preference_accuracy
    assert same_weights("whole", "parts") and metrics("whole") == metrics("parts")
    held_out = len(Path("whole/validation.jsonl").read_text().splitlines())
    assert (whole.pairs, parts.pairs) == (60 + 2 * held_out, held_out)


def test_the_reference_scores_only_the_pairs_that_the_run_will_read():
    train("first", pairs_file(), steps=12, **FROM)
    machine = Counting()  # it goes on in the same data, across the end of an epoch
    train(data=pairs_file(), machine=machine, steps=4, lr=1e-9, **FROM | {"from": "first"})
    assert machine.pairs <= 16 + 3 * len(Path("run/validation.jsonl").read_text().splitlines())
    losses = [line["train_loss"] for line in metrics("run", "train_loss")]
    assert losses == pytest.approx([math.log(2)] * 4, abs=1e-4)


@pytest.mark.parametrize(("size", "ranks"), [(1, 1), (3, 2), (4, 7)])
def test_a_pair_is_never_split(size, ranks):
    batch = as_batch([{"prompt_ids": [1], "chosen_ids": [2] * n, "rejected_ids": [3]} for n in range(1, 6)])
    parts = [part for rank in range(ranks) for part in micro_batches(batch, size, 0, Ranks(rank, ranks))]
    pairs = np.concatenate([part.answers.reshape(-1, 2) for part in parts if part.scored])
    assert sorted(pairs.tolist()) == [[n, n + 1] for n in range(0, 10, 2)]


def test_the_command_with_derived_settings_and_a_time_budget(cli):
    arguments = ("train", pairs_file(), "--from", "base", "--lora", 2, "--device", "cpu")
    assert cli(*arguments, "--dry-run").status == 0
    finished = cli(*arguments, "--time", "5m")
    assert "DPO validation loss 0.693" in finished.err and "prefers the chosen answer" in finished.out


def test_what_does_not_go_with_dpo(caplog):
    with pytest.raises(InputError, match="train by DPO alone"):
        train(data=pairs_file(), teacher="base", **FROM)
    save_checkpoint(Path("headed"), with_heads(tiny_checkpoint("llama", context=64), 1))
    train(data=pairs_file(), steps=1, **FROM | {"from": "headed"})
    assert "those of headed are left out" in caplog.text
    assert (
        train("new", pairs_file(), model={"context": 128}, steps=1, dpo_beta=0.5).val_preference_accuracy
        is not None
    )
    assert "Only the chosen answers are learned" in caplog.text and "dpo_beta is ignored" in caplog.text
