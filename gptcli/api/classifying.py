"""`gptcli classify`, `Model.classify` and the server's route: texts or rows in, predictions out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gptcli.api.loaded import LoadedModel
from gptcli.config.schema import ClassifyingConfig, DataConfig, SamplingConfig
from gptcli.data.classes import Classes, Label
from gptcli.data.readers.records import Record
from gptcli.data.tables import Template, cell_text
from gptcli.errors import InputError, notes
from gptcli.evaluation.classifier import Classifier
from gptcli.shell import quoted

if TYPE_CHECKING:
    from gptcli.generation.choices import ChoiceClassifier

MEMORY_ADVICE = "Lower --batch-size."


@dataclass(frozen=True)
class Prediction:
    index: int  # of the text among those that were given
    label: Label  # the likeliest, as it was written
    confidence: float  # its probability
    probabilities: dict[str, float]  # by label


class Labeller:
    """A classifier, or a language model with choices, and the template that makes its texts."""

    def __init__(
        self, model: LoadedModel, options: ClassifyingConfig, data: DataConfig | None = None
    ) -> None:
        classes = model.checkpoint.classes
        self.classifier = _trained(model, options) if classes else _with_choices(model, options)
        self.template = template_for(classes, options.template, data)
        self._names = [cell_text(label) for label in self.classifier.labels]

    def encode(self, item: str | Mapping[str, Any] | Record, place: str = "The input") -> list[int]:
        """The tokens of a row, or of a text, which stands for the template's one column."""
        columns = self.template.columns
        if isinstance(item, str) and len(columns) > 1:
            notes.warning(
                f"The template {self.template.text!r:.80} has several columns, so a plain text is taken as "
                "filled in already. Give rows to have it filled."
            )
            return self.classifier.encode(item)
        if isinstance(item, str):
            if not item.strip():
                raise InputError(f"{place} is empty, so there is nothing to classify.")
            item = {columns[0]: item}
        if not isinstance(item, Record | Mapping):
            raise InputError(f"{place} should be a text or a dict of columns, not {item!r:.60}.")
        record = item if isinstance(item, Record) else Record(dict(item), place)
        text = self.template.fill(record)
        try:
            return self.classifier.encode(text)
        except InputError as error:
            raise InputError(f"{record.place}: {error}") from error

    def predict(self, rows: Sequence[list[int]], first_index: int = 0) -> list[Prediction]:
        """The predictions for encoded rows. The caller must enter `LoadedModel.computing`."""
        probabilities, labels = self.classifier.probabilities(rows), self.classifier.labels
        pairs = zip(probabilities.argmax(1).tolist(), probabilities.tolist(), strict=True)
        return [
            Prediction(index, labels[best], row[best], dict(zip(self._names, row, strict=True)))
            for index, (best, row) in enumerate(pairs, first_index)
        ]


def template_for(classes: Classes | None, given: str | None, data: DataConfig | None) -> Template:
    """The user's template, or else the classifier's own, with `data.text_field` for its one column."""
    if given := given or (data.template if data else None):
        return Template(given)
    own = Template(classes.template if classes else "{text}")
    if data is None or "text_field" not in data.model_fields_set:
        return own
    if len(own.columns) > 1:
        raise InputError(
            f"The classifier reads several columns, as {own.text!r:.80}, so data.text_field cannot stand "
            "for them. Name them with --template."
        )
    return own.reading(data.text_field)


def _trained(model: LoadedModel, options: ClassifyingConfig) -> Classifier:
    for name in ("choice", "chat", "system"):
        if getattr(options, name):
            raise InputError(f"{model.name} is a classifier, with labels of its own. Leave out --{name}.")
    return Classifier(model.engine, model.checkpoint, options.batch_size)


def _with_choices(model: LoadedModel, options: ClassifyingConfig) -> "ChoiceClassifier":
    from gptcli.generation.choices import ChoiceClassifier

    if not options.choice:
        raise InputError(
            f"{model.name} is a language model, so it has no labels of its own. Name them, as in "
            "--choice yes --choice no, or train a classifier: "
            f"gptcli train TABLE --from {quoted(model.name)} --label COLUMN"
        )
    chat = model.checkpoint.chat_template is not None if options.chat is None else options.chat
    system = options.system or (model.checkpoint.generate.get("system") if chat else None)
    if chat and model.checkpoint.chat_template is None:
        raise InputError(f"{model.name} has no chat template. Leave out --chat.")
    if system and not chat:
        raise InputError("--system is for a chat, and these prompts are plain text. Put it in --template.")
    asking = SamplingConfig(choice=options.choice, chat=chat, system=system, batch_size=options.batch_size)
    return ChoiceClassifier(model.engine, model.checkpoint, asking)
