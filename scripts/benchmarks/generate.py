"""Measure the native engine beside llama.cpp, ik_llama.cpp and OpenVINO GenAI, in one run on one machine.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
    python scripts/benchmarks/generate.py wikitext2_test.txt [--ik LLAMA_BENCH] [--openvino VENV]

Build ik_llama.cpp's llama-bench with -DGGML_NATIVE=ON, and give OpenVINO an environment of its own with
`pip install openvino-genai optimum-intel[openvino]`. A prebuilt llama.cpp may use none of the CPU's vector
instructions, and is then no fair peer.

The contenders take turns, so that a busy spell slows them all, and each figure is a median. llama.cpp runs
with and without its flash attention, and the better figure counts. ik_llama.cpp runs with -rtr 1 -fa 1.
Its llama-bench draws no tokens, so it alone pays nothing for sampling.

For a shape whose weights are not at hand, give `--model` a folder from random_weights.py, and add `--greedy`:
such a model finds all tokens about as likely, so top-p would sort its whole vocabulary at every step.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache, cached_property, partial
from pathlib import Path

import llama_peer
import platformdirs
import torch
from measuring import GPTCLI, measure

import gptcli
from gptcli import runtime, sampling
from gptcli.checkpoint.locating import load_model
from gptcli.engines.base import Feed
from gptcli.engines.native_engine import NativeEngine
from gptcli.kernels import _inference

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
PARTS = ["decode", "prefill", "batch", "long", "memory", "default"]
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0", "fp32": "f32"}
LLAMA, IK, OPENVINO = "llama.cpp", "ik_llama.cpp", "OpenVINO"
TEMPERATURE, TOP_P = 0.8, 0.9

Timing = tuple[float, float]  # tokens a second: of the prefill, and of decoding
PREFILL, DECODE = 0, 1


def report(what: str, figures: str) -> None:
    print(f"  {what:<30} {figures}", flush=True)


def report_speeds(what: str, ours: float, peers: Mapping[str, float]) -> None:
    report(what, f"{ours:,.0f} tokens/s")
    for peer, theirs in peers.items():
        report(f"  {peer}", f"{theirs:,.0f} tokens/s; ratio {ours / theirs:.2f}")


def in_turns(rounds: int, *contenders: Callable[[], tuple[float, ...]]) -> list[tuple[float, ...]]:
    """The median of each figure, for each contender."""
    results = [[contender() for contender in contenders] for _ in range(rounds)]
    return [tuple(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*results, strict=True)]


def time_ours(model: gptcli.Model, prompt: str, count: int, samples: int = 1, greedy: bool = False) -> Timing:
    results = model.generate(
        prompt,
        max_tokens=count,
        temperature=0 if greedy else TEMPERATURE,
        top_p=TOP_P,
        num_samples=samples,
        seed=1,
        ignore_eos=True,
    )
    steps = sum(len(sample.token_ids) - 1 for sample in results)  # the prefill gives the first token
    return (
        results[0].prompt_tokens / results[0].prefill_seconds,
        steps / max(sample.decode_seconds for sample in results),
    )


def time_llama(gguf: Path, threads: int, prompt: list[int], count: int, greedy: bool) -> Timing:
    timings, temperature = [], 0 if greedy else TEMPERATURE
    for flash in (True, False):
        context = max(llama_peer.CONTEXT, len(prompt) + count)
        with closing(llama_peer.Peer(gguf, threads, flash, context)) as peer:
            peer.generate(prompt[:4], 2, temperature, TOP_P)  # warm up
            prefill, decode = peer.generate(prompt, count, temperature, TOP_P)
        timings.append((len(prompt) / prefill, (count - 1) / decode))
    return tuple(map(max, *timings))


def time_ik(program: Path, gguf: Path, threads: int, figure: int, prompt_tokens: int, count: int) -> Timing:
    """Only `figure` is measured."""
    test = ["-p", prompt_tokens] if figure == PREFILL else ["-p", 0, "-gp", f"{prompt_tokens},{count}"]
    flags = ["-t", threads, "-rtr", 1, "-fa", 1, "-n", 0, "-r", 1 if prompt_tokens > 512 else 2, "-o", "json"]
    (result,) = json.loads(measure(program, "-m", gguf, *flags, *test).stdout)
    return (result["samples_ts"][-1],) * 2  # an earlier one is a warm-up


def time_openvino(venv: Path, folder: Path, threads: int, prompt_tokens: int, count: int) -> Timing:
    script = Path(__file__).with_name("openvino_peer.py")
    return tuple(
        measure(venv / "bin/python", script, folder, threads, prompt_tokens, count, TEMPERATURE, TOP_P).json
    )


@cache
def bandwidth_probe() -> torch.Tensor:
    return torch.ones(2**15, 2**12)  # far beyond the CPU's cache


def read_bandwidth(threads: int) -> tuple[float]:
    """Bytes a second, by the faster of two of torch's ways to read a matrix once."""
    matrix, seconds = bandwidth_probe(), []
    with runtime.torch_threads(threads):
        for read in (matrix.sum, partial(matrix.mv, matrix[0])) * 2:
            started = time.perf_counter()
            read()
            seconds.append(time.perf_counter() - started)
    return (matrix.nbytes / min(seconds),)


class Comparison:
    """One model in all the programs. Each part in PARTS but the last is a method."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options, self.threads, self.rounds = name, options, options.threads, options.rounds
        self.folder = options.cache / name.strip("/").replace("/", "--")
        self.lines = options.text.read_text(encoding="utf-8").splitlines(keepends=True)
        checkpoint = load_model(name)
        self.arch, self.tokenizer = checkpoint.arch, checkpoint.tokenizer
        self.kinds = options.kind or list(GGUF_TYPES)
        self.quantised = [kind for kind in self.kinds if kind != "fp32"]
        self.time_ours = partial(time_ours, greedy=options.greedy)
        self._convert()
        self.ours = cache(
            lambda kind: gptcli.load(
                name if kind == "fp32" else self.folder / kind, engine="native", threads=self.threads
            )
        )

    def decode(self) -> None:
        for kind in self.kinds:
            speed = self._race(f"{kind} decode", kind, DECODE, 16, 32 if kind == "fp32" else 128)
            (bandwidth,) = read_bandwidth(self.threads)
            read = speed * self._bytes_read(kind)
            report("  weights read", f"{read / 1e9:.1f} GB/s; torch reads {bandwidth / 1e9:.1f}")

    def prefill(self) -> None:
        for kind in self.quantised:
            self._race(f"{kind} prefill of 512", kind, PREFILL, 512, 2)
            if self.options.ik_avx2 and self._ik_runs_it:
                self._prefill_with_avx2(kind)
        if "fp32" not in self.kinds:
            return
        models = self.ours("fp32"), gptcli.load(self.name, engine="torch", device="cpu", threads=self.threads)
        native, reference = in_turns(
            self.rounds, *(partial(time_ours, m, self._prompt(512), 2) for m in models)
        )
        report_speeds("fp32 prefill of 512", native[PREFILL], {"torch engine": reference[PREFILL]})

    def batch(self) -> None:
        run = partial(self.time_ours, self.ours("int8"), self._prompt(16), 64)
        eight, one = in_turns(self.rounds, partial(run, samples=8), run)
        report_speeds("int8, 8 samples in total", eight[DECODE], {"one sample": one[DECODE]})

    def long(self) -> None:
        tokens = min(4000, self.arch.context - 124)
        self._race(f"int8 decode at {tokens:,} tokens", "int8", DECODE, tokens, 96, 1 + self.rounds // 4)

    def memory(self) -> None:
        # A child inherits its parent's peak, so a small process stands between.
        measuring = (
            "import resource, subprocess, sys\n"
            "subprocess.run(sys.argv[1:], check=True, capture_output=True)\n"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        count = 256
        flags = ["--max-tokens", count, "--top-p", TOP_P, "--threads", self.threads, "--ignore-eos"]
        command = [*GPTCLI, "generate", self._prompt(16), "-m", self.folder / "int8", *flags]
        peak = int(measure(sys.executable, "-c", measuring, *command).stdout)
        peak *= 1 if sys.platform == "darwin" else 1024
        weights = (self.folder / "int8" / "model.safetensors").stat().st_size
        # A key takes three bytes and a value one, and so short a prompt saves no second state.
        kv_cache = 2 * self.arch.cached_per_token * (16 + count) + 4 * self.arch.state_size
        rest = peak - weights - kv_cache
        figures = f"weights {weights / 1e6:.0f} + cache {kv_cache / 1e6:.0f} + {rest / 1e6:.0f} MB"
        report("peak memory, stored int8", figures)

    def _race(
        self, what: str, kind: str, figure: int, prompt_tokens: int, count: int, rounds: int = 0
    ) -> float:
        """Report one figure of each program's `Timing`, and return ours."""
        prompt, gguf = self._prompt(prompt_tokens), self._gguf(kind)
        tokens = self.tokenizer.encode_prompt(prompt)
        peers = {LLAMA: partial(time_llama, gguf, self.threads, tokens, count, self.options.greedy)}
        if self.options.ik and self._ik_runs_it and kind != "fp32":
            peers[IK] = partial(time_ik, self.options.ik, gguf, self.threads, figure, prompt_tokens, count)
        if (venv := self.options.openvino) and kind != "fp32":
            folder = self.folder / f"openvino-{kind}"
            peers[OPENVINO] = partial(time_openvino, venv, folder, self.threads, prompt_tokens, count)
        self.time_ours(self.ours(kind), self._prompt(4), 32)  # warm up
        ours, *theirs = in_turns(
            rounds or self.rounds, partial(self.time_ours, self.ours(kind), prompt, count), *peers.values()
        )
        report_speeds(what, ours[figure], {p: t[figure] for p, t in zip(peers, theirs, strict=True)})
        return ours[figure]

    @cached_property
    def _ik_runs_it(self) -> bool:
        program = self.options.ik or self.options.ik_avx2
        command = [program, "-m", self._gguf("int8"), "-t", "1", "-p", "0", "-n", "1", "-r", "1"]
        trial = subprocess.run(command, capture_output=True, text=True, check=False)
        if trial.returncode:  # as it does for GPT-2
            report(IK, f"cannot run this model: {trial.stderr.strip().rpartition(os.linesep)[2]}")
        return not trial.returncode

    def _prefill_with_avx2(self, kind: str) -> None:
        engine = NativeEngine(load_model(str(self.folder / kind)), self.threads, "avx2")
        tokens = self.tokenizer.encode(self._prompt(512))

        def read() -> tuple[float]:
            started = time.perf_counter()
            engine.forward(engine.new_cache(1, len(tokens)), [Feed(0, 0, tokens)])
            return (len(tokens) / (time.perf_counter() - started),)

        peer = partial(time_ik, self.options.ik_avx2, self._gguf(kind), self.threads, PREFILL, 512, 0)
        ours, theirs = in_turns(self.rounds, read, peer)
        report_speeds(f"{kind} prefill of 512, AVX2", ours[0], {IK: theirs[0]})

    def _prompt(self, tokens: int) -> str:
        words = itertools.chain.from_iterable(line.split() for line in self.lines)
        ids = self.tokenizer.encode(" ".join(itertools.islice(words, tokens)))
        if len(ids) < tokens:
            sys.exit(f"The text is too short for a prompt of {tokens} tokens.")
        return self.tokenizer.decode(ids[:tokens])

    def _bytes_read(self, kind: str) -> int:
        """The weights that one step reads in full."""
        looked_up = ("position_embedding.",) if self.arch.tied_head else ("position_embedding.", "embedding.")
        weights = load_model(self.name if kind == "fp32" else str(self.folder / kind)).weights
        sizes = {name: 4 * w.numel() if kind == "fp32" else w.nbytes for name, w in weights.items()}
        return sum(size for name, size in sizes.items() if not name.startswith(looked_up))

    def _gguf(self, kind: str) -> Path:
        return self.folder / f"{GGUF_TYPES[kind]}.gguf"

    def _convert(self) -> None:
        if not self._gguf("fp32").exists():
            flags = ["--out", self._gguf("fp32"), "--format", "gguf", "--dtype", "f32"]
            measure(*GPTCLI, "export", "-m", self.name, *flags)
        for kind in {"int8", *self.quantised}:
            if not (out := self.folder / kind).exists():
                measure(
                    *GPTCLI, "export", "-m", self.name, "--out", out, "--format", "gptcli", "--quantize", kind
                )
            if not self._gguf(kind).exists():
                llama_peer.quantize(self._gguf("fp32"), GGUF_TYPES[kind], self._gguf(kind))
            out = self.folder / f"openvino-{kind}"
            if self.options.openvino and not out.exists():
                groups = (
                    ["--group-size", 64] if kind == "int4" else []
                )  # its 128 does not divide SmolLM2's width
                flags = ["--task", "text-generation-with-past", "--weight-format", kind, *groups]
                exporter = self.options.openvino / "bin/optimum-cli"
                measure(exporter, "export", "openvino", "-m", self.name, *flags, out.with_suffix(".partial"))
                out.with_suffix(".partial").rename(out)


def compare_default_model(options: argparse.Namespace) -> None:
    """What plain `gptcli train` makes, against a PyTorch loop that reads its whole window for each token."""
    run = options.run or options.cache / "default-run"
    if not options.run:
        subprocess.run(
            [*GPTCLI, "train", "--out", run, "--resume-if-exists"], check=True, capture_output=True
        )
    model, count = gptcli.load(run, engine="native", threads=options.threads), 256
    module = gptcli.load(run, device="cpu").module  # not the model's own, which it would then run
    arch = module.arch

    @torch.inference_mode()
    def uncached(threads: int) -> tuple[float]:
        tokens = torch.tensor([model.tokenizer.encode_prompt("The")])
        with runtime.torch_threads(threads):
            started = time.perf_counter()
            for _ in range(count):
                logits = module(tokens[:, -arch.context :])[:, -1]
                distribution = sampling.probabilities(logits, temperature=TEMPERATURE, top_p=TOP_P)
                tokens = torch.cat((tokens, sampling.draw(distribution, torch.rand(1))[:, None]), dim=1)
            return (count / (time.perf_counter() - started),)

    engine = NativeEngine(load_model(str(run)), options.threads)

    def engine_alone() -> tuple[float]:
        kv_cache, steps = engine.new_cache(1, arch.context), min(count, arch.context)
        started = time.perf_counter()
        for position in range(steps):
            engine.forward(kv_cache, [Feed(0, position, [0])])
        return (steps / (time.perf_counter() - started),)

    print(
        f"{run}: {arch.layers} layers of {arch.width}, context {arch.context}, vocabulary {arch.vocab_size}"
    )
    loops = (partial(uncached, threads) for threads in {1, options.threads})
    ours, *theirs = in_turns(2 * options.rounds, partial(time_ours, model, "The", count), *loops)
    report_speeds("fp32 decode", ours[DECODE], {"uncached PyTorch": max(theirs)[0]})
    ((alone,),) = in_turns(2 * options.rounds, engine_alone)
    report("  the engine alone", f"{alone:,.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="gives the prompts")
    parser.add_argument("--model", action="append", help=f"repeatable; default: {' and '.join(MODELS)}")
    parser.add_argument("--part", action="append", choices=PARTS, help="repeatable; default: all")
    parser.add_argument("--kind", action="append", choices=GGUF_TYPES, help="repeatable; default: all")
    parser.add_argument("--greedy", action="store_true", help="gptcli and llama.cpp take the likeliest token")
    parser.add_argument("--run", type=Path, help="a run of plain `gptcli train`; default: train one")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--ik-avx2", type=Path, help="one built without AVX-512, to meet the avx2 kernels")
    parser.add_argument("--openvino", type=Path, help="the virtual environment that has OpenVINO")
    parser.add_argument("--threads", type=int, default=runtime.default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cache",
        type=Path,
        default=platformdirs.user_cache_path("gptcli") / "benchmark",
        help="where converted models are kept; delete it when the quantiser or the exporter changes",
    )
    options = parser.parse_args()
    os.environ["CI"] = "true"  # which switches off OpenVINO's telemetry
    parts = options.part or PARTS
    print(f"{options.threads} threads; gptcli with {_inference.usable_kernels()[0]} kernels")
    print(f"llama.cpp {llama_peer.build_features()}")
    if compared := [part for part in parts if part != "default"]:
        for name in options.model or MODELS:
            comparison = Comparison(name, options)
            print(name)
            for part in compared:
                getattr(comparison, part)()
    if "default" in parts:
        compare_default_model(options)


if __name__ == "__main__":
    main()
