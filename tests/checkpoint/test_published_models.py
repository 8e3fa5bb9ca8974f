"""Real models from the Hub, against transformers."""

import pytest
import tokenizers
import torch

from gptcli.checkpoint.huggingface import load_huggingface
from gptcli.export.huggingface import export_huggingface
from gptcli.tokenizer.chat import ChatFormat
from tests.pretrained import CONVERSATION, MIXED, our_logits
from tests.support import hub_folder, prose

pytestmark = pytest.mark.slow

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", INSTRUCT]
MODELS += ["ibm-granite/granite-4.0-350m", "LiquidAI/LFM2-350M"]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def assert_same_model(transformers, checkpoint, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    as_published = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for text in MIXED:
        ids = checkpoint.tokenizer.prompt_prefix + checkpoint.tokenizer.encode(text)
        assert ids == as_published(text).input_ids
        # AutoTokenizer drops SmolLM2's split before each digit, which shows in " ½".
        assert "½" in text or ids == tokenizer(text).input_ids
    assert checkpoint.tokenizer.start_id == tokenizer.bos_token_id
    assert checkpoint.tokenizer.end_id == tokenizer.eos_token_id
    if checkpoint.chat_template:
        for messages in (CONVERSATION[:4], CONVERSATION[1:2]):
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert ChatFormat(checkpoint.tokenizer, checkpoint.chat_template).prompt(messages) == prompt
    ids = torch.tensor([checkpoint.tokenizer.encode(prose(6))])
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits
    torch.testing.assert_close(our_logits(checkpoint, ids), theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("model_id", MODELS)
def test_import(transformers, model_id, caplog):
    folder = hub_folder(model_id)
    checkpoint = load_huggingface(model_id)
    assert not [record for record in caplog.records if record.name == "gptcli"]
    assert_same_model(transformers, checkpoint, folder)


@pytest.mark.parametrize(("model_id", "dtype"), [("distilbert/distilgpt2", "f32"), (INSTRUCT, "bf16")])
def test_export(transformers, model_id, dtype, tmp_path):
    checkpoint = load_huggingface(hub_folder(model_id))
    export_huggingface(checkpoint, tmp_path / "out", dtype)
    assert_same_model(transformers, checkpoint, tmp_path / "out")


def test_smollm_starts_from_bos_follows_its_tokenizer_json_and_lacks_some_bytes(caplog):
    folder = hub_folder(INSTRUCT)
    tokenizer = load_huggingface(folder).tokenizer
    assert (tokenizer.start_id, tokenizer.end_id) == (1, 2)
    text = prose(1000) + "a  1\n\n2"
    assert (
        tokenizer.encode(text)
        == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    )
    assert tokenizer.decode(tokenizer.encode("a\x04b")) == "ab"
    assert "U+0004" in caplog.text
