"""Run each guide's commands, taken from its page, and check that they print lines like those that it shows.

In a `console` block, `$ ` starts a command, and the lines after it are its output. `...` stands for any text.
A command must succeed, unless `echo $?` follows and shows its status. A `diff` block is applied to a copy of
the package, which then runs the later commands. So is a `python` block that starts with its file's path.

To be quick, the files and the Hub model that a guide names are stand-ins, and `--steps` is cut to a tenth.
So numbers may differ from the page's, and a sample is only checked for how it was prompted.
"""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gptcli.checkpoint.format import save_checkpoint
from gptcli.export.huggingface import export_huggingface
from tests.conftest import Finished
from tests.support import FIND_THE_COPY, ROOT, RUN_THE_COPY, prose, tiny_checkpoint

GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe helpful.<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page)


def commands(block):
    """Each command's words, and the lines shown after it."""
    entries = [entry.splitlines() for entry in re.split(r"(?m)^\$ ", block)[1:]]
    return [(shlex.split(command), shown) for command, *shown in entries]


def shrunk(words):
    pairs = zip(["", *words], words, strict=False)
    return [str(max(int(word) // 10, 2)) if flag == "--steps" else word for flag, word in pairs]


def shape(line):
    """The line without what depends on the input: numbers with their units and plurals, and the best mark."""
    line = re.sub(r"(?<![\w.])[-+]?\d+(?:[,.]\d+)*(?:e-\d+)?(?: [kMG]?B\b)?", "#", line.removesuffix(" *"))
    line = re.sub(r"(# [a-z]+)s\b", r"\1", line.replace("under #", "#"))
    line = re.sub(r"^(model +)lfm2,", r"\1modern,", line)  # the budget decides between these
    return " ".join(re.sub(r"\bxz\b", "bzip2", line).split())


def not_printed(shown, printed):
    shapes = [shape(line) for line in printed.splitlines()]
    patterns = {line: ".*".join(map(re.escape, shape(line).split("..."))) for line in shown if line}
    return [line for line, pattern in patterns.items() if not any(re.fullmatch(pattern, s) for s in shapes)]


def edit_the_copy(kind, text):
    """Apply a block to the copy of the package, if it is an edit. Returns whether it is."""
    if kind != "diff" and not text.startswith("# gptcli/"):
        return False
    if not Path("gptcli").exists():
        shutil.copytree(ROOT / "gptcli", "gptcli")
    header, *lines = text.splitlines()
    file = Path(header.split()[1])
    if kind == "diff":
        apply_diff(file, lines)
    else:
        file.write_text(text, encoding="utf-8")
    return True


def apply_diff(file, lines):
    before = "\n".join(line[1:] for line in lines if not line.startswith("+"))
    after = "\n".join(line[1:] for line in lines if not line.startswith("-"))
    source = file.read_text(encoding="utf-8")
    assert source.count(before) == 1, f"{file} no longer has the lines that the guide edits"
    file.write_text(source.replace(before, after), encoding="utf-8")


def run_the_copy(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", RUN_THE_COPY, *arguments], capture_output=True, encoding="utf-8"
    )
    return Finished(done.returncode, done.stdout, done.stderr)


def make_stand_ins(page):
    shutil.copytree(ROOT / "data", "data")
    for name in ("shakespeare.txt", "corpus.txt"):
        Path(name).write_text(prose(5000), encoding="utf-8")  # enough for a confidence interval
    if "tickets.csv" in page:
        make_tickets()
    if "checks.py" in page:
        (code,) = (text for kind, text in blocks(page) if text.startswith("# checks.py"))
        # A random model seldom finishes a sentence, so the stand-in forbids a letter.
        Path("checks.py").write_text(re.sub(r"float\(.*\)", 'float("q" not in text)', code), encoding="utf-8")
        for name, count in (("prompts.jsonl", 40), ("test.jsonl", 9)):
            Path(name).write_text(
                "".join(f'{{"prompt": "{name} {n}"}}\n' for n in range(count)), encoding="utf-8"
            )
    if HUB_MODEL in page:  # a folder of that name takes the place of the Hub's model
        export_huggingface(
            replace(tiny_checkpoint("llama", context=512), chat_template=CHATML), Path(HUB_MODEL)
        )
        for file in Path(HUB_MODEL).glob("*.json"):
            file.write_bytes(file.read_bytes().replace(b"<|endoftext|>", b"<|im_end|>"))


def make_tickets():
    """Tables that a tiny model can learn, and a stand-in for the base model."""
    export_huggingface(tiny_checkpoint("llama", context=512), Path(HUB_MODEL.removesuffix("-Instruct")))
    texts = {
        "card_arrival": "My card has not come",
        "card_delivery_estimate": "How long does it take?",
        "exchange_rate": "The rate is 5",
        "lost_or_stolen_card": "It was stolen!",
        "request_refund": "I want my money back",
    }
    rows = [f"{n},{n} {text},{label}" for n in range(100) for label, text in texts.items()]
    for name, lines in (("tickets.csv", rows), ("test.csv", rows[:50])):
        Path(name).write_text("\n".join(["id,text,category", *lines]), encoding="utf-8")
    Path("new.csv").write_text("id,text\n1,Where is it?\n2,Hello\n", encoding="utf-8")


def check_block(block, gptcli):
    entries = commands(block)
    for (words, shown), (next_words, next_shown) in zip(entries, [*entries[1:], ([], [])], strict=True):
        if words == ["echo", "$?"]:
            continue
        if words[0] == "python":
            subprocess.run([sys.executable, ROOT / words[1], *words[2:]], check=True)
            continue
        if words[0] == "head":
            assert Path(words[-1]).read_text(encoding="utf-8").splitlines()[: int(words[2])] == shown
            continue
        assert words[0] == "gptcli"
        done = gptcli(*shrunk(words[1:]))
        printed = f"{done.err}\n{done.out}"
        assert done.status == (int(next_shown[0]) if next_words == ["echo", "$?"] else 0), (words, printed)
        if words[1] == "generate" and "--json" not in words:
            is_chat = shown[0].startswith("Using the model's own settings: chat")
            assert shown[0] in done.err if is_chat else done.out.startswith(words[2])
            assert done.out.endswith("\n")
        else:
            assert not_printed(shown, printed) == [], f"{shlex.join(words)} printed:\n{printed}"


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs_as_shown(guide, cli):
    page = guide.read_text(encoding="utf-8")
    assert "```console\n$ gptcli" in page
    make_stand_ins(page)
    gptcli = cli
    for kind, text in blocks(page):
        if edit_the_copy(kind, text):
            gptcli = run_the_copy
        elif kind == "console":
            check_block(text, gptcli)


WITH_THE_MIXER = """
import logging, signal, gptcli
from pathlib import Path
from gptcli.checkpoint.format import load_checkpoint

warnings = []
logging.getLogger("gptcli").addFilter(lambda record: warnings.append(record.getMessage()))
assert gptcli.load("stock", device="cpu").generate("The", max_tokens=2)[0].engine == "native"
assert "torch" not in sys.modules and not warnings
import torch

def train(out, mixers=None, **options):
    config = {"model": {"mixers": mixers}} if mixers else {}
    return gptcli.train("shakespeare.txt", config=config, steps=30, device="cpu", out=out, **options)

assert train("attention").engine == "native" and not any("slower" in text for text in warnings)

def interrupt(event):
    if isinstance(event, gptcli.Stepped) and event.step == 13:
        signal.raise_signal(signal.SIGINT)

train("unbroken", ["conv", "attention"])
try:
    train("resumed", ["conv", "attention"], on_event=interrupt)
    sys.exit("The run was not interrupted.")
except gptcli.Interrupted:
    gptcli.train(resume="resumed")
ends = [load_checkpoint(max(Path(run, "checkpoints").glob("step-*"))) for run in ("unbroken", "resumed")]
torch.testing.assert_close(dict(ends[0].weights), dict(ends[1].weights), rtol=0, atol=0)
assert ends[0].weights["blocks.0.conv.out.weight"].any() and list(ends[0].edits) == ["mixers/conv.py"]

model = gptcli.load("resumed", device="cpu")
for options in ({}, {"draft": "lookup"}, {"beams": 2}):
    (sample,) = model.generate("The miller", temperature=0, max_tokens=12, heal=False, **options)
    ids = torch.tensor(model.tokenizer.encode_prompt("The miller") + sample.token_ids)
    uncached = model.module(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])[-12:, 0]
    torch.testing.assert_close(torch.tensor(sample.logprobs), uncached, rtol=0, atol=1e-4)
assert any("slower" in text for text in warnings)
assert not any("reads the whole text again" in text for text in warnings)  # so the cache was in use
"""


def test_the_guides_mixer_resumes_exactly_and_caches_rightly_and_slows_no_other_model():
    pytest.importorskip("gptcli.kernels._inference", reason="the native engine is not built")
    page = (ROOT / "docs/guides/change-the-architecture.md").read_text(encoding="utf-8")
    assert sum(edit_the_copy(*block) for block in blocks(page)) == 2
    make_stand_ins(page)
    save_checkpoint(Path("stock"), tiny_checkpoint())
    script = [sys.executable, "-c", FIND_THE_COPY + WITH_THE_MIXER]
    done = subprocess.run(script, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr


def test_the_check_of_the_stock_model_accepts_the_guides_mixer_and_no_edit():
    def record(*arguments):
        script = (ROOT / "scripts/record_stock_model.py").read_text(encoding="utf-8")
        return subprocess.run([sys.executable, "-c", FIND_THE_COPY + script, *arguments]).returncode

    shutil.copytree(ROOT / "gptcli", "gptcli", ignore=shutil.ignore_patterns("conv.py"))
    assert record() == 0
    for block in blocks((ROOT / "docs/guides/change-the-architecture.md").read_text(encoding="utf-8")):
        edit_the_copy(*block)
    assert record("--check") == 0
    Path("gptcli/model/layers.py").write_text("edited = True")
    assert record("--check") == 1


def test_a_line_may_differ_in_its_numbers_but_not_in_its_words():
    printed = "Wrote a.gguf (1.2 MB).\n1 layer, loss 3.5 *"
    assert (
        not_printed(["Wrote a.gguf (457 kB).", "2 layers, loss 1,000.25", "Wrote ...", "..."], printed) == []
    )
    wrong = ["Saved a.gguf (457 kB).", "2 layers", "2 layers, loss nan", "Saved ..."]
    assert not_printed(wrong, printed) == wrong
