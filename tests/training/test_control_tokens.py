"""BOS, the end token, and control tokens that the data spells out, in what a run really trains on."""

import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import gptcli
from gptcli.checkpoint.locating import load_model
from gptcli.data.batches import IGNORED
from gptcli.export.huggingface import export_huggingface
from gptcli.tokenizer.storage import tokenizer_from_json
from gptcli.training.planning.answer_end import stopping_at
from tests.pretrained import CHAT_TEMPLATE, hub_tokenizer
from tests.support import hub_folder, prose, tiny_checkpoint
from tests.training.tiny_runs import Watched, chat, make_base, records_file, run_on, text_file, train, tune

BOS, EOS, END = 1, 2, 3  # <s>, </s> and <|end|>
WITH_BOS = ["llama3", "gemma", "first"]
SENTENCES = [prose(1, seed).strip() for seed in range(40)]


def windows(data, **changes):
    """The rows that a run trains on, each with its last target."""
    machine = Watched()
    train("run", data, machine=machine, **{"from": "base"} | changes)
    return [
        [*inputs[: last + 1].tolist(), int(targets[last])]
        for batch in machine.batches
        for inputs, targets in zip(batch.inputs, batch.targets, strict=True)
        for last in [np.flatnonzero(targets != IGNORED)[-1]]
    ]


def neighbours(rows):
    return {pair for row in rows for pair in itertools.pairwise(row)}


@pytest.mark.parametrize("style", WITH_BOS)
def test_every_window_of_a_text_begins_with_bos(style):
    make_base(style=style)
    rows = windows(text_file(sentences=200))
    assert {row[0] for row in rows} == {BOS} and (BOS, BOS) not in neighbours(rows)


def test_a_model_that_needs_no_bos_gets_none():
    make_base(style="smollm")
    assert sum(row[0] == BOS for row in windows(text_file(sentences=200))) <= 1


@pytest.mark.parametrize("style", WITH_BOS)
@pytest.mark.parametrize("form", ["{}", "<s>{}</s>", "<s>{}", "{}</s>\n"])
def test_documents_have_one_bos_and_one_end_token_however_they_are_spelled(style, form):
    tokenizer = make_base(style=style).tokenizer
    rows = windows(records_file({"text": form.format(text)} for text in SENTENCES))
    pairs = neighbours(rows)
    if form == "{}":  # plain documents run on
        assert {second for first, second in pairs if first == EOS} == {BOS}
        assert {first for first, second in pairs if second == BOS} == {EOS}
    else:
        assert {(row[0], row[-1], row.count(BOS), row.count(EOS)) for row in rows} == {(BOS, EOS, 1, 1)}
    assert (EOS, EOS) not in pairs and not any("s>" in tokenizer.decode(row) for row in rows)


@pytest.mark.parametrize("style", WITH_BOS)
@pytest.mark.parametrize("form", [("{}", " No"), ("<s>{}", " No</s>")])
def test_a_prompt_and_its_completion_have_one_of_each(style, form):
    make_base(style=style)
    rows = windows(
        records_file({"prompt": form[0].format(text), "completion": form[1]} for text in SENTENCES)
    )
    assert {(row[0], row[-1], row.count(BOS), row.count(EOS)) for row in rows} == {(BOS, EOS, 1, 1)}


@pytest.mark.parametrize("style", WITH_BOS)
def test_every_window_that_eval_scores_begins_with_bos(style):
    make_base(style=style)
    model, fed = gptcli.load("base", engine="torch"), []
    model.module.embedding.register_forward_pre_hook(lambda _, inputs: fed.extend(inputs[0].tolist()))
    score = model.evaluate(text_file())
    _, *rows = (row for row in fed if len(row) > 32)  # the hook is first tried on random tokens
    assert len(rows) > 6 and {row[0] for row in rows} == {BOS}
    assert score.tokens == len(model.tokenizer.encode(Path("text.txt").read_text()))


def formatted(text):
    return {"text": f"<s>user\n{text}<|end|>\n<s>assistant\nNo<|end|>\n"}


@pytest.mark.parametrize(
    ("records", "setting", "are_tokens"),
    [
        ([*map(formatted, SENTENCES)], None, True),
        ([*map(formatted, SENTENCES[:3])], None, True),
        ([*map(formatted, SENTENCES[:30]), *({"text": text} for text in SENTENCES[30:])], None, True),
        ([*map(formatted, SENTENCES)], False, False),
        (
            [
                {"text": f"{text} It ends in <|end|> there." if n < 8 else text}
                for n, text in enumerate(SENTENCES)
            ],
            None,
            False,
        ),
        (
            [
                {"text": f"{text} It ends in <|end|> there." if n < 8 else text}
                for n, text in enumerate(SENTENCES)
            ],
            True,
            True,
        ),
        ([chat(f"<|end|> {text}", "No") for text in SENTENCES], None, False),
        ([chat(f"<|end|> {text}", "No") for text in SENTENCES], True, True),
    ],
    ids=[
        "all",
        "a few",
        "most",
        "turned off",
        "mentions",
        "turned on",
        "in messages",
        "in messages, turned on",
    ],
)
def test_turn_markers_are_tokens_where_most_records_are_formatted_with_them(
    records, setting, are_tokens, cli
):
    tokenizer = make_base().tokenizer
    machine, config = Watched(), {"train": {"from": "base", "epochs": 2, "device": "cpu"}}
    config["data"] = {"path": records_file(records)} | (
        {} if setting is None else {"control_tokens": setting}
    )
    run_on(machine, config, "run")
    rows = [row for batch in machine.batches for row in batch.inputs]
    assert any(END in row for row in rows) == are_tokens
    assert any("<|end|>" in tokenizer.decode(row) for row in rows) != are_tokens
    Path("config.yaml").write_text(json.dumps(config))
    assert (
        "are read as those tokens" in cli("train", "--config", "config.yaml", "--dry-run").out
    ) == are_tokens


def base_whose_end_of_turn_is(trained):
    checkpoint = tiny_checkpoint("llama", hub_tokenizer("smollm"), context=64, tied_head=True)
    if not trained:
        checkpoint.weights["embedding.weight"][END] = checkpoint.weights["embedding.weight"][0]
    export_huggingface(replace(checkpoint, chat_template=CHAT_TEMPLATE), Path("base"), "f32")


@pytest.mark.parametrize(("trained", "end"), [(True, END), (False, EOS)])
def test_an_end_token_that_the_base_never_learned_gives_way_to_its_own(trained, end):
    base_whose_end_of_turn_is(trained)
    machine = Watched()
    tune([chat(text[:20], "No") for text in SENTENCES], machine=machine, lora=2)
    assert {row[row != IGNORED][-1] for batch in machine.batches for row in batch.targets} == {end}
    assert load_model("run").answer_end == (None if trained else EOS)


CAPITALS = """France:Paris Spain:Madrid Italy:Rome Peru:Lima Japan:Tokyo Egypt:Cairo Norway:Oslo Kenya:Nairobi
Cuba:Havana Greece:Athens Poland:Warsaw Austria:Vienna Ireland:Dublin Portugal:Lisbon Russia:Moscow
China:Beijing Germany:Berlin Canada:Ottawa Sweden:Stockholm Finland:Helsinki Iran:Tehran Iraq:Baghdad
Chile:Santiago Hungary:Budapest"""


@pytest.mark.slow
def test_lora_on_a_real_base_model_with_a_chatml_template_stops_also_in_transformers(cli, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.delenv("OMP_NUM_THREADS")
    shutil.copytree(hub_folder("HuggingFaceTB/SmolLM2-135M"), "base")
    chatml = CHAT_TEMPLATE.replace("<s>", "<|im_start|>").replace("<|end|>", "<|im_end|>")
    Path("base/chat_template.jinja").write_text(chatml)
    pairs = [pair.split(":") for pair in CAPITALS.split()]
    records = [{"question": f"Capital of {country}?", "answer": city} for country, city in pairs]
    gptcli.train(records[:16], start_from="base", lora=8, out="run", device="cpu")

    questions = [record["question"] for record in records[16:]]
    samples = gptcli.load("run").generate(questions, temperature=0, max_tokens=20)
    assert [sample.finish_reason for sample in samples] == ["eos"] * 8

    assert cli("export", "-m", "run", "--format", "hf", "--out", "exported").status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    model = transformers.AutoModelForCausalLM.from_pretrained("exported", dtype=torch.float32)
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": questions[0]}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**asked, max_new_tokens=20)[0, asked["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == samples[0].text + "<|endoftext|>"


@pytest.mark.parametrize("form", ["<s>user\n{}<|end|>\n<s>assistant\nNo<|end|>", "Q: {}\nA: No</s>"])
def test_a_fine_tune_learns_each_formatted_record_whole(form, cli):
    tokenizer = make_base(style="llama3", context=2048).tokenizer
    questions = [prose(70, seed).strip() for seed in range(20)]
    data = records_file({"text": form.format(question)} for question in questions)
    rows = windows(data, model={"context": None}, steps=2)
    assert min(map(len, rows)) > 512
    for text in map(tokenizer.decode, rows):
        assert sum(question in text for question in questions) == 1 and text.endswith("No")
    seen = cli("inspect", "data", data, "-m", "base", "--json", "--limit", 0).json
    plan = cli("train", data, "--from", "base", "--dry-run", "--json").json
    assert (seen["context"], seen["cut"]) == (plan["config"]["model"]["context"], 0)
    assert (
        cli("inspect", "data", data, "-m", "base", "--json", "--limit", 0, "--context", 512).json["cut"] == 20
    )


def test_a_tokenizer_that_gains_an_end_token_keeps_its_padding_token():
    tokenizer = hub_tokenizer("llama3")
    tokenizer = tokenizer_from_json(tokenizer.to_json() | {"pad_id": END})
    extended = stopping_at(tokenizer, BOS)
    assert (extended.stop_ids, extended.pad_id) == (tokenizer.stop_ids | {BOS}, END)
    assert BOS not in tokenizer.stop_ids
