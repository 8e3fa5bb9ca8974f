"""Timing a command, or a Python function, in a process of its own.

A child's peak memory starts from its parent's, so a script that reports memory must load no model itself.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GPTCLI = [sys.executable, "-m", "gptcli"]
LONGEST_SECONDS = 1200  # so that a command that hangs does not hold up the rest

Figures = dict[str, float]  # by name, which gives the unit: "seconds", "peak MB", "decode tokens/s"

_CALL = """
import json, pkgutil, sys
sys.path[0] = sys.argv[1]
arguments, keywords = json.load(sys.stdin)
print("\\n" + json.dumps(pkgutil.resolve_name(sys.argv[2])(*arguments, **keywords)))
"""


class CommandError(Exception):
    pass


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    stdout: str

    @property
    def json(self) -> Any:
        return json.loads(self.stdout.rstrip().rpartition("\n")[2])

    @property
    def objects(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.stdout.split("\n") if line]

    @property
    def figures(self) -> Figures:
        return {"seconds": self.seconds, "peak MB": self.peak_bytes / 1e6}


def measure(*command: object, stdin: Any = subprocess.DEVNULL, cold: bool = False) -> Measured:
    """Run a command to its end. With `cold`, gptcli's cache is empty."""
    words = list(map(str, command))
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        environment = os.environ | ({"GPTCLI_CACHE": f"{folder}/cache"} if cold else {})
        with stdout.open("wb") as results, stderr.open("wb") as notes:
            begun = time.perf_counter()
            process = subprocess.Popen(words, stdin=stdin, stdout=results, stderr=notes, env=environment)
        watchdog = threading.Timer(LONGEST_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - begun
        watchdog.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            last_words = stderr.read_text(encoding="utf-8", errors="replace")[-1500:].strip()
            raise CommandError(f"{' '.join(words)!r:.400} ended with {process.returncode}:\n{last_words}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Measured(seconds, peak, stdout.read_text(encoding="utf-8"))


def call(function: str, *arguments: object, **keywords: object) -> Figures:
    """Run `module:function` from this folder. Returns its figures, with those of its whole process."""
    with tempfile.TemporaryFile("w+") as stdin:
        json.dump([arguments, keywords], stdin, default=str)
        stdin.seek(0)
        done = measure(sys.executable, "-c", _CALL, Path(__file__).parent, function, stdin=stdin)
    return done.figures | done.json


def warm(method: str, *arguments: object, **keywords: object) -> Figures:
    """The figures of a function in python_api.py, without those of its process."""
    figures = call(f"python_api:{method}", *arguments, **keywords)
    return {name: value for name, value in figures.items() if name not in ("seconds", "peak MB")}


def whole(*arguments: object, cold: bool = False) -> Figures:
    """The figures of one gptcli command."""
    return measure(*GPTCLI, *arguments, cold=cold).figures
