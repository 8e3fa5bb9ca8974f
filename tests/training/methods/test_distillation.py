"""Distillation."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gptcli
from gptcli import InputError
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.locating import load_model
from gptcli.data.batches import IGNORED
from gptcli.quantization.quantize import quantize_checkpoint
from gptcli.training.methods.distillation import DistillationLoss
from gptcli.training.planning.start import with_only_layers
from tests.support import tiny_checkpoint, tiny_model
from tests.training.tiny_runs import (
    RECIPE,
    SHAPE,
    files,
    loss_function,
    same_weights,
    signal_at,
    text_file,
    train,
)


def distil(out="student", data="text.txt", model=SHAPE, on_event=None, **keys):
    config = {"model": model, "train": RECIPE | keys}
    return gptcli.train(data, config=config, teacher="teacher", out=out, on_event=on_event)


@pytest.fixture
def teacher():
    text_file()
    save_checkpoint(Path("teacher"), checkpoint := tiny_checkpoint(layers=3))
    return checkpoint


@pytest.mark.parametrize("share", [0.0, 0.7, 1.0])
@pytest.mark.parametrize("as_written", [False, True])
def test_the_loss_is_cross_entropy_against_the_mix(share, as_written):
    student, master = tiny_model("gpt2").train(), tiny_model(seed=1, width=48).requires_grad_(False)
    inputs, targets = torch.randint(320, (2, 3, 11), generator=torch.Generator().manual_seed(0))
    targets[0, :4] = IGNORED
    counted = targets != IGNORED
    wanted = share * master(inputs)[counted].softmax(-1) + (1 - share) * F.one_hot(targets[counted], 320)
    totals = (
        loss_function(DistillationLoss(student, master, share), as_written=as_written)(inputs, targets),
        F.cross_entropy(student(inputs)[counted], wanted, reduction="sum"),
    )
    found, expected = ([total, *torch.autograd.grad(total, list(student.parameters()))] for total in totals)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_student_comes_closer_to_its_teacher_than_one_trained_alone(teacher):
    tokens = torch.tensor([teacher.tokenizer.encode(Path("text.txt").read_text())[:16]])
    taught = teacher.build_module()(tokens).softmax(-1)[0]

    def distance(run, share):
        distil(run, steps=40, eval_every=40, teacher_share=share)
        return F.cross_entropy(load_model(run).build_module()(tokens)[0], taught)

    assert distance("taught", 1.0) < distance("alone", 0.0) - 0.5
    assert load_model("taught").tokenizer.pieces == teacher.tokenizer.pieces


def test_an_unsized_student_is_at_most_a_third_and_takes_its_teachers_data():
    big = train("teacher", model={"width": 128, "layers": 3, "mlp_width": 256}, steps=1)
    small = gptcli.train(teacher="teacher", steps=2, device="cpu")
    assert small.run == "runs/teacher-student" and small.parameters <= big.parameters / 3
    assert Path(small.run, "validation.jsonl").read_text() == Path("teacher/validation.jsonl").read_text()


def test_a_student_that_is_no_smaller_gets_a_warning(teacher, caplog):
    distil("small", steps=1)
    assert "no smaller" not in caplog.text
    distil("large", model=SHAPE | {"width": 64, "layers": 2}, steps=1)
    assert "no smaller" in caplog.text


def test_a_student_drafts_for_its_teacher():
    train("teacher", model={"layers": 2, "context": 32}, steps=80, eval_every=80)
    distil(steps=80, eval_every=80)
    model = gptcli.load("teacher", device="cpu")
    model._loaded.decoder._clock = lambda: 0.0  # or so small a student would be switched off
    (plain,), (drafted,) = (
        model.generate("The miller", temperature=0, max_tokens=40, draft=draft)
        for draft in ("none", "student")
    )
    assert drafted.text == plain.text and drafted.tokens_per_pass > 1.3


def test_a_student_can_start_from_some_of_its_teachers_layers(teacher, cli):
    cut = with_only_layers(teacher, [0, 2])
    whole = teacher.build_module()
    del whole.blocks[1]
    tokens = torch.arange(12)[None]
    assert torch.equal(cut.build_module()(tokens), whole(tokens))

    arguments = ["--teacher-layers", "0,2", "--steps", 1, "--set", "train.muon_lr=1e-9", "--out", "student"]
    assert cli("train", "text.txt", "--teacher", "teacher", *arguments).status == 0
    name = "blocks.{}.mlp.up.weight"
    torch.testing.assert_close(load_model("student").weights[name.format(1)], teacher.weights[name.format(2)])


def test_a_student_that_loses_all_attention_is_warned_of(caplog):
    hybrid = tiny_checkpoint("lfm2", layers=3)
    with_only_layers(hybrid, [0, 1])
    assert not caplog.text
    with_only_layers(hybrid, [0, 2])
    assert "add layer 1 to --teacher-layers" in caplog.text


def test_it_resumes_exactly_but_not_with_another_teacher(teacher):
    distil("unbroken")
    with pytest.raises(gptcli.Interrupted):
        distil(on_event=signal_at(5))
    Path("teacher").rename("away")
    save_checkpoint(Path("teacher"), tiny_checkpoint(layers=3, seed=1))
    with pytest.raises(InputError, match="teacher has changed"):
        gptcli.train(resume="student")
    Path("teacher").rename("other")
    Path("away").rename("teacher")
    distil_again = {"model": SHAPE, "train": RECIPE}
    gptcli.train("text.txt", config=distil_again, teacher="teacher", out="student", resume_if_exists=True)
    assert same_weights("student", "unbroken")


def test_a_quantised_model_can_teach():
    text_file()
    save_checkpoint(Path("teacher"), quantize_checkpoint(tiny_checkpoint(), "int8"))
    assert distil().steps == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "tokenizer.kind=char"], "tokenizer.kind cannot become char"),
        (["--set", "model.context=33"], "model.context can be at most 32"),
        (["--teacher-layers", "2,1"], "should rise, from 0 to at most 2"),
        (["--teacher-layers", "0,3"], "should rise, from 0 to at most 2"),
        (["--teacher-layers", "first"], "train.teacher_layers"),
        (["--teacher-layers", "0", "--set", "model.width=64"], "model.width cannot become 64"),
        (["--teacher-layers", "0", "--from", "teacher"], "no --from"),
        (["--from", "stranger"], "vocabularies differ"),
    ],
)
def test_what_is_refused(arguments, message, teacher, cli):
    save_checkpoint(Path("stranger"), tiny_checkpoint(vocab_size=384))
    before = files()
    done = cli("train", "text.txt", "--teacher", "teacher", *arguments)
    assert done.status == 2 and message in done.err
    assert files() == before
