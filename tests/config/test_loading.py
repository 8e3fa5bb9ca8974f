import codecs
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from gptcli import InputError
from gptcli.config.loading import load_config, recipes
from gptcli.config.schema import KEYS, LIST_KEYS, MODEL_KEYS, PATH_KEYS, Config
from gptcli.config.yaml_file import dump_settings, parse_assignment


def from_file(content, *assignments):
    Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config("c.yaml", [parse_assignment(text) for text in assignments])


def refusal(content, *assignments):
    with pytest.raises(InputError) as caught:
        from_file(content, *assignments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("train.lr", "3e-4", 0.0003),
        ("train.lr", ".5", 0.5),
        ("train.steps", "10_000", 10_000),
        ("train.steps", "1e4", 10_000),
        ("train.steps", "010", 10),
        ("train.steps", "null", None),
        ("train.time", "90", 90),
        ("train.time", "5m", 300),
        ("train.time", "1h 30min", 5400),
        ("model.bias", "no", False),
        ("generate.prompt", "007", "007"),
        ("generate.prompt", "no", "no"),
        ("generate.prompt", "'null'", "null"),
        ("generate.stop", "END", ["END"]),
        ("generate.stop", r'["\n", 1]', ["\n", "1"]),
        ("train.lora_targets", "[q_proj,v_proj]", ["q_proj", "v_proj"]),
        ("train.lora_targets", "q_proj,v_proj", ["q_proj", "v_proj"]),
        ("train.teacher_layers", "[0, 3]", [0, 3]),
    ],
)
def test_values_are_read_as_meant_in_a_file_and_in_set(key, text, expected):
    section, name = key.split(".")
    assert from_file(f"{section}:\n  {name}: {text}\n").flat()[key] == expected
    assert from_file("", f"{key}={text}").flat()[key] == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    config = from_file("train:\r\n  steps: 5\r\ngenerate:\r\n  prompt: é\r\n".encode(encoding))
    assert (config.train.steps, config.generate.prompt) == (5, "é")


@pytest.mark.parametrize("content", ["", codecs.BOM_UTF8, "# nothing\n", "---\n", "train:\nmodel: {}\n"])
def test_an_empty_file_or_section_is_the_defaults(content):
    assert from_file(content).flat() == Config().flat()


def test_a_mapping_may_have_sections_dotted_keys_and_empty_sections():
    config = load_config({"model": {"layers": 2}, "train.steps": 3, "data": None})
    assert config.flat(only_set=True) == {"model.layers": 2, "train.steps": 3}


def test_later_layers_win_and_a_new_budget_replaces_the_old():
    config = from_file(
        "train:\n  steps: 5\n  lr: 1\n  seed: 2\n", "train.lr=2", "train.lr=3", "train.time=1m"
    )
    assert config.flat(only_set=True) == {"train.lr": 3, "train.seed": 2, "train.time": 60}


@pytest.mark.parametrize(
    ("content", "line", "meant"),
    [
        ("model:\n  width: 8\n  layres: 2\n", 3, "model.layers"),
        ("model:\n  lr: 0.1\n", 2, "train.lr"),
        ("model:\n  n_layer: 2\n", 2, "model.layers"),
        ("# nanoGPT\nblock_size: 64\n", 2, "model.context"),
        ("trian:\n  steps: 2\n", 1, "train"),
        ("eval:\n  batchsize: 2\n", 2, "eval.batch_size"),
        ("model:\n  batch_size: 2\n", 2, "train.batch_size"),
        ("generate:\n  top-k: 2\n", 2, "generate.top_k"),
    ],
)
def test_an_unknown_key_is_refused_with_its_line_and_the_key_meant(content, line, meant):
    message = refusal(content)
    assert message.startswith(f"c.yaml, line {line}: unknown key")
    assert message.endswith(f"Did you mean {meant}?")


def test_set_is_checked_alike():
    assert refusal("", "model.n_embd=8") == "--set: unknown key model.n_embd. Did you mean model.width?"
    assert "section.key=value" in refusal("", "train.lr")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("train:\n  lr: 1\n  lr: 2\n", "line 3: lr is repeated from line 2"),
        ("train:\n  lr: 1\nmodel:\ntrain:\n  steps: 2\n", "line 4: train is repeated from line 1"),
        (
            "model:\n  width: 100\n  heads: 3\n",
            "line 3: model.width (100) must be divisible by model.heads (3)",
        ),
        ("train:\n  lr: -1\n", "line 2: train.lr should be greater than 0"),
        ("train:\n  lr: nan\n", "line 2: train.lr should be a finite number"),
        ("train:\n  lr: .nan\n", "line 2: train.lr should be a valid number"),
        ("train:\n  lr: 0,001\n", "line 2: train.lr should be a valid number"),
        ("train:\n  steps: 1.5\n", "line 2: train.steps should be a valid integer"),
        ("train:\n  steps: 1e999999999\n", "line 2: train.steps should be a valid integer"),
        ("train:\n  time: soon\n", "line 2: train.time should be a time such as"),
        ("data:\n  encoding: rot13\n", "line 2: data.encoding should be a text encoding"),
        ("tokenizer:\n  vocab_size: 100\n", "line 2: tokenizer.vocab_size must be at least 257"),
        ("train: 5\n", "line 1: train should hold `key: value` lines"),
        ("train:\n\tlr: 1\n", "line 2: not valid YAML"),
        (b"generate:\n  prompt: caf\xe9\n", "not valid YAML in UTF-8"),
    ],
)
def test_bad_values_are_refused_with_their_place(content, expected):
    assert expected in refusal(content)


def test_python_tags_are_refused_and_never_run():
    assert "tag" in refusal("train:\n  lr: !!python/object/apply:os.mkdir [made]\n")
    assert "tag" in refusal("!!python/object:os.system\ntrain:\n")
    assert not Path("made").exists()


def test_an_alias_bomb_and_deep_nesting_are_refused():
    levels = ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(20))
    assert "flat list" in refusal(f"generate:\n  stop: [&a0 x, {levels}]\n")
    assert "flat list" in refusal("generate:\n  stop: &loop [*loop]\n")
    assert "depth" in refusal("generate:\n  stop: " + "[" * 100_000)
    assert "too large" in refusal("#" * (1 << 21))


def test_paths_in_a_file_are_relative_to_it():
    Path("project/runs").mkdir(parents=True)
    Path("project/c.yaml").write_text(
        "data:\n  path: [a.txt, '-', 'https://example.org/b']\n"
        "train:\n  from: openai-community/gpt2\neval:\n  model: runs/bard\n"
    )
    config = load_config("project/c.yaml", [parse_assignment("data.val=[draft].txt")])
    assert config.data.path == ["project/a.txt", "-", "https://example.org/b"]
    assert config.data.val == ["[draft].txt"]
    assert (config.train.start_from, config.eval.model) == ("openai-community/gpt2", "project/runs/bard")


def accepts(key, value):
    try:
        load_config({key: value})
    except InputError:
        return False
    return True


def test_every_key_that_takes_a_path_or_a_list_is_known_as_one():
    rewards = {"train.reward", "generate.reward", "eval.reward"}  # whose paths end in a function's name
    assert {key for key in KEYS if accepts(key, Path("a"))} | rewards == {*PATH_KEYS, *MODEL_KEYS}
    assert {key for key in KEYS if accepts(key, [])} == set(LIST_KEYS)
    assert not set(PATH_KEYS) & set(MODEL_KEYS)
    assert {"generate.calibration", "eval.calibration"} <= set(PATH_KEYS)


@pytest.mark.parametrize("key", PATH_KEYS + MODEL_KEYS)
def test_every_path_is_relative_to_its_file_and_a_hub_id_is_not(key):
    Path("project/here").mkdir(parents=True)
    values = {"here": True, "owner/name": key in PATH_KEYS}
    for value, is_path in ({"a.py:f": True, "answer": False} if key.endswith(".reward") else values).items():
        Path("project/c.yaml").write_text("{}:\n  {}: {}\n".format(*key.split("."), value))
        meant = str(Path("project", value)) if is_path else value
        assert load_config("project/c.yaml").flat()[key] in (meant, [meant])


def test_recipes_are_found_by_name():
    assert {"shakespeare", "shakespeare-char", "classic", "gpt2"} <= recipes().keys()
    assert all(load_config(name).flat(only_set=True) for name in recipes())
    assert load_config("gpt2").model.family == load_config("configs/gpt2.yaml").model.family == "gpt2"
    with pytest.raises(InputError, match=r"no config file or recipe bard\. The recipes are .*shakespeare"):
        load_config("bard")


def test_a_dumped_config_reads_back_the_same():
    config = load_config({"train.lr": 1e-5, "generate.prompt": "null", "generate.stop": ["é: #\n", "~"]})
    assert from_file(dump_settings(config.model_dump())).flat() == config.flat()


_VALUES = st.one_of(
    st.text(max_size=8),
    st.text("0123456789e_.-+[]{}'\"\\,:~&*! uUx", max_size=10),
    st.sampled_from([r'"\ud800"', r'"~\0"', r'"\UFFFFFFFF"', "inf", "9" * 5000, "[[]]", "[~]", "=", "true"]),
)
_seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def config_or_refusal(content, *assignments):
    try:
        assert isinstance(from_file(content, *assignments), Config)
    except InputError as error:
        assert str(error).startswith(("c.yaml", "--set"))


@_seeded
@given(st.sampled_from(sorted(KEYS)), _VALUES)
@example("data.path", r'"~\0"')
@example("data.path", r'"\ud800"')
@example("generate.prompt", r'"\UFFFFFFFF"')
def test_any_value_gives_a_config_or_a_refusal(key, value):
    config_or_refusal("{}:\n  {}: {}\n".format(*key.split("."), value))
    config_or_refusal("", f"{key}={value}")


@_seeded
@given(st.binary(max_size=40) | st.text("train:lr \n-?&*!%|>[]{},#1", max_size=30))
def test_any_file_gives_a_config_or_a_refusal(content):
    config_or_refusal(content)


@pytest.mark.parametrize(
    ("file", "written", "meant"),
    [
        ("a.yaml", "./heads", "./heads"),
        ("sub/a.yaml", "heads", "heads"),
        ("sub/a.yaml", "./heads", "sub/heads"),
    ],
)
def test_a_draft_is_a_keyword_unless_it_is_written_as_a_path(file, written, meant):
    (Path(file).parent / "heads").mkdir(parents=True)
    Path(file).write_text(f"generate:\n  draft: {written}\n")
    assert load_config(file).generate.draft == meant
