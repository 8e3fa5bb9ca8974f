"""Constrained samples fit their constraint, with every tokenizer and every way to decode."""

import dataclasses
import json
import random
import re
import string
from collections import Counter
from pathlib import Path

import numpy as np
import pydantic
import pytest

from gptcli import InputError, RunError, sampling
from gptcli.config.schema import SamplingConfig
from gptcli.generation.constraints import Compiler
from gptcli.generation.events import Failed, Finished
from gptcli.generation.grammars import grammar_for, json_rule
from gptcli.generation.prompts import text_prompt
from gptcli.tokenizer.bpe import BpeTokenizer
from gptcli.tokenizer.learning import byte_tokenizer, learn_alphabet
from tests.pretrained import hub_tokenizer, tiktoken_like
from tests.rigged import feeds_of, loaded, next_logprobs, reciting, saved, with_heads
from tests.support import ROOT, tiny_checkpoint, tiny_tokenizer
from tests.tokenizer.superwords import superwords

SCHEMAS = json.loads((ROOT / "scripts/checks/schemas.json").read_bytes())
TOKENIZERS = {
    "char": lambda: learn_alphabet([string.printable + "é茶🙂"]),
    "byte": byte_tokenizer,
    "bpe": tiny_tokenizer,
    "superword": superwords,
    "with gaps": lambda: tiktoken_like("cl100k_base"),
    "qwen": lambda: hub_tokenizer("qwen"),
    "space first": lambda: hub_tokenizer("spaced"),
    "byte fallback": lambda: hub_tokenizer("prepend"),
}


def model_of(tokenizer=None, **placement):
    return loaded(tiny_checkpoint(tokenizer=tokenizer, layers=1), **placement)


def assert_fits(sample, schema):
    assert sample.finish_reason == "eos", sample.text
    pytest.importorskip("jsonschema").validate(json.loads(sample.text), schema)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_every_schema_with_every_tokenizer(kind):
    tokenizer = TOKENIZERS[kind]()
    model = loaded(tiny_checkpoint(tokenizer=tokenizer, layers=1, vocab_size=tokenizer.vocab_size + 3))
    for schema in SCHEMAS.values():
        for sample in model.generate(
            "the", json_schema=schema, temperature=9, max_tokens=2000, num_samples=2, seed=0
        ):
            assert_fits(sample, schema)
    for sample in model.generate("the", regex=r"[éa]茶?\d{2,3}", temperature=9, num_samples=8, seed=0):
        assert re.fullmatch(r"[éa]茶?[0-9]{2,3}", sample.text)
    choices = {"the", "the mill", " the", 'é"\\\n/'}
    samples = model.generate(
        "the",
        choice=sorted(choices),
        temperature=99,
        logit_bias={tokenizer.end_id: 150},
        num_samples=60,
        seed=0,
        heal=False,
    )
    assert {(sample.text, sample.finish_reason) for sample in samples} == {(text, "eos") for text in choices}


def test_a_batch_is_as_if_alone_and_forced_tokens_have_the_models_logprobs(placement):
    checkpoint = tiny_checkpoint(layers=1, context=64)
    model, options = loaded(checkpoint, **placement), {"json_schema": SCHEMAS["flat object"]}
    for sample in model.generate(["The", "A grey heron"], num_samples=2, batch_size=3, seed=0, **options):
        assert_fits(sample, options["json_schema"])
        assert model.generate(sample.prompt, seed=sample.seed, **options)[0].token_ids == sample.token_ids
        assert "".join(model.stream(sample.prompt, seed=sample.seed, **options)) == sample.text
    module, prompt, ids = checkpoint.build_module(), model.tokenizer.encode(sample.prompt), sample.token_ids
    expected = [next_logprobs(module, prompt + ids[:at])[token].item() for at, token in enumerate(ids)]
    assert sample.logprobs == pytest.approx(expected, abs=1e-3)


def test_forced_text_takes_one_pass_in_the_tokenizers_own_spelling(placement):
    model = model_of(**placement)
    feeds, text = feeds_of(model), " watches the river at dawn."
    (sample,) = model.generate("The miller", choice=[text])
    assert (sample.text, sample.token_ids, len(feeds)) == (text, model.tokenizer.encode(text), 1)
    assert sample.tokens_per_pass == len(sample.token_ids) > 3


def test_forced_text_may_be_longer_than_the_context():
    (sample,) = model_of().generate("The", choice=["qz" * 60])
    assert (sample.text, sample.finish_reason) == ("qz" * 60, "eos")


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_check_of_one_token_agrees_with_the_mask(kind):
    tokenizer = TOKENIZERS[kind]()
    compiler, chance = Compiler(tokenizer, tokenizer.vocab_size + 3), random.Random(0)
    for options in ({"json_schema": SCHEMAS["flat object"]}, {"regex": "(?s:.){2,4}"}):
        constraint = compiler.compile(*grammar_for(SamplingConfig(**options))).start(tokenizer.stop_ids)
        while not constraint.is_complete:
            if not (tokens := constraint.forced[:1]):
                mask = constraint.allowed().tolist()
                assert [constraint.allows(token) for token in range(len(mask))] == mask
                tokens = [token for token, is_in in enumerate(mask) if is_in and tokenizer.pieces[token]]
            constraint.advance(chance.choice(tokens))


@pytest.mark.parametrize("settings", [{}, {"temperature": 2}, {"top_k": 2}, {"temperature": 0}])
def test_draws_follow_the_masked_distribution(settings):
    checkpoint = tiny_checkpoint(tokenizer=byte_tokenizer(), layers=1)
    scores = next_logprobs(checkpoint.build_module(), checkpoint.tokenizer.encode_prompt("x"))
    wanted = dict(zip(b"abcz", (49.0, 50.0, 48.5, 50.5), strict=True))  # the likeliest is forbidden
    bias = {token: logit - scores[token].item() for token, logit in wanted.items()}
    samples = loaded(checkpoint).generate(
        "x", regex="[abc]", logit_bias=bias, num_samples=800, seed=0, **settings
    )
    counts = Counter(sample.text for sample in samples)
    expected = sampling.probabilities(np.array([49, 50, 48.5]), **settings).numpy()
    assert [counts[text] / 800 for text in "abc"] == pytest.approx(expected.tolist(), abs=0.05)


def test_whitespace_is_capped_for_a_model_that_wants_nothing_else():
    schema = {"type": "object", "properties": {"a": SCHEMAS["nested arrays"]}, "required": ["a"]}
    model, bias = model_of(byte_tokenizer()), dict.fromkeys(b" \n\t\r", 100)
    for sample in model.generate("a", json_schema=schema, logit_bias=bias, num_samples=4, seed=0):
        assert_fits(sample, schema)
        assert sample.text == json.dumps(json.loads(sample.text))
    (sample,) = model.generate("a", json_schema=schema, logit_bias={ord(" "): -100})
    assert " " not in sample.text


def test_an_object_has_only_its_listed_keys_unless_the_schema_says_otherwise():
    model, schema = (
        model_of(byte_tokenizer()),
        {"properties": {"a": {"const": 1}}, "required": ["a"], "type": "object"},
    )
    options = {"logit_bias": {ord(","): 100, ord(" "): -100}, "max_tokens": 8, "temperature": 0}
    assert model.generate("a", json_schema=schema, **options)[0].text == '{"a":1}'
    assert (
        model.generate("a", json_schema=schema | {"additionalProperties": True}, **options)[0].text
        == '{"a":1,"'
    )


@pytest.mark.parametrize("draft", ["lookup", "heads", "smaller"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_change_no_constrained_token(draft, temperature, placement, eager):
    saved(tiny_checkpoint("gpt2", layers=1), "smaller")
    model = loaded(with_heads(tiny_checkpoint(layers=1, context=64)), **placement)
    prompts, schema = ["[[0, 1], [0, 1], x", '[["a", 1], '], SCHEMAS["nested arrays"]
    plain, drafted = (
        model.generate(prompts, json_schema=schema, temperature=temperature, seed=0, draft=how)
        for how in ("none", draft)
    )
    assert [each.token_ids for each in plain] == [each.token_ids for each in drafted]
    assert_fits(drafted[0], schema)


def test_a_forbidden_guess_is_not_fed_and_leaves_the_grammar_as_it_was(eager):
    model = loaded(reciting(b"abcdefa", context=64))
    feeds, options = feeds_of(model), {"regex": "[a-dx-z]{8}", "temperature": 0}
    (drafted,) = model.generate("abcdefa", draft="lookup", **options)
    assert bytes(feeds[1].tokens) == b"bcd"
    assert drafted.text == model.generate("abcdefa", **options)[0].text and len(drafted.text) == 8


def test_a_healing_token_reaches_into_the_constraint():
    tokenizer = BpeTokenizer.from_merged("bpe", [b"ab", b"ax"])
    for favourite, tokens in ((256, [256, ord("c")]), (257, None)):
        model = loaded(reciting([ord(">"), favourite], tokenizer))
        (sample,) = model.generate(">a", heal=True, choice=["bc", "d"], temperature=0)
        assert sample.text in ("bc", "d") and 257 not in sample.token_ids
        assert tokens in (None, sample.token_ids)


def test_a_model_of_lines_draws_no_split_that_the_constraint_leaves_without_an_ending():
    tokenizer = BpeTokenizer.from_merged("bpe", [b"an", b"sh", b"sha", b"shay", b"han"])
    model = loaded(dataclasses.replace(tiny_checkpoint(tokenizer=tokenizer, layers=1), documents="line"))
    samples = model.generate("sha", choice=["y", "wl"], num_samples=40, temperature=50, seed=0)
    assert {sample.text for sample in samples} == {"y", "wl"}


def test_complete_is_eos_and_cut_short_is_said(caplog):
    model = model_of(byte_tokenizer())
    assert model.generate("a", regex="[a-z]{3}", max_tokens=3)[0].finish_reason == "eos"
    assert not caplog.text
    samples = model.generate("a", regex="[a-z]{3}", max_tokens=2, num_samples=2)
    assert [sample.finish_reason for sample in samples] == ["length"] * 2
    assert caplog.text.count("2 of 2 samples were cut short by --max-tokens") == 1
    assert "".join(model.stream("a", choice=["one two"], stop=" t")) == "one"
    assert "The sample was cut short by --stop" in caplog.text


def test_the_end_token_is_allowed_only_where_the_text_fits():
    model = model_of(byte_tokenizer())
    options = {"regex": "[0-9]{2,5}", "logit_bias": {model.tokenizer.end_id: 100}}
    (sample,) = model.generate("a", **options)
    assert (len(sample.text), sample.token_ids[-1]) == (2, model.tokenizer.end_id)
    assert len(model.generate("a", ignore_eos=True, **options)[0].text) == 5


@pytest.mark.parametrize("search", [{"beams": 2}, {"joint": 2}])
def test_a_search_is_refused(search):
    with pytest.raises(InputError, match="cannot keep to --regex"):
        model_of().generate("a", regex="a+", **search)


def test_a_character_that_the_model_lacks_is_named():
    model = model_of(learn_alphabet(["abc"]))
    with pytest.raises(InputError, match=r'needs "\{"'):
        model.generate("a", json_schema={"type": "object"})
    with pytest.raises(InputError, match='needs "é"'):
        model.generate("a", choice=["a", "bé"])
    with pytest.raises(RunError, match='needs "é"'):
        model.generate("a", regex="[ab]cé")


def test_a_grammar_that_fails_ends_only_its_own_sample():
    model = model_of(learn_alphabet(["abc"]))
    decoder, plain = model._loaded.decoder, SamplingConfig()
    scheduler, prompt = decoder.scheduler(plain, 2, 32), text_prompt("a", decoder.checkpoint, plain)
    for pattern in ("[ab]z", "[ab]{5}"):
        scheduler.add(*decoder.sequences([prompt], SamplingConfig(regex=pattern)))
    events = [event for _ in range(6) for event in scheduler.step()]
    assert {event.sequence.options.regex: type(event) for event in events} == {
        "[ab]z": Failed,
        "[ab]{5}": Finished,
    }
    assert scheduler.free == 2


def test_a_lark_grammar_holds_free_text_a_control_token_and_a_schema():
    model = model_of(hub_tokenizer("qwen"))
    decoder, control = model._loaded.decoder, model.tokenizer.control_tokens["<|end|>"]
    rule = json_rule(SCHEMAS["definitions"], "the tool")
    grammar = decoder.compiler.compile(
        f"start: /[a-z]{{2,9}}/ <[{control}]> call <[{control}]>\ncall: {rule}", "tools"
    )
    options = SamplingConfig(seed=0)
    scheduler = decoder.scheduler(options, 1, 32)
    scheduler.add(
        *decoder.sequences([text_prompt("The", decoder.checkpoint, options)], options, grammar=grammar)
    )
    while scheduler.active:
        events = scheduler.step()
    ids = events[-1].sample.token_ids
    assert ids[-1] == control and re.fullmatch(
        "[a-z]{2,9}", model.tokenizer.decode(ids[: ids.index(control)])
    )
    pytest.importorskip("jsonschema").validate(
        json.loads(model.tokenizer.decode(ids[ids.index(control) :])), SCHEMAS["definitions"]
    )


def test_a_schema_may_be_a_file_json_text_or_a_pydantic_model(cli):
    class Ship(pydantic.BaseModel):
        afloat: bool

    name, schema = saved(tiny_checkpoint(layers=1)), Ship.model_json_schema()
    Path("project").mkdir()
    Path("project/ship.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    Path("project/file.yaml").write_text("generate:\n  json_schema: ship.json\n")
    Path("project/text.yaml").write_text(f"generate:\n  json_schema: '{json.dumps(schema)}'\n")
    ways = [("--json-schema", "project/ship.json"), ("--json-schema", json.dumps(schema))]
    for way in (*ways, ("-c", "project/file.yaml"), ("-c", "project/text.yaml")):
        Ship.model_validate_json(cli("generate", "The", "-m", name, "--no-echo", *way).out)
    Ship.model_validate_json(model_of().generate("The", json_schema=Ship)[0].text)
    assert cli("generate", "-m", name, "-c", "project/file.yaml", "--choice", "no").out == "no\n"
    both = cli("generate", "-m", name, "--regex", "a", "--choice", "b")
    assert both.status == 2 and "--regex and --choice" in both.err


def test_inspect_shows_the_new_stages(cli):
    name = saved(tiny_checkpoint(tokenizer=byte_tokenizer(), layers=1))
    flags = ("--logit-bias", "97=50", "--presence-penalty", 1, "--frequency-penalty", 1, "--regex", "[bc]+")
    found = cli("inspect", "sampling", "a", "-m", name, *flags, "--json").json
    left = {stage["name"]: stage["left"] for stage in found["stages"]}
    assert list(left)[:6] == ["logits", "bias", "presence", "frequency", "constraint", "temperature"]
    assert left["constraint"] == 2
    assert {each["id"]: each["after"]["bias"] for each in found["candidates"]}[97] == pytest.approx(1)
    given = cli("inspect", "sampling", "--logits", "0,-1", "--logit-bias", "1=1", "--json").json
    assert given["probabilities"] == [0.5, 0.5]
