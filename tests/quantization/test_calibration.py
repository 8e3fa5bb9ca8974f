"""GPTQ, and the text and statistics that it works from."""

from pathlib import Path

import pytest
import torch

from gptcli.checkpoint.format import load_checkpoint
from gptcli.quantization.calibration import LayerStatistics, calibrate
from gptcli.quantization.quantize import calibration_windows, quantize_checkpoint
from gptcli.quantization.rounding import Hessian, round_with_feedback
from tests.quantization.test_quantize import normal, rounded, same_weights
from tests.rigged import saved
from tests.support import ALL_FAMILIES, prose, tiny_checkpoint


def correlated(tokens, columns, seed):
    """Inputs that mostly vary in eight directions."""
    return normal(tokens, 8, seed=seed) @ normal(8, columns, seed=9) + 0.3 * normal(
        tokens, columns, seed=seed + 1
    )


def test_the_rounding_is_that_of_the_gptq_paper():
    matrix, steps, x = (
        normal(5, 150).double(),
        0.3 + normal(5, 150, seed=1).abs().double(),
        correlated(400, 150, 2),
    )
    hessian = Hessian.of(x.T.cov().double(), torch.ones(150))
    factor = hessian.feedback.T * hessian.spread[hessian.order]
    inverse = (factor @ factor.T).inverse()
    remaining, expected = matrix[:, hessian.order], torch.empty_like(matrix)
    for j, column in enumerate(hessian.order):
        expected[:, column] = (remaining[:, j] / steps[:, column]).round().clamp(-8, 7)
        error = remaining[:, j] - expected[:, column] * steps[:, column]
        remaining -= error.outer(inverse[j] / inverse[j, j])
        inverse = inverse - inverse[j].outer(inverse[j] / inverse[j, j])
    assert torch.equal(round_with_feedback(matrix, steps, hessian, 4), expected)


@pytest.mark.parametrize(("bits", "columns"), [(4, 150), (8, 150), (5, 808)])  # the last, in steps of 8
def test_compensation_halves_the_error_on_inputs_that_it_has_not_seen(bits, columns):
    matrix, unseen = normal(37, columns), correlated(200, columns, 5)
    statistics = LayerStatistics.with_covariance(correlated(600, columns, 2).split(200))

    def error(inputs):
        return (rounded(matrix, inputs, bits)(unseen) - unseen @ matrix.T).norm()

    assert error(statistics) < 0.5 * error(statistics._replace(covariance=None))


@pytest.mark.parametrize("x", [torch.zeros(4, 40), torch.ones(1, 40), normal(3, 1) * torch.ones(40)])
def test_inputs_without_variety_leave_the_weights_close(x):
    matrix = normal(20, 40)
    layer = rounded(matrix, LayerStatistics.with_covariance([x]), 4)
    assert (layer.read_rows(torch.arange(20)) - matrix).norm() < 0.12 * matrix.norm()


def test_a_wide_covariance_is_whole():
    x = correlated(300, 800, 2)
    expected = x.T.cov()
    assert (
        LayerStatistics.with_covariance(x.split(100)).covariance - expected
    ).norm() < 0.02 * expected.norm()


def test_a_massive_first_token_does_not_drown_the_others():
    x = normal(500, 16)
    x[0, 3] = 1e4
    found = LayerStatistics.with_covariance([x])
    assert found.mean.abs().max() < 0.2 and found.spread[3] == pytest.approx(1e4 / 1024)
    x[0, 3] = 1e3
    assert 1.2 < LayerStatistics.with_covariance([x]).spread[3] < 1.5


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_block_by_block_sees_the_inputs_of_a_whole_pass(family):
    checkpoint, windows = tiny_checkpoint(family), torch.arange(96).view(3, 32)
    found = calibrate(checkpoint, windows, lambda _, inputs: inputs.covariance)
    module, seen = checkpoint.build_module().requires_grad_(False), []
    module.blocks[1].mlp.down.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    hidden = module.hidden(windows)
    for name, inputs in (("blocks.1.mlp.down", seen), ("head" if module.head else "embedding", hidden)):
        expected = LayerStatistics.with_covariance(inputs).covariance
        assert (found[name] - expected).norm() < 0.05 * expected.norm()


def test_the_users_text_serves_that_text_best():
    checkpoint, text = tiny_checkpoint("llama"), "The miller paints the river. " * 500
    Path("a.txt").write_text(text)
    tokens = torch.tensor(checkpoint.tokenizer.encode(text)[:32])[None]
    module, seen = checkpoint.build_module(), []
    with module.blocks[0].mlp.up.register_forward_hook(lambda _, x, y: seen.extend((*x, y))):
        module(tokens)

    def error(calibration):
        layer = quantize_checkpoint(checkpoint, "int4", calibration).build_module().blocks[0].mlp.up
        return (layer(seen[0]) - seen[1]).norm() * 2**layer.packing.bits  # as the text decides those too

    assert error("a.txt") < 0.8 * error(None)


def test_the_model_writes_what_a_short_text_lacks(caplog):
    checkpoint = tiny_checkpoint()
    Path("a.txt").write_text(prose(3))
    windows = calibration_windows(checkpoint, "a.txt")
    assert windows.shape == (32, 32) and "The model writes the rest" in caplog.text
    assert prose(3) in checkpoint.tokenizer.decode(windows.flatten().tolist())


def test_a_model_is_calibrated_once_and_says_so(cli):
    first = cli("generate", "The", "-m", saved(), "--quantize", "int4", "--max-tokens", 2)
    assert first.status == 0 and "Calibrating int4 on 1,024 tokens" in first.err
    second = cli("export", "-m", "model", "--format", "gptcli", "--quantize", "int4", "--out", "int4")
    assert "Calibrating" not in second.err
    assert same_weights(load_checkpoint(Path("int4")), quantize_checkpoint(tiny_checkpoint(), "int4"))


@pytest.mark.parametrize(
    ("kind", "file"), [("gptcli", "model.safetensors"), ("gguf", ""), ("ollama", "model.gguf")]
)
def test_every_int4_export_reads_the_calibration_text(cli, kind, file):
    saved(tiny_checkpoint(layers=1))
    written = []
    for seed in (0, 1):
        Path("a.txt").write_text(prose(seed=seed))
        out = Path(str(seed), "out")
        done = cli(
            "export",
            "-m",
            "model",
            "--format",
            kind,
            "--quantize",
            "int4",
            "--calibration",
            "a.txt",
            "--out",
            out,
        )
        assert done.status == 0 and "tokens of a.txt" in done.err
        written.append((out / file).read_bytes())
    assert written[0] != written[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize int8 --calibration a.txt", "is for --quantize int4"),
        ("--quantize int4 --calibration missing.txt", "missing.txt"),
        ("--quantize int4 --calibration empty.txt", "empty.txt"),
        ("--quantize int4 --calibration -", "stdin"),
    ],
)
@pytest.mark.parametrize("command", ["generate The", "export --format gguf --out out"])
def test_calibration_text_that_cannot_serve_is_refused(cli, command, flags, message):
    Path("a.txt").write_text(prose())
    Path("empty.txt").touch()
    done = cli(*command.split(), "-m", saved(), *flags.split())
    assert done.status == 2 and message in done.err
    assert not Path("out").exists()
