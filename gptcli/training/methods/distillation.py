"""Distillation (Hinton et al., 2015): a student learns a teacher's whole distribution at each position.

A true token says one thing about what could come next. A teacher says how likely every token was.
"""

import torch
from torch import Tensor

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import Config, ModelConfig, TrainConfig
from gptcli.data.corpus import Corpus
from gptcli.data.example_tokens import TEXT_WINDOW
from gptcli.errors import InputError, notes
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.training.cross_entropy import SoftTargets
from gptcli.training.methods.next_token import Method
from gptcli.training.objective import ForwardPass, Objective, Teacher, TeacherRunner
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.sizing import Extras, architecture_of
from gptcli.training.planning.start import Start

_STUDENT_SHARE = 1 / 3  # of its teacher's weights
_LEAST_COMPUTE = 1e9


class DistillationLoss(Objective):
    def __init__(self, student: Transformer, teacher: Transformer, teacher_share: float) -> None:
        super().__init__(student)
        self._teacher_share = teacher_share
        # In a tuple it is no submodule, so it is not sharded or saved, and stays in eval mode.
        self._teacher: tuple[Teacher] = (teacher.requires_grad_(False),)
        # A backend may take the weights away, so this comes first.
        self._checksum = torch.stack([_mean_size(weight) for weight in teacher.state_dict().values()]).sum()

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        if not self.training:  # the true tokens alone pick the best checkpoint
            return run.loss(inputs, targets)
        return run.head_loss(run.hidden(inputs), targets, self.soft_targets(inputs))

    @torch.no_grad()
    def soft_targets(self, inputs: Tensor) -> SoftTargets:
        (teacher,) = self._teacher
        return SoftTargets(teacher.hidden(inputs), teacher.logits, self._teacher_share)

    def run_teacher_with(self, runner: TeacherRunner) -> None:
        (teacher,) = self._teacher
        assert isinstance(teacher, Transformer)
        self._teacher = (runner(teacher),)

    def checksums(self) -> dict[str, Tensor]:
        return {"teacher": self._checksum}


class Distillation(Method):
    name = "distillation"

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        teacher, student = start.teacher, start.checkpoint
        if teacher is None:
            if config.train.teacher_share != TrainConfig().teacher_share:
                notes.warning("train.teacher_share is ignored, as there is no --teacher.")
            return config
        if student is not None and start.resumes is None and _vocabulary(student) != _vocabulary(teacher):
            advice = "Leave out --from, and the student gets the teacher's."
            if corpus.prompts:
                advice = "Take both from one family, or train on answers that `generate --out` has it write."
            raise InputError(
                f"{teacher.source} cannot teach {student.source}, as their vocabularies differ. {advice}"
            )
        if (config.model.context or 0) > teacher.arch.context:
            raise InputError(f"model.context can be at most {teacher.arch.context}, as in {teacher.source}.")
        return config

    def applies(self) -> bool:
        return self.start.teacher is not None

    @property
    def teacher(self) -> Checkpoint:
        assert self.start.teacher is not None
        return self.start.teacher

    def size_model(self, compute: float) -> ModelConfig:
        """Size the student like any model, but to at most a third of its teacher if the unset keys allow."""
        teacher = self.teacher.arch
        while True:
            sized = super().size_model(compute)
            student = architecture_of(sized.fill(context=teacher.context), teacher.vocab_size)
            share = student.matrix_parameters / teacher.matrix_parameters
            if share <= _STUDENT_SHARE or compute < _LEAST_COMPUTE:
                break
            compute /= 1.2
        if share >= 1:
            notes.warning("The student is no smaller than its teacher. Lower model.width or model.layers.")
        return sized

    def window(self, derived: int) -> int:
        """A new student gets the teacher's context, within reason, so that it can draft for it anywhere."""
        wanted = max(derived, TEXT_WINDOW) if self.start.checkpoint is None else derived
        return min(wanted, self.teacher.arch.context)

    def extras(self, arch: Architecture) -> Extras:
        return Extras(teacher=self.teacher.arch)

    def describe(self) -> dict[str, str]:
        return {"teacher": str(self.config.train.teacher)}

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        if not (share := self.config.train.teacher_share):
            return Objective(model)
        return DistillationLoss(model, self.build_teacher(plan), share)

    def build_teacher(self, plan: Plan) -> Transformer:
        """The teacher's module, which takes over the weights, so that a backend can free them."""
        in_kernels = plan.execution.engine == "native" and not self.teacher.quantization
        module = self.teacher.build_module(keep_bf16=in_kernels)
        self.teacher.weights = {}
        return module.to(plan.execution.device)


def _mean_size(weight: Tensor) -> Tensor:
    """The mean magnitude in float64, by pieces, as a whole embedding in that type would be the run's peak."""
    pieces = weight.flatten().split(2**20)
    return torch.stack([piece.cpu().double().abs().sum() for piece in pieces]).sum() / weight.numel()


def _vocabulary(model: Checkpoint) -> object:
    return model.arch.vocab_size, model.tokenizer.pieces
