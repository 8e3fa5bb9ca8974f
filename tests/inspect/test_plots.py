import warnings
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.inspect.made_runs import ODD_TEXT, made_run
from tests.rigged import saved
from tests.support import learn_bpe, tiny_checkpoint

pytest.importorskip("matplotlib")


@pytest.fixture
def drawn(cli, caplog):
    def draw(*arguments, out="plot.svg"):
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # such as that for a missing glyph
            done = cli("inspect", *arguments, "--out", out)
        assert (done.status, done.err, caplog.text.count("matplotlib")) == (0, f"Wrote {out}\n", 0)
        if out.endswith(".svg"):
            return [text.text for text in ElementTree.parse(out).iter("{http://www.w3.org/2000/svg}text")]
        return Path(out).read_bytes()

    return draw


@pytest.fixture
def model():
    return saved(tiny_checkpoint(tokenizer=learn_bpe([f"{ODD_TEXT}\n$$\n" * 20], 300), layers=1), "$model$")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["sampling", "$x$", "--top-k", "3", "--draws", "9", "--joint", "2"], ["top-k 3", "cut", "9 draws"]),
        (["sampling", "$x$", "--temperature", "0,2"], ["temperature 0", "temperature 2", "$model$: “$x$”"]),
        (["attention", "$$\x1b"], ["layer 0, head 3", "$$", r"\x1b"]),
        (["attention", "<script>", "--layer", "0", "--head", "1"], ["<", "script", "−∞"]),
        (["model"], ["Position encoding", "token embedding"]),
        (["tokens", "$$\x00"], ["$$", r"\x00"]),
    ],
)
def test_text_stays_text(arguments, expected, drawn, model):
    texts = drawn(*arguments, "-m", model)
    assert set(expected) <= set(texts)


def test_runs_are_named_as_typed(drawn):
    assert {"_$a$", "b", "bits per byte"} <= set(drawn("run", made_run("_$a$"), made_run("b")))


def test_a_plot_names_the_better_run(drawn):
    texts = drawn("run", made_run("a"), made_run("b", val_loss=4.0, val_bits_per_byte=0.8))
    assert any(text.startswith("b is better") for text in texts)


def test_a_plot_says_that_its_text_was_cut(cli, model):
    assert cli("inspect", "attention", "#" * 99, "-m", model, "--head", "0", "--out", "a.svg").status == 0
    assert "It is cut to the last 32" in Path("a.svg").read_text(encoding="utf-8")


def test_any_character_can_be_drawn(drawn, model):
    assert drawn("attention", "中 🙂 \U000f0000 א", "-m", model, "--head", "0", out="a.PNG").startswith(
        b"\x89PNG"
    )


def test_a_character_that_no_font_has_is_spelled_out():
    from gptcli.inspect.plots.fonts import drawable

    assert drawable("é 中文", families=("DejaVu Sans",)) == r"é \u4e2d\u6587"
