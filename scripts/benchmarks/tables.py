"""Classifiers and tables, beside their peers.

classifier: trains on one CSV and labels another. Its columns are the label and one text, or a pair of texts.
    Training is timed as a whole command, and labelling once the model is loaded.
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

from classifier_peers import PEERS, read_table
from measuring import GPTCLI, measure

import gptcli
from gptcli import runtime

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS, INSTRUCTION_TOKENS, NEW_TOKENS = 500, 600, 8


def classifier(options: argparse.Namespace, scratch: Path) -> None:
    from sklearn.metrics import accuracy_score, f1_score

    rows, labels = read_table(options.test, options.label)

    def report(name: str, predicted: list[str], training: float, labelling: float) -> None:
        scores = (
            f"{accuracy_score(labels, predicted):.3f} | {f1_score(labels, predicted, average='macro'):.3f}"
        )
        print(f"| {name} | {scores} | {training:.0f} | {len(rows) / labelling:,.0f} |", flush=True)

    print("| classifier | accuracy | macro-F1 | seconds to train | rows/s |\n|---|---|---|---|---|")
    for peer in options.peers:
        script = Path(__file__).with_name("classifier_peers.py")
        report(peer, **measure(sys.executable, script, peer, options.train, options.test, options.label).json)

    template = "\n".join(f"{{{name}}}" for name in text_columns(options.train, options.label))
    command = [*GPTCLI, "train", options.train, "--from", options.model, "--label", options.label]
    command += ["--template", template] * (len(rows[0]) > 1) + ["--time", options.time] * bool(options.time)
    run = options.out or scratch / "run"
    training = measure(*command, "--out", run).seconds
    for quantize in (None, "int8"):
        model, begun = gptcli.load(run, quantize=quantize), time.perf_counter()
        predicted = [result.label for result in model.classify(list(map("\n".join, rows)))]
        report(f"gptcli, {quantize or 'default'}", predicted, training, time.perf_counter() - begun)
    scores = measure(*GPTCLI, "eval", options.test, "-m", run, "--json").json
    print(f"\ngptcli's calibration error is {scores['calibration_error']:.3f}.")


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
    parser.add_argument("--time", help="a time budget for gptcli's training")
    parser.add_argument("--out", type=Path, help="keep the classifier here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[given.part](given, Path(folder))
