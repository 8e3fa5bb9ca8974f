"""Measure the time from a command to its first token beside llama.cpp's, and the peak memory.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
    python scripts/benchmarks/first_token.py [--model NAME] [--rounds N]

Each contender is a new process that loads the model, reads the same prompt and prints the likeliest token.
They take turns, so that a busy spell slows them all, and each figure is a median. A first round, which is
not counted, fills the system's file cache, Python's bytecode and gptcli's own cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import GPTCLI, measure

from gptcli import runtime

MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
PROMPT = "The old ferry crosses the river twice a day, and in the winter the people of"
PEER = "llama.cpp, Q8_0"
SAMPLE_TOKENS = 256


def first_token(command: list[object]) -> tuple[float, float]:
    """Seconds to the first output, and the CPU's seconds for the whole process, on all threads."""
    with tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors) as process:
            output = process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status or not output:
            errors.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read().decode()}")
    return seconds, usage.ru_utime + usage.ru_stime


def generate(threads: int, tokens: int, *model: object) -> list[object]:
    flags = ["--no-echo", "--ignore-eos", "--temperature", 0, "--max-tokens", tokens, "--threads", threads]
    return [*GPTCLI, "generate", PROMPT, *flags, "-m", *model]


def report(what: str, figures: str) -> None:
    print(f"  {what:<20} {figures}", flush=True)


def compare_times(name: str, stored: Path, gguf: Path, options: argparse.Namespace) -> None:
    peer = Path(__file__).with_name("first_token_peer.py")
    commands = {
        PEER: [options.peer_python, peer, gguf, options.threads, PROMPT],
        "stored int8": generate(options.threads, 1, stored),
        "--quantize int8": generate(options.threads, 1, name, "--quantize", "int8"),
        "unquantised": generate(options.threads, 1, name),
    }
    rounds = [list(map(first_token, commands.values())) for _ in range(1 + options.rounds)][1:]
    medians = {
        what: tuple(map(statistics.median, zip(*runs, strict=True)))
        for what, runs in zip(commands, zip(*rounds, strict=True), strict=True)
    }
    for what, (seconds, cpu) in medians.items():
        ratio = seconds / medians[PEER][0]
        report(what, f"{seconds:.3f} s, {ratio:.2f} times the peer; {cpu:.3f} s of CPU")


def report_memory(stored: Path, threads: int) -> None:
    """A child's peak starts at its parent's size, which is why this script loads no model itself."""
    done = measure(*generate(threads, SAMPLE_TOKENS, stored), "--json")
    arch = json.loads((stored / "checkpoint.json").read_bytes())["architecture"]
    weights = (stored / "model.safetensors").stat().st_size
    numbers = 2 * arch["layers"] * arch["kv_heads"] * arch["head_dim"]  # keys and values
    cache = numbers * (done.json["prompt_tokens"] + SAMPLE_TOKENS)  # at least a byte each
    rest = done.peak_bytes - weights - cache
    figures = f"weights {weights / 1e6:.0f} + cache {cache / 1e6:.0f} + {rest / 1e6:.0f} MB"
    report("peak memory, stored", figures)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", action="append", help=f"repeatable; default: {' and '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=runtime.default_threads())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peer-python", default=sys.executable, help="one that has llama-cpp-python")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the converted models for the next run")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an install has bytecode
    print(f"{options.threads} threads, median of {options.rounds} rounds")
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["GPTCLI_CACHE"] = os.fspath((options.keep or Path(temporary)) / "cache")
        for name in options.model or MODELS:
            folder = (options.keep or Path(temporary)) / name.strip("/").replace("/", "--")
            stored, gguf = folder / "int8", folder / "Q8_0.gguf"
            for kind, out in (("gptcli", stored), ("gguf", gguf)):
                if not out.exists():
                    measure(
                        *GPTCLI, "export", "-m", name, "--format", kind, "--quantize", "int8", "--out", out
                    )
            print(name)
            compare_times(name, stored, gguf, options)
            report_memory(stored, options.threads)


if __name__ == "__main__":
    main()
