"""What the cases share: the options, the inputs, and the models in each format, made on first use."""

import argparse
import csv
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from measuring import measure, warm, whole
from racing import Races

T = TypeVar("T")
KINDS = {"unquantised": "F16", "int8": "Q8_0", "int4": "Q4_0"}  # and the type that each meets in llama.cpp
CHECKERS = Path(__file__).with_name("reward_rules.py")


class Bench(Races):
    def __init__(self, options: argparse.Namespace, kept: Path) -> None:
        super().__init__(options.out, options.model, options.quick)
        self.chat_model, self.large, self.ik = options.chat_model, options.large, options.ik
        self.data, self.scratch, self.kept = options.data, kept, kept
        banking = self.data / "banking77_train.csv", self.data / "banking77_test.csv", "category"
        self.train_table, self.test_table, self.label = options.table or banking
        self._numbers = itertools.count()

    def sizes(self, small: T, large: T) -> list[T]:
        return [small] if self.quick else [small, large]

    def size(self, quick: T, usual: T) -> T:
        return quick if self.quick else usual

    def new(self, suffix: str = "") -> Path:
        """A path that is not yet taken."""
        return self.scratch / f"{next(self._numbers)}{suffix}"

    def text(self, name: str, characters: int | None = None) -> str:
        return (self.data / name).read_text(encoding="utf-8")[:characters]

    def prompt(self, tokens: int) -> str:
        return warm("opening", self.model, self.text("wikitext2_test.txt", 8 * tokens), tokens)["text"]

    def records(self, name: str, count: int | None = None) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.text(name).split("\n")[:count] if line]

    def examples(self, count: int, before: str = "") -> list[dict[str, str]]:
        """Plain prompts and completions, so that no chat template comes between the two sides."""
        return [
            {"prompt": before + f"{r['instruction']}\n{r['input']}".strip() + "\n", "completion": r["output"]}
            for r in self.records("instructions.jsonl", count)
        ]

    def pairs(self, count: int) -> list[dict[str, str]]:
        """Preferences in which the rejected answer is that of the next example."""
        return [
            {"prompt": own["prompt"], "chosen": own["completion"], "rejected": other["completion"]}
            for own, other in itertools.pairwise(self.examples(count + 1))
        ]

    def write(self, content: str | Iterable[dict[str, Any]], suffix: str = "") -> Path:
        """A new file: text, or records as JSONL or as a `.csv`."""
        path = self.new(suffix or (".txt" if isinstance(content, str) else ".jsonl"))
        with path.open("w", encoding="utf-8", newline="") as file:
            if isinstance(content, str):
                file.write(content)
            elif suffix == ".csv":
                first = next(records := iter(content))
                csv.writer(file).writerows(
                    itertools.chain([first, first.values()], map(dict.values, records))
                )
            else:
                file.writelines(json.dumps(record) + "\n" for record in content)
        return path

    def made(self, name: str, *command: object) -> Path:
        """The `--out` of a gptcli command, which runs unless that is there already."""
        path = self.kept / name.strip("/").replace("/", "--")
        if not path.exists():
            whole(*command, "--out", path)
        return path

    def stored(self, model: str, kind: str) -> str | Path:
        if kind == "unquantised":
            return model
        return self.made(f"{model}-{kind}", "export", "-m", model, "--format", "gptcli", "--quantize", kind)

    def gguf(self, model: str, kind: str) -> Path:
        """`kind` is one of KINDS, or of llama.cpp's own types. Its own quantiser makes the file."""
        source = self.made(f"{model}.F16.gguf", "export", "-m", model, "--format", "gguf")
        kind = KINDS.get(kind, kind)
        path = source.with_name(source.name.replace(".F16.", f".{kind}."))
        if not path.exists():
            measure("llama-quantize", source, unfinished := path.with_suffix(".partial"), kind)
            unfinished.replace(path)
        return path

    def plain_run(self) -> Path:
        """What `gptcli train` makes with no arguments."""
        return self.made("plain-run", "train", *self.size(["--steps", 5], []))
