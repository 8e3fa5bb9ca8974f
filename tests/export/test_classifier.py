import json
from pathlib import Path

import numpy as np
import pytest

import gptcli
from gptcli.checkpoint.huggingface.config import MODEL_TYPES
from tests.evaluation.test_classifier import TEXTS, by_the_module
from tests.pretrained import hub_tokenizer
from tests.rigged import saved
from tests.support import tiny_classifier


@pytest.mark.parametrize(
    ("family", "vocabulary"),
    [
        *((family, None) for family in MODEL_TYPES if family != "lfm2"),
        ("llama", "llama3"),
        ("llama", "llama2"),
    ],
)
def test_the_pipeline_gives_the_same_labels_and_probabilities_and_so_does_loading_it_back(
    cli, family, vocabulary
):
    transformers = pytest.importorskip("transformers")
    checkpoint = tiny_classifier(family=family, tokenizer=vocabulary and hub_tokenizer(vocabulary))
    texts = [*TEXTS[::4], "the river " * 40, "It ends <|endoftext|>"]
    expected = by_the_module(checkpoint, texts)
    assert cli("export", "-m", saved(checkpoint), "--format", "hf", "--out", "hf").status == 0
    pipeline = transformers.pipeline("text-classification", "hf", device="cpu", truncation=True, top_k=None)
    for batch_size in (1, 4):
        rows = [
            {each["label"]: each["score"] for each in row} for row in pipeline(texts, batch_size=batch_size)
        ]
        np.testing.assert_allclose(
            [[row[n] for n in ("card", "cash", "7")] for row in rows], expected, atol=1e-4
        )

    pipeline.save_pretrained("theirs")
    config = json.loads(Path("theirs/config.json").read_text())
    del config["gptcli_classes"]
    Path("theirs/config.json").write_text(json.dumps(config))
    for folder, labels in (("hf", ("card", "cash", 7)), ("theirs", ("card", "cash", "7"))):
        found = gptcli.load(folder).classify(texts)
        np.testing.assert_allclose([list(each.probabilities.values()) for each in found], expected, atol=1e-4)
        assert [each.label for each in found] == [labels[best] for best in expected.argmax(1)]


def test_an_lfm2_classifier_is_refused_since_transformers_has_none(cli):
    done = cli("export", "-m", saved(tiny_classifier(family="lfm2")), "--format", "hf", "--out", "hf")
    assert done.status == 2 and "no LFM2 classifier" in done.err
