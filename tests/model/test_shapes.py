"""What the native engine works out without torch, against the module itself."""

import numpy as np
import pytest
import torch

from gptcli.model import frequencies
from gptcli.model.architecture import RopeScaling
from gptcli.model.future import FutureHeads
from gptcli.model.mixers.spec import measured_spec, mixer_spec, tensor_specs
from gptcli.model.positions import inverse_frequencies, rope_tables
from gptcli.model.quantized import QuantizedTransformer
from gptcli.model.shapes import Packing, future_tensors, model_tensors
from tests.support import ALL_FAMILIES, tiny_model

ODD = {"width": 37, "heads": 6, "kv_heads": 2, "head_dim": 18, "mlp_width": 71, "vocab_size": 333}


@pytest.mark.parametrize("family", ALL_FAMILIES)
@pytest.mark.parametrize("flipped", [None, "bias", "qkv_bias", "qk_norm", "tied_head"])
def test_the_tensors_are_those_of_the_modules(family, flipped):
    module = tiny_model(family, **ODD, **{flipped: not ALL_FAMILIES[family].get(flipped)} if flipped else {})
    arch, bits = (
        module.arch,
        {"embedding": Packing(6, has_roots=True), "blocks.1.mlp.up": Packing(4, has_midpoints=True)},
    )
    assert model_tensors(arch) == tensor_specs(module)
    assert model_tensors(arch, bits) == tensor_specs(QuantizedTransformer(arch, bits))
    for mixer in arch.mixers:
        assert mixer_spec(mixer, arch)[:2] == measured_spec(mixer, arch)[:2]
    assert future_tensors(arch, 2) == tensor_specs(FutureHeads(arch, 2))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rope_theta": 1e5},
        {"rope_theta": 1e6, "head_dim": 256},
        {"rope_scaling": RopeScaling(kind="linear", factor=3), "sliding_rope_theta": 100.0},
        {"rope_scaling": RopeScaling(kind="llama3", factor=32, original_context=8192), "rope_theta": 5e5},
        {"rope_scaling": RopeScaling(kind="yarn", factor=3, original_context=2048, fast_turns=32)},
        {"positions": "sinusoidal", "width": 37},
    ],
)
def test_the_frequencies_are_torchs_to_the_last_bit_or_so(changes):
    arch = tiny_model(**{"head_dim": 64} | changes).arch
    if arch.positions == "rope":
        expected, found = rope_tables(arch), frequencies.rope_frequencies(arch).flatten()
    else:
        expected, found = (
            inverse(arch.width, 1e4) for inverse in (inverse_frequencies, frequencies.inverse_frequencies)
        )
    assert found.dtype == np.float32
    torch.testing.assert_close(torch.from_numpy(found), expected.flatten(), rtol=3e-7, atol=0)
    assert (found == expected.flatten().numpy()).mean() > 0.9
