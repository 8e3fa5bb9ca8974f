import numpy as np
import pytest
import torch

from gptcli.engines.select import open_engine
from gptcli.evaluation.class_scores import Predictions
from gptcli.evaluation.classifier import Classifier
from tests.support import ALL_FAMILIES, prose, tiny_classifier

TEXTS = [line[: 3 + 2 * number] for number, line in enumerate(prose(20).replace("\n", " ").split(". ")[:20])]


def by_the_module(checkpoint, texts):
    module, rows = (
        checkpoint.build_module(),
        [checkpoint.classes.tokens(checkpoint.tokenizer, t) for t in texts],
    )
    with torch.inference_mode():
        states = torch.stack([module.hidden(torch.tensor([row]))[0, -1] for row in rows])
        return (states @ checkpoint.classifier["weight"].T).softmax(1).numpy()


def opened(checkpoint, engine="native", batch_size=None):
    return Classifier(open_engine(checkpoint, engine=engine, device="cpu", threads=1), checkpoint, batch_size)


@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_batches_with_changing_prefixes_equal_the_module_on_each_text(family, engine):
    checkpoint = tiny_classifier(family=family, context=128)
    classifier = opened(checkpoint, engine, batch_size=3)
    calls = [
        ("Sort this: ", 2),
        ("Sort this: ", 7),
        ("Sort it ", 1),
        ("Sort it ", 5),
        ("", 20),
        ("Why " * 30, 4),
    ]
    for prefix, count in calls:
        texts = [prefix + text for text in TEXTS[-count:]]
        found = classifier.probabilities([classifier.encode(text) for text in texts])
        np.testing.assert_allclose(found, by_the_module(checkpoint, texts), atol=1e-4)


def test_a_shared_prefix_is_computed_once_over_batches_and_calls(monkeypatch):
    classifier = opened(tiny_classifier(context=256), batch_size=4)
    engine, fed = classifier._reader.engine, []
    hidden = engine.hidden
    monkeypatch.setattr(engine, "hidden", lambda cache, feeds: fed.extend(feeds) or hidden(cache, feeds))
    prefix = list(range(100))
    for call in range(3):
        classifier.probabilities([[*prefix, 10 * call + last, 5] for last in range(10)])
    assert sum(len(feed.tokens) for feed in fed) == 100 + 3 * 10 * 2
    fed.clear()
    classifier.probabilities([[first, 1, 2, last] for last in range(3) for first in range(4, 8)])
    assert sum(len(feed.tokens) for feed in fed) == 4 * (3 + 3)  # nor are the openings of some rows


def test_scores_equal_those_worked_out_by_hand():
    probabilities = np.array([[0.9, 0.1, 0], [0.9, 0.1, 0], [0.3, 0.7, 0], [0.01, 0.99, 0], [0.55, 0.45, 0]])
    score = Predictions.of(["a", 2, "c"], probabilities, ["a", "2", 2, 2, "new"]).score("m")
    assert (score.accuracy, score.examples, score.unseen_labels) == (0.6, 5, ["new"])
    assert score.classes == {
        "a": {"precision": 1 / 3, "recall": 1, "f1": 0.5, "count": 1},
        "2": {"precision": 1, "recall": 2 / 3, "f1": 0.8, "count": 3},
        "new": {"precision": 0, "recall": 0, "f1": 0, "count": 1},
    }
    assert score.macro_f1 == pytest.approx(1.3 / 3)
    assert score.calibration_error == pytest.approx((2 * 0.4 + 0.3 + 0.01 + 0.55) / 5)
    assert [(each["label"], each["predicted"]) for each in score.confusions] == [("2", "a"), ("new", "a")]
    # The two rows at 0.9 go together, and one of them is wrong.
    assert score.coverage[0] == {"precision": 0.95, "rows": 1, "share": 0.2, "threshold": 0.99}
