import dataclasses
import json
import logging
from pathlib import Path

import pytest

from tests.rigged import loaded
from tests.support import tiny_checkpoint

OWN = {"temperature": 0.4, "top_k": 30, "top_p": 0.85, "repetition_penalty": 1.5}


def model_with(settings):
    return loaded(dataclasses.replace(tiny_checkpoint(), generate=settings))


def tokens(model, **options):
    return model.generate("The", seed=1, max_tokens=24, **options)[0].token_ids


def test_a_models_settings_are_its_defaults_and_are_said_once(caplog):
    own, plain = model_with(OWN), loaded()
    with caplog.at_level(logging.INFO, "gptcli"):
        assert tokens(own) == tokens(plain, **OWN) != tokens(plain)
        assert "".join(own.stream("The", seed=1, max_tokens=24)) == plain.tokenizer.decode(tokens(own))
    assert caplog.messages == [
        "Using the model's own settings: temperature 0.4, top_k 30, top_p 0.85, repetition_penalty 1.5."
    ]


def test_an_option_wins_even_if_it_is_the_usual_default():
    usual = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    assert tokens(model_with(OWN), **usual) == tokens(loaded())


@pytest.mark.parametrize("how", [{"temperature": 0}, {"beams": 3, "ignore_eos": True}])
def test_without_drawing_only_the_penalty_is_left(how):
    plain = loaded()
    assert (
        tokens(model_with(OWN), **how) == tokens(plain, repetition_penalty=1.5, **how) != tokens(plain, **how)
    )


@pytest.mark.parametrize(
    "bad",
    [{"top_p": 7}, {"temperature": "warm"}, {"top_k": [1]}, {"draft": "other"}, {"chat": True}],
    ids=str,
)
def test_a_bad_setting_is_skipped_with_a_word(caplog, bad):
    assert tokens(model_with({"min_p": 0.5} | bad)) == tokens(loaded(), min_p=0.5)
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "model-0" in warning and "skipped" in warning and next(iter(bad)) in warning


def test_the_answers_that_are_scored_stay_greedy():
    def answers(model):
        model.evaluate("pairs.jsonl", task="answer", mistakes="wrong.jsonl")
        return Path("wrong.jsonl").read_text(encoding="utf-8")

    Path("pairs.jsonl").write_text(json.dumps({"prompt": "The", "completion": " miller"}))
    assert answers(model_with(OWN)) == answers(loaded()) != ""
