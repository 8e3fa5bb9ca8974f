"""The pages, in real Chromium."""

import re
from pathlib import Path

import pytest

from tests.browser import chromium, is_in_view, open_page
from tests.inspect.made_runs import EMOJI, ODD_TEXT, WORDS, made_run
from tests.rigged import saved
from tests.support import learn_bpe, prose, tiny_checkpoint
from tests.training import tiny_runs

pytestmark = pytest.mark.slow

SHOWN = r"<script>alert(1)</script> $x$ \x1b[31m \x00 中文 {{ 7*7 }} &amp;"
PHONE = {"viewport": {"width": 390, "height": 700}}
NAME = "<img src=x>"
ALPHAS = """canvas => [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data]
    .filter((_, place) => place % 4 == 3)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page_of(cli, browser):
    def opened(*arguments, **settings):
        done = cli("inspect", *arguments, "--out", "page.html")
        assert done.status == 0, done.err
        return open_page(browser, Path("page.html").absolute().as_uri(), **settings)

    return opened


def odd_model(**changes):
    return saved(tiny_checkpoint(tokenizer=learn_bpe([ODD_TEXT * 20], 300), **changes), NAME)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["sampling", ODD_TEXT, "--temperature", "0.5,1", "--draws", "50", "--joint", "2"], SHOWN),
        (["attention", ODD_TEXT], SHOWN),
        (["tokens", ODD_TEXT], "␣中文"),
        (["model"], "token embedding"),
        (["run"], SHOWN),
    ],
)
def test_text_stays_text_on_a_narrow_window_in_light_and_dark(arguments, expected, page_of):
    model = made_run(NAME, samples=[ODD_TEXT]) if arguments == ["run"] else odd_model(context=64)
    with page_of(*arguments, "-m", model, viewport={"width": 340, "height": 700}) as page:
        assert NAME in page.inner_text("h1")
        assert expected in page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        background = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(background)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(background) != light


def test_the_attention_page_shows_the_numbers_of_the_chosen_head(cli, page_of):
    command = ["attention", "The miller", "-m", saved()]
    head = cli("inspect", *command, "--layer", "1", "--head", "2", "--json").json
    weights, scores = ([cell for row in head[name] for cell in row] for name in ("weights", "scores"))
    with page_of(*command) as page:
        page.get_by_label("layer 1, head 2").press("Enter")
        assert [page.input_value("#layer"), page.input_value("#head")] == ["1", "2"]
        for name, expected, rounding in (("weights", weights, 0.006), ("scores", scores, 0.51)):
            shown = page.locator(f"#{name} .numbers span").all_inner_texts()
            assert list(map(float, shown)) == pytest.approx(expected, abs=rounding)
        alphas = page.locator("#weights canvas").evaluate(ALPHAS)
        assert [(alpha / alphas[0]) ** 2 for alpha in alphas] == pytest.approx(weights, abs=0.02)

        page.locator("#words button").last.press("ArrowLeft")
        title = page.locator("#words button").first.get_attribute("title")
        assert float(title.split()[1]) == pytest.approx(head["weights"][-2][0], abs=0.001)
        page.locator("#scores .cells").hover(position={"x": 3, "y": 3})
        assert "(0): score" in page.inner_text("#reading")


def test_144_heads_and_a_long_text_stay_usable(page_of):
    model = saved(tiny_checkpoint("gpt2", layers=12, heads=12, kv_heads=12, head_dim=2, context=512))
    with page_of("attention", prose(40), "-m", model) as page:
        assert Path("page.html").stat().st_size < 25e6
        assert "Shown: the first 186 of" in page.inner_text("main")
        assert page.locator("#overview canvas").count() == 144
        assert page.locator("*").count() < 3000
        page.select_option("#layer", "11")
        assert page.get_by_label("layer 11, head 0").get_attribute("aria-pressed") == "true"
        page.get_by_role("radio", name="1. Scores").check()
        assert page.is_visible("#scores") and not page.is_visible("#weights")


@pytest.mark.parametrize("family", ["modern", "gpt2", "classic"])
def test_the_position_encoding_is_drawn(family, page_of):
    with page_of("model", "-m", saved(tiny_checkpoint(family))) as page:
        assert len(set(page.locator("#values").evaluate(ALPHAS))) > 20


def test_runs_overlay_and_copies_are_marked(page_of):
    copy = " ".join(WORDS[5:15])
    with page_of("run", made_run("a", samples=[f"new {copy} new"]), made_run("b", lr=0.02)) as page:
        first = page.locator(".chart").first
        assert (first.locator("polyline").count(), first.locator("circle.best").count()) == (2, 2)
        assert page.locator(".sample mark").all_inner_texts() == [copy]
        assert page.locator("#differences code").all_inner_texts() == ["train.lr"]


def reading_of(head, layer, number, row, column):
    """What `reading` should give for a cell, from a head's JSON."""
    return (layer, number, row, column, pytest.approx(head["weights"][row][column], abs=0.002))


def reading(page):
    pattern = r"Layer (\d+), head (\d+): .* \((\d+)\) → .* \((\d+)\): score \S+, weight (\S+)"
    return tuple(map(float, re.fullmatch(pattern, page.inner_text("#reading")).groups()))


def test_a_tap_reads_a_cell_and_the_readout_follows_the_head(cli, page_of):
    command = ["attention", "The miller took the ferry", "-m", saved()]
    first, other = (cli("inspect", *command, "--layer", n, "--head", n, "--json").json for n in "01")
    with page_of(*command, viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True) as page:
        cells = page.locator("#weights .cells")
        side = cells.bounding_box()["width"] / len(first["weights"])
        cells.tap(position={"x": 1.5 * side, "y": 3.5 * side})
        assert reading(page) == reading_of(first, 0, 0, 3, 1)
        assert is_in_view(page, "#reading")
        page.get_by_label("layer 1, head 1").tap()
        assert reading(page) == reading_of(other, 1, 1, 3, 1)


def test_a_grid_is_one_stop_for_tab_and_the_arrow_keys_move_in_it(cli, page_of):
    model = saved(tiny_checkpoint("gpt2", layers=12, heads=12, kv_heads=12, head_dim=2))
    command = ["attention", "The miller took the ferry", "-m", model]
    head = cli("inspect", *command, "--layer", "2", "--head", "10", "--json").json
    with page_of(*command) as page:
        for key in ["Tab", "ArrowDown", "ArrowDown", "End", "ArrowLeft"]:
            page.keyboard.press(key)
        assert page.evaluate("document.activeElement.ariaLabel") == "layer 2, head 10"
        stops = []
        for _ in range(6):
            page.keyboard.press("Tab")
            stops.append(page.evaluate("document.activeElement.closest('[id]').id"))
        assert stops == ["layer", "head", "words", "scores", "masked", "weights"]
        for key in ["Home", "ArrowUp", "ArrowRight"]:
            page.keyboard.press(key)
        assert reading(page) == reading_of(head, 2, 10, len(head["weights"]) - 2, 1)


def test_runs_with_different_vocabularies_are_compared_in_bits_per_byte(page_of):
    text = tiny_runs.text_file(sentences=400)
    small = tiny_runs.train("small", text, steps=20)
    large = tiny_runs.train("large", text, steps=20, tokenizer={"kind": "bpe", "vocab_size": 400})
    assert small.val_loss < large.val_loss and small.val_bits_per_byte > large.val_bits_per_byte
    with page_of("run", "small", "large") as page:
        rows = [row.split("\t") for row in page.locator("#summary tr:has-text('loss')").all_inner_texts()]
        assert len(rows) == 2
        assert all("bits/byte" in name and float(worse) > float(better) for name, worse, better in rows)
        assert rows[1][1:] == [f"{run.val_bits_per_byte:.4f}" for run in (small, large)]
        assert page.inner_text("#verdict").startswith("large is better")


def test_the_data_page_shows_the_answer_of_a_long_chat_its_emoji_and_its_count(page_of):
    answer = " ".join(EMOJI)
    name = tiny_runs.records_file({"question": f"{n}\n" * 20, "answer": answer} for n in range(30))
    with page_of("data", name, **PHONE) as page:
        page.locator(".sample").last.evaluate("sample => sample.scrollIntoView()")
        assert is_in_view(page, ".sample mark")
        assert page.locator(".sample mark").last.inner_text().startswith(answer)
        assert page.inner_text("#examples h2") == "The first 20 of 30 examples"
    with page_of("data", name, "--limit", "99") as page:
        assert page.inner_text("#examples h2") == "All 30 examples"


def test_the_end_of_a_long_sample_or_prompt_is_in_view(page_of):
    copy = " ".join(WORDS[5:15])
    with page_of("run", made_run(samples=["new\n" * 20 + copy])) as page:
        page.locator(".sample").evaluate("sample => sample.scrollIntoView()")
        assert is_in_view(page, ".sample mark")
    with page_of("sampling", "line\n" * 20, "-m", saved(tiny_checkpoint(context=128))) as page:
        box, text = (page.locator(name).bounding_box() for name in (".prompt", "pre"))
        assert text["height"] > box["height"]
        assert text["y"] + text["height"] == pytest.approx(box["y"] + box["height"], abs=4)


@pytest.mark.parametrize("subject", ["sampling", "attention", "run"])
def test_an_emoji_is_itself_on_every_page(subject, page_of):
    text = " ".join(EMOJI)
    arguments = [made_run(samples=[text])] if subject == "run" else [text, "-m", odd_model(context=128)]
    with page_of(subject, *arguments) as page:
        assert page.inner_text("pre") == text


def test_the_menus_and_the_maps_agree_after_back(cli, page_of):
    command = ["attention", prose(2), "-m", saved(tiny_checkpoint(context=128))]
    head = cli("inspect", *command, "--layer", "1", "--head", "2", "--json").json
    with page_of(*command) as page:
        page.select_option("#layer", "1")
        page.select_option("#head", "2")
        page.get_by_role("radio", name="1. Scores").check()
        page.goto("about:blank")
        page.go_back()
        assert [page.input_value("#layer"), page.input_value("#head")] == ["1", "2"]
        *_, row, column, _ = shown = reading(page)
        assert shown == reading_of(head, 1, 2, int(row), int(column))
        assert page.get_by_label("layer 1, head 2").get_attribute("aria-pressed") == "true"
        assert page.is_checked("[value=scores]") and page.is_visible("#scores")


@pytest.mark.parametrize("subject", ["attention", "sampling"])
def test_a_page_says_that_its_prompt_was_cut(subject, page_of):
    with page_of(subject, "#" * 60 + "%" * 32, "-m", saved()) as page:
        assert re.search(r"has 9\d tokens. It is cut to the last 32", page.inner_text("main"))
        assert subject == "sampling" or page.inner_text(".prompt") == "…" + "%" * 32


@pytest.mark.parametrize("subject", ["run", "sampling", "attention", "model", "tokens"])
def test_the_names_of_rows_stay_in_view_in_a_wide_table(subject, page_of):
    long = "abcdefghij" * 6
    model = saved(tiny_checkpoint(tokenizer=learn_bpe([f"{long} "] * 20, 300), heads=8, kv_heads=8))
    arguments = {
        "run": [made_run(f"runs/a-long-name-for-run-{n}", lr=0.01 * n) for n in range(1, 6)],
        "sampling": [long, "--top-k", "5", "--joint", "3", "-m", model],
        "model": ["-m", model],
    }.get(subject, [long, "-m", model])
    measure = """boxes => boxes.filter((box) => box.scrollWidth > box.clientWidth).flatMap((box) => {
        box.scrollLeft = box.scrollWidth;
        const edge = box.getBoundingClientRect().left;
        return [...box.querySelectorAll("tr > :first-child")].map((cell) => {
            const { left, right } = cell.getBoundingClientRect();
            return [left - edge, right - edge, cell.scrollWidth - cell.clientWidth];
        });
    })"""
    with page_of(subject, *arguments, **PHONE) as page:
        cells = page.locator(".scroll").evaluate_all(measure)
        assert cells and all(abs(left) < 1 and right < 180 and not hidden for left, right, hidden in cells)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
