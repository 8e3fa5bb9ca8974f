from pathlib import Path

import pytest

from gptcli.checkpoint.format import WEIGHTS, save_checkpoint
from tests.browser import chromium, open_page
from tests.data.files import INPUTS, write, write_records
from tests.pretrained import CHAT_TEMPLATE, hub_tokenizer
from tests.support import tiny_checkpoint


@pytest.fixture
def model():
    """With its weights gone, which must not matter."""
    checkpoint = tiny_checkpoint(tokenizer=hub_tokenizer("qwen"))
    checkpoint.chat_template = CHAT_TEMPLATE
    save_checkpoint(Path("model"), checkpoint)
    Path("model", WEIGHTS).unlink()
    return "model"


def test_json_has_each_example_in_file_order_and_then_the_counts(cli, model):
    name = write_records(
        "a.jsonl",
        *({"question": "q", "answer": answer, "id": 1} for answer in ("b", "a", "b", " ", "x " * 50)),
        {"messages": [{"role": "user", "content": "q"}]},
    )
    *examples, counts = cli("inspect", "data", name, "-m", model, "--json").json_lines
    prompt = "<s>user\nq<|end|>\n<s>assistant\n"
    tokens = 3 + sum(len(hub_tokenizer("qwen").encode(text)) for text in ("user\nq", "\n", "assistant\n"))
    assert examples[0] == {
        "index": 0,
        "text": f"{prompt}b<|end|>\n",
        "scored": ["b<|end|>"],
        "tokens": tokens + 3,
        "scored_tokens": 2,
    }
    assert [example["scored"][0][0] for example in examples] == list("bab")
    expected = {
        "examples": 3,
        "left_out": {"with a blank answer": 1, "with no answer": 1, "too long for the context": 1},
        "ignored_fields": {"id": 4},
        "duplicates": 1,
        "context": 32,
        "longer_than_context": 1,
        "tokens": sum(example["tokens"] for example in examples),
    }
    assert counts | expected == counts
    assert cli("inspect", "data", name, "-m", model, "--json", "--limit", 1).json_lines == [
        examples[0],
        counts,
    ]


@pytest.mark.parametrize(("flags", "expected"), [((), (819, 0)), (("--context", 600), (600, 2))])
def test_lengths_are_compared_with_the_window_that_training_would_use(cli, flags, expected):
    save_checkpoint(Path("long"), tiny_checkpoint(context=4096))
    name = write_records("a.jsonl", *({"question": f"{n} " * 400, "answer": "a"} for n in range(2)))
    counts = cli("inspect", "data", name, "-m", "long", "--json", *flags).json
    assert (counts["context"], counts["longer_than_context"]) == expected


def test_the_terminal_marks_what_is_scored_on_both_sides_of_a_pair(cli):
    out = cli("inspect", "data", INPUTS / "preferences.jsonl", "--limit", 1).out
    assert "pair 0, chosen: 65 tokens, 13 scored" in out and "⟦It is green.<|endoftext|>⟧" in out
    assert "pair 0, rejected" in out and "⟦Go away.<|endoftext|>⟧" in out
    assert "pair 1" not in out and "pairs 3" in " ".join(out.split())


def test_documents_their_overlap_and_their_control_tokens(cli):
    write("a.txt", "one <|endoftext|> two")
    shown = cli("inspect", "data", "a.txt", "--val", write("b.txt", "one <|endoftext|> two"), "--json")
    assert shown.json_lines[0]["tokens"] == 21 and shown.json["validation_overlap"] == 1
    assert "data.control_tokens" in shown.err
    shown = cli("inspect", "data", "a.txt", "--set", "data.control_tokens=true", "--json")
    assert shown.json_lines[0]["tokens"] == 9 and not shown.json["warnings"]


def test_data_too_small_to_train_on_is_still_shown_and_broken_data_is_not(cli):
    shown = cli("inspect", "data", "-", "--json", stdin=b'{"question": "q", "answer": "a"}')
    assert shown.json["examples"] == 1 and "Training would be refused" in shown.err
    broken = cli("inspect", "data", write("a.jsonl", '{"text": "a"}\n{"text"'), "--json")
    assert (broken.status, broken.out) == (2, "") and "a.jsonl, line 2" in broken.err


def test_the_page_marks_the_answers_and_keeps_text_as_text(cli):
    answer = "<script>alert(1)</script>"
    name = write_records("a.jsonl", *({"question": f"<b>{n}", "answer": answer} for n in range(2)))
    assert cli("inspect", "data", name, "--out", "a.html").status == 0
    with chromium() as browser, open_page(browser, Path("a.html").resolve().as_uri()) as page:
        assert page.locator("pre mark").all_inner_texts() == [f"{answer}<|endoftext|>"] * 2
        assert "<b>1" in page.inner_text("#examples")
