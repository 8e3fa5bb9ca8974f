"""Classifiers and tables, beside their peers.

classifier: trains on one CSV and labels another. Its columns are the label and one text, or a pair of texts.
    Training is timed as a whole command, and labelling once the model is loaded. gptcli trains once for each
    --time, in which 0.5x is half of the time that DistilBERT took.
prefix: 500 rows of a CSV under one instruction of 600 tokens, 8 tokens each, in int8. Ours is a whole
    command. llama.cpp's server is timed once it is up, with its prompt cache and the best of its slot counts.
    Build it for this CPU, since a packaged one can be four times slower.
rows: labels 10,000 rows and then 100,000 with a classifier, and compares the time and the memory.
"""

import argparse
import csv
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from classifier_peers import PEERS, read_table
from measuring import GPTCLI, measure

import gptcli
from gptcli import runtime
from gptcli.checkpoint.locating import load_model
from gptcli.evaluation.class_scores import Predictions

MODEL = "HuggingFaceTB/SmolLM2-135M"
REFERENCE = "DistilBERT"  # the peer whose training time a budget can be a share of
ROWS, INSTRUCTION_TOKENS, NEW_TOKENS = 500, 600, 8


class Labelled(NamedTuple):
    """A classifier's results on the test rows."""

    classes: list[str]
    probabilities: list[list[float]]
    training: float  # seconds
    labelling: float


def classifier(options: argparse.Namespace, scratch: Path) -> None:
    if any(budget.endswith("x") for budget in options.time) and REFERENCE not in options.peers:
        sys.exit(f"A share of {REFERENCE}'s time needs it among the --peers.")
    rows, labels = read_table(options.test, options.label)
    results: dict[str, Labelled] = {}

    def report(name: str, found: Labelled) -> None:
        results[name] = found
        score = Predictions.of(found.classes, np.array(found.probabilities), labels).score(name)
        scores = [f"{each:.3f}" for each in (score.accuracy, score.macro_f1, score.calibration_error)]
        training, speed = f"{found.training:.0f}", f"{len(rows) / found.labelling:,.0f}"
        if name not in PEERS:
            if REFERENCE in results:
                training += f" ({found.training / results[REFERENCE].training:.2f} of {REFERENCE}'s)"
            ratios = [f"{results[peer].labelling / found.labelling:.2f} x {peer}" for peer in options.peers]
            speed += f" ({', '.join(ratios)})" * bool(ratios)
        print(f"| {' | '.join([name, *scores, training, speed])} |", flush=True)

    print("| classifier | accuracy | macro-F1 | calibration error | seconds to train | rows/s |")
    print("|---|---|---|---|---|---|")
    for peer in options.peers:
        command = [sys.executable, Path(__file__).with_name("classifier_peers.py"), peer]
        report(peer, Labelled(**measure(*command, options.train, options.test, options.label).json))

    columns = text_columns(options.train, options.label)
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    command = [*GPTCLI, "train", options.train, "--from", options.model, "--label", options.label]
    command += ["--template", "\n".join(f"{{{name}}}" for name in columns)] * (len(columns) > 1)
    for budget in options.time:
        run = (options.out or scratch) / budget
        limit = f"{float(budget[:-1]) * results[REFERENCE].training:.0f}s" if budget.endswith("x") else budget
        training = measure(*command, *["--time", limit] * (budget != "default"), "--out", run).seconds
        for quantize in (None, "int8"):
            model, begun = gptcli.load(run, quantize=quantize), time.perf_counter()
            shares = [each.probabilities for each in model.classify(records)]
            labelling = time.perf_counter() - begun
            name = ["gptcli", limit, f"{load_model(str(run)).arch.layers} layers", quantize]
            found = Labelled(list(shares[0]), [list(each.values()) for each in shares], training, labelling)
            report(", ".join(filter(None, name)), found)


def prefix(options: argparse.Namespace, scratch: Path) -> None:
    rows, labels = read_table(options.test, options.label)
    stored, gguf = scratch / "int8", scratch / "model.gguf"
    export = [*GPTCLI, "export", "-m", options.model, "--quantize", "int8"]
    measure(*export, "--format", "gptcli", "--out", stored)
    tokenizer = gptcli.load(stored).tokenizer
    shots = "".join(
        f"Text: {row[0]}\nTopic: {label}\n" for row, label in zip(rows[::40], labels[::40], strict=True)
    )
    instruction = tokenizer.decode(tokenizer.encode(shots)[:INSTRUCTION_TOKENS])
    texts = [row[0] for row in rows[:: len(rows) // ROWS][:ROWS]]
    write_table(scratch / "rows.csv", texts)
    template = instruction + "\nText: {text}\nTopic:"
    flags = ["--template", template, "--max-tokens", NEW_TOKENS, "--ignore-eos", "--temperature", 0]
    ours = measure(
        *GPTCLI,
        "generate",
        "-m",
        stored,
        "--prompts",
        scratch / "rows.csv",
        *flags,
        "--out",
        scratch / "done.csv",
    )
    print(f"gptcli: {ours.seconds:.1f} s in {ours.peak_bytes / 1e6:.0f} MB.", flush=True)
    if program := options.llama_server:
        measure(*export, "--format", "gguf", "--out", gguf)
        prompts = [template.replace("{text}", text) for text in texts]
        theirs = min(llama_server_seconds(program, gguf, prompts, slots) for slots in (4, 16))
        print(f"llama.cpp's server: {theirs:.1f} s.")


def llama_server_seconds(program: Path, gguf: Path, prompts: list[str], slots: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def complete(prompt: str) -> None:
        body = {"prompt": prompt, "n_predict": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
        address, headers = f"http://127.0.0.1:{port}/completion", {"Content-Type": "application/json"}
        request = urllib.request.Request(address, json.dumps(body | {"cache_prompt": True}).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            response.read()

    flags = ["-m", gguf, "--port", port, "-t", runtime.default_threads(), "-np", slots, "-c", 1024 * slots]
    with subprocess.Popen([program, *map(str, flags)], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):  # it is still loading
                    complete("a")
                    break
                time.sleep(0.2)
            begun = time.perf_counter()
            with ThreadPoolExecutor(slots) as pool:
                list(pool.map(complete, prompts))
            return time.perf_counter() - begun
        finally:
            server.terminate()


def many_rows(options: argparse.Namespace, scratch: Path) -> None:
    texts = [row[0] for row in read_table(options.test, options.label)[0]]
    for count in (10_000, 100_000):
        table, out = scratch / f"{count}.csv", scratch / f"{count}-labelled.csv"
        write_table(table, list(itertools.islice(itertools.cycle(texts), count)))
        run = measure(
            *GPTCLI, "classify", "-m", options.model, "--quantize", "int8", "--rows", table, "--out", out
        )
        print(f"{count:,} rows: {run.seconds:.1f} s in {run.peak_bytes / 1e6:.0f} MB.", flush=True)


def text_columns(path: Path, label: str) -> list[str]:
    with path.open(encoding="utf-8", newline="") as file:
        return [name for name in next(csv.reader(file)) if name != label]


def write_table(path: Path, texts: list[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])


if __name__ == "__main__":
    parts = {"classifier": classifier, "prefix": prefix, "rows": many_rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("test", type=Path, help="the table to label")
    parser.add_argument("--train", type=Path, help="for the classifier: the table to learn from")
    parser.add_argument("--label", default="label", help="the column of labels")
    parser.add_argument("--model", default=MODEL, help="for rows: a classifier")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--llama-server", type=Path, help="for prefix: the peer's program")
    parser.add_argument("--time", nargs="+", default=["default"], help="gptcli's budgets: default, 90s, 0.5x")
    parser.add_argument("--out", type=Path, help="keep the classifiers here, in a folder for each budget")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[given.part](given, Path(folder))
