"""Run each guide's commands, taken from its page, and check that they print lines like those that it shows.

In a `console` block, `$ ` starts a command, and the lines after it are its output. `...` stands for any text.
A command must succeed, unless `echo $?` follows and shows its status. A `diff` block is applied to a copy of
the package, which then runs the later commands.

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

from gptcli.export.huggingface import export_huggingface
from tests.conftest import Finished
from tests.support import ROOT, RUN_THE_COPY, prose, tiny_checkpoint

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
    return " ".join(re.sub(r"\bxz\b", "bzip2", line).split())


def not_printed(shown, printed):
    shapes = [shape(line) for line in printed.splitlines()]
    patterns = {line: ".*".join(map(re.escape, shape(line).split("..."))) for line in shown if line}
    return [line for line, pattern in patterns.items() if not any(re.fullmatch(pattern, s) for s in shapes)]


def apply_diff(diff):
    header, *lines = diff.splitlines()
    file = Path(header.removeprefix("--- "))
    before = "\n".join(line[1:] for line in lines if not line.startswith("+"))
    after = "\n".join(line[1:] for line in lines if not line.startswith("-"))
    shutil.copytree(ROOT / "gptcli", "gptcli")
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
    if HUB_MODEL in page:  # a folder of that name takes the place of the Hub's model
        export_huggingface(
            replace(tiny_checkpoint("llama", context=512), chat_template=CHATML), Path(HUB_MODEL)
        )
        for file in Path(HUB_MODEL).glob("*.json"):
            file.write_bytes(file.read_bytes().replace(b"<|endoftext|>", b"<|im_end|>"))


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
        if kind == "diff":
            apply_diff(text)
            gptcli = run_the_copy
        elif kind == "console":
            check_block(text, gptcli)


def test_a_line_may_differ_in_its_numbers_but_not_in_its_words():
    printed = "Wrote a.gguf (1.2 MB).\n1 layer, loss 3.5 *"
    assert (
        not_printed(["Wrote a.gguf (457 kB).", "2 layers, loss 1,000.25", "Wrote ...", "..."], printed) == []
    )
    wrong = ["Saved a.gguf (457 kB).", "2 layers", "2 layers, loss nan", "Saved ..."]
    assert not_printed(wrong, printed) == wrong
