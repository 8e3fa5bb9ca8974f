import dataclasses

import pytest
import torch

from gptcli.inspect.model_summary import ModelSummary
from gptcli.model.architecture import FAMILIES
from gptcli.model.future import FutureHeads
from gptcli.quantization.quantize import quantize_checkpoint
from tests.support import tiny_checkpoint


def counts(found):
    return {part.name: part.parameters for part in found.parts}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_add_up_to_the_module(family):
    checkpoint = tiny_checkpoint(family)
    found, module = ModelSummary(checkpoint), checkpoint.build_module()
    assert found.parameters == sum(weight.numel() for weight in module.parameters())
    assert counts(found)["MLP"] == 2 * sum(weight.numel() for weight in module.blocks[0].mlp.parameters())
    assert counts(found)["head"] == (0 if family == "gpt2" else 320 * 32)
    assert found.stored_bytes == found.weight_bytes["f32"] == 4 * found.parameters


def test_memory_is_what_quantising_and_the_cache_really_take():
    checkpoint = tiny_checkpoint(layers=4)
    plain = ModelSummary(checkpoint)
    int8, int4 = (ModelSummary(quantize_checkpoint(checkpoint, kind)) for kind in ("int8", "int4"))
    assert counts(plain) == counts(int8) == counts(int4)
    assert (int8.stored_as, int8.stored_bytes) == ("int8", plain.weight_bytes["int8"])
    assert int4.stored_bytes == pytest.approx(plain.weight_bytes["int4"], rel=0.02)  # one layer

    cache = checkpoint.build_module().new_cache(1, 9).states["attention"]  # and one spare position
    assert 10 * plain.kv_bytes_per_token == cache.keys.nbytes + cache.values.nbytes


def test_future_token_heads_are_a_part_of_their_own():
    checkpoint = tiny_checkpoint()
    future = FutureHeads(checkpoint.arch, 2)
    found = ModelSummary(dataclasses.replace(checkpoint, future=future.state_dict()))
    size = sum(tensor.numel() for tensor in future.parameters())
    assert counts(found) == counts(ModelSummary(checkpoint)) | {"future-token heads": size}
    assert found.parameters == ModelSummary(checkpoint).parameters
    assert sum(map(found.share, found.parts)) == pytest.approx(1)
    assert found.stored_bytes == found.weight_bytes["f32"]
    assert dict(found.memory)["future-token heads"] >= 4 * size


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_picture_is_what_the_model_adds_or_turns_by(family):
    checkpoint = tiny_checkpoint(family)
    module, tokens = checkpoint.build_module(), torch.zeros(1, 32, dtype=torch.int64)
    embedded, rotation = module.embed(tokens, torch.arange(32)[None])
    used = embedded - module.embedding(tokens) if rotation is None else torch.cat(rotation, dim=-1)[:, :, 0]
    picture = ModelSummary(checkpoint).positions
    torch.testing.assert_close(picture.values, used[0].T)
    torch.testing.assert_close(picture.similarity.diagonal(), torch.ones(32))
