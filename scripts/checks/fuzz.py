"""Fuzz gptcli's own readers with atheris (`pip install atheris`).

    python scripts/checks/fuzz.py [TARGET...] [--seconds 60]

A target is a module in tests/fuzzing that offers

    SEEDS: list[bytes]                       inputs to start from
    read(data: bytes, folder: Path) -> None  reads one input, and may write in the empty `folder`
    mutate(data: bytes, rng: Random) -> bytes    optional: a change that keeps the input's structure

`read` has to return or raise InputError. Any other exception, a crash, a hang or a huge allocation is a
finding: its input is kept in a file, which `--replay FILE` runs again.
"""

import argparse
import importlib
import logging
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[2]
HANG_SECONDS = 20
MEMORY_BYTES = 3 << 30


def target_names() -> list[str]:
    modules = sorted((ROOT / "tests" / "fuzzing").glob("*.py"))
    return [path.stem for path in modules if re.search(r"^SEEDS\b", path.read_text(encoding="utf-8"), re.M)]


def import_target(name: str) -> ModuleType:
    sys.path.insert(0, str(ROOT))
    logging.getLogger("gptcli").disabled = True
    # Pages that are never touched do not show as resident, so limit what may be asked for.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    return importlib.import_module(f"tests.fuzzing.{name}")


def reader(target: ModuleType, folder: Path) -> Callable[[bytes], None]:
    from gptcli.errors import InputError

    def read(data: bytes) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with suppress(InputError):
            target.read(data, folder)

    return read


def fuzz_here(name: str, scratch: Path, options: argparse.Namespace) -> None:
    """libFuzzer ends the process, so each target gets one of its own."""
    import atheris

    with atheris.instrument_imports(include=["gptcli", "ruamel"]):
        target = import_target(name)
    corpus = scratch / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutate(data: bytes, largest: int, seed: int) -> bytes:
        rng = random.Random(seed)
        if hasattr(target, "mutate") and rng.random() < 0.7:
            return target.mutate(data, rng)[:largest]
        return atheris.Mutate(data, largest)

    flags = {
        "max_total_time": options.seconds,
        "seed": options.seed,
        "timeout": HANG_SECONDS,
        "rss_limit_mb": MEMORY_BYTES >> 20,
        "max_len": max(4096, *(2 * len(seed) for seed in target.SEEDS)),
        "len_control": 0,
        "artifact_prefix": options.findings / f"{name}-",
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, reader(target, scratch / "input"), custom_mutator=mutate)
    atheris.Fuzz()


def fuzz_apart(name: str, options: argparse.Namespace) -> bool:
    """Print how many inputs were run, and return whether all were read or refused."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, name, f"--scratch={scratch}"]
        command += [f"--{flag}={getattr(options, flag)}" for flag in ("seconds", "seed", "findings")]
        done = subprocess.run(
            command,
            env=os.environ | {"GPTCLI_CACHE": f"{scratch}/cache"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    counted = re.search(r"number_of_executed_units: (\d+)", done.stdout)
    inputs = int(counted[1]) if counted else 0
    clean = done.returncode == 0 and inputs > 0
    if not clean:
        lines = [
            line[:300] for line in done.stdout.splitlines() if not line.startswith(("#", "INFO", "stat::"))
        ]
        print(*lines[-40:], sep="\n", file=sys.stderr)
    print(f"{name}: {inputs:,} inputs, {'no finding' if clean else 'FAILED'}", flush=True)
    return clean


def main() -> int:
    known = target_names()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: {' '.join(known)}")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--findings", type=Path, default=Path(tempfile.gettempdir(), "gptcli-findings"))
    parser.add_argument("--replay", type=Path, metavar="FILE", help="read this input with one target")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - set(known):
        parser.error(f"there is no target {min(unknown)}; there are {', '.join(known)}")
    if options.replay:
        if len(options.targets) != 1:
            parser.error("--replay needs one target")
        with tempfile.TemporaryDirectory() as scratch:
            reader(import_target(options.targets[0]), Path(scratch, "input"))(options.replay.read_bytes())
        return 0
    if options.scratch:
        fuzz_here(options.targets[0], options.scratch, options)
    options.findings = options.findings.resolve()
    options.findings.mkdir(parents=True, exist_ok=True)
    results = [fuzz_apart(name, options) for name in options.targets or known]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
