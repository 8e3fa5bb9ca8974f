"""llama.cpp, whose programs are on the PATH, and ik_llama.cpp. Build both for this CPU."""

import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from measuring import CommandError, Figures, measure
from racing import Contender
from serve_client import Server

from gptcli.runtime import default_threads

SERVER = "llama.cpp's server"
WINDOW = 1024  # of `loss`


def benches(ik: Path | None, gguf: Path, prompt: int, tokens: int) -> dict[str, Contender]:
    """Each llama-bench, reading a prompt and then writing. Neither pays for tokenizing or sampling."""

    def run(*program: object) -> Figures:
        done = measure(*program, "-m", gguf, "-t", default_threads(), "-r", 1, "-o", "json")
        speeds = {
            "decode tokens/s" if test["n_gen"] else "prefill tokens/s": test["avg_ts"]
            for test in json.loads(done.stdout)
        }
        return done.figures | speeds

    after_prompt = prompt and tokens
    tests = ["-p", 0 if after_prompt else prompt, "-n", tokens]
    found = {"llama.cpp": partial(run, "llama-bench", *tests, *["-d", prompt] * bool(after_prompt))}
    if ik:
        tests = ["-p", 0, "-n", 0, "-gp", f"{prompt},{tokens}"] if after_prompt else tests
        found["ik_llama.cpp"] = partial(run, ik, "-rtr", 1, "-fa", 1, *tests)
    return found


@contextmanager
def serving(gguf: Path, slots: int) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = ["-m", gguf, "--port", port, "-t", default_threads(), "-np", slots, "-c", max(4, slots) * 1024]
    with subprocess.Popen(["llama-server", *map(str, flags)], stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(psutil.Process(process.pid), port)
            while process.poll() is None:
                with suppress(OSError, CommandError):  # it is still loading
                    server.timed("/tokenize", [{"content": "a"}])
                    break
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def convert(folder: Path, out: Path, kind: str) -> Figures:
    script = shutil.which("convert_hf_to_gguf.py") or "convert_hf_to_gguf.py"
    return measure(sys.executable, script, folder, "--outfile", out, "--outtype", kind).figures


def loss(gguf: str, text: str, model: str) -> Figures:
    """Nats a token, on the model's own tokens, in windows that do not overlap. Needs llama-cpp-python."""
    import llama_cpp

    import gptcli

    tokenizer, threads = gptcli.load(model).tokenizer, default_threads()
    tokens = [tokenizer.start_id, *tokenizer.encode(Path(text).read_text(encoding="utf-8"))]
    peer = llama_cpp.Llama(gguf, n_ctx=WINDOW, logits_all=True, n_threads=threads, n_threads_batch=threads)
    nats = 0.0
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW + 1]
        peer.reset()
        peer.eval(window[:-1])
        logprobs = peer.logits_to_logprobs(peer.scores[: len(window) - 1])
        nats -= float(logprobs[range(len(logprobs)), window[1:]].sum())
    return {"loss": nats / (len(tokens) - 1)}
