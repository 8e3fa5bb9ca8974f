"""Classifiers, and tables in and out."""

import csv
import itertools
from functools import cache, partial
from pathlib import Path

from bench import Bench
from measuring import GPTCLI, Figures, call, measure, warm, whole
from serve_client import serving

from cases.serving import COMPLETIONS, WHOLE, on_servers, throughput

SCORES = ["accuracy", "macro-F1", "calibration error", "seconds to train"]
SPEED = "rows/s once loaded"


def read_table(bench: Bench, path: Path) -> tuple[list[dict[str, str]], list[str]]:
    """The rows without their labels, and the labels."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[:: bench.size(20, 1)]
    return rows, [row.pop(bench.label) for row in rows]


def compare(bench: Bench, names: list[str], budget_from: str | None = None) -> Path:
    """Train a classifier and each peer, and label the test table. Returns gptcli's run."""
    tables = [read_table(bench, path) for path in (bench.train_table, bench.test_table)]
    plain = [([list(row.values()) for row in rows], labels) for rows, labels in tables]
    files = [
        bench.write((row | {bench.label: label} for row, label in zip(*table, strict=True)), ".csv")
        for table in tables
    ]
    rows, run = tables[1][0], bench.new()
    peers = {name: cache(partial(call, "peers.classifiers:train_and_label", name, *plain)) for name in names}
    flags = ["--template", "\n".join(f"{{{name}}}" for name in rows[0])] * (len(rows[0]) > 1)

    def trained(run: Path, *more: object) -> Figures:
        taken = whole(
            "train", files[0], "--from", bench.model, "--label", bench.label, *flags, *more, "--out", run
        )
        score = measure(*GPTCLI, "eval", files[1], "-m", run, "--json").json
        found = [score["accuracy"], score["macro_f1"], score["calibration_error"], taken["seconds"]]
        return dict(zip(SCORES, found, strict=True))

    def over_http() -> Figures:
        requests = [{"input": rows[start : start + 256]} for start in range(0, len(rows), 256)]
        with serving(run) as server:
            return {SPEED: len(rows) / server.timed("/v1/classify", requests)[0]}

    def as_a_command() -> Figures:
        return {
            SPEED: len(rows)
            / whole("classify", "-m", run, "--rows", files[1], "--out", bench.new(".csv"))["seconds"]
        }

    what = f"{Path(bench.train_table).name}, against {' and '.join(names)}"
    bench.race(what, SCORES, peers, command=partial(trained, run))
    in_python = partial(warm, "classify", run, rows)
    ours = {
        "Python": in_python,
        "Python, int8": partial(in_python, "int8"),
        "command, with loading": as_a_command,
    }
    bench.race(what, [SPEED], peers, HTTP=over_http, **ours)
    if budget_from:
        budget = f"{peers[budget_from]()['seconds to train']:.0f}s"
        bench.race(
            f"{what}, in {budget_from}'s time",
            SCORES,
            peers,
            command=partial(trained, bench.new(), "--time", budget),
        )
    return run


def classifier(bench: Bench) -> None:
    """Training and using a classifier, beside a frozen MiniLM; and labelling ten times the rows."""
    run, rows = compare(bench, ["MiniLM"]), read_table(bench, bench.test_table)[0]

    def label(count: int) -> Figures:
        table = bench.write(itertools.islice(itertools.cycle(rows), count), ".csv")
        found = whole(
            "classify", "-m", run, "--quantize", "int8", "--rows", table, "--out", bench.new(".csv")
        )
        return found | {"rows/s": count / found["seconds"]}

    label(1)  # quantises it
    count = bench.size(100, 50_000)
    peers = {"baseline: a tenth of the rows": partial(label, count // 10)}
    bench.race(f"{count:,} rows, int8", ["rows/s", "peak MB"], peers, command=partial(label, count))


def distilbert(bench: Bench) -> None:
    """The same classifier beside DistilBERT and TF-IDF, and one that gets DistilBERT's time."""
    compare(bench, ["DistilBERT", "TF-IDF"], budget_from="DistilBERT")


def tables(bench: Bench) -> None:
    """Rows under one instruction of 600 tokens: 8 tokens for each, or a choice of two labels."""
    rows, model = read_table(bench, bench.test_table)[0], bench.stored(bench.model, "int8")
    template = bench.prompt(600).replace("{", "(").replace("}", ")") + "\nText: {text}\nIs it urgent?"

    def command(texts: list[str], *arguments: object) -> Figures:
        table = bench.write(({"text": text} for text in texts), ".csv")
        done = whole(*arguments, table, "-m", model, "--template", template, "--out", bench.new(".csv"))
        return {WHOLE + "rows/s": len(texts) / done["seconds"]}

    writing = ["generate", "--max-tokens", 8, "--ignore-eos", "--temperature", 0, "--prompts"]
    choosing = ["classify", "--no-chat", "--choice", "yes", "--choice", "no", "--rows"]
    for what, count, tokens, arguments in (
        *(("generate --out", count, 8, writing) for count in bench.sizes(16, 200)),
        ("classify --choice", bench.size(16, 200), 1, choosing),
    ):
        texts = [next(iter(row.values())) for row in rows[:: len(rows) // count][:count]]
        options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        requests = [{"prompt": template.format(text=text)} | options for text in texts]
        work = partial(throughput, COMPLETIONS, requests, 4)
        peers, http = on_servers(bench, bench.model, "int8", work, slots=4)
        ours = partial(command, texts, *arguments)
        bench.race(
            f"{what}, {count} rows, int8", ["rows/s", WHOLE + "rows/s"], peers, command=ours, HTTP=http
        )


CASES, ON_REQUEST = [classifier, tables], [distilbert]
