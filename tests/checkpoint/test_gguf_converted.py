"""Loading the files that llama.cpp's own converter and quantiser wrote, against llama.cpp's results."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gptcli
from gptcli.checkpoint.gguf import vocabulary
from gptcli.checkpoint.gguf.header import read_header
from gptcli.checkpoint.locating import load_model
from gptcli.engines.base import Feed
from gptcli.export.huggingface import export_huggingface
from gptcli.tokenizer.huggingface import HubTokenizer
from tests.checkpoint.gguf_files import LAYOUTS, portable
from tests.pretrained import MIXED, edit_json, our_logits, some_ids
from tests.support import hub_folder, shared_file

pytestmark = pytest.mark.slow

# The converter knows published tokenizers by a hash, so it has to be told the split of a tiny one.
_WITH_TINY_TOKENIZER = """
import runpy, sys
from pathlib import Path
sys.argv.pop(0)
sys.path.insert(0, str(Path(sys.argv[0]).parent))
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "smollm"
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# What only published configs have: keys that the converter asks for, and Granite's other scalars.
_SCALARS = {"residual_multiplier": 0.3, "logits_scaling": 4.0}
_MAMBA = {"mamba_n_groups": 1, "mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 16, "mamba_n_heads": 2}
_AS_PUBLISHED = {
    "gpt2": {"n_ctx": 256},
    "qwen2": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "granite": _SCALARS,
    "granite4": _SCALARS | _MAMBA,
    "qwen3_5": {"mtp_num_hidden_layers": 1},
}


def program(name):
    return Path(shutil.which(name) or pytest.skip(f"{name} is not on the PATH: use scripts/checks/gguf.sh"))


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]


def llama(path, context=256, **options):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    threads = {"n_threads": 1, "n_threads_batch": 1}
    return llama_cpp.Llama(str(path), n_ctx=context, logits_all=True, verbose=False, **threads, **options)


def their_logits(model, ids):
    model.reset()
    model.eval(ids)
    return torch.tensor(model.scores[: len(ids)])


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_converted_model_has_the_logits_of_its_source(family):
    converter = program("convert_hf_to_gguf.py")
    # The converter assumes GPT-2's usual MLP and 32 rotary pairs for Qwen3.5, and may add a token.
    sizes = {"vocab_size": 512, "mlp_width": 256} | ({"head_dim": 32} if family == "qwen3_5" else {})
    if family == "gemma3":  # it drops Gemma's rows of padding but keeps their tokens, which llama.cpp refuses
        del sizes["vocab_size"]
    export_huggingface(portable(family, **sizes), Path("hf"), "f32")
    edit_json(Path("hf/config.json"), **_AS_PUBLISHED.get(family, {}))
    run(
        sys.executable, "-c", _WITH_TINY_TOKENIZER, converter, "hf", "--outtype", "f32", "--outfile", "a.gguf"
    )
    source, found = load_model("hf"), load_model("a.gguf")
    ids = some_ids(portable(), 150)
    logits = our_logits(found, ids)[0]
    for expected in (
        our_logits(source, ids)[0],
        their_logits(llama("a.gguf", type_k=0, type_v=0), ids[0].tolist()),
    ):
        assert (logits - expected).norm() < 2e-3 * expected.norm()
    assert [found.tokenizer.encode(text) for text in MIXED] == [source.tokenizer.encode(t) for t in MIXED]


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "refact"])
def test_published_vocabularies_give_llama_cpps_ids(name):
    path = program("convert_hf_to_gguf.py").parent / "models" / f"ggml-vocab-{name}.gguf"
    metadata = read_header(path).metadata
    definition = json.dumps(vocabulary.definition(metadata, sys.maxsize))
    ours, theirs = HubTokenizer(definition, vocabulary.named_tokens(metadata)), llama(path, vocab_only=True)
    cases = Path(f"{path}.inp").read_text(encoding="utf-8").split("\n__ggml_vocab_test__\n")
    for text in [*MIXED, *cases, shared_file("wikitext2_test.txt").read_text(encoding="utf-8")[:20_000]]:
        assert ours.prompt_prefix + ours.encode(text) == theirs.tokenize(text.encode())


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "f16.gguf"
    converter, folder = program("convert_hf_to_gguf.py"), hub_folder("HuggingFaceTB/SmolLM2-135M")
    run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", out)
    return out


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_a_quantised_smollm2_has_llama_cpps_loss_and_about_its_size(smollm, kind):
    text = shared_file("wikitext2_test.txt").read_text(encoding="utf-8")[:30_000]
    run(program("llama-quantize"), smollm, "a.gguf", kind, 1)
    loaded, theirs = gptcli.load("a.gguf", engine="native", threads=1)._loaded, llama("a.gguf", 512)
    ids = loaded.tokenizer.encode(text)
    assert ids == theirs.tokenize(text.encode())
    losses = []
    for window in torch.tensor(ids[:4096]).view(-1, 512):
        ours = loaded.engine.forward(loaded.engine.new_cache(1, 512), [Feed(0, 0, window.tolist(), 512)])
        both = (torch.from_numpy(ours), their_logits(theirs, window.tolist()))
        losses.append([torch.nn.functional.cross_entropy(logits[:-1], window[1:]) for logits in both])
    our_loss, their_loss = np.mean(losses, axis=0)
    size = sum(array.nbytes for array in loaded.checkpoint.weights.values()) / Path("a.gguf").stat().st_size
    print(f"{kind}: loss {our_loss:.4f}, llama.cpp's {their_loss:.4f}; {size:.2f} times the file's size")
    assert abs(our_loss - their_loss) < 0.02 and size < 1.25
