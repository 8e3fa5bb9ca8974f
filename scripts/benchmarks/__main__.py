"""Time every feature of gptcli beside its fastest peer or a baseline, and print the ratios, worst first.

    python scripts/benchmarks [CASE...] [--ik LLAMA_BENCH] [--model MODEL]

A CASE is a name from the list below, or a topic. With none, all run but those marked "on request".
Run it with nothing else running. OMP_NUM_THREADS limits the threads of both sides.
docs/benchmarks.md says how to install the peers. One that is missing or fails is left out of its row.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from bench import Bench
from cases import CASES
from racing import Row, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
DATA = Path(__file__).resolve().parents[3] / "shared/data"


def parse() -> argparse.Namespace:
    listing = (
        f"  {case.topic:<12}{name:<16}{'(on request) ' * case.on_request}{case.run.__doc__.splitlines()[0]}"
        for name, case in CASES.items()
    )
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="\n".join(listing), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE")
    add("--model", help=f"default: {MODEL}, and its Instruct version for chats")
    add("--large", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a larger model with its tokenizer")
    add("--data", type=Path, default=DATA, help="the folder of public corpora")
    add("--table", nargs=3, metavar=("TRAIN", "TEST", "LABEL"), help="for classifiers; default: Banking77")
    add("--ik", type=Path, help="ik_llama.cpp's llama-bench")
    add("--quick", action="store_true", help="small inputs and one turn, to show that the cases work")
    add("--keep", type=Path, help="a folder that keeps the converted models; empty it if gptcli changes")
    add("--out", type=Path, default=Path("build/benchmarks.jsonl"), help="each row is appended to this")
    add("--report", action="store_true", help="run nothing, and print the newest of each row in --out")
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, *(case.topic for case in CASES.values())}:
        parser.error(f"there is no case or topic {', '.join(sorted(unknown))}; --help lists them")
    options.chat_model, options.model = options.model or f"{MODEL}-Instruct", options.model or MODEL
    return options


def run(options: argparse.Namespace, kept: Path) -> Bench:
    bench = Bench(options, kept)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an install has bytecode
    os.environ["GPTCLI_CACHE"] = str(bench.kept / "cache")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        if name in options.cases or (not case.on_request and case.topic in (options.cases or [case.topic])):
            bench.case, begun = name, time.perf_counter()
            with bench.surviving("the case"), tempfile.TemporaryDirectory() as folder:
                bench.scratch = Path(folder)  # a case's runs and exports take gigabytes
                case.run(bench)
            print(f"{name} took {time.perf_counter() - begun:.0f} s\n", file=sys.stderr)
    return bench


def main() -> None:
    options = parse()
    if options.report:
        rows = (Row(**json.loads(line)) for line in options.out.read_text(encoding="utf-8").splitlines())
        print_table({(row.model, row.what, row.interface, row.figure): row for row in rows}.values())
        return
    with tempfile.TemporaryDirectory() as folder:
        bench = run(options, (options.keep or Path(folder)).resolve())
    print_table(bench.rows)
    if bench.failures:
        sys.exit("\nThese failed:\n" + "\n".join(bench.failures))


main()
