"""A model that needs BOS is scored with it."""

import importlib.util
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gptcli
from gptcli.data.example_tokens import ExampleEncoder
from gptcli.generation.prompts import last_tokens
from gptcli.quantization.calibration_text import own_text
from gptcli.tokenizer.huggingface import HubTokenizer
from tests.pretrained import definition, our_logits
from tests.rigged import feeds_of, saved
from tests.support import prose, tiny_checkpoint
from tests.training.tiny_runs import Watched, make_base, records_file, train

BOS = 1
PASSAGES = [prose(1, seed).strip() for seed in range(40)]


def lm_eval_task(name, records, metrics, **fields):
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": records_file(records, f"{name}.jsonl")}},
        "test_split": "test",
        "metric_list": [{"metric": metric} for metric in metrics],
    }
    Path(f"{name}.yaml").write_text(json.dumps(task | fields))
    return f"{name}.yaml"


@pytest.mark.slow
def test_tasks_equal_lm_evaluation_harness_with_its_defaults():
    if not importlib.util.find_spec("lm_eval"):
        pytest.skip("lm-eval is not installed")
    assert make_base(style="llama3", context=128).tokenizer.prompt_prefix == [BOS]
    rng, words = random.Random(0), sorted(set(" ".join(PASSAGES).split()))
    # Short queries, after which BOS matters most.
    questions = [{"query": word, "choices": rng.sample(words, 4), "gold": 0} for word in words * 4]
    last_word = lm_eval_task(
        "last",
        [{"text": passage} for passage in PASSAGES],
        ["perplexity", "acc"],
        output_type="loglikelihood",
        doc_to_text="{{ text.rpartition(' ')[0] }}",
        doc_to_target="{{ ' ' + text.rpartition(' ')[2] }}",
    )
    fields = {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
    choice = lm_eval_task("choice", questions, ["acc", "acc_norm"], output_type="multiple_choice", **fields)
    command = [sys.executable, "-m", "lm_eval", "--model", "hf", "--model_args", "pretrained=base"]
    command += [
        "--device",
        "cpu",
        "--tasks",
        f"{last_word},{choice}",
        "--output_path",
        "scores",
        "--log_samples",
    ]
    subprocess.run(
        command, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": "cache"}, check=True
    )
    (report,) = Path("scores").rglob("results*.json")
    theirs, model = json.loads(report.read_text())["results"], gptcli.load("base", device="cpu")

    ours = model.evaluate("last.jsonl", task="last-word")
    assert ours.perplexity == pytest.approx(theirs["last"]["perplexity,none"], rel=1e-4)
    assert ours.accuracy == pytest.approx(theirs["last"]["acc,none"])
    ours = model.evaluate("choice.jsonl", task="choice")
    assert ours.accuracy == pytest.approx(theirs["choice"]["acc,none"])
    assert ours.accuracy_norm == pytest.approx(theirs["choice"]["acc_norm,none"])

    # With their picks as the right answers, one other pick of ours would show.
    (samples,) = Path("scores").rglob("samples_choice*.jsonl")
    for sample in map(json.loads, samples.read_text().splitlines()):
        scores = [float(score) for score, _ in sample["filtered_resps"]]
        questions[sample["doc_id"]]["gold"] = scores.index(max(scores))
    assert model.evaluate(questions, task="choice").accuracy == 1


@pytest.mark.parametrize(
    ("records", "task"),
    [
        ([{"text": prose(20)}], None),
        ([{"text": passage} for passage in PASSAGES[:3]], "last-word"),
        ([{"text": prose(20)}], "last-word"),
        ([{"query": passage, "choices": ["a", "b c"], "gold": 0} for passage in PASSAGES[:3]], "choice"),
    ],
)
def test_every_window_begins_with_one_bos(records, task):
    make_base(style="llama3")
    model = gptcli.load("base", device="cpu")
    feeds = feeds_of(model)
    model.evaluate(records, **{"task": task} if task else {})
    openings = [list(feed.tokens) for feed in feeds if feed.start == 0]
    assert openings and all(tokens[0] == BOS != tokens[1] for tokens in openings)


def with_granites_tokenizer():
    spelled = definition("gpt2").replace("<|end|>", "<|start_of_role|>")
    return tiny_checkpoint("granite4", HubTokenizer(spelled, {"bos_token": "</s>", "eos_token": "</s>"}))


@pytest.mark.parametrize(("make", "opened"), [(tiny_checkpoint, True), (with_granites_tokenizer, False)])
def test_granite_alone_reads_a_text_without_end_of_text_before_it(make, opened, cli):
    checkpoint, text = make(), PASSAGES[0]
    Path("a.txt").write_text(text, encoding="utf-8")
    ids = torch.tensor([checkpoint.tokenizer.end_id] * opened + checkpoint.tokenizer.encode(text))
    expected = F.cross_entropy(our_logits(checkpoint, ids[None])[0, :-1], ids[1:]).item()
    score = gptcli.load(name := saved(checkpoint)).evaluate("a.txt")
    assert (score.loss, score.tokens) == (pytest.approx(expected, rel=1e-4), len(ids) - 1)
    assert cli("inspect", "tokens", text, "-m", name, "--json").status == 0


def test_granite_gets_a_line_break_wherever_end_of_text_would_come_first():
    model = gptcli.load(saved(checkpoint := with_granites_tokenizer()))
    tokenizer, feeds = checkpoint.tokenizer, feeds_of(model)
    opening = [*tokenizer.encode("\n"), tokenizer.end_id]
    assert not model.generate("", max_tokens=1, choice=["a"])[0].text.strip("a")
    assert list(feeds[0].tokens) == opening

    example = ExampleEncoder(tokenizer, None).whole("a").marked
    assert example.tokens[~example.scored].tolist() == opening

    feeds.clear()
    text = own_text(model._loaded.engine, tokenizer, 20)
    assert text[:2] == opening and text == [feed.tokens[0] for feed in feeds[:20]]


@pytest.mark.parametrize(("make", "does"), [(tiny_checkpoint, True), (with_granites_tokenizer, False)])
def test_no_window_of_granites_begins_at_the_end_of_a_document(make, does):
    checkpoint, machine = make(), Watched()
    tokenizer, name, end = checkpoint.tokenizer, saved(checkpoint), checkpoint.tokenizer.end_id
    data = records_file([{"text": f"{number}"} for number in range(200)])
    model = gptcli.load(name)
    feeds = feeds_of(model)
    model.evaluate(data, context=8, stride=3)
    assert (end in [feed.tokens[0] for feed in feeds[1:]]) == does

    train(data=data, machine=machine, model={"context": 8}, steps=2, batch_size=32, **{"from": name})
    assert any(end in inputs[:, 0] for inputs, _ in machine.batches) == does
    assert (last_tokens([5, end, 6, 7], 3, tokenizer) == [end, 6, 7]) == does
