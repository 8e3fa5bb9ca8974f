"""Measure what quantising costs, beside llama.cpp: the loss above fp32, the file's size and the time.

    pip install llama-cpp-python
    python scripts/benchmarks/quantisation.py wikitext2_test.txt [--model NAME] [--format int4]

Both programs score the same tokens, in windows of 1,024 that do not overlap. The time is that of
the whole `gptcli export` command for our formats, and of one call on a float32 GGUF for llama.cpp's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import gptcli
from gptcli import runtime

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
OUR_FORMATS = ["int8", "int4"]
PEER_FORMATS = ["Q8_0", "Q4_0", "Q4_K_M"]
OUR_GGUF = "our-Q4_0"  # `--format gguf --quantize int4`, scored by llama.cpp
CONTEXT = 1024
GPTCLI = [sys.executable, "-c", "from gptcli.cli.main import main; main()"]


class Measurement:
    """One model in each format. Its files are kept in `folder`."""

    def __init__(self, name: str, text: Path, folder: Path, options: argparse.Namespace) -> None:
        self.name, self.text, self.folder, self.options = name, text, folder, options
        folder.mkdir(parents=True, exist_ok=True)
        model = gptcli.load(name, device="cpu", threads=options.threads)
        self.tokens = [model.tokenizer.start_id, *model.tokenizer.encode(text.read_text(encoding="utf-8"))]
        self.exact = self._loss(model)

    def ours(self, kind: str) -> tuple[float, int, float | None]:
        """The loss, the bytes, and the seconds to quantise unless the file was there already."""
        out, seconds = self.folder / kind, None
        if not out.exists():
            seconds = self._quantize(out, "gptcli", kind)
        loss = self._loss(gptcli.load(out, device="cpu", threads=self.options.threads))
        return loss, sum(file.stat().st_size for file in out.iterdir()), seconds

    def peer(self, kind: str) -> tuple[float, int, float | None]:
        import llama_peer

        source, out, seconds = self.folder / "f32.gguf", self.folder / f"{kind}.gguf", None
        if kind == OUR_GGUF and not out.exists():
            seconds = self._quantize(out, "gguf", "int4")
        if not out.exists():
            if not source.exists():
                self._export(source, "gguf", "--dtype", "f32")
            started = time.perf_counter()
            llama_peer.quantize(source, kind, out)
            seconds = time.perf_counter() - started
        with closing(llama_peer.Peer(out, self.options.threads)) as peer:
            return peer.loss(self.tokens), out.stat().st_size, seconds

    def _loss(self, model: gptcli.Model) -> float:
        score = model.evaluate(self.text, context=CONTEXT, stride=CONTEXT)
        if score.tokens != len(self.tokens) - 1:
            sys.exit("The text must be one plain document, so that both programs score the same tokens.")
        return score.loss

    def _quantize(self, out: Path, container: str, kind: str) -> float:
        calibration = self.options.calibration if kind == "int4" else None
        started = time.perf_counter()
        self._export(out, container, "--quantize", kind, *["--calibration", calibration] * bool(calibration))
        return time.perf_counter() - started

    def _export(self, out: Path, *flags: object) -> None:
        command = [
            "export",
            "-m",
            self.name,
            "--out",
            out,
            "--threads",
            self.options.threads,
            "--format",
            *flags,
        ]
        with tempfile.TemporaryDirectory() as cache:  # an empty one, so that the work is really done
            environment = os.environ | {"GPTCLI_CACHE": cache}
            subprocess.run(
                [*GPTCLI, *map(str, command)], check=True, stdout=subprocess.DEVNULL, env=environment
            )


def report(measurement: Measurement, formats: list[str]) -> None:
    print(
        f"{measurement.name}: fp32 loss {measurement.exact:.4f} over {len(measurement.tokens) - 1:,} tokens"
    )
    print(f"  {'format':<8} {'nats above':>10} {'MB':>7} {'seconds':>8}")
    for kind in formats:
        loss, size, seconds = (measurement.ours if kind in OUR_FORMATS else measurement.peer)(kind)
        above, took = loss - measurement.exact, "kept" if seconds is None else f"{seconds:.1f}"
        print(f"  {kind:<8} {above:>+10.4f} {size / 1e6:>7.1f} {took:>8}", flush=True)


def main() -> None:
    formats = [*OUR_FORMATS, *PEER_FORMATS, OUR_GGUF]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="the text to score")
    parser.add_argument("--lines", type=int, default=100, help="how many of its lines to score")
    parser.add_argument("--model", action="append", help=f"repeatable; default: {' and '.join(MODELS)}")
    parser.add_argument("--format", action="append", choices=formats, help="repeatable; default: all")
    parser.add_argument("--calibration", type=Path, help="text for int4; default: what the model writes")
    parser.add_argument("--threads", type=int, default=runtime.default_threads())
    parser.add_argument("--keep", type=Path, help="a folder for the files; those already in it are reused")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        lines = options.text.read_text(encoding="utf-8").splitlines(keepends=True)[: options.lines]
        (text := Path(scratch, "text.txt")).write_text("".join(lines), encoding="utf-8")
        for name in options.model or MODELS:
            folder = (options.keep or Path(scratch)) / name.strip("/").replace("/", "--")
            report(Measurement(name, text, folder, options), options.format or formats)


if __name__ == "__main__":
    main()
