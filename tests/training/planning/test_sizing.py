"""Properties of the sizing rule and the recipes, over budgets and corpora of every size."""

import dataclasses
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gptcli
from gptcli.checkpoint.format import save_checkpoint
from gptcli.checkpoint.locating import load_model
from gptcli.config.schema import ModelConfig, TrainConfig
from gptcli.export.huggingface import export_huggingface
from gptcli.tokenizer.patterns import LLAMA3_PATTERN
from gptcli.training.methods.dpo import DpoRecipe
from gptcli.training.planning import sizing
from gptcli.training.planning.recipes import FineTuning, Recipe, Workload
from tests.pretrained import hub_tokenizer
from tests.support import prose, tiny_checkpoint, tiny_model
from tests.training.tiny_runs import text_file

computes = st.floats(9, 22).map(lambda exponent: 10**exponent)
corpora = st.floats(3, 12).map(lambda exponent: int(10**exponent))
growth = st.floats(1, 1000)
quickly = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def sized(compute, corpus_bytes, **keys):
    model = sizing.size_model(ModelConfig(**keys), compute, corpus_bytes)
    model = model.fill(context=sizing.context_length(compute))
    return sizing.architecture_of(model, sizing.vocabulary_size(compute, corpus_bytes))


@quickly
@given(computes, corpora, growth, growth)
def test_more_compute_never_gives_a_smaller_model(compute, corpus, more_compute, more_text):
    small, large = sized(compute, corpus), sized(compute * more_compute, corpus)
    assert large.block_parameters >= small.block_parameters
    with_more_text = sized(compute * more_compute, int(corpus * more_text))
    assert with_more_text.vocab_size >= small.vocab_size and with_more_text.context >= small.context


def test_fixed_steps_keep_their_model_as_a_smaller_one_would_get_no_more_of_them():
    def shape(corpus_bytes):
        compute = sizing.compute_of(TrainConfig(steps=1000), corpus_bytes)
        model = sizing.size_model(ModelConfig(), compute, corpus_bytes, fixed_steps=True)
        return model.layers, model.width

    assert shape(10**6) == shape(10**9) == (3, 128)


def test_a_run_of_fixed_steps_is_planned_with_the_unshrunk_model(cli):
    planned = cli("train", text_file(sentences=30_000), "--steps", 300, "--dry-run")
    assert "2 layers, width 64" in planned.out


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        ("--steps 300", "lfm2"),
        ("--steps 300 --context 32 --set model.dropout=0.1", "lfm2"),
        ("--steps 20", "modern"),  # one layer
        ("--steps 5000", "modern"),
        ("--steps 300 --family modern", "modern"),
        ("--steps 300 --set model.heads=2", "modern"),
        ("--steps 300 --set tokenizer.kind=superword", "modern"),
        ("--steps 300 --set model.future_tokens=1", "modern"),
    ],
)
def test_a_short_run_on_a_cpu_is_lfm2_unless_more_is_asked_of_it(cli, flags, family):
    planned = cli("train", text_file(sentences=15_000), "--device", "cpu", "--dry-run", *flags.split())
    assert f"model      {family}," in planned.out


def test_a_new_lfm2_splits_text_as_ollama_will_and_so_do_its_exports(cli):
    text = "In 1999 they had 2 boats:\n    one,\n\n    two. "
    Path("a.txt").write_text(text * 9 + prose(200), encoding="utf-8")
    ids = {}
    for family in ("modern", "lfm2"):
        assert cli("train", "a.txt", "--steps", 2, "--family", family, "--out", family).status == 0
        ids[family] = load_model(family).tokenizer.encode(text)
    assert ids["lfm2"] != ids["modern"] and load_model("lfm2").tokenizer.pattern == LLAMA3_PATTERN
    for kind, out in (("hf", "hf"), ("gguf", "a.gguf")):
        assert cli("export", "-m", "lfm2", "--format", kind, "--out", out).status == 0
        assert load_model(out).tokenizer.encode(text) == ids["lfm2"]


def test_text_that_stays_fresh_gets_about_half_the_model_of_text_that_repeats():
    repeated, fresh, endless = (sized(5e13, size).block_parameters for size in (5 * 10**6, 10**8, 10**12))
    assert fresh == endless and 0.45 < fresh / repeated < 0.7


@quickly
@given(computes, corpora)
def test_a_derived_model_can_be_quantised_and_does_not_dwarf_its_text(compute, corpus):
    arch = sized(compute, corpus)
    assert arch.width % 32 == 0 and arch.mlp_width % 32 == 0 and arch.head_dim in (32, 64)
    assert arch.block_parameters <= max(3 * corpus, sized(1.0, 1).block_parameters)


@quickly
@given(computes, corpora, st.sampled_from(["llama", "gpt2", "classic"]))
def test_every_family_gets_as_many_weights_in_its_blocks(compute, corpus, family):
    assert sized(compute, corpus, family=family).block_parameters == sized(compute, corpus).block_parameters


@quickly
@given(computes, corpora, st.none() | st.integers(1, 40), st.none() | st.integers(1, 24))
def test_what_is_set_is_kept_and_the_rest_fits_around_it(compute, corpus, layers, heads):
    arch = sized(compute, corpus, layers=layers, heads=heads)
    assert arch.layers == (layers or arch.layers) and arch.heads == (heads or arch.heads)
    assert arch.heads * arch.head_dim == arch.width


@quickly
@given(corpora, st.integers(1, 10**6), st.integers(1, 100))
def test_more_steps_stand_for_more_compute_up_to_what_the_text_is_worth(corpus, steps, factor):
    fewer, more = (sizing.compute_of(TrainConfig(steps=count), corpus) for count in (steps, steps * factor))
    assert fewer <= more <= 1.1 * sizing.useful_compute(corpus)
    assert sizing.compute_of(TrainConfig(), corpus) <= sizing.useful_compute(corpus)


@quickly
@given(st.integers(1, 10**6), st.floats(0.01, 200), st.floats(1, 10))
def test_regularisation_grows_with_repetition_and_is_off_while_the_text_is_fresh(steps, epochs, factor):
    def strengths(epochs):
        train = Recipe().hyperparameters(TrainConfig(), tiny_model().arch, steps, epochs)
        return Recipe().dropout(epochs), train.token_noise, train.token_splitting

    assert all(a <= b < 0.5 for a, b in zip(strengths(epochs), strengths(epochs * factor), strict=True))
    assert epochs > 3 or not any(strengths(epochs))


@pytest.mark.parametrize("steps", [10**5, 10**6])
@pytest.mark.parametrize(
    "keys",
    [{"optimizer": "adamw"}, {"optimizer": "adamw", "lr": 1e-3}, {"muon_lr": 0.005}, {"lr_scale": 4.0}],
)
def test_weight_decay_follows_the_rate_in_use(keys, steps):
    arch = dataclasses.replace(tiny_model().arch, width=128)

    def shrinkage(**keys):
        train = Recipe().hyperparameters(TrainConfig(**keys), arch, steps, epochs=4)
        return train.weight_decay * (train.muon_lr or train.lr) * train.lr_scale

    share = 0.2 if keys.get("optimizer") == "adamw" else 1
    assert shrinkage(**keys) == pytest.approx(share * shrinkage(), rel=0.1)


def test_a_tiny_rate_does_not_get_a_huge_weight_decay():
    train = Recipe().hyperparameters(TrainConfig(muon_lr=1e-9), tiny_model().arch, 100, epochs=4)
    assert train.weight_decay == 0.3


def optimizer_of(out, **arguments):
    events = []
    gptcli.train(text_file(), steps=1, device="cpu", out=out, on_event=events.append, **arguments)
    return events[0].config.train.optimizer


def test_a_model_from_elsewhere_is_fine_tuned_however_it_was_stored_since():
    export_huggingface(tiny_checkpoint("llama", hub_tokenizer("smollm")), Path("base"), "f32")
    assert optimizer_of("tuned", start_from="base") == "adamw"
    save_checkpoint(Path("bare"), load_model("tuned"))
    assert optimizer_of("further", start_from="bare") == "adamw"


def test_a_student_goes_on_pretraining_although_its_tokenizer_is_from_elsewhere():
    export_huggingface(tiny_checkpoint("llama", hub_tokenizer("smollm")), Path("base"), "f32")
    assert optimizer_of("student", teacher="base") == "muon"
    assert optimizer_of("further", start_from="student") == "muon"
    assert optimizer_of("adapted", start_from="student", lora=2) == "adamw"


@pytest.mark.parametrize(("recipe", "small"), [(FineTuning(), 4), (DpoRecipe(), 8)])
def test_a_fine_tune_takes_larger_steps_on_a_gpu_if_enough_of_them_remain(recipe, small):
    def batch_size(examples, on_gpu=True, affordable=math.inf):
        return recipe.batch_size(Workload(256 * examples, 256, math.inf, affordable, False, on_gpu))

    assert batch_size(10**6, on_gpu=False) == batch_size(500) == batch_size(10**6, affordable=1e5) == small
    assert batch_size(4000) == 2 * 4000 / 400
    assert batch_size(10**6) == 16_384 / 256
