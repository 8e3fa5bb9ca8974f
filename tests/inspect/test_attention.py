import pytest
import torch

from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError, RunError
from gptcli.inspect.attention import attention_maps
from tests.pretrained import hub_tokenizer
from tests.rigged import loaded
from tests.support import ALL_FAMILIES, hub_folder, prose, tiny_checkpoint

TEXT = "The miller crosses a narrow bridge at dawn."


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("family", ALL_FAMILIES)
@torch.no_grad()
def test_weights_times_values_give_the_fused_output(family, quantize):
    model = loaded(tiny_checkpoint(family, kv_heads=2), engine="torch", quantize=quantize, device="cpu")
    maps = attention_maps(model._loaded, TEXT * 2, SamplingConfig())
    calls = []
    for layer in maps.layers:
        model.module.blocks[layer].attention.register_forward_hook(lambda *call: calls.append(call))
    model.module(torch.tensor([[token.id for token in maps.tokens]]))

    assert len(calls) == model.module.arch.layers_with("attention") > 0
    for layer, (module, inputs, fused) in zip(maps.layers, calls, strict=True):
        _, _, values, gates = module.project(*inputs[:2])
        mixed = [maps.steps(layer, head).weights @ values[0, maps.kv_head(head)] for head in range(4)]
        mixed = mixed if gates is None else [one * gate for one, gate in zip(mixed, gates[0], strict=True)]
        torch.testing.assert_close(module.out(torch.cat(mixed, dim=-1)), fused[0], atol=1e-4, rtol=1e-4)


def test_the_mask_hides_only_the_future():
    steps = attention_maps(loaded(engine="torch")._loaded, TEXT, SamplingConfig(), 1, 3).steps(1, 3)
    past = torch.ones_like(steps.scores, dtype=torch.bool).tril()
    assert steps.scores.isfinite().all()
    assert torch.equal(steps.masked[past], steps.scores[past])
    assert steps.masked[~past].isneginf().all()
    assert not steps.weights[~past].any()


def test_a_long_text_is_cut_to_the_context_and_a_file_takes_its_start(caplog):
    model = loaded(engine="torch")
    maps = attention_maps(model._loaded, prose(12), SamplingConfig())
    assert [token.id for token in maps.tokens] == model.tokenizer.encode(prose(12))[-32:]

    torch.testing.assert_close(
        maps.for_a_file(8 * 10 * 10).steps(1, 2).weights, maps.steps(1, 2).weights[:10, :10]
    )
    assert "cut to the last 32" in caplog.text
    assert "first 10 of 32 tokens" in caplog.text


def test_a_text_that_is_cut_keeps_its_bos():
    model = loaded(tiny_checkpoint(tokenizer=hub_tokenizer("llama3")), engine="torch")
    maps, tokenizer = attention_maps(model._loaded, prose(12), SamplingConfig()), model.tokenizer
    assert [token.id for token in maps.tokens] == [tokenizer.start_id, *tokenizer.encode(prose(12))[-31:]]


@pytest.mark.parametrize(("layer", "head", "message"), [(2, None, "0 to 1"), (0, -1, "0 to 3")])
def test_a_layer_or_head_that_is_not_there_is_refused(layer, head, message):
    with pytest.raises(InputError, match=message):
        attention_maps(loaded(engine="torch")._loaded, TEXT, SamplingConfig(), layer, head)


def test_broken_weights_are_named():
    checkpoint = tiny_checkpoint()
    checkpoint.weights["blocks.0.attention.qkv.weight"][0, 0] = torch.nan
    with pytest.raises(RunError, match="weights are broken"):
        attention_maps(loaded(checkpoint, engine="torch")._loaded, TEXT, SamplingConfig())


@pytest.mark.slow
def test_gpt2_has_the_weights_that_transformers_reports():
    import transformers

    import gptcli

    folder = hub_folder("openai-community/gpt2")
    maps = attention_maps(gptcli.load(folder, engine="torch", device="cpu")._loaded, TEXT, SamplingConfig())
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    theirs = reference(torch.tensor([[token.id for token in maps.tokens]]), output_attentions=True).attentions
    ours = [maps.steps(layer, head).weights for layer in maps.layers for head in maps.heads]
    torch.testing.assert_close(torch.stack(ours), torch.cat(theirs).flatten(0, 1), atol=1e-4, rtol=1e-3)
