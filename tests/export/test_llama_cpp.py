"""Exports against a real llama.cpp."""

import random
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from gptcli.checkpoint.huggingface import load_huggingface
from gptcli.checkpoint.locating import load_model
from gptcli.export.gguf import export_gguf, llama_cpp_command
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE, ChatFormat
from gptcli.tokenizer.learning import byte_tokenizer
from gptcli.tokenizer.named import named_tokenizer
from tests.checkpoint.gguf_files import LAYOUTS
from tests.export.unlearned_end import ANSWER, ending_with_its_own_token
from tests.pretrained import (
    CONVERSATION,
    GEMMA_LAYOUT,
    MIXED,
    ROPE_SCALINGS,
    hub_tokenizer,
    our_logits,
    some_ids,
    tiktoken_like,
)
from tests.support import hub_folder, learn_bpe, prose, tiny_checkpoint
from tests.tokenizer.superwords import AWKWARD, superwords

pytestmark = pytest.mark.slow

SHAPE = {"width": 64, "head_dim": 16, "context": 64}


@pytest.fixture
def load(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")

    def load(checkpoint, dtype="f32"):
        export_gguf(checkpoint, tmp_path / "model.gguf", dtype)
        exact_cache = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
        threads = {"n_threads": 1, "n_threads_batch": 1}
        return llama_cpp.Llama(
            str(tmp_path / "model.gguf"), n_ctx=128, logits_all=True, verbose=False, **exact_cache, **threads
        )

    return load


def relative_error(checkpoint, model, ids):
    model.reset()
    model.eval(ids[0].tolist())
    ours = our_logits(checkpoint, ids)[0]
    return ((torch.tensor(model.scores[: ids.shape[1]]) - ours).norm() / ours.norm()).item()


def assert_same_ids(tokenizer, model):
    for text in MIXED:
        assert model.tokenize(text.encode()) == tokenizer.prompt_prefix + tokenizer.encode(text)


def assert_same_greedy_text(checkpoint, model, count):
    module, ids = checkpoint.build_module(), checkpoint.tokenizer.encode("The old ferry")
    model.reset()
    stream = model.generate(list(ids), temp=0, repeat_penalty=1)
    theirs = [next(stream) for _ in range(count)]
    with torch.no_grad():  # each of their tokens is our argmax after those before it
        ours = module(torch.tensor([ids + theirs[:-1]]))[0, len(ids) - 1 :].argmax(-1).tolist()
    assert theirs == ours
    assert model.detokenize(theirs).decode(errors="replace") == checkpoint.tokenizer.decode(ours)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {"tied_head": tied}) for family in ("modern", "llama", "gpt2") for tied in (False, True)),
        ("gpt2", {"bias": False}),
        ("llama", {"bias": True}),
        ("modern", {"tokenizer": hub_tokenizer("qwen"), "tied_head": True}),
        *(("qwen2", {"tied_head": tied}) for tied in (False, True)),
        ("qwen2", {"rope_scaling": ROPE_SCALINGS["yarn"]}),
        ("gemma3", GEMMA_LAYOUT),
        ("gemma3", GEMMA_LAYOUT | {"head_dim": 32, "rope_scaling": ROPE_SCALINGS["linear"]}),
        ("modern", {"width": 96, "heads": 3, "kv_heads": 1, "head_dim": 32, "vocab_size": 333}),
        ("modern", {"heads": 1, "kv_heads": 1, "head_dim": 64, "rope_theta": 99.0, "norm_eps": 0.01}),
        ("llama", {"head_dim": 32}),
        *((family, LAYOUTS[family]) for family in ("granite", "granite4", "lfm2", "qwen3_5")),
        ("lfm2", {"layers": 3, "mixers": ("attention", "short_conv", "short_conv"), "tied_head": True}),
        ("qwen3_5", {"layers": 4, "mixers": (*["delta_net"] * 3, "attention"), "delta_sizes": None}),
        ("modern", {"rope_scaling": ROPE_SCALINGS["yarn"]}),
        *(("llama", {"rope_scaling": scaling}) for scaling in ROPE_SCALINGS.values()),
    ],
)
def test_logits_and_greedy_text_in_f32(load, family, changes):
    checkpoint = tiny_checkpoint(family, **SHAPE | changes)
    model = load(checkpoint)
    # llama.cpp looks GELU up in a table of f16.
    assert relative_error(checkpoint, model, some_ids(checkpoint)) < (
        2e-3 if family in ("gpt2", "gemma3") else 1e-4
    )
    if checkpoint.arch.vocab_size == checkpoint.tokenizer.vocab_size:
        assert_same_greedy_text(checkpoint, model, 40)


@pytest.mark.parametrize("family", ["modern", "gpt2"])
@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"dtype": "f16"}, 0.01),
        ({"dtype": "bf16"}, 0.04),
        ({"dtype": "int8"}, 0.1),
        ({"dtype": "int4"}, 0.6),
    ],
)
def test_narrow_formats_stay_close(load, family, options, limit):
    checkpoint = tiny_checkpoint(family, **SHAPE, mlp_width=80, vocab_size=321)
    assert relative_error(checkpoint, load(checkpoint, **options), some_ids(checkpoint)) < limit


@pytest.mark.parametrize("family", ["granite", "lfm2", "qwen3_5"])
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_quantised_hybrid_is_what_we_read_from_its_file(load, family, dtype):
    checkpoint = tiny_checkpoint(family, **SHAPE | LAYOUTS[family])
    model, ids = load(checkpoint, dtype), some_ids(checkpoint)
    assert relative_error(load_model("model.gguf"), model, ids) < 0.15
    assert relative_error(checkpoint, model, ids) < (0.2 if dtype == "int8" else 0.8)


TOKENIZERS = {
    "bpe": lambda: learn_bpe([prose(), *MIXED * 9], 500),
    "superword": superwords,
    "byte": byte_tokenizer,
    "gpt2": lambda: hub_folder("openai-community/gpt2") and named_tokenizer("gpt2"),
    **{name: lambda name=name: tiktoken_like(name) for name in ("r50k_base", "cl100k_base", "o200k_base")},
    **{
        f"hub-{s}": lambda s=s: hub_tokenizer(s)
        for s in ("gpt2", "smollm", "qwen", "llama3", "prepend", "first", "gemma")
    },
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_ids(load, kind):
    tokenizer = TOKENIZERS[kind]()
    model = load(tiny_checkpoint(tokenizer=tokenizer))
    assert_same_ids(tokenizer, model)
    assert (model.token_bos(), model.token_eos()) == (tokenizer.start_id, tokenizer.end_id)


def test_superwords_are_the_same_under_the_coarser_split_of_llama_cpp(load):
    tokenizer = superwords()
    model = load(tiny_checkpoint(tokenizer=tokenizer))
    rng = random.Random(0)
    shuffled = ["".join(rng.choices(AWKWARD, k=30)) for _ in range(300)]
    for text in [prose(200, seed=1), *AWKWARD, *shuffled]:
        assert model.tokenize(text.encode()) == tokenizer.encode(text)


@pytest.mark.parametrize("model_id", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_models(load, model_id):
    checkpoint = load_huggingface(hub_folder(model_id))
    model = load(checkpoint)
    assert_same_ids(checkpoint.tokenizer, model)
    assert relative_error(checkpoint, model, torch.tensor([checkpoint.tokenizer.encode(prose(3))])) < 1e-3
    assert_same_greedy_text(checkpoint, model, 16)


def test_the_default_template_gives_the_same_prompt(load):
    checkpoint = replace(tiny_checkpoint(context=128), chat_template=DEFAULT_TEMPLATE)
    model = load(checkpoint)
    model.create_chat_completion(CONVERSATION[:4], max_tokens=1)
    prompt = ChatFormat(checkpoint.tokenizer, DEFAULT_TEMPLATE).prompt(CONVERSATION[:4])
    assert model.input_ids[: len(prompt)].tolist() == prompt


def completed(command):
    """llama-completion prints from a thread that its exit may cut short. Its timings come after the text."""
    for _ in range(10):
        result = subprocess.run(
            command, shell=isinstance(command, str), capture_output=True, stdin=subprocess.DEVNULL, timeout=60
        )
        out, err = (stream.decode(errors="replace") for stream in (result.stdout, result.stderr))
        assert result.returncode == 0, err
        if "eval time" in err:
            break
    return out, err


@pytest.mark.parametrize("family", ["modern", "gpt2"])
@pytest.mark.parametrize("context", [8, 64])
def test_the_printed_command_runs(family, context, tmp_path):
    if not shutil.which("llama-completion"):
        pytest.skip("llama.cpp's programs are not on the PATH")
    checkpoint, out = tiny_checkpoint(family, **SHAPE | {"context": context}), tmp_path / "my model.gguf"
    export_gguf(checkpoint, out)
    assert completed(llama_cpp_command(checkpoint, out))[0].startswith("The")


def test_an_answer_stops_at_the_token_that_the_model_ends_with(load):
    reply = load(ending_with_its_own_token()).create_chat_completion(CONVERSATION[1:2], max_tokens=9)
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (
        ANSWER,
        "stop",
    )


def test_llama_cpp_takes_the_models_own_settings_as_its_defaults(tmp_path):
    if not shutil.which("llama-completion"):
        pytest.skip("llama.cpp's programs are not on the PATH")
    own = {"temperature": 0.4, "top_k": 30, "top_p": 0.85, "repetition_penalty": 1.15}
    export_gguf(replace(ending_with_its_own_token(), generate=own), tmp_path / "a.gguf")
    command = ["llama-completion", "-m", "a.gguf", "--jinja", "-st", "-p", "Hello", "-n", "9", "-t", "1"]
    out, err = completed(command)
    assert f"{ANSWER} [end of text]" in out
    for setting in ("temp = 0.400", "top_k = 30", "top_p = 0.850", "repeat_penalty = 1.150", "last_n = 256"):
        assert setting in err
