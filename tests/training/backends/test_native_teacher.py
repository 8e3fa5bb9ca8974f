"""The kernels' losses against a teacher, held to the definition under autograd."""

import pytest
import torch

from gptcli.kernels import training as kernels
from gptcli.training.backends import native_model
from gptcli.training.backends.native_model import NativeModel
from gptcli.training.cross_entropy import SoftTargets, cross_entropy, scored_rows
from tests.support import tiny_model
from tests.training.backends.test_native import (
    INSTRUCTION_SETS,
    adapted,
    assert_close,
    batch_for,
    results,
    through,
)

pytestmark = pytest.mark.skipif(kernels.extension() is None, reason="the training kernels are not built")


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(("share", "reverse"), [(0.7, False), (1.0, True)])
@pytest.mark.parametrize(("tied", "lora"), [(True, False), (False, False), (True, True)])
def test_the_loss_and_gradients_equal_autograds(instruction_set, share, reverse, tied, lora, monkeypatch):
    monkeypatch.setenv("GPTCLI_TRAINING_KERNELS", instruction_set)
    monkeypatch.setattr(native_model, "_TEACHER_LOGITS_AT_ONCE", 9 * 67)  # several pieces
    student = tiny_model("llama", vocab_size=67, tied_head=tied)
    student = adapted(student) if lora else student.requires_grad_()
    teacher = tiny_model(seed=1, vocab_size=67, width=48).requires_grad_(False)
    inputs, targets = batch_for(student)

    def plain():
        soft = SoftTargets(teacher.hidden(inputs), teacher.logits, share, reverse)
        hidden, wanted, soft = scored_rows(student.hidden(inputs), targets, soft)
        return through(cross_entropy(student.logits(hidden), wanted, soft))

    expected = results(student, plain)
    native, frozen = NativeModel(student), NativeModel(teacher, consume=True)
    soft = SoftTargets(frozen.hidden(inputs), frozen.logits, share, reverse)
    found = results(student, lambda: through(native.soft_loss(native.hidden(inputs), targets, soft)))
    assert_close(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(native.soft_loss(native.hidden(inputs), targets, soft), found["loss"])
