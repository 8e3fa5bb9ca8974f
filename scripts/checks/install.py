"""Install gptcli as a user would, into an empty environment outside the clone, and run its commands there.

    python scripts/checks/install.py [WAY...] [--python PATH] [--torch REQUIREMENT]

    wheel        a manylinux wheel built from the clone, with no extras, lock or compiler (CI runs this one)
    lowest       every dependency, extra and build tool at its floor in pyproject.toml
    git          the last commit, from a git URL, with the newest versions of everything
    no-compiler  the same where no C++ compiler works, so that PyTorch has to do all the work

With no WAY it tries all four. It needs the package index and the Hugging Face Hub. torch is the locked
version, and for `lowest` its floor. TORCH_INDEX_URL names an index with the build of torch that you want.
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
HUB_MODEL = "openai-community/gpt2"
WAYS = ("wheel", "lowest", "git", "no-compiler")


class Environment:
    """A new virtual environment, and a folder beside it to work in."""

    def __init__(self, folder: Path, python: str) -> None:
        self.folder = folder
        self.bin = folder / "env" / "bin"
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables["GPTCLI_CACHE"] = str(folder / "cache")
        self.variables["OMP_NUM_THREADS"] = "1"  # on a busy machine, threads slow tiny models down
        subprocess.run([python, "-m", "venv", folder / "env"], check=True)

    def run(self, program: str, *arguments: object) -> str:
        command = [str(self.bin / program), *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True)
        expect(done.returncode == 0, f"{' '.join(command)}\n{done.stdout}{done.stderr}")
        return done.stdout

    def install(self, *arguments: object) -> None:
        self.run("pip", "install", "--quiet", "--no-compile", *arguments)

    def gptcli(self, *arguments: object) -> dict[str, Any]:
        return json.loads(self.run("gptcli", *arguments, "--json").splitlines()[-1])


def expect(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


def floors(requirements: list[str]) -> list[str]:
    """`name>=1.2,<2` becomes `name==1.2`."""
    return [
        f"{found[1]}=={found[2]}" for line in requirements if (found := re.match(r"(.+)>=([\w.]+)", line))
    ]


def torch_in(requirements: list[str]) -> str:
    return next(line for line in requirements if line.startswith("torch=="))


def build_wheel(env: Environment) -> Path:
    """On Linux auditwheel tags it as manylinux, and fails if the kernels are missing."""
    env.run("pip", "wheel", "--quiet", "--no-deps", ROOT)
    (wheel,) = env.folder.glob("gptcli-*.whl")
    if sys.platform == "linux":
        # An environment of its own, or its packages could hide a dependency that gptcli fails to declare.
        tools = Environment(env.folder / "tools", sys.executable)
        tools.install("--constraint", ROOT / "constraints.txt", "auditwheel", "patchelf")
        tools.variables["PATH"] = f"{tools.bin}{os.pathsep}{tools.variables['PATH']}"
        tools.run("auditwheel", "repair", wheel)
        (wheel,) = tools.folder.glob("wheelhouse/gptcli-*manylinux*.whl")
    print("built", wheel.name, flush=True)
    return wheel


def install(env: Environment, way: str, torch: str | None) -> None:
    project = PYPROJECT["project"]
    extras = [
        line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines
    ]
    lowest = floors(project["dependencies"] + extras)
    locked = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()

    # torch comes first, as the README advises. pip then keeps it, and chooses everything else.
    torch = torch or torch_in(lowest if way == "lowest" else locked)
    index = os.environ.get("TORCH_INDEX_URL")
    env.install(torch, *(["--index-url", index] if index else []))

    if way == "wheel":
        wheel = build_wheel(env)
        env.variables["PATH"] = str(env.bin)  # which has no compiler
        env.variables |= dict.fromkeys(("CC", "CXX"), str(env.folder / "no-such-compiler"))
        env.install("--only-binary", ":all:", wheel)
    elif way == "lowest":
        env.install(*floors(PYPROJECT["build-system"]["requires"]), "cmake", "ninja")
        env.variables["PATH"] = f"{env.bin}{os.pathsep}{env.variables['PATH']}"
        env.install("--no-build-isolation", f"{ROOT}[all]", *(set(lowest) - {torch_in(lowest)}))
    else:
        if way == "no-compiler":
            env.variables |= dict.fromkeys(("CC", "CXX"), str(env.folder / "no-such-compiler"))
        env.install(f"git+{ROOT.as_uri()}")
    env.run("pip", "check")


def try_commands(env: Environment, engine: str) -> None:
    """`engine` is the one that this install should choose on a CPU."""
    shutil.copytree(ROOT / "data", env.folder / "data")
    where = env.run("python", "-c", "import gptcli; print(gptcli.__file__)")
    expect(where.startswith(str(env.folder)), f"gptcli was imported from {where}")

    # Asked for by name, the native engine is an error where its kernels are missing.
    choice = ["--device", "cpu", "--engine", "native"] if engine == "native" else []
    env.gptcli("train", "data/fables.txt", "--steps", 30, "--out", "run", *choice)
    sample = env.gptcli("generate", "The", "-m", "run", "--device", "cpu")
    expect(sample["text"] and sample["engine"] == engine, f"expected text from the {engine} engine: {sample}")
    loss = env.gptcli("eval", "data/fables.txt", "-m", "run")["loss"]

    env.gptcli("export", "-m", "run", "--format", "hf", "--out", "run-hf")
    exported = env.gptcli("eval", "data/fables.txt", "-m", "run-hf")["loss"]
    expect(abs(exported - loss) < 1e-3, f"the run scores {loss}, and its export {exported}")
    env.gptcli("export", "-m", "run", "--format", "gguf", "--out", "run.gguf")
    expect("token_embd.weight" in env.run("gguf-dump", "run.gguf"), "the GGUF file has no embedding")

    # The recipes come with the package, and a chat needs the template engine.
    env.gptcli("train", "data/chats.jsonl", "-c", "classic", "--steps", 3, "--out", "chat")
    env.gptcli("generate", "Hello", "--chat", "-m", "chat", "--max-tokens", 4)

    counting = env.gptcli("generate", "1, 2, 3, 4,", "-m", HUB_MODEL, "--temperature", 0, "--max-tokens", 4)
    expect("5, 6" in counting["text"], f"{HUB_MODEL} should count on: {counting}")


def try_extras(env: Environment) -> None:
    write_table = (
        "import pyarrow, pyarrow.parquet as parquet;"
        "parquet.write_table(pyarrow.table({'text': list(open('data/fables.txt'))}), 'fables.parquet')"
    )
    env.run("python", "-c", write_table)
    env.gptcli("train", "fables.parquet", "--steps", 3, "--tensorboard", "--out", "logged")
    expect(list(env.folder.glob("logged/**/events.out.tfevents.*")), "there is no TensorBoard log")
    env.run("gptcli", "inspect", "run", "run", "--out", "run.png")
    expect((env.folder / "run.png").read_bytes().startswith(b"\x89PNG"), "the plot is no PNG")
    expect(served_completion(env)["usage"]["completion_tokens"] > 0, "the server wrote nothing")


def served_completion(env: Environment) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    body = json.dumps({"model": "run", "prompt": "The", "max_tokens": 4, "temperature": 0}).encode()
    url = f"http://127.0.0.1:{port}/v1/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    command = [str(env.bin / "gptcli"), "serve", "-m", "run", "--port", str(port)]
    with subprocess.Popen(command, cwd=env.folder, env=env.variables) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    return json.load(urllib.request.urlopen(request, timeout=120))
                time.sleep(0.2)
        finally:
            server.terminate()
    sys.exit("FAILED: the server ended before it answered")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ways", nargs="*", metavar="WAY")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--torch", help="another torch to try; `torch` alone is the newest")
    options = parser.parse_args()
    if unknown := set(options.ways) - set(WAYS):
        parser.error(f"unknown way: {', '.join(unknown)}. Choose from {', '.join(WAYS)}.")

    for way in options.ways or WAYS:
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="gptcli-install-") as folder:
            env = Environment(Path(folder).resolve(), options.python)
            install(env, way, options.torch)
            print(f"{way}:", *env.run("pip", "list", "--format=freeze").split(), flush=True)
            try_commands(env, "torch" if way == "no-compiler" else "native")
            if way == "lowest":
                try_extras(env)
        print(f"{way}: ok, in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
