"""A teacher on prompts alone."""

from pathlib import Path

import pytest
import torch

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.data.batches import IGNORED
from gptcli.kernels import training as kernels
from gptcli.training.backends.base import Execution
from gptcli.training.backends.choosing import open_backend
from gptcli.training.methods.prompt_distillation import ReverseKlLoss
from gptcli.training.rollouts import Rollout, RolloutBatch
from tests.support import prose, tiny_checkpoint, tiny_model
from tests.training.tiny_runs import chat, files, metrics, records_file, same_weights, signal_at

PROMPTS = [{"prompt": prose(1, seed)[:20] + str(seed)} for seed in range(40)]
NEEDS_KERNELS = pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")
ENGINES = ["torch", pytest.param("native", marks=NEEDS_KERNELS)]


@pytest.fixture(autouse=True)
def models():
    save_checkpoint(Path("small"), tiny_checkpoint(layers=1))
    save_checkpoint(Path("big"), tiny_checkpoint(seed=1, width=48))


def teach(out="run", records=PROMPTS, on_event=None, data=None, nproc=None, **keys):
    train = {
        "steps": 4,
        "batch_size": 4,
        "max_tokens": 6,
        "eval_every": 2,
        "lr": 0.01,
        "device": "cpu",
    } | keys
    config = {"train": train, "data": data or {}}
    return gptcli.train(
        records_file(records),
        config=config,
        start_from="small",
        teacher="big",
        out=out,
        on_event=on_event,
        nproc=nproc,
    )


@pytest.mark.parametrize(
    "execution", [{}, {"as_written": True}, pytest.param({"engine": "native"}, marks=NEEDS_KERNELS)]
)
def test_the_loss_and_gradients_are_trls(execution):
    trl = pytest.importorskip("trl.trainer.distillation_trainer")
    student, teacher, temperature = tiny_model("llama"), tiny_model(seed=1, width=48), 0.7
    replies = [([5, 6, 7], [8, 9, 10, 11]), ([5, 6, 7], [12]), ([5, 6, 20, 21], [22, 23])]
    batch = RolloutBatch.of(
        [Rollout._make([None, *ids, *[None] * (len(Rollout._fields) - 3)]) for ids in replies]
    )
    inputs, mask = torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets != IGNORED)
    heads = [(each.embedding if each.head is None else each.head).weight for each in (student, teacher)]
    states = student.hidden(inputs), teacher.hidden(inputs).detach()
    loss, *_ = trl._chunked_divergence_loss(
        *states, heads[0], heads[1].detach(), mask, 1.0, temperature=temperature
    )
    expected = [loss, *torch.autograd.grad(loss, list(student.parameters()))]

    backend = open_backend(
        ReverseKlLoss(student, teacher, temperature), Execution(micro_batch_size=2, **execution)
    )
    found = [backend.loss_and_gradients(batch), *(weight.grad for weight in student.parameters())]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_student_nears_its_teacher_and_the_best_step_has_the_lowest_held_out_kl(engine):
    summary = teach(steps=24, eval_every=8, engine=engine, lr=0.03)
    found = {line["step"]: line["val_loss"] for line in metrics(having="val_loss")}
    assert (
        summary.start_val_kl == found[0] and summary.val_kl == min(found.values()) == found[summary.best_step]
    )
    assert summary.val_kl < 0.8 * summary.start_val_kl


def test_a_model_has_nothing_to_learn_from_itself(cli):
    done = cli(
        "train", records_file(PROMPTS), "--from", "small", "--teacher", "small", "--steps", 1, "--json"
    )
    assert abs(done.json["start_val_kl"]) < 1e-4 and done.json["seconds_per_step"] > 0


@pytest.mark.parametrize(
    ("engine", "lora"), [("torch", None), pytest.param("native", 2, marks=NEEDS_KERNELS)]
)
def test_it_resumes_exactly(engine, lora):
    whole = teach("unbroken", engine=engine, lora=lora)
    with pytest.raises(gptcli.Interrupted):
        teach(on_event=signal_at(3), engine=engine, lora=lora)
    resumed = gptcli.train(resume="run")
    assert same_weights("run", "unbroken") and metrics("run") == metrics("unbroken")
    assert (resumed.val_kl, resumed.start_val_kl) == (whole.val_kl, whole.start_val_kl)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "parallel"),
    [("torch", "ddp"), ("torch", "fsdp"), pytest.param("native", "ddp", marks=NEEDS_KERNELS)],
)
def test_two_ranks_learn_what_one_does(engine, parallel):
    keys = {"engine": engine, "precision": "fp32", "batch_size": 3, "steps": 2}
    teach("one", **keys)
    teach("two", nproc=2, parallel=parallel, **keys)
    assert metrics("two") == [pytest.approx(line, rel=1e-3) for line in metrics("one")]


@pytest.mark.parametrize(
    ("records", "data", "is_on_policy"),
    [
        ([{"question": each["prompt"], "id": 3} for each in PROMPTS], {}, True),
        ([chat(each["prompt"]) for each in PROMPTS], {}, True),
        ([{"ask": each["prompt"]} for each in PROMPTS], {"prompt_field": "ask"}, True),
        ([each | {"completion": " so"} for each in PROMPTS], {}, False),
        ([each | {"completion": " so"} for each in PROMPTS], {"prompts_only": True}, True),
        ([{"text": each["prompt"] * 9} for each in PROMPTS], {}, False),
    ],
)
def test_the_student_draws_replies_only_where_the_data_has_none(records, data, is_on_policy):
    assert (teach(records=records, data=data, steps=1).val_kl is not None) == is_on_policy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--from", "stranger"], "vocabularies differ. Take both from one family"),
        (["--from", "small", "--reward", "answer"], "Leave out --label and --teacher"),
        (["--from", "small", "--set", "model.future_tokens=1"], "no future-token heads"),
        ([], "Name one with --from"),
    ],
)
def test_what_is_refused(arguments, message, cli):
    save_checkpoint(Path("stranger"), tiny_checkpoint(vocab_size=384))
    data, before = records_file(PROMPTS), files()
    done = cli("train", data, "--teacher", "big", *arguments)
    assert done.status == 2 and message in done.err
    assert files() == before


def test_prompts_fit_the_teachers_context_too(caplog):
    save_checkpoint(Path("short"), tiny_checkpoint(context=20))
    records = [{"prompt": f"The miller {n}"} for n in range(20)] + [{"prompt": "x" * 18}]
    config = {"train": {"max_tokens": 6, "device": "cpu"}}
    gptcli.train(records, config=config, start_from="small", teacher="short", steps=1)
    assert "Left out 1 prompt without room" in caplog.text
