from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch

import gptcli
from tests.pretrained import CHAT_TEMPLATE
from tests.rigged import loaded, reciting, saved
from tests.support import prose, tiny_checkpoint
from tests.training.tiny_runs import (
    chat,
    interrupted,
    make_base,
    records_file,
    same_weights,
    settings,
    train,
    tune,
)


def test_every_public_name_exists_and_no_other():
    assert all(callable(getattr(gptcli, name)) for name in gptcli.__all__)
    assert gptcli.sampling.probabilities(torch.zeros(2)).tolist() == [0.5, 0.5]
    assert not hasattr(gptcli, "Trainer")


def test_train_then_load_generate_and_evaluate(capsys):
    Path("a.txt").write_text(prose(), encoding="utf-8")
    summary = gptcli.train(Path("a.txt"), config={"model": {"layers": 1, "width": 32}}, steps=3)
    model = gptcli.load()
    assert model.name == str(summary.run)
    assert model.evaluate().bits_per_byte == pytest.approx(summary.val_bits_per_byte, rel=1e-4)
    assert model.evaluate([Path("a.txt")]).bytes == len(prose().encode())
    assert [sample.prompt for sample in model.generate(("a", "b"), max_tokens=2)] == ["a", "b"]
    assert model.generate([]) == []
    assert capsys.readouterr() == ("", "")


def test_the_module_and_the_tokenizer_are_the_models_own(placement):
    model = gptcli.load(Path(saved(reciting(b">word"))), **placement)
    tokens = torch.tensor([model.tokenizer.encode(">wor")], device=placement["device"])
    assert isinstance(model.module, torch.nn.Module) and not model.module.training
    assert model.tokenizer.decode(model.module(tokens)[0].argmax(-1).tolist()) == "word"


def test_the_caller_keeps_its_thread_count_also_between_pieces():
    model = loaded(reciting(b">word"), engine="torch", threads=2)
    assert [torch.get_num_threads() for _ in model.stream(">", max_tokens=3)] == [1, 1, 1]
    model.generate(">", max_tokens=1)
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(max_new_tokens=3), "no option max_new_tokens. .* max_tokens"),
        (lambda model: model.generate(top_p=2), "top_p: .* less than or equal to 1, not 2"),
        (lambda model: model.generate(max_tokens=True), "whole number"),
        (lambda model: model.stream(num_samples=2), "one sample"),
        (lambda model: model.stream(temperature=-1), "temperature"),
        (lambda model: model.evaluate(3), "path"),
        (lambda model: model.evaluate("a.txt", reading={"encoding": "none"}), "text encoding"),
        (lambda model: gptcli.load(model.name, engine="fast"), "engine"),
    ],
)
def test_bad_arguments_are_input_errors_at_the_call(call, message):
    with pytest.raises(gptcli.InputError, match=message):
        call(loaded())


def test_a_list_of_dicts_is_read_as_a_file_of_them_is():
    records = [chat(f"What is {n} and {n}?", f"It is {2 * n}.") for n in range(30)]
    make_base(CHAT_TEMPLATE)
    tune(records, "from-file")
    gptcli.train(records, config=settings(model={"dropout": 0.0}, **{"from": "base"}), out="from-list")
    assert same_weights("from-file", "from-list")
    model = gptcli.load("from-list")
    assert model.evaluate(records) == model.evaluate("records.jsonl")
    assert model.evaluate() == replace(gptcli.load("from-file").evaluate(), model="from-list")


def test_a_run_on_a_list_resumes_without_it():
    records = [chat(f"What is {n} and {n}?", f"It is {2 * n}.") for n in range(30)]
    make_base(CHAT_TEMPLATE)
    train("whole", records, **{"from": "base"})
    interrupted("run", records, **{"from": "base"})
    gptcli.train(resume="run")
    assert same_weights("whole", "run")


def test_a_fine_tune_is_prompted_and_scored_as_it_was_trained():
    records = [{"system": "Be brief.", "Q": f"{n} and {n}?", "A": f"It is {2 * n}."} for n in range(30)]
    make_base(CHAT_TEMPLATE)
    config = settings(**{"from": "base"}) | {"data": {"prompt_field": "Q", "answer_field": "A"}}
    gptcli.train(records_file(records), config=config, out="run")
    model = gptcli.load("run")

    def prompt_tokens(**options):
        return model.generate("1 and 1?", max_tokens=1, **options)[0].prompt_tokens

    assert prompt_tokens() == prompt_tokens(chat=True, system="Be brief.") > prompt_tokens(system="Be.")
    assert prompt_tokens(chat=False) == len(model.tokenizer.encode_prompt("1 and 1?"))
    plain = [{"system": "Be brief.", "question": each["Q"], "answer": each["A"]} for each in records]
    assert model.evaluate("records.jsonl") == model.evaluate(plain)


def test_records_may_come_from_any_iterable_and_hold_what_a_table_does():
    model, texts = loaded(tiny_checkpoint()), [prose(2, seed) for seed in range(3)]
    rows = ({"text": text, "id": np.int64(1), "day": date(2020, 1, 2)} for text in texts)
    assert model.evaluate(rows) == model.evaluate([{"text": text} for text in texts])
    with pytest.raises(gptcli.InputError, match="see item 1"):
        model.evaluate([{"text": object()}])
