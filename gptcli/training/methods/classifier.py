"""A classifier: the first layers of a trained model, and a head of one row a class on a text's last token.

The head's logits are divided by one temperature, fitted on the held-out rows, so that a confidence of 0.9 is
right nine times in ten (Guo et al., "On Calibration of Modern Neural Networks", 2017).
"""

import math
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.weights import entries, type_name
from gptcli.config.schema import Config, TrainConfig
from gptcli.data.batches import IGNORED, Batch
from gptcli.data.classes import Classes
from gptcli.data.corpus import Corpus
from gptcli.data.dataset import Dataset, LabelledDataset
from gptcli.data.labelled import MOST_HELD_OUT, LabelledRows
from gptcli.engines.base import Engine
from gptcli.errors import InputError, notes
from gptcli.evaluation.class_scores import Predictions
from gptcli.evaluation.classifier import Classifier, softmax
from gptcli.model.architecture import Architecture
from gptcli.model.transformer import Transformer
from gptcli.training.logs.events import Figures
from gptcli.training.methods.next_token import Method
from gptcli.training.objective import ForwardPass, Objective
from gptcli.training.planning import sizing
from gptcli.training.planning.depth import first_layers, probe
from gptcli.training.planning.plan import Plan
from gptcli.training.planning.recipes import FineTuning, Recipe, Workload, rounded
from gptcli.training.planning.start import Start
from gptcli.training.state import TrainState

# The recipe.
_SHALLOW, _DEEP = 4, 12  # layers
_SHALLOW_EPOCHS, _DEEP_EPOCHS, _TIMED_EPOCHS = 3, 2, 4  # the last is the most that spare time buys
_LEAST_STEPS, _MOST_EPOCHS = 150, 15  # for a tiny file
_BATCH, _SMALL_BATCH, _SMALL_FILE = 32, 16, 2000  # rows
_RATE, _RATE_WIDTH = 2e-3, 576  # of the last layer, in a shallow cut that is no wider than this
_LAYER_DECAY = 0.7  # each layer's rate over that of the next one, in a shallow cut
_GENTLER_BY_DEPTH = -0.75  # the power of the depth by which the rate and that decay fall
_LORA_RATE_FACTOR, _HEAD_RATE = 2, 4e-3
_WARMUP, _COOLDOWN, _LABEL_SMOOTHING = 0.06, 0.9, 0.2
_FEATURE_SIZE, _ROWS_TO_MEASURE_FEATURES = 1.5, 128
_EVALUATIONS, _MOST_STEPS_BETWEEN_EVALUATIONS = 3, 1000
_PROBE_ROWS, _PROBE_TOKENS, _PROBE_WINDOW = 1000, 24_000, 128
_ROWS_BEFORE_DEPTH = 20_000  # in a time budget, depth is not given up in order to read more than these
_TIME_FOR_THE_PROBE = 0.1  # of a time budget, at most

_TEMPERATURES = [2 ** (step / 16) for step in range(-64, 65)]  # that calibration chooses among


class ClassHead(nn.Module):
    """A linear head that starts at zero. A fixed `scale` evens out the sizes of its features."""

    scale: Tensor
    temperature: Tensor

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(classes, width))
        self.register_buffer("scale", torch.ones(width), persistent=False)
        self.register_buffer("temperature", torch.ones(1), persistent=False)  # only the saved head has it

    def forward(self, states: Tensor) -> Tensor:
        return F.linear(states * self.scale, self.weight).float()


class _Seen(NamedTuple):
    """The rows of a validation pass."""

    states: Tensor
    logits: Tensor
    classes: Tensor


class ClassifierLoss(Objective):
    def __init__(self, model: Transformer, classes: int, train: TrainConfig) -> None:
        super().__init__(model)
        self.classifier = ClassHead(classes, model.arch.width)
        self.rates = {"classifier.weight": _HEAD_RATE}
        if train.lr and train.optimizer == "adamw":  # early layers hold what is general, and change least
            decay = _LAYER_DECAY ** _gentleness(model.arch)
            for layer, block in enumerate(model.blocks):
                names = dict(block.named_parameters(f"blocks.{layer}"))
                self.rates |= dict.fromkeys(names, train.lr * decay ** (model.arch.layers - 1 - layer))
        if train.embedding_lr and not train.lora:
            self.rates["embedding.weight"] = train.embedding_lr
        else:
            model.embedding.weight.requires_grad_(False)
        self._state_has_weights = bool(train.lora or train.average)
        self.seen: list[_Seen] = []

    def forward(self, run: ForwardPass, inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
        """The summed loss of the rows of a `LabelBatch`.

        Half of a row's loss is at its last token. The rest is spread over all of them, most on the late ones,
        so that every opening of a text is one more example, at almost no cost.
        """
        hidden, lengths = run.hidden(inputs), (targets != IGNORED).sum(1, keepdim=True)
        if not self.training:
            states = hidden[torch.arange(len(inputs), device=inputs.device), lengths[:, 0] - 1]
            self.seen.append(_Seen(states.float(), self.classifier(states), targets[:, 0]))
            return F.cross_entropy(self.seen[-1].logits, targets[:, 0], ignore_index=IGNORED, reduction="sum")
        read = torch.arange(1, inputs.shape[1] + 1, device=inputs.device)
        spread = read.square() * (targets != IGNORED)
        shares = (spread / spread.sum(1, keepdim=True).clamp(min=1) + (read == lengths)) / 2
        logits = self.classifier(hidden).flatten(0, 1)
        losses = F.cross_entropy(
            logits,
            targets.flatten(),
            ignore_index=IGNORED,
            reduction="none",
            label_smoothing=_LABEL_SMOOTHING,
        )
        return (shares.flatten() * losses).sum()

    def constants(self) -> dict[str, Tensor]:
        """The checkpoint's head has the scale and the temperature folded in, so a resume needs them apart."""
        head = self.classifier
        weight = {} if self._state_has_weights else {"weight": head.weight}
        return weight | {"scale": head.scale, "temperature": head.temperature}


class ClassifierRecipe(FineTuning):
    least_evaluated = MOST_HELD_OUT  # the temperature is fitted on them

    def __init__(self, layers: int) -> None:
        self._layers = layers

    def tokens(self, work: Workload) -> float:
        epochs = _TIMED_EPOCHS if work.timed else _epochs_for(self._layers)
        least = min(_LEAST_STEPS * self.batch_size(work) * work.sequence, _MOST_EPOCHS * work.epoch)
        return max(epochs * work.epoch, least)

    def batch_size(self, work: Workload) -> float:
        return _BATCH if work.epoch / work.sequence >= _SMALL_FILE else _SMALL_BATCH

    def steps_between_evaluations(self, usual: int, steps: int) -> int:
        """Few, as the best step is nearly always the last, and a save takes as long as many steps."""
        return min(math.ceil(steps / _EVALUATIONS), _MOST_STEPS_BETWEEN_EVALUATIONS)

    def hyperparameters(
        self, train: TrainConfig, arch: Architecture, steps: int, epochs: float
    ) -> TrainConfig:
        rate = _RATE * _gentleness(arch) * min(_RATE_WIDTH / arch.width, 1)
        rate *= _LORA_RATE_FACTOR if train.lora else 1
        train = train.fill(lr=rounded(rate), warmup=_WARMUP, cooldown=_COOLDOWN)
        return super().hyperparameters(train, arch, steps, epochs)


class Classification(Method):
    name = "classifier"
    writes_text = evaluates_start = False
    _why_depth = "as model.layers says"

    @staticmethod
    def settle(config: Config, corpus: Corpus, start: Start) -> Config:
        model, train, base = config.model, config.train, start.checkpoint
        if start.teacher is not None and start.teacher.classes:
            raise InputError(f"{start.teacher.source} is a classifier, so it cannot be a --teacher.")
        if corpus.labelled is None:
            if config.data.template:
                raise InputError("--template makes the text of a row for a classifier. Add --label COLUMN.")
            if base is not None and base.classes:
                raise InputError(
                    f"{base.source} is a classifier, and no longer predicts text. To train it on more "
                    f"labelled rows, add --label COLUMN. For text, start from a language model."
                )
            return config
        if train.teacher or train.heads_only or model.future_tokens:
            raise InputError(
                "--label learns from the labels alone. "
                "Leave out --teacher, train.heads_only and model.future_tokens."
            )
        assert base is not None
        if (model.layers or 0) > base.arch.layers:
            raise InputError(f"model.layers can be at most {base.arch.layers}, as in {base.source}.")
        if base.future and model.future_tokens is None:
            notes.warning(f"A classifier has no future-token heads, so those of {base.source} are left out.")
        if "patience" not in train.model_fields_set:  # the accuracy of a few rows is too noisy to stop on
            train = train.updated(patience=0)
        return config.updated(model=model.fill(future_tokens=0), train=train)

    def applies(self) -> bool:
        return self.corpus.labelled is not None

    @property
    def _rows(self) -> LabelledRows:
        assert self.corpus.labelled is not None
        return self.corpus.labelled

    @property
    def _base(self) -> Checkpoint:
        assert self.start.checkpoint is not None
        return self.start.checkpoint

    def adapt_start(self, device: torch.device, affordable: float = math.inf) -> Config:
        """Cut the base to the classifier's depth."""
        base, model = self._base, self.config.model
        if (layers := model.layers) is None:
            layers, self._why_depth = self._choose_depth(device, affordable)
        elif self.start.resumes is not None:
            self._why_depth = "as when the run began"
        if base.classes and self.start.resumes is None:
            notes.info(f"The layers of {base.source} are trained further, under a new head.")
        cut = self.start.checkpoint = replace(first_layers(base, layers), classes=None, classifier={})
        self._embedding_type = type_name(entries(cut.weights)["embedding.weight"])
        if layers < base.arch.layers and "norm.weight" in cut.weights and not self.config.train.lora:
            cut.weights["norm.weight"] = torch.ones(cut.arch.width)  # it was fitted to the last layer
        self.config = self.config.updated(model=model.fill(layers=layers))
        return self.config

    def _choose_depth(self, device: torch.device, affordable: float) -> tuple[int, str]:
        """The number of layers to keep, and the reason."""
        base, train = self._base, self.config.train
        if base.classes:
            return base.arch.layers, f"all that {base.source} has"
        shallow, deep = min(_SHALLOW, base.arch.layers), min(_DEEP, base.arch.layers)
        window = self.config.model.context or FineTuning().context(base.arch)
        sample = partial(
            LabelledDataset.encode, self._rows.training[:_PROBE_ROWS], self._rows, base.tokenizer
        )
        length = fmean(map(len, sample(window).tokens))
        one = first_layers(base, 1).arch
        per_token = sizing.run_flops_per_token(one, round(length), train, self.extras(one))
        rows = min(len(self._rows.training), math.inf if train.epochs else _ROWS_BEFORE_DEPTH)
        passes = affordable / (per_token * length * rows)  # of those rows through one layer
        fitting = passes / (train.epochs or _DEEP_EPOCHS)
        if shallow == deep <= fitting:
            return deep, f"all that {base.source} has"
        if fitting < shallow + 1:
            return int(min(max(fitting, 1), shallow)), "as no more fit in the time"

        tokens = min(_PROBE_TOKENS, 3 * _TIME_FOR_THE_PROBE * affordable / per_token / (shallow + deep))
        # A long row is cut as for training, so the probe sees each column. The template's words come on top.
        short = min(_PROBE_WINDOW + len(self._rows.template.encode()), window)
        batch = sample(short).first_rows(tokens)
        low, high = (probe(first_layers(base, layers), batch, train, device) for layers in (shallow, deep))
        why = f"a linear probe of the labels has R² {low:.2f} after {shallow} and {high:.2f} after {deep}"
        wanted = deep if high > low else shallow
        if affordable == math.inf:
            return wanted, f"as {why}"
        if fitting < wanted:
            return int(fitting), f"as no more fit in the time; {why}"
        # Spare time goes to depth, as more than a few epochs gain nothing.
        layers = int(min(max(wanted, passes / (train.epochs or _SHALLOW_EPOCHS)), base.arch.layers))
        return layers, f"as {'the time allows it; ' * (layers > wanted)}{why}"

    def recipe(self, dataset: Dataset) -> Recipe:
        return ClassifierRecipe(self._base.arch.layers)

    def extras(self, arch: Architecture) -> sizing.Extras:
        classes = len(self._rows.labels)
        return sizing.Extras(head_parameters=classes * arch.width, classes=classes, predicts_tokens=False)

    def describe(self) -> dict[str, str]:
        rows, layers = self._rows, self._base.arch.layers
        return {
            "model": f" and a head for {len(rows.labels):,} classes",
            "rows": f"{len(rows.training):,} to learn, {len(rows.validation):,} held out; "
            f"{self.config.data.label_field!r} from {rows.template!r}",
            "depth": f"{layers} layer{'s' * (layers > 1)}, {self._why_depth}",
        }

    def objective(self, model: Transformer, plan: Plan) -> Objective:
        return ClassifierLoss(model, len(self._rows.labels), plan.config.train)

    def prepare(self, state: TrainState) -> None:
        """Scale each feature by its size at the start. A few are so large that they would drown the rest."""
        plan = state.plan
        self._validation = plan.val.batch(range(plan.evaluation_sequences))
        if state.progress.step:  # a resumed run has it from the trainer state
            return
        batch = plan.train.batch(range(min(_ROWS_TO_MEASURE_FEATURES, plan.train.count)))
        sizes = (state.ranks.sum(_run(state, batch).states.square().sum(0)) / batch.terms).sqrt()
        _head(state).scale.copy_(_FEATURE_SIZE / (sizes + sizes.median()).clamp(min=1e-6))

    def next_batch(self, state: TrainState) -> Batch:
        plan, first = state.plan, state.progress.sequences
        return plan.train.batch(range(first, first + plan.batch_size))

    def evaluate(self, state: TrainState) -> tuple[float, Figures]:
        """Fit the temperature, and return the loss at it and the accuracy.

        The targets are softened by the rule of succession (Platt, 1999). Otherwise a few rows that are all
        right would ask for a temperature of zero, and every answer would be certain.
        """
        _, logits, classes = _run(state, self._validation)
        rows, count = self._validation.terms, logits.shape[1]
        true, right = logits.gather(1, classes[:, None]).sum(), (logits.argmax(1) == classes).float().sum()
        totals = [(logits / temperature).logsumexp(1).sum() for temperature in _TEMPERATURES]
        means = state.ranks.sum(torch.stack([right, true, logits.sum(), *totals])).cpu().numpy() / rows
        (accuracy, of_true, of_all), normalisers = means[:3], means[3:]
        doubt = 1 / (rows + 2)
        of_target = (1 - doubt) * of_true + doubt * (of_all - of_true) / (count - 1)
        best = int(np.argmin(normalisers - of_target / np.array(_TEMPERATURES)))
        _head(state).temperature.fill_(_TEMPERATURES[best])
        return float(normalisers[best] - of_true / _TEMPERATURES[best]), {"val_accuracy": float(accuracy)}

    def badness(self, loss: float, figures: Figures, state: TrainState) -> float:
        """The accuracy decides, but an earlier step has to lead by more than chance would explain."""
        twice_the_error = self._validation.terms**-0.5  # the standard error, at its largest
        return -figures["val_accuracy"] - state.progress.fraction * twice_the_error

    def checkpoint(self, state: TrainState) -> Checkpoint:
        saved, head, config = state.checkpoint(), _head(state), state.plan.config
        assert config.data.label_field and config.model.context
        factors = (head.scale / head.temperature).cpu()
        saved.classifier = {name: weight * factors for name, weight in saved.classifier.items()}
        if (name := "embedding.weight") in saved.weights and name not in state.trained:
            saved.weights[name] = saved.weights[name].to(getattr(torch, self._embedding_type))  # as it came
        rows = self._rows
        saved.classes = Classes(rows.labels, config.data.label_field, rows.template, config.model.context)
        return saved

    def score(self, engine: Engine, checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
        classifier = Classifier(engine, checkpoint)
        rows = [row for row, _ in zip(self._rows.validation, plan.validation_documents(), strict=False)]
        tokens = [classifier.classes.tokens(checkpoint.tokenizer, row.text) for row in rows]
        probabilities = softmax(classifier.logits(tokens))
        predictions = Predictions.of(classifier.labels, probabilities, [row.label for row in rows])
        score = predictions.score(checkpoint.source)
        of_true = probabilities[np.arange(len(rows)), predictions.true].clip(min=1e-300)
        names = ("accuracy", "macro_f1", "calibration_error")
        figures = {f"val_{name}": getattr(score, name) for name in names}
        return {"val_loss": float(-np.log(of_true).mean()), "figures": figures}


def _epochs_for(layers: int) -> int:
    return _SHALLOW_EPOCHS if 2 * layers <= _SHALLOW + _DEEP else _DEEP_EPOCHS


def _gentleness(arch: Architecture) -> float:
    return max(arch.layers / _SHALLOW, 1) ** _GENTLER_BY_DEPTH


def _head(state: TrainState) -> ClassHead:
    assert isinstance(state.objective, ClassifierLoss)
    return state.objective.classifier


def _run(state: TrainState, batch: Batch) -> _Seen:
    """This rank's rows of a batch, with dropout off."""
    loss = state.objective
    assert isinstance(loss, ClassifierLoss)
    state.backend.validation_loss(batch)
    seen, loss.seen = _Seen(*map(torch.cat, zip(*loss.seen, strict=True))), []
    return _Seen(*(each[seen.classes != IGNORED] for each in seen))  # a rank that has none gets padding
